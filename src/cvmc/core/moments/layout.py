"""Which jackknife block each row belongs to. No layout depends on how the rows were chunked."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.inputs.labels import scramble
from cvmc.core.inputs.rows import Rows

BLOCKS = 64
# Up to this many groups each have a block of their own; more are dealt to `BLOCKS` blocks.
_OWN_BLOCKS = 128
# Groups are counted exactly up to here, and then to 0.4% from the smallest keys.
_COUNTED_KEYS = 1 << 16


class Placement(NamedTuple):
    """Blocks take `counts` new rows in turn from `order`, or in their own order if it is None."""

    order: Array | None
    counts: Array


@dataclass(frozen=True)
class Consecutive:
    """Runs of consecutive rows, whose length doubles whenever `capacity` blocks are full."""

    rows: int = 0
    capacity: int = BLOCKS

    @property
    def length(self) -> int:
        return 1 << max(-(-self.rows // self.capacity) - 1, 0).bit_length()

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.length)

    def extended(self, rows: Rows) -> tuple[Self, Placement]:
        grown = replace(self, rows=self.rows + rows.n)
        edges = np.arange(grown.blocks + 1) * grown.length
        edges = np.minimum(np.maximum(edges, self.rows), grown.rows)
        return grown, Placement(None, edges[1:] - edges[:-1])

    def joined(self, other: Self) -> Self:
        return replace(self, rows=self.rows + other.rows)

    def blocks_in(self, larger: Self, *, is_last: bool) -> Array:
        """Where each block goes in a layout that begins, or ends, with these rows."""
        edges = np.minimum(np.arange(self.blocks + 1) * self.length, self.rows)
        middles = (edges[:-1] + edges[1:] - 1) // 2 + (larger.rows - self.rows if is_last else 0)
        targets: Array = middles // larger.length
        return targets


@dataclass(frozen=True)
class Dealt:
    """Whole groups, or single rows if there are no labels, dealt to blocks by a hash.

    A label then finds its block in any chunk and on any machine, with no table of labels.
    `ascending` counts the groups for as long as their labels have never decreased.
    `most_keys` is how many hashes are kept, to count the groups otherwise.
    """

    rows: int = 0
    smallest_keys: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    ascending: int | None = 0
    first_label: int = 0
    last_label: int = 0
    most_keys: int = _OWN_BLOCKS + 1

    @property
    def blocks(self) -> int:
        return len(self.smallest_keys) if len(self.smallest_keys) <= _OWN_BLOCKS else BLOCKS

    @property
    def groups(self) -> int:
        if self.ascending is not None or len(self.smallest_keys) < self.most_keys:
            return self.ascending or len(self.smallest_keys)
        return min(round((self.most_keys - 1) * 2.0**64 / int(self.smallest_keys[-1])), self.rows)

    def extended(self, rows: Rows) -> tuple[Self, Placement]:
        labels = np.arange(self.rows, self.rows + rows.n) if rows.labels is None else rows.labels
        candidates = keys = scramble(labels)
        if len(self.smallest_keys) == self.most_keys:
            candidates = keys[keys < self.smallest_keys[-1]]
        new = replace(
            self,
            rows=rows.n,
            smallest_keys=distinct(candidates)[: self.most_keys],
            ascending=_count_ascending(labels),
            first_label=int(labels[0]),
            last_label=int(labels[-1]),
        )
        grown = self.joined(new)
        blocks = grown._blocks_of(keys).astype(np.uint8)
        counts = np.bincount(blocks, minlength=grown.blocks)
        return grown, Placement(np.argsort(blocks, kind="stable"), counts)

    def joined(self, other: Self) -> Self:
        if not self.rows:
            return other
        ascending = None
        if self.ascending and other.ascending and other.first_label >= self.last_label:
            ascending = self.ascending + other.ascending - (other.first_label == self.last_label)
        keys = distinct(np.concatenate([self.smallest_keys, other.smallest_keys]))
        return replace(
            self,
            rows=self.rows + other.rows,
            smallest_keys=keys[: self.most_keys],
            ascending=ascending,
            last_label=other.last_label,
        )

    def blocks_in(self, larger: Self, *, is_last: bool) -> Array:
        """Where each block goes in a layout that includes these groups."""
        if len(self.smallest_keys) > _OWN_BLOCKS:
            return np.arange(BLOCKS)
        return larger._blocks_of(self.smallest_keys)

    def _blocks_of(self, keys: Array) -> Array:
        if len(self.smallest_keys) > _OWN_BLOCKS:
            return (keys & np.uint64(BLOCKS - 1)).view(np.int64)
        return np.searchsorted(self.smallest_keys, keys)


def layout_for(row_order: str, has_groups: bool) -> Consecutive | Dealt:
    if has_groups:
        return Dealt(most_keys=_COUNTED_KEYS)
    return Consecutive() if row_order == "serial" else Dealt()


def distinct(keys: Array) -> Array:
    """The sorted, distinct keys; for integers, several times quicker than `np.unique`."""
    ordered = np.sort(keys)
    is_new = np.ones(len(ordered), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]
    return ordered[is_new]


def count_groups(labels: Array) -> int:
    """The exact number of distinct labels."""
    return _count_ascending(labels) or len(distinct(labels))


def _count_ascending(labels: Array) -> int | None:
    if (labels[1:] < labels[:-1]).any():
        return None
    return 1 + int(np.count_nonzero(labels[1:] != labels[:-1]))
