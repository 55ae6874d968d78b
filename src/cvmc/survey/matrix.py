"""Matrices with one row a respondent, in which a category costs one column of codes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from cvmc.core.arrays import Array, lazy
from cvmc.core.inputs.levels import Partition
from cvmc.core.threads import Result, map_over_cores

# Rows multiplied at a time, so that the weighted copy stays in cache.
_TILE = 4096
# A run with fewer products than this costs less to multiply out than a call to BLAS does.
_SHORT_RUN = 1000
# From this many rows, threads repay their start. A fixed number of tasks keeps the sums' order, and
# so their digits, the same on any machine.
_THREADED_ROWS, _TASKS = 100_000, 8


@dataclass(frozen=True)
class OneHot:
    """A column for each class. A row holds its value, or 1, in its own class's column."""

    classes: Partition
    values: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.classes.codes), self.classes.count

    def weighted(self, weights: Array) -> Array:
        """Each row's one entry, times its weight."""
        return weights if self.values is None else weights * self.values

    def __getitem__(self, rows: Array | slice) -> "OneHot":
        classes = Partition(self.classes.codes[rows], self.classes.count)
        return OneHot(classes, None if self.values is None else self.values[rows])

    def __matmul__(self, coefficients: Array) -> Array:
        return self.weighted(coefficients[self.classes.codes].T).T


Block: TypeAlias = "Array | OneHot"


@dataclass(frozen=True)
class Matrix:
    """A matrix held as dense and one-hot blocks of columns, side by side."""

    blocks: tuple[Block, ...]

    @lazy
    def spans(self) -> list[slice]:
        """The columns that each block takes up."""
        ends = [0, *accumulate(block.shape[1] for block in self.blocks)]
        return list(map(slice, ends, ends[1:]))

    @lazy
    def width(self) -> int:
        return int(self.spans[-1].stop)

    def __getitem__(self, rows: Array) -> "Matrix":
        return Matrix(
            tuple(b[rows] if isinstance(b, OneHot) else _take(b, rows) for b in self.blocks)
        )

    def sliced(self, rows: slice) -> "Matrix":
        """A view of consecutive rows."""
        return Matrix(tuple(block[rows] for block in self.blocks))

    def __matmul__(self, coefficients: Array) -> Array:
        first, *others = (block @ coefficients[at] for block, at in zip(self.blocks, self.spans))
        total: Array = sum(others, first)
        return total

    def sums(self, weights: Array) -> Array:
        """The weighted total of each column."""
        return np.concatenate(
            [
                b.classes.sums(b.weighted(weights)) if isinstance(b, OneHot) else weights @ b
                for b in self.blocks
            ]
        )

    def cross(self, other: "Matrix", weights: Array, starts: Array | None = None) -> Array:
        """``self.T @ diag(weights) @ other``; with `starts`, one for each run of rows."""
        product = np.empty((1 if starts is None else len(starts), self.width, other.width))
        for i, (left, rows) in enumerate(zip(self.blocks, self.spans)):
            for j, (right, columns) in enumerate(zip(other.blocks, other.spans)):
                if other is self and j < i:
                    product[:, rows, columns] = product[:, columns, rows].mT
                else:
                    product[:, rows, columns] = _cross(left, right, weights, starts)
        return product[0] if starts is None else product


def map_indexes(work: Callable[[int], Result], count: int, rows: int) -> list[Result]:
    """Apply `work` to each index below `count`, on several cores if there are many `rows`."""
    if rows < _THREADED_ROWS:
        return [work(index) for index in range(count)]
    return map_over_cores(work, range(count))


def class_sums(codes: Array, count: int, block: Block, weights: Array) -> Array:
    """The weighted total of each column within each of `count` classes."""
    if isinstance(block, OneHot):
        width = block.classes.count
        cells = codes * width + block.classes.codes
        return np.bincount(cells, block.weighted(weights), count * width).reshape(count, width)
    return np.array([np.bincount(codes, weights * column, count) for column in block.T]).T


def _take(block: Array, rows: Array) -> Array:
    """The chosen rows, gathered a column at a time."""
    taken = np.empty((block.shape[1], len(rows)))
    for column, out in zip(block.T, taken):
        column.take(rows, out=out, mode="clip")
    return taken.T


def _cross(left: Block, right: Block, weights: Array, starts: Array | None) -> Array:
    """The weighted products of two blocks: (runs, left columns, right columns)."""
    n = len(weights)
    if isinstance(left, OneHot):
        codes, width, count = left.classes.codes, left.classes.count, 1
        if starts is not None:
            count = len(starts)
            codes = codes + (np.arange(count) * width).repeat(np.diff(starts, append=n))
        sums = class_sums(codes, count * width, right, left.weighted(weights))
        return sums.reshape(count, width, -1)
    if isinstance(right, OneHot):
        return _cross(right, left, weights, starts).mT
    if starts is not None and left.size * right.shape[1] < _SHORT_RUN * len(starts):
        return np.add.reduceat((left * weights[:, None])[:, :, None] * right[:, None, :], starts)
    if left.shape[1] > right.shape[1]:
        return _cross(right, left, weights, starts).mT
    bounds = list(pairwise([*(range(0, n, _TILE) if starts is None else starts.tolist()), n]))

    is_threaded = n >= _THREADED_ROWS and left.shape[1] > 1
    # dot copies its operands, but unlike matmul it releases the GIL however small the result is.
    times = np.dot if is_threaded else np.matmul

    def multiply(spans: list[tuple[int, int]]) -> list[Array]:
        products = (times(left[a:b].T * weights[a:b], right[a:b]) for a, b in spans)
        return [np.asarray(sum(products))] if starts is None else list(products)

    if not is_threaded:
        return np.array(multiply(bounds))
    step = -(-len(bounds) // _TASKS)
    tasks = [bounds[first : first + step] for first in range(0, len(bounds), step)]
    parts = np.concatenate(map_over_cores(multiply, tasks))
    return parts.sum(axis=0, keepdims=True) if starts is None else parts
