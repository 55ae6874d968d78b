"""Sums of products of the columns, block by block: the one pass over the rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cvmc.core.arrays import Array, pair_products
from cvmc.core.inputs.rows import Rows
from cvmc.core.threads import map_over_cores

if TYPE_CHECKING:
    from cvmc.core.moments.basis import Basis

# A tile of this many numbers stays in cache across the five products that read it.
TILE_SIZE = 1 << 17
_LEAST_TILE_ROWS = 256
# Each task is large enough to repay a thread, and does not depend on the number of cores.
_TASK_SIZE, _MOST_TASKS = 1 << 20, 16
# Below this many numbers a block, a product's call costs more than a copy that saves four of them.
_SHORT_BLOCK = 512


class Run(NamedTuple):
    """`repeats` consecutive blocks of `length` rows each, from row `start` and block `block`."""

    start: int
    block: int
    repeats: int
    length: int


@dataclass(frozen=True)
class Change:
    """New columns as a linear function of the old: x' = x·mix and y' = y·stretch + x·lift.

    Here x is a column of ones followed by the controls, and y holds the values.
    """

    mix: Array
    lift: Array
    stretch: Array
    weight_factor: float = 1.0


@dataclass(frozen=True)
class Products:
    """Weighted sums of products of x = (1, controls) and y = values.

    `xx` and `xy` may have a leading axis of blocks. `yy` is summed over the blocks, and holds
    only the squares when there are many values.
    """

    xx: Array
    xy: Array
    yy: Array

    def __add__(self, other: "Products") -> "Products":
        return Products(self.xx + other.xx, self.xy + other.xy, self.yy + other.yy)

    def total(self) -> "Products":
        if self.xx.ndim == 2:
            return self
        return Products(self.xx.sum(axis=0), self.xy.sum(axis=0), self.yy)

    def changed(self, change: Change) -> "Products":
        total, lift, stretch = self.total(), change.lift, change.stretch
        across = pair_products(lift, total.xy * stretch, like=self.yy)
        own = self.yy * stretch * (stretch if self.yy.ndim == 1 else stretch[:, None])
        yy = own + across + across.T + pair_products(lift, total.xx @ lift, like=self.yy)
        left = change.mix.T * change.weight_factor
        return Products(
            left @ self.xx @ change.mix,
            left @ (self.xy * stretch + self.xx @ lift),
            yy * change.weight_factor,
        )

    def add_into(self, other: "Products", blocks: Array) -> None:
        """Add each block to the block of `other` that `blocks` names."""
        if self.xx[0].size + self.xy[0].size < _SHORT_BLOCK:
            routes = np.equal.outer(np.arange(len(other.xx)), blocks).astype(float)
            for ours, theirs in ((self.xx, other.xx), (self.xy, other.xy)):
                theirs += (routes @ ours.reshape(len(ours), -1)).reshape(theirs.shape)
        else:
            for source, target in enumerate(blocks.tolist()):
                other.xx[target] += self.xx[source]
                other.xy[target] += self.xy[source]
        other.yy[...] += self.yy


def empty_products(blocks: int, controls: int, targets: int, all_pairs: bool) -> Products:
    return Products(
        np.zeros((blocks, controls + 1, controls + 1)),
        np.zeros((blocks, controls + 1, targets)),
        np.zeros((targets, targets) if all_pairs else targets),
    )


def runs_of(counts: Array) -> Iterator[Run]:
    """Consecutive blocks with these row counts, as runs of equal length."""
    start = block = 0
    for length, equal in groupby(counts.tolist()):
        repeats = len(list(equal))
        if length:
            yield Run(start, block, repeats, length)
        start, block = start + repeats * length, block + repeats


def block_products(
    rows: Rows, order: Array | None, counts: Array, basis: "Basis", all_pairs: bool
) -> Products:
    """The products of each block, where blocks take `counts` rows in turn from `order`."""
    sums = empty_products(len(counts), basis.width, rows.values.width, all_pairs)
    tiles = tiles_of(counts, rows.width)
    add = partial(_add_tiles, rows, order, basis, sums)
    if rows.n * rows.width < TILE_SIZE:
        sums.yy[...] = add(tiles)
    else:
        task_rows = max(_TASK_SIZE // rows.width, rows.n // _MOST_TASKS)
        sums.yy[...] = sum(map_over_cores(add, _tasks(tiles, task_rows)))
    sums.xx[:, 1:, 0] = sums.xx[:, 0, 1:]
    return sums


def tiles_of(counts: Array, width: int) -> list[Run]:
    """The blocks' rows in runs that fit in cache: several short blocks, or part of a long one."""
    tile_rows = max(TILE_SIZE // width, _LEAST_TILE_ROWS)
    return [tile for run in runs_of(counts) for tile in _tiles(run, tile_rows)]


def _tiles(run: Run, tile_rows: int) -> Iterator[Run]:
    if run.length <= tile_rows:
        step = tile_rows // run.length
        for done in range(0, run.repeats, step):
            repeats = min(step, run.repeats - done)
            yield Run(run.start + done * run.length, run.block + done, repeats, run.length)
        return
    step = -(-run.length // -(-run.length // tile_rows))
    for done in range(run.repeats):
        for offset in range(0, run.length, step):
            start = run.start + done * run.length + offset
            yield Run(start, run.block + done, 1, min(step, run.length - offset))


def _tasks(tiles: Sequence[Run], task_rows: int) -> list[list[Run]]:
    """Deal tiles to tasks so that no two tasks write to one block."""
    tasks = [[tiles[0]]]
    for tile in tiles[1:]:
        if tile.block != tasks[-1][-1].block and tile.start - tasks[-1][0].start >= task_rows:
            tasks.append([])
        tasks[-1].append(tile)
    return tasks


def _add_tiles(
    rows: Rows, order: Array | None, basis: "Basis", sums: Products, tiles: Sequence[Run]
) -> Array:
    """Add each tile's products to its blocks, and return the values' own products."""
    yy = np.zeros_like(sums.yy)
    ones = np.ones(max(tile.repeats * tile.length for tile in tiles))
    # NaN and overflow leave their mark on the sums, where the caller looks for them.
    with np.errstate(all="ignore"):
        for start, block, repeats, length in tiles:
            span = slice(start, start + repeats * length)
            root, x, y = basis.read(rows, span if order is None else order[span])
            yy += pair_products(y, y, like=yy)
            xx, xy = sums.xx[block : block + repeats], sums.xy[block : block + repeats]
            if length * rows.width < _SHORT_BLOCK:
                table = np.concatenate([ones[: len(x), None] if root is None else root, x, y], 1)
                table, width = table.reshape(repeats, length, -1), xx.shape[1]
                products = table[..., :width].mT @ table
                xx += products[..., :width]
                xy += products[..., width:]
                continue
            x, y = x.reshape(repeats, length, x.shape[1]), y.reshape(repeats, length, y.shape[1])
            lead = ones[None, :length, None] if root is None else root.reshape(repeats, length, 1)
            xx[:, :1, :1] += length if root is None else _crossed(lead, lead)
            xx[:, :1, 1:] += _crossed(lead, x)
            xx[:, 1:, 1:] += _crossed(x, x)
            xy[:, :1] += _crossed(lead, y)
            xy[:, 1:] += _crossed(x, y)
    return yy


def _crossed(left: Array, right: Array) -> Array:
    """``left.mT @ right``. For a small result `matmul` holds the GIL, and `dot` does not."""
    if len(right) == 1 and left.flags.forc and right.flags.forc:
        crossed: Array = np.dot(left[0].T, right[0])
        return crossed
    return left.mT @ right
