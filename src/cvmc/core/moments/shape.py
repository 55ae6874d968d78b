"""The first four moments of each control's offset from its declared mean, for testing that mean."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import TINY, Array, power_of_two_below
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.products import TILE_SIZE

# Past this, a t quantile is within 1.5% of the normal one, even at a chance of 1e-12.
_ENOUGH_DEGREES = 1000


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

    @property
    def t_statistics(self) -> Array:
        """For a mean of zero."""
        statistics: Array = self.mean * np.sqrt(self.n * (self.n - 1.0))
        return statistics / np.sqrt(np.maximum(self.second, TINY))

    @property
    def degrees_of_freedom(self) -> Array:
        """Fewer than n − 1 by as much as the kurtosis requires."""
        second = np.maximum(self.second, TINY)
        excess = np.maximum(self.fourth / second / second - 1 / self.n, 1 / self.n**2)
        degrees: Array = np.clip(2 / excess, 1, self.n - 1)
        return np.where(self.second > 0, degrees, 1.0)

    @property
    def is_settled(self) -> bool:
        return bool(self.degrees_of_freedom.min() > _ENOUGH_DEGREES)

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


def shape_of(
    rows: Rows, means: Array, columns: slice | Array = slice(None), earlier: Shape | None = None
) -> Shape:
    """The moments of weight × (control − mean), which has mean zero if the mean is right.

    Without weights, only the degrees of freedom are needed of them, so the pass stops once those
    are too many to matter. Fourth moments of every row would halve the speed.
    """
    shape, start, step = earlier, 0, _ENOUGH_DEGREES * 2
    while start < rows.n and (rows.weights is not None or shape is None or not shape.is_settled):
        tile = _of_tile(rows, slice(start, start + step), means, columns)
        shape = tile if shape is None else shape + tile
        start, step = start + step, max(TILE_SIZE // 2 // len(means), 256)
    assert shape is not None
    return shape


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
