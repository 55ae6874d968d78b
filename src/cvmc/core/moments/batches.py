"""Means of short runs of rows, whose covariance is the long-run covariance."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.layout import BLOCKS, Consecutive
from cvmc.core.moments.products import TILE_SIZE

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
        return cls(layout, rows.take(slice(1))[0], np.empty(0), np.empty((0, rows.width)))

    def extended(self, rows: Rows) -> "Batches":
        layout, _ = self.layout.extended(rows)
        grown = self._spread_over(layout, is_last=False)
        step = max(TILE_SIZE // rows.width, 256)
        for start in range(0, rows.n, step):
            span = slice(start, start + step)
            table = rows.take(span) - self.origin
            weights = np.ones(len(table)) if rows.weights is None else rows.weights[span]
            first, skipped = divmod(self.layout.rows + start, layout.length)
            edges = np.maximum(np.arange(-skipped, len(table), layout.length), 0)
            if rows.weights is not None:
                table *= weights[:, None]
            grown.weights[first : first + len(edges)] += np.add.reduceat(weights, edges)
            grown.sums[first : first + len(edges)] += np.add.reduceat(table, edges)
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
