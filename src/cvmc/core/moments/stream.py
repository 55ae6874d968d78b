"""Rows as they arrive: a short queue, and the summaries that the queue is folded into."""

import math
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from cvmc.core.arrays import TINY, Array, column_norms
from cvmc.core.errors import InputError
from cvmc.core.inputs.rows import Rows, join_rows
from cvmc.core.inputs.weights import is_self_normalised
from cvmc.core.moments.batches import Batches
from cvmc.core.moments.geometry import describe
from cvmc.core.moments.layout import Consecutive, Dealt
from cvmc.core.moments.products import TILE_SIZE
from cvmc.core.moments.sample import RowSample, sample_of
from cvmc.core.moments.shape import Shape, shape_of
from cvmc.core.moments.summary import keeps_all_pairs, rows_worth_keeping
from cvmc.core.moments.tally import Tally, tally_rows
from cvmc.core.threads import serial_blas

Part = TypeVar("Part", Shape, Batches)

# Fewer numbers than this cost less to copy than a pass costs to start.
_QUEUE_SIZE = 1 << 14


@dataclass(frozen=True)
class WeightSums:
    """Σw and √Σw², which stay in range for weights of any size."""

    total: float
    norm: float

    @classmethod
    def of(cls, rows: Rows) -> "WeightSums":
        if rows.weights is None:
            return cls(rows.n, rows.n**0.5)
        tiles = [rows.weights[start : start + TILE_SIZE] for start in range(0, rows.n, TILE_SIZE)]
        norms = np.array([column_norms(tile) for tile in tiles])
        return cls(float(rows.weights.sum()), float(column_norms(norms)))

    def __add__(self, other: "WeightSums") -> "WeightSums":
        return WeightSums(self.total + other.total, float(np.hypot(self.norm, other.norm)))

    @property
    def effective_rows(self) -> float:
        return round((self.total / max(self.norm, TINY)) ** 2, 4)


@dataclass(frozen=True)
class Recipe:
    """What to keep of each row. `means` is None if the declared means will not be tested."""

    layout: Consecutive | Dealt
    means: Array | None
    keeps_batches: bool


@dataclass(frozen=True)
class Folded:
    """Summaries of rows that are no longer held."""

    tally: Tally
    weights: WeightSums
    sample: RowSample
    shape: Shape | None
    batches: Batches | None
    log_scale: float = 0.0

    def on_scale(self, log_scale: float) -> "Folded":
        """The same sums, with weights in multiples of a scale that is no smaller."""
        if log_scale == self.log_scale:
            return self
        factor = math.exp(max(self.log_scale - log_scale, -300))
        tally, sample, shape, batches = self.tally, self.sample, self.shape, self.batches
        sums = tally.products
        sums = replace(sums, xx=sums.xx * factor, xy=sums.xy * factor, yy=sums.yy * factor)
        geometry = describe(sums.total(), tally.geometry.basis, tally.precision)
        return Folded(
            replace(tally, products=sums, geometry=geometry),
            WeightSums(self.weights.total * factor, self.weights.norm * factor),
            replace(sample, weights=None if sample.weights is None else sample.weights * factor),
            shape and replace(shape, unit=shape.unit * factor),
            batches
            and replace(batches, weights=batches.weights * factor, sums=batches.sums * factor),
            log_scale,
        )

    def __add__(self, other: "Folded") -> "Folded":
        if self.log_scale != other.log_scale:
            log_scale = max(self.log_scale, other.log_scale)
            return self.on_scale(log_scale) + other.on_scale(log_scale)
        return Folded(
            self.tally + other.tally,
            self.weights + other.weights,
            self.sample + other.sample,
            _sum(self.shape, other.shape),
            _sum(self.batches, other.batches),
            self.log_scale,
        )


@dataclass(frozen=True)
class Stream:
    """`folded` rows followed by `queue`, which waits until it is worth a pass.

    `precision` is the coarsest that each column has arrived in.
    """

    recipe: Recipe
    precision: Array
    n: int = 0
    folded: Folded | None = None
    queue: Rows | None = None
    normalised_chunks: int = 0

    def __post_init__(self) -> None:
        if self.normalised_chunks > 1:
            raise InputError(
                "The weights of each batch were divided by that batch's own maximum, sum or mean, "
                "so the batches are on different scales and the estimate would be wrong. Pass the "
                "logarithms as log_weights, with nothing subtracted; they cannot overflow."
            )

    def extended(self, rows: Rows, precision: Array) -> "Stream":
        """This stream with more rows. It keeps no reference to the caller's arrays."""
        count = rows.weights is not None and is_self_normalised(rows.weights, rows.log_scale)
        return self._extended(rows, precision, self.normalised_chunks + count)

    def _extended(self, rows: Rows, precision: Array, normalised_chunks: int) -> "Stream":
        precision = np.maximum(self.precision, precision)
        grown = replace(self, precision=precision, normalised_chunks=normalised_chunks)
        queued = [] if self.queue is None else [self.queue]
        most = max(rows_worth_keeping(rows.controls.width), _QUEUE_SIZE // rows.width)
        if rows.n >= most or rows.n * rows.values.width > 8 * TILE_SIZE:
            return replace(grown.drained()._with_folded(rows), n=self.n + rows.n)
        rows.require_finite(self.n)
        queue = join_rows([*queued, rows])
        grown = replace(grown, n=self.n + rows.n, queue=queue)
        return grown.drained() if queue.n >= most else grown

    def drained(self) -> "Stream":
        return self if self.queue is None else replace(self._with_folded(self.queue), queue=None)

    def __add__(self, other: "Stream") -> "Stream":
        joined, count = self, self.normalised_chunks + other.normalised_chunks
        if other.folded is not None:
            joined = self.drained()
            folded = other.folded if joined.folded is None else joined.folded + other.folded
            precision = np.maximum(self.precision, other.precision)
            joined = Stream(self.recipe, precision, folded.tally.layout.rows, folded, None, count)
        return (
            joined if other.queue is None else joined._extended(other.queue, other.precision, count)
        )

    @serial_blas()  # once woken, its threads spin on the cores that make the next rows
    def _with_folded(self, rows: Rows) -> "Stream":
        old, recipe = self.folded, self.recipe
        if old is not None:
            old = old.on_scale(max(old.log_scale, rows.log_scale))
            rows = rows.on_scale(old.log_scale)
        earlier = recipe.layout if old is None else old.tally
        tally = tally_rows(earlier, rows, self.precision, keeps_all_pairs(rows.values.width))
        weights, sample = WeightSums.of(rows), sample_of(rows)
        shape = batches = None
        if recipe.means is not None:
            shape = shape_of(rows, recipe.means, earlier=old.shape if old else None)
        if recipe.keeps_batches:
            batches = old.batches if old and old.batches else Batches.starting_at(rows)
            batches = batches.extended(rows)
        if old is not None:
            weights, sample = old.weights + weights, old.sample + sample
        return replace(self, folded=Folded(tally, weights, sample, shape, batches, rows.log_scale))


def _sum(first: Part | None, second: Part | None) -> Part | None:
    return None if first is None or second is None else first + second
