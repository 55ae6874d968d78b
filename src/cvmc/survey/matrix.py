"""Matrices with one row a respondent, in which a category costs one column of codes."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from cvmc.core.arrays import Array
from cvmc.survey.levels import Partition

# Rows multiplied at a time, so that the weighted copy stays in cache.
_TILE = 4096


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

    def __getitem__(self, rows: Array) -> "OneHot":
        classes = Partition(self.classes.codes[rows], self.classes.count)
        return OneHot(classes, None if self.values is None else self.values[rows])

    def __matmul__(self, coefficients: Array) -> Array:
        return self.weighted(coefficients[self.classes.codes].T).T


Block: TypeAlias = "Array | OneHot"


@dataclass(frozen=True)
class Matrix:
    """Blocks side by side."""

    blocks: tuple[Block, ...]

    @cached_property
    def spans(self) -> list[slice]:
        ends = np.cumsum([0, *(block.shape[1] for block in self.blocks)]).tolist()
        return list(map(slice, ends, ends[1:]))

    @property
    def width(self) -> int:
        return int(self.spans[-1].stop)

    def __getitem__(self, rows: Array) -> "Matrix":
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

    def cross(self, other: "Matrix", weights: Array, groups: Partition | None = None) -> Array:
        """``self.T @ diag(weights) @ other``; with `groups`, one such matrix for each group."""
        product = np.empty((1 if groups is None else groups.count, self.width, other.width))
        for i, (left, rows) in enumerate(zip(self.blocks, self.spans)):
            for j, (right, columns) in enumerate(zip(other.blocks, other.spans)):
                if other is self and j < i:
                    product[:, rows, columns] = product[:, columns, rows].mT
                else:
                    product[:, rows, columns] = _cross(left, right, weights, groups)
        return product[0] if groups is None else product


def class_sums(codes: Array, count: int, block: Block, weights: Array) -> Array:
    """The weighted total of each column within each of `count` classes."""
    if isinstance(block, OneHot):
        width = block.classes.count
        cells = codes * width + block.classes.codes
        return np.bincount(cells, block.weighted(weights), count * width).reshape(count, width)
    return np.array([np.bincount(codes, weights * column, count) for column in block.T]).T


def _cross(left: Block, right: Block, weights: Array, groups: Partition | None) -> Array:
    if isinstance(left, OneHot):
        codes, width, count = left.classes.codes, left.classes.count, 1
        if groups is not None:
            codes, count = groups.codes * width + codes, groups.count
        sums = class_sums(codes, count * width, right, left.weighted(weights))
        return sums.reshape(count, width, -1)
    if isinstance(right, OneHot):
        return _cross(right, left, weights, groups).mT
    if groups is not None:
        return np.array([_dense_cross(left, right, weights, rows) for rows in groups.members])
    tiles = (slice(start, start + _TILE) for start in range(0, len(weights), _TILE))
    return np.array([sum(_dense_cross(left, right, weights, rows) for rows in tiles)])


def _dense_cross(left: Array, right: Array, weights: Array, rows: slice | Array) -> Array:
    part = left[rows]
    product: Array = part.T @ ((part if right is left else right[rows]) * weights[rows, None])
    return product
