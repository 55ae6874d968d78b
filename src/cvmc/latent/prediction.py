"""The result of averaging a decoder."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.findings import Finding
from cvmc.core.inputs.options import require_confidence_level
from cvmc.core.tabular import Tabular, strict_json
from cvmc.core.text import to_precision
from cvmc.core.uncertainty import Uncertainty

_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Tabular):
    """A decoder's mean for each row and output, with its Monte Carlo error.

    The rows' errors are uncorrelated. One row's outputs share their draws, so theirs are not.

    Attributes
    ----------
    value, standard_error, degrees_of_freedom : arrays of shape (rows, ...)
        With few replicates the standard error is itself rough: use `confidence_interval`.
    n, evaluations : int
        For each row, the draws in the estimate, and those together with the controls' own.
    n_groups : int
        Each row's independent replicates.
    findings : tuple of Finding
    details : mapping
    """

    value: Array
    uncertainty: Uncertainty
    n: int
    evaluations: int
    n_groups: int
    findings: tuple[Finding, ...]
    details: Mapping[str, Any]

    @property
    def standard_error(self) -> Array:
        return self.uncertainty.standard_error.reshape(self.value.shape)

    @property
    def degrees_of_freedom(self) -> Array:
        return self.uncertainty.degrees_of_freedom.reshape(self.value.shape)

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[Array, Array]:
        """The interval (low, high) of each prediction."""
        low, high = self._limits(confidence_level)
        return low.reshape(self.value.shape), high.reshape(self.value.shape)

    def to_dict(self, confidence_level: float = 0.95) -> dict[str, Any]:
        """Everything as plain JSON values, with the arrays as nested lists."""
        low, high = self.confidence_interval(confidence_level)
        record = {
            "n": self.n,
            "evaluations": self.evaluations,
            "n_groups": self.n_groups,
            "confidence_level": confidence_level,
            "value": self.value,
            "standard_error": self.standard_error,
            "low": low,
            "high": high,
            "details": self.details,
            "findings": [asdict(finding) for finding in self.findings],
        }
        return dict(strict_json(record))

    def _limits(self, confidence_level: float, most: int | None = None) -> tuple[Array, Array]:
        require_confidence_level(confidence_level)
        below, above = self.uncertainty.select(slice(most)).margins(confidence_level)
        values = self.value.ravel()[:most]
        return values - below, values + above

    def _columns(self, confidence_level: float, most: int | None = None) -> dict[str, Array]:
        values, (low, high) = self.value.ravel()[:most], self._limits(confidence_level, most)
        rows, outputs = np.divmod(np.arange(len(values)), self.value[0].size)
        return {
            "row": rows,
            "output": outputs,
            "value": values,
            "standard_error": self.uncertainty.standard_error[:most],
            "low": low,
            "high": high,
        }

    def cells(
        self, confidence_level: float = 0.95, most_rows: int | None = None
    ) -> list[list[str]]:
        level = confidence_level
        cells = [["row, output", "estimate", "std. error", f"{100 * level:g}% interval"]]
        for row, output, value, error, *ends in zip(*self._columns(level, most_rows).values()):
            value, shown_error, low, high = (to_precision(x, error) for x in (value, error, *ends))
            cells.append([f"{row}, {output}", value, shown_error, f"[{low}, {high}]"])
        return cells

    def notes(self) -> list[str]:
        return [
            f"{len(self.value):,} rows of {self.value[0].size:,} outputs; {self.n:,} "
            f"{self.details['points']} draws a row, in {self.n_groups:,} replicates."
        ]

    def _length(self) -> int:
        return self.value.size

    def __repr__(self) -> str:
        return self.to_text(most_rows=_SHOWN)
