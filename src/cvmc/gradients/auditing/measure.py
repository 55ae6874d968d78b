"""Running one estimator many times, and comparing two estimators' means."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from cvmc.backends import backend_of
from cvmc.core.arrays import TINY, Array
from cvmc.core.uncertainty import error_of_mean
from cvmc.gradients.auditing.frozen import Gradient
from cvmc.gradients.problem import State

# Rounding errors in a gradient's many sums can add up to this many units of the last place.
_SUM_ROUNDINGS = 32
# Coordinates are tested this many at a time, to bound the temporary arrays.
_SLAB = 1 << 13


@dataclass(frozen=True)
class Spread:
    """Each coordinate's running mean and sum of squared deviations, by Welford's recurrence.

    The core's block sums hold every product of two columns, which a million coordinates forbid.
    """

    count: int = 0
    mean: Array = field(default_factory=lambda: np.zeros(()))
    squares: Array = field(default_factory=lambda: np.zeros(()))

    def with_row(self, row: Array) -> "Spread":
        offset, count = row - self.mean, self.count + 1
        return Spread(count, self.mean + offset / count, self.squares + offset**2 * (1 - 1 / count))

    @property
    def variance(self) -> Array:
        return self.squares / (self.count - 1)


class Stream:
    """One method's gradients. The first call, which compiles it, is timed apart."""

    def __init__(
        self, gradient: Gradient, state: State, numbers: Iterator[int], args: tuple[object, ...]
    ) -> None:
        self._gradient, self._state, self._numbers = gradient, state, numbers
        began = time.perf_counter()
        first, _ = gradient(next(numbers), state, args)
        backend = backend_of(first)
        assert backend is not None
        self._to_numpy, self.precision = backend.to_numpy, float(backend.xp.finfo(first.dtype).eps)
        self._to_numpy(first)
        self.first_seconds = time.perf_counter() - began
        self.seconds: list[float] = []

    def take(self, args: tuple[object, ...], *, learn: bool = False) -> Array:
        began = time.perf_counter()
        gradient, state = self._gradient(next(self._numbers), self._state, args)
        numbers = self._to_numpy(gradient)
        self.seconds.append(time.perf_counter() - began)
        # A frozen state still counts its calls, so that the time includes the usual learning.
        self._state = state if learn or not state else self._state | {"calls": state["calls"]}
        return numbers.astype(float)

    def block(self, args: tuple[object, ...], size: int) -> tuple[Array, Array]:
        """The mean and the variance of each coordinate."""
        spread = Spread()
        for _ in range(size):
            spread = spread.with_row(self.take(args))
        return spread.mean, spread.variance


@dataclass(frozen=True)
class Measurement:
    """Independent blocks' (blocks, coordinates) means and (blocks, groups) summed variances."""

    means: Array
    variances: Array
    seconds: float


@dataclass(frozen=True)
class Comparison:
    """Two means within one group; `cvmc.gradients.Audit` describes each field."""

    agrees: bool
    bias: float
    detectable_bias: float
    detectable_share: float


def measure(
    stream: Stream, batches: Sequence[tuple[object, ...]], size: int, groups: Sequence[slice]
) -> Measurement:
    """One block of `size` gradients for each of `batches`."""
    means, variances = [], []
    for args in batches:
        mean, variance = stream.block(args, size)
        means.append(mean)
        variances.append([variance[group].sum() for group in groups])
    times = np.reshape(stream.seconds[-len(batches) * size :], (len(batches), size))
    return Measurement(np.array(means), np.array(variances), float(np.median(times.mean(axis=1))))


def compare(
    ours: Array, theirs: Array, direction: Array, rounding: float, false_alarm: float
) -> Comparison:
    """Test each coordinate of the blocks' differences, and their component along `direction`.

    A bias that is spread thinly, such as a shrinkage of the whole gradient, shows only there.
    """
    differences, size = ours - theirs, ours.shape[1]
    direction = direction / max(float(np.linalg.norm(direction)), TINY)
    slabs = [differences[:, start : start + _SLAB] for start in range(0, size, _SLAB)]
    offsets, margins, errors = [], [], []
    for slab, tests in [*((slab, size) for slab in slabs), (differences @ direction[:, None], 1)]:
        offsets.append(slab.mean(axis=0))
        error = error_of_mean(slab, offsets[-1])
        margins.append(np.where(offsets[-1] > 0, *error.margins(1 - false_alarm / (2 * tests))))
        errors.append(error.standard_error)
    offset = np.concatenate(offsets)
    # A coordinate whose rare events never came looks exact, so each is allowed the typical error.
    allowance = np.sqrt(np.mean(np.concatenate(errors[:-1]) ** 2)) + _SUM_ROUNDINGS * rounding
    margin = np.concatenate(margins) + allowance
    margin[-1] += _SUM_ROUNDINGS * rounding * np.abs(direction).sum()
    worst = np.argmax(np.abs(offset) / np.maximum(margin, TINY))
    length = max(abs(float(theirs.mean(axis=0) @ direction)), TINY)
    return Comparison(
        agrees=bool(np.all(np.abs(offset) <= margin)),
        bias=float(abs(offset[worst])),
        detectable_bias=float(margin[:-1].max()),
        detectable_share=float(margin[-1]) / length if margin[-1] < length else np.nan,
    )
