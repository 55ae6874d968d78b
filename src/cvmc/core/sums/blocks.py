"""Jackknife blocks, held as products or as rows, and the effect of deleting each from a fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from cvmc.core.arrays import Array, lazy, pair_products
from cvmc.core.solver import invert_upper, times_upper
from cvmc.core.sums.kernel import Run, crossed, runs_of
from cvmc.core.sums.products import LinearMap, Products
from cvmc.core.threads import map_over_cores

# Keeps a solve from failing outright on a block that a coefficient depends on entirely.
_NUDGE = 1e-14
# A deletion that leaves less than this share of the information in some direction leaves none.
_EMPTIED = 1e-8
# Blocks are solved in stacks of this many numbers, which stay in cache.
_SOLVE_SIZE = 1 << 17
# With fewer rows, a product with a large matrix runs below full speed.
_LEAST_STACK_ROWS = 512


@dataclass(frozen=True)
class ProductBlocks:
    """Blocks as sums of products, for blocks with more rows than columns."""

    counts: Array
    products: Products

    @lazy
    def total(self) -> Products:
        return self.products.total()

    @property
    def x_sums(self) -> Array:
        return self.products.xx[:, 0]

    @property
    def y_sums(self) -> Array:
        return self.products.xy[:, 0]

    def mapped(self, change: LinearMap) -> "ProductBlocks":
        return ProductBlocks(self.counts, self.products.mapped(change))

    def of_block(self, block: int) -> tuple[Array, Array]:
        return self.products.xx[block], self.products.xy[block]

    def deletions(self, normal: Array, solution: Array, probes: Array) -> tuple[Array, Array]:
        """See `deletion_effects`; this also says which blocks are too influential to solve."""
        xx, size = self.products.xx, len(normal)
        scale = np.sqrt(normal.diagonal())
        nudged = normal.copy()
        nudged.flat[:: size + 1] *= 1 + _NUDGE
        right = np.empty((len(xx), size, 2))
        right[..., 0], right[..., 1] = probes, scale * _generic_vector(size)
        step = max(_SOLVE_SIZE // size**2, 1)

        def solve_from(start: int) -> None:
            chosen = slice(start, start + step)
            right[chosen] = np.linalg.solve(nudged - xx[chosen], right[chosen])

        if step >= len(xx):
            solve_from(0)
        else:
            map_over_cores(solve_from, range(0, len(xx), step))
        effects = right[:, None, :, 0] @ (self.products.xy - xx @ solution)
        return effects[:, 0], np.abs(right[..., 1]) @ scale > size / _EMPTIED


@dataclass(frozen=True)
class RowBlocks:
    """Blocks as their own rows of x = (1, controls) and y, times the root of their weights."""

    counts: Array
    x: Array
    y: Array
    all_pairs: bool

    @lazy
    def total(self) -> Products:
        like = np.empty((0, 0) if self.all_pairs else 0)
        return Products(
            self.x.T @ self.x, self.x.T @ self.y, pair_products(self.y, self.y, like=like)
        )

    @lazy
    def x_sums(self) -> Array:
        return self._sums_of(self.x)

    @lazy
    def y_sums(self) -> Array:
        return self._sums_of(self.y)

    @lazy
    def _starts(self) -> Array:
        starts: Array = np.cumsum(self.counts) - self.counts
        return starts

    def _sums_of(self, table: Array) -> Array:
        runs = [(slice(r.start, r.start + r.repeats * r.length), r) for r in runs_of(self.counts)]
        sums = [crossed(self.x[own, :1], table[own], run.repeats)[:, 0] for own, run in runs]
        return np.concatenate(sums)

    def mapped(self, change: LinearMap) -> "RowBlocks":
        y = self.y * change.stretch + self.x @ change.lift
        return RowBlocks(self.counts, self.x @ change.mix, y, self.all_pairs)

    def of_block(self, block: int) -> tuple[Array, Array]:
        rows = slice(self._starts[block], self._starts[block] + self.counts[block])
        return self.x[rows].T @ self.x[rows], self.x[rows].T @ self.y[rows]

    def deletions(self, normal: Array, solution: Array, probes: Array) -> tuple[Array, Array]:
        """By Woodbury's identity, each deletion is a solve of the block's own size."""
        whitener = invert_upper(np.linalg.cholesky(normal).T)
        residuals = self.y - self.x @ solution
        probes = np.broadcast_to(probes @ whitener, (len(self.counts), len(normal)))
        effects = np.empty((len(self.counts), solution.shape[1]))
        is_emptied = np.empty(len(self.counts), bool)
        for start, block, repeats, length in _stacks(self.counts, _SOLVE_SIZE // len(normal)):
            rows, blocks = slice(start, start + repeats * length), slice(block, block + repeats)
            own = times_upper(self.x[rows], whitener).reshape(repeats, length, -1)
            right = np.empty((repeats, length, 2))
            right[..., :1], right[..., 1] = own @ probes[blocks, :, None], _generic_vector(length)
            solved = np.linalg.solve(np.eye(length) * (1 + _NUDGE) - own @ own.mT, right)
            own_residuals = residuals[rows].reshape(repeats, length, -1)
            effects[blocks] = (solved[:, None, :, 0] @ own_residuals)[:, 0]
            is_emptied[blocks] = np.abs(solved[..., 1]).sum(axis=1) > length / _EMPTIED
        return effects, is_emptied


Blocks: TypeAlias = ProductBlocks | RowBlocks


def deletion_effects(
    blocks: Blocks,
    normal: Array,
    solution: Array,
    probes: Array,
    reported: Callable[[], tuple[Array, Array]],
) -> Array:
    """For each block b, ``probes[b] @ (solution − solution refitted without b)``.

    `normal` is the matrix of the normal equations, penalty included, and `probes` is one vector or
    one for each block. When only one block informs some coefficient, as with a rare payoff, the
    refit is not unique. It is then the one with the smallest coefficients, which are
    ``matrix @ solution + offset`` for the pair that `reported` returns.
    """
    effects, is_emptied = blocks.deletions(normal, solution, probes)
    if not np.count_nonzero(is_emptied):
        return effects
    matrix, offset = reported()
    whitener = invert_upper(np.linalg.cholesky(normal).T)
    for block in is_emptied.nonzero()[0].tolist():
        xx, xy = blocks.of_block(block)
        shares, axes = np.linalg.eigh(whitener.T @ (normal - xx) @ whitener)
        axes, is_left = whitener @ axes, shares > _EMPTIED
        known, unknown = axes[:, is_left], axes[:, ~is_left]
        change = known @ (known.T @ (xy - xx @ solution) / shares[is_left, None])
        coefficients = matrix @ (solution - change) + offset
        change += unknown @ np.linalg.lstsq(matrix @ unknown, coefficients)[0]
        effects[block] = (probes if probes.ndim == 1 else probes[block]) @ change
    return effects


def _stacks(counts: Array, rows: int) -> Iterator[Run]:
    """Whole blocks of equal length, in runs of about this many rows."""
    for start, block, repeats, length in runs_of(counts):
        step = max(max(rows, _LEAST_STACK_ROWS) // length, 1)
        for done in range(0, repeats, step):
            yield Run(start + done * length, block + done, min(step, repeats - done), length)


@lru_cache(maxsize=16)
def _generic_vector(size: int) -> Array:
    """A fixed vector with no pattern, which a nearly singular solve magnifies."""
    vector: Array = np.cos(np.arange(size) * 2.399963 + 0.5)
    return vector
