"""The columns that a run averages, with what a first look at them has fixed."""

import time
from dataclasses import dataclass

import numpy as np

from cvmc.controls.family import Points
from cvmc.core.arrays import TINY, Array, power_of_two_below
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.declared import DeclaredMeans, declare_means
from cvmc.core.means import Means
from cvmc.core.statistic import MEAN, Equation, Statistic, anchor
from cvmc.distributions.laws import Law
from cvmc.integration.function import Function, require_finite
from cvmc.integration.rules import independent_points

FIRST_DRAWS = 15


@dataclass(frozen=True, eq=False)
class Integrand:
    """The statistic's columns of the function's values, and then the user's own controls.

    Attributes
    ----------
    outputs, names : tuple of str
        The names of the function's values, and of the columns that `equation` makes of them.
    precision : float
        The relative spacing of the function's floats.
    cost : float
        The operations for one draw.
    first, first_table
        A few independent draws, and the table at them.
    origin, unit : arrays
        That table's medians and reach, which keep later sums accurate at any scale.
    draws : int
        The evaluations that all this took.
    """

    function: Function
    equation: Equation
    means: Means | None
    declared: DeclaredMeans
    outputs: tuple[str, ...]
    names: tuple[str, ...]
    is_scalar: bool
    precision: float
    cost: float
    first: Points
    first_table: Array
    draws_per_second: float
    origin: Array
    unit: Array
    draws: int

    @classmethod
    def of(
        cls,
        function: Function,
        means: Means | None,
        statistic: Statistic | None,
        cost: float | None,
        rng: np.random.Generator,
        most: float,
    ) -> "Integrand":
        """Look at the function on at most `most` draws."""
        law, size = function.law, int(min(FIRST_DRAWS, most))
        # With as many draws as coordinates, a function of the wrong axis would go unnoticed.
        size += (len(law.loc) == size) * (2 if size + 2 <= most else -(size > 2))
        first, began = independent_points(law, rng, size), time.perf_counter()
        outputs, controls = function.explaining(first.z)
        pace = size / max(time.perf_counter() - began, 1e-6)
        declared, own = declare_means(means, controls), controls.take(slice(None))
        require_finite(np.hstack([outputs.take(slice(None)), own]), law, first.z)
        anchored, further = outputs, int(min(getattr(statistic, "anchor_draws", 0), most - size))
        if further > size:
            z = independent_points(law, rng, further).z
            anchored = function(z.copy())[0].ordered_as(outputs.names)
            require_finite(anchored.take(slice(None)), law, z)
        equation = anchor(statistic, anchored, None)
        values = equation.columns(outputs)
        table = np.hstack([values.take(slice(None)), own])
        origin = np.sort(table, axis=0)[size // 2]
        reach = np.abs(table - origin).max(axis=0)
        return cls(
            function,
            equation,
            means,
            declared,
            outputs.names,
            values.names,
            values.is_vector,
            float(outputs.precision.max()),
            cost or 5 + 4 * len(law.loc) + 3 * table.shape[1],
            first,
            table,
            pace,
            origin,
            power_of_two_below(np.where(reach > TINY, reach, np.abs(origin) + (origin == 0))),
            size + further * (further > size),
        )

    @property
    def law(self) -> Law:
        return self.function.law

    def outputs_at(self, z: Array) -> tuple[Columns, Columns]:
        """The function's own values and controls. It may overwrite `z`."""
        values, controls = self.function(z)
        if self.means is not None:
            controls = controls.ordered_as(self.declared.names)
        return values.ordered_as(self.outputs), controls

    def table(self, z: Array) -> Array:
        """The (points, columns) table, which may hold NaN. The function may overwrite `z`."""
        values, controls = self.outputs_at(z)
        table = values.take(slice(None))
        if self.equation is not MEAN:
            is_finite = np.isfinite(table).all(axis=1, keepdims=True)
            with np.errstate(all="ignore"):
                table = np.where(is_finite, self.equation.columns(values).take(slice(None)), np.nan)
        return table if self.means is None else np.vstack([table.T, controls.take(slice(None)).T]).T

    def finite_table(self, z: Array, most_rows: int) -> Array:
        """The table, from calls of at most `most_rows` draws. NaN and infinity are refused."""
        parts = np.array_split(z, -(-z.shape[1] // most_rows), axis=1)
        table = np.concatenate([np.array(self.table(part.copy())) for part in parts])
        require_finite(table, self.law, z)
        return table
