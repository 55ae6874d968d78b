"""The first four moments of each control's offset from its declared mean, for testing that mean."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from cvmc.core.arrays import TINY, Array, power_of_two_below
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.products import TILE_SIZE


@dataclass(frozen=True)
class Shape:
    """Row count, and for each column the mean and central power sums in multiples of `unit`."""

    n: int
    unit: Array
    mean: Array
    second: Array
    third: Array
    fourth: Array

    def __add__(self, other: "Shape") -> "Shape":
        """Pébay's formulas for the moments of a union."""
        unit = np.maximum(self.unit, other.unit)
        a, b = self._in(unit), other._in(unit)
        n = a.n + b.n
        # Each side's sums, recentred on the common mean.
        mean = a.mean + (b.mean - a.mean) * (b.n / n)
        second, third, fourth = np.add(a._about(mean), b._about(mean))
        return Shape(n, unit, mean, second, third, fourth)

    def select(self, columns: Array) -> "Shape":
        parts = self.unit, self.mean, self.second, self.third, self.fourth
        return Shape(self.n, *(part[columns] for part in parts))

    def t_statistics(self) -> tuple[Array, Array]:
        """The t statistic for a mean of zero, and degrees of freedom that allow for kurtosis."""
        second = np.maximum(self.second, TINY)
        excess = np.maximum(self.fourth / second / second - 1 / self.n, 1 / self.n**2)
        degrees = np.clip(2 / excess, 1, self.n - 1)
        return self.mean * np.sqrt(self.n * (self.n - 1.0)) / np.sqrt(second), degrees

    def _in(self, unit: Array) -> "Shape":
        r = self.unit / unit
        return Shape(
            self.n, unit, self.mean * r, self.second * r**2, self.third * r**3, self.fourth * r**4
        )

    def _about(self, centre: Array) -> tuple[Array, Array, Array]:
        d = self.mean - centre
        return (
            self.second + self.n * d**2,
            self.third + 3 * d * self.second + self.n * d**3,
            self.fourth + 4 * d * self.third + 6 * d**2 * self.second + self.n * d**4,
        )


def shape_of(rows: Rows, means: Array, columns: slice | Array = slice(None)) -> Shape:
    """The moments of weight × (control − mean), which has mean zero if the mean is right."""
    step = max(TILE_SIZE // 2 // len(means), 256)
    spans = [slice(start, start + step) for start in range(0, rows.n, step)]
    return reduce(Shape.__add__, (_of_tile(rows, span, means, columns) for span in spans))


def _of_tile(rows: Rows, span: slice, means: Array, columns: slice | Array) -> Shape:
    # One row a control, so that every operation runs along contiguous memory.
    offsets = np.subtract(rows.controls.take(span).T[columns], means[columns, None], order="C")
    if rows.weights is not None:
        offsets *= rows.weights[span]
    n = offsets.shape[1]
    with np.errstate(over="ignore"):
        unit = np.sqrt(np.vecdot(offsets, offsets) / n)
    if not (unit.min() > 2.0**-100 and unit.max() < 2.0**100):
        unit = power_of_two_below(np.abs(offsets).max(axis=1, initial=TINY))
        offsets /= unit[:, None]
    else:
        unit = np.ones(len(unit))
    mean = offsets @ np.ones(n) / n
    offsets -= mean[:, None]
    squares = offsets * offsets
    sums = np.vecdot(offsets, offsets), np.vecdot(squares, offsets), np.vecdot(squares, squares)
    return Shape(n, unit, mean, *sums)
