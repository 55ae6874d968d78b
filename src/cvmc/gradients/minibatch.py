"""A control for the noise of minibatches: the batch's own gradient at a fixed point, the anchor.

The mean of that gradient over all batches comes from one pass through the data, so the difference
has mean zero. Near the anchor it is nearly all of the batch's noise (Johnson and Zhang, 2013).

The mean is right only while the function is the one that the pass saw, and only if it is a sum over
the rows. Each step therefore repeats one chunk of the pass, and each pass tests the sum. The
control is also dropped once it adds more noise than it removes. None of these choices depends on
the batch that it applies to. After a failure the wait for the next pass doubles, so a control that
never helps soon costs nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from cvmc.backends import Backend, Tensor
from cvmc.gradients.arrays import row_numbers, tiny, widened, zeros

# The arrays in which the control is linear: latent values, and a model's own parameters.
Point: TypeAlias = list[Tensor]

# With fewer batches than this in the data, their noise is too small to repay the control's cost.
FEWEST_BATCHES = 4
# The pass keeps the values of this many chunks, spread over the data. The stride is near the
# golden section of their number, so that successive steps test distant chunks.
_PROBES, _PROBE_STRIDE = 256, 157
# Two evaluations of one chunk may differ by this many units in the last place.
_ROUNDINGS = 64
# The shortest wait between passes, in steps. It also grows to this fraction of the steps so far.
_LEAST_WAIT, _WAIT_FRACTION = 16, 8
# The control's benefit is measured once in this many steps.
_REVIEW_PERIOD = 12
# A new anchor starts with this benefit, which one review overturns only if it shows gross harm.
_FIRST_BENEFIT = 0.45
# The anchor lies this share of the way from the centre to a draw. At a centre of exactly zero, a
# regression's value would not depend on its predictors, and a change in them would go unseen.
_TOWARDS_DRAW = 0.25


class Anchor(NamedTuple):
    """What the control carries from step to step. Its size does not depend on the data's.

    Attributes
    ----------
    point, mean_slopes : lists of arrays
        The anchor, and the gradient there for all the data.
    mean_value, probes : arrays
        The value there for all the data, and for some of the chunks.
    benefit : number
        A running comparison of the noise with and without the control, from −1 to 1. The control
        is in use while this is positive.
    calls, last_pass, wait : integers
        The steps so far, the step of the last pass, and the steps from that to the next.
    size, length : integers
        The rows in the data, and in a batch, at that pass.
    """

    point: Point
    mean_slopes: Point
    mean_value: Tensor
    probes: Tensor
    benefit: Tensor
    calls: Tensor
    last_pass: Tensor
    wait: Tensor
    size: Tensor
    length: Tensor

    def fits(self, point: Sequence[Tensor]) -> bool:
        """Whether it was made for arrays of these shapes and dtypes."""
        return [(x.shape, x.dtype) for x in self.point] == [(x.shape, x.dtype) for x in point]


class Control(NamedTuple):
    """How far this batch's value and slopes at the anchor lie from their means."""

    value: Tensor
    slopes: Point


class _Evaluations(NamedTuple):
    """The evaluations still `left`, the last one's values, and the last three's slopes."""

    left: Tensor
    values: Tensor
    slopes: list[Point]


def first_anchor(backend: Backend, like: Sequence[Tensor]) -> Anchor:
    """The state before any pass, for points shaped as `like`."""
    xp = backend.xp
    point, number = [xp.zeros_like(x) for x in like], zeros(xp, (), widened(xp, like[0]))
    counters = (backend.counter() for _ in range(5))
    return Anchor(point, point, number, zeros(xp, (_PROBES,), number), number, *counters)


@dataclass(frozen=True)
class Minibatch:
    """One step's batch.

    Attributes
    ----------
    function : callable
        Maps a point and the numbers of some rows to their estimate of the sum over all the rows.
    size : int
        The rows in the data.
    rows : integer array
        The rows in this batch. Every row of the data must be equally likely to be among them.
    """

    backend: Backend
    function: Callable[[Point, Tensor], Tensor]
    size: int
    rows: Tensor

    @property
    def chunks(self) -> int:
        """How many batches it takes to cover the data."""
        return math.ceil(self.size / len(self.rows))

    def control(self, anchor: Anchor, centre: Point, draw: Point) -> tuple[Control, Anchor]:
        """This step's control and the next state, given the centre of the draws and one of them."""
        backend, xp, stop = self.backend, self.backend.xp, self.backend.stop_gradient
        centre, draw = [stop(x) for x in centre], [stop(x) for x in draw]
        # A pass costs about as much as a third as many steps as it has chunks.
        shortest = max(self.chunks // 2, _LEAST_WAIT)

        def moved() -> Anchor:
            point = [x + _TOWARDS_DRAW * (z - x) for x, z in zip(centre, draw)]
            usual = xp.clip(anchor.calls // _WAIT_FRACTION, min=shortest)
            wait = xp.where(anchor.benefit > 0, usual, xp.maximum(usual, 2 * anchor.wait))
            return self._full_pass(anchor, point)._replace(last_pass=anchor.calls, wait=wait)

        # A loader's last batch may be short. It gets no control, and puts off a pass by one step.
        late = anchor.calls - anchor.last_pass - xp.clip(anchor.wait, min=shortest)
        new = backend.cond(
            (late > 0) | ((late == 0) & self._matches(anchor)), moved, lambda: anchor
        )
        nothing = Control(xp.zeros_like(new.mean_value), [xp.zeros_like(x) for x in new.point])
        control, benefit = backend.cond(
            (new.benefit > 0) & self._matches(new),
            lambda: self._deviation(new, draw),
            lambda: (nothing, new.benefit),
        )
        return control, new._replace(benefit=benefit, calls=new.calls + 1)

    def _matches(self, anchor: Anchor) -> Tensor:
        """Whether the last pass had as many rows, in the data and in a batch."""
        return (anchor.size == self.size) & (anchor.length == len(self.rows))

    def _chunk(self, numbers: Tensor) -> Tensor:
        """The rows of each numbered chunk. All are as long as a batch, which programs may assume.

        The first row fills the last chunk. Three more follow: the first row repeated, which takes
        the filling out again; the last row repeated; and half of each, which tests the sum.
        """
        xp, length = self.backend.xp, len(self.rows)
        places, numbers = row_numbers(xp, length, self.rows), numbers[:, None]
        rows = numbers * length + places
        is_last = (numbers == self.chunks + 1) | ((numbers > self.chunks) & (places < length // 2))
        return xp.where(is_last, self.size - 1, xp.where(rows < self.size, rows, 0))

    def _full_pass(self, anchor: Anchor, point: Point) -> Anchor:
        """The state with its anchor at `point`, in use if the function is a sum over the rows."""
        xp, length, chunks = self.backend.xp, len(self.rows), self.chunks
        numbers = row_numbers(xp, chunks + 3, self.rows)
        filling = (chunks * length - self.size) / length
        is_real, is_filling = (
            xp.astype(x, anchor.mean_value.dtype) for x in (numbers < chunks, numbers == chunks)
        )
        weights = (is_real - filling * is_filling) * length / self.size
        values, slopes = self.backend.summed_gradient(
            self.function, point, self._chunk, numbers, weights
        )
        values, share = xp.astype(values, weights.dtype), length // 2 / length
        first, last, mixed = xp.unstack(values[chunks:])
        is_sum = self._agree(mixed, (1 - share) * first + share * last, abs(first) + abs(last))
        mean = xp.sum(weights * values)
        is_finite = xp.isfinite(sum((xp.sum(x) for x in slopes), mean))
        return anchor._replace(
            point=point,
            mean_slopes=slopes,
            mean_value=mean,
            probes=values[row_numbers(xp, _PROBES, self.rows) * chunks // _PROBES],
            benefit=_FIRST_BENEFIT * xp.astype(is_sum & is_finite, mean.dtype),
            size=xp.full_like(anchor.size, self.size),
            length=xp.full_like(anchor.length, length),
        )

    def _deviation(self, anchor: Anchor, draw: Point) -> tuple[Control, Tensor]:
        """The control, which is zero if the function has changed, and the benefit afterwards."""
        backend, xp = self.backend, self.backend.xp
        pair = row_numbers(xp, 2, self.rows)
        slot = anchor.calls % _PROBES * _PROBE_STRIDE % _PROBES
        probe = self._chunk(pair[:1] + slot * self.chunks // _PROBES)[0]
        batches = xp.stack([probe, xp.astype(self.rows, probe.dtype)])

        only_batch = xp.astype(pair, anchor.mean_value.dtype)

        def evaluate(carry: _Evaluations) -> _Evaluations:
            point = [xp.where(carry.left == 3, z, x) for x, z in zip(anchor.point, draw)]
            weights = xp.where(carry.left == 1, only_batch, 2 * only_batch - 1)
            values, slopes = backend.summed_gradient(
                self.function, point, lambda chosen: batches[chosen], pair, weights
            )
            values = xp.astype(values, weights.dtype)
            return _Evaluations(carry.left - 1, values, [*carry.slopes[1:], slopes])

        # A review first takes the batch's gradient less the probe's, which is pure noise, at the
        # draw and at the anchor. One loop for all three evaluations is compiled only once.
        is_review = (anchor.calls - anchor.last_pass) % _REVIEW_PERIOD == _REVIEW_PERIOD - 1
        count = 1 + 2 * xp.astype(is_review, anchor.calls.dtype)
        start = _Evaluations(count, only_batch, [anchor.point] * 3)
        _, values, (noise, predicted, slopes) = backend.repeat(count, evaluate, start)
        holds = self._agree(values[0], anchor.probes[slot], abs(anchor.mean_value) + abs(values[0]))
        benefit = backend.cond(
            is_review,
            lambda: self._reviewed(anchor.benefit, noise, predicted),
            lambda: anchor.benefit,
        )
        slopes = [x - mean for x, mean in zip(slopes, anchor.mean_slopes)]
        value = xp.where(holds, values[1] - anchor.mean_value, 0.0)
        control = Control(value, [xp.where(holds, x, 0.0) for x in slopes])
        return control, xp.where(holds, benefit, 0.0)

    def _reviewed(self, benefit: Tensor, noise: Point, control: Point) -> Tensor:
        """The benefit, moved a third of the way to what one batch's noise shows."""
        xp, sizes, vote = self.backend.xp, [math.prod(x.shape) for x in noise], 0.0
        # Each array has its own unit, so it votes with the number of its entries.
        for size, plain, part in zip(sizes, noise, control):
            before, after = (xp.sum(widened(xp, x) ** 2) for x in (plain, plain - part))
            vote += (before - after) / (before + after + tiny(xp, before)) * (size / sum(sizes))
        return xp.astype((2 * benefit + vote) / 3, benefit.dtype)

    def _agree(self, value: Tensor, expected: Tensor, magnitude: Tensor) -> Tensor:
        """Whether two values are equal, up to the rounding of sums of this magnitude."""
        precision = float(self.backend.xp.finfo(value.dtype).eps)
        return abs(value - expected) <= _ROUNDINGS * precision * magnitude


def subtracted(backend: Backend, value: Tensor, control: Control, point: Point) -> Tensor:
    """The estimate `value` of the function at `point`, less the control in value and gradient."""
    pairs = [(x, -slopes) for x, slopes in zip(point, control.slopes)]
    return backend.with_gradients(value - backend.xp.astype(control.value, value.dtype), pairs)
