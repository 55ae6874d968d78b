"""Means of short runs of rows, whose covariance is the long-run covariance."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.basis import Basis
from cvmc.core.moments.layout import BLOCKS, Consecutive
from cvmc.core.moments.products import tiles_of

# Fitting k coefficients on N batches inflates the variance by about 1 + k/N.
_BATCHES_PER_CONTROL = 12


@dataclass(frozen=True)
class Batches:
    """The weight of each batch, and its weighted sums of (controls, values) − origin."""

    layout: Consecutive
    origin: Array
    weights: Array
    sums: Array

    @classmethod
    def starting_at(cls, rows: Rows) -> "Batches":
        wanted = 2 * _BATCHES_PER_CONTROL * rows.controls.width
        layout = Consecutive(capacity=max(BLOCKS, 1 << (wanted - 1).bit_length()))
        first = rows.take(slice(16))
        origin = np.where(np.abs(first[0]) / 64 > np.ptp(first, axis=0), first[0], 0.0)
        return cls(layout, origin, np.empty(0), np.empty((0, rows.width)))

    def extended(self, rows: Rows) -> "Batches":
        layout, (_, counts) = self.layout.extended(rows)
        grown, k = self._spread_over(layout, is_last=False), rows.controls.width
        basis = Basis(k, self.origin, np.ones(rows.width))
        for start, batch, repeats, length in tiles_of(counts, rows.width):
            root, x, y = basis.read(rows, slice(start, start + repeats * length))
            lead = np.ones((1, 1, length)) if root is None else root.reshape(repeats, 1, length)
            sums = grown.sums[batch : batch + repeats, None]
            sums[..., :k] += lead @ x.reshape(repeats, length, k)
            sums[..., k:] += lead @ y.reshape(repeats, length, -1)
            grown.weights[batch : batch + repeats] += np.vecdot(lead, lead)[:, 0]
        return grown

    def __add__(self, other: "Batches") -> "Batches":
        layout = self.layout.joined(other.layout)
        a, b = self._spread_over(layout, is_last=False), other._spread_over(layout, is_last=True)
        sums = a.sums + b.sums + b.weights[:, None] * (b.origin - a.origin)
        return Batches(layout, a.origin, a.weights + b.weights, sums)

    def means(self) -> Array:
        means: Array = self.origin + self.sums / np.maximum(self.weights, TINY)[:, None]
        return means

    def _spread_over(self, layout: Consecutive, *, is_last: bool) -> "Batches":
        targets = self.layout.blocks_in(layout, is_last=is_last)
        weights, sums = np.zeros(layout.blocks), np.zeros((layout.blocks, len(self.origin)))
        np.add.at(weights, targets, self.weights)
        np.add.at(sums, targets, self.sums)
        return Batches(layout, self.origin, weights, sums)
