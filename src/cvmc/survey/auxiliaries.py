"""The columns whose totals are known, in a basis where their products keep their digits."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import TINY, Array, power_of_two_below
from cvmc.core.records import ControlTable
from cvmc.survey.frame import Frame
from cvmc.survey.matrix import Block, Matrix, OneHot
from cvmc.survey.totals import Totals, require_plausible


@dataclass(frozen=True)
class Auxiliaries:
    """A column of ones if the size is known, the numeric columns, then each margin's categories.

    Attributes
    ----------
    matrix, targets
        The columns and their totals in the working basis, which spans the same space.
    basis : array
        The leading, dense columns of `matrix` are the original ones times this.
    names, totals, estimates
        Each original column's name, its total, and the design weights' estimate of that.
    keeps_sign : array of bool
        Whether each original column is never negative, or never positive.
    size : float or None
    """

    matrix: Matrix
    targets: Array
    basis: Array
    names: tuple[str, ...]
    totals: Array
    estimates: Array
    keeps_sign: Array
    size: float | None

    @property
    def _own(self) -> slice:
        return slice(self.size is not None, None)

    def controls(self, size: float, is_used: Array) -> ControlTable:
        """The auxiliaries as controls, whose means are their totals over the population's size."""
        names, own = self.names[self._own], self._own
        count = len(names)
        return ControlTable(
            names,
            self.totals[own] / (self.size or size),
            np.zeros(count),
            [f"population total {total:.12g}" for total in self.totals[own]],
            self.estimates[own] / size,
            np.full(count, np.nan),
            np.full(count, np.nan),
            is_used[own],
        )

    def on_controls(self, coefficients: Array) -> Array:
        """Coefficients on the working columns as coefficients on the controls."""
        return self.to_original_basis(coefficients)[self._own]

    def to_original_basis(self, coefficients: Array) -> Array:
        """Coefficients on the working columns as coefficients on the original ones."""
        dense = len(self.basis)
        return np.concatenate([self.basis @ coefficients[:dense], coefficients[dense:]])

    def to_working_basis(self, coefficients: Array) -> Array:
        """The inverse of `to_original_basis`."""
        dense = len(self.basis)
        leading = np.linalg.solve(self.basis, coefficients[:dense])
        return np.concatenate([leading, coefficients[dense:]])


def build_auxiliaries(frame: Frame, weights: Array, known: Totals) -> Auxiliaries:
    names, totals = list(known.numeric), list(known.numeric.values())
    columns = [frame.numbers(name, "totals") for name in names]
    weights_sum = weights.sum()
    means = [weights @ column / weights_sum for column in columns]
    ranges = [
        require_plausible(name, total, known.size, column, mean, weights_sum)
        for name, total, column, mean in zip(names, totals, columns, means)
    ]
    if known.size is not None:
        names, totals = ["size", *names], [known.size, *totals]
        columns, means, ranges = [np.ones(frame.n), *columns], [1.0, *means], [(1.0, 1.0), *ranges]
    keeps_sign = [low >= 0 or high <= 0 for low, high in ranges]
    dense, basis = _recentred(columns, np.array(means), np.abs(ranges).max(axis=1))
    targets, estimates = [np.array(totals) @ basis], [np.array(means) * weights_sum]
    blocks: list[Block] = [dense]
    for margin in known.margins:
        names += [f"{margin.name}={label}" for label in margin.levels.labels]
        totals += margin.counts.tolist()
        keeps_sign += [True] * len(margin.counts)
        targets.append(margin.counts)
        estimates.append(margin.levels.rows.sums(weights))
        blocks.append(OneHot(margin.levels.rows))
    return Auxiliaries(
        Matrix(tuple(blocks)),
        np.concatenate(targets),
        basis,
        tuple(map(str, names)),
        np.array(totals),
        np.concatenate(estimates),
        np.array(keeps_sign),
        known.size,
    )


def _recentred(columns: list[Array], means: Array, extents: Array) -> tuple[Array, Array]:
    """The columns with the steadiest of them taken out of the others, and the basis that does so.

    With a column of ones this is centring. Without one it still frees columns that share a large
    offset from being collinear, and adds no intercept that the totals do not have.
    """
    scales = 1 / power_of_two_below(np.maximum(extents, TINY))
    steadiness = np.abs(means) / np.maximum(extents, TINY)
    anchor = int(steadiness.argmax())
    shifts = means / means[anchor] if steadiness[anchor] > 0.5 else np.zeros(len(means))
    shifts[anchor] = 0
    dense = np.empty((len(columns), len(columns[0])))
    is_ones = means[anchor] == extents[anchor] == 1
    for out, column, shift, scale in zip(dense, columns, shifts, scales):
        np.subtract(column, shift if is_ones else shift * columns[anchor], out=out)
        out *= scale
    basis = np.eye(len(columns))
    basis[anchor] -= shifts
    return dense.T, basis * scales
