"""What a statistic must provide, so that every estimator can find it with controls.

A statistic is the root of an estimating equation. Anchored near that root, the equation becomes a
few columns, computed row by row from the values, whose means determine the answer. The estimators
only ever adjust the means of columns, so they need no code for any particular statistic.
"""

from abc import ABC, abstractmethod

from cvmc.core.arrays import Array
from cvmc.core.draft import Draft
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import Columns


class Equation(ABC):
    """A statistic's estimating equation, anchored on some draws. Subclasses are dataclasses."""

    @abstractmethod
    def columns(self, values: Columns) -> Columns:
        """The columns whose means determine the statistic. Each row depends on its own values."""

    @abstractmethod
    def solve(self, means: Draft) -> Draft:
        """The statistic and its error, from the estimated means of those columns."""

    def unadjusted(self) -> "Equation":
        """This equation in fewer columns, if it will see only the anchor's own plain means."""
        return self


class Statistic(ABC):
    """Something to estimate in place of the mean. Pass an instance as `statistic`.

    A checkpoint recognises a statistic by its `repr`, so subclasses are frozen dataclasses.
    """

    @property
    def anchor_draws(self) -> int:
        """The draws that a simulation should take before it anchors the equation."""
        return 2

    def bound_to(self, values: Columns, given: object) -> tuple["Statistic", Columns]:
        """This statistic and the values, with any columns that it was given moved into those.

        `given` is the values as the user gave them, whose row labels the columns must share.
        """
        return self, values

    @abstractmethod
    def equation(self, values: Columns, weights: Array | None) -> Equation:
        """The equation, anchored on these finite rows: all of a table, or the first of a run."""


def anchor(statistic: Statistic | None, values: Columns, weights: Array | None) -> Equation:
    """The equation of `statistic`, or of the mean if that is None."""
    if statistic is None:
        return MEAN
    require_statistic(statistic)
    values = values.on_host()
    values.require_finite()
    return statistic.equation(values, weights)


def require_statistic(statistic: object) -> None:
    if not (statistic is None or isinstance(statistic, Statistic)):
        raise InputError(
            f"statistic is {statistic!r:.60}. Give an instance from cvmc.statistics, such as "
            "StandardDeviation(), or leave it out for the mean."
        )


class _Mean(Equation):
    """The trivial case, whose columns are the values themselves."""

    def columns(self, values: Columns) -> Columns:
        return values

    def solve(self, means: Draft) -> Draft:
        return means

    def __reduce__(self) -> str:
        return "MEAN"


MEAN: Equation = _Mean()
