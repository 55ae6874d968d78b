"""The loop over replicated point sets: fill, look, and grow until the run can stop."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import TINY, Array, column_norms
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import Options
from cvmc.core.result import Estimate
from cvmc.points.sobol import MOST_LEVELS
from cvmc.simulation.expectation.assessment import Means, assess
from cvmc.simulation.expectation.rules import Sobol
from cvmc.simulation.expectation.tally import Design, Tally, fill
from cvmc.simulation.stopping import Stopping, is_shaky

REPLICATES = 32
FIRST_DRAWS = 1024
# An exact fit is not believed sooner, as in `cvmc.simulate`.
LEAST_EXACT_DRAWS = 1 << 15
_MOST_REPLICATES = 256
# Up to this shortfall in variance, adding replicates costs less than doubling their size.
_NEAR = 1.5
_MARGIN = 1.15
# A look costs about this many operations.
_LOOK_COST = 3e5
_TIME_SHARE = 0.9


class Look(NamedTuple):
    """A run so far, with the draws that it is expected to take in all."""

    tally: Tally
    result: Estimate
    forecast: float
    is_last: bool


@dataclass
class Growth:
    """`began` is the `time.perf_counter` reading from which a time budget counts.

    `on_task(design, tally, draws, forecast)` sees each new state.
    """

    stopping: Stopping
    options: Options
    replicates: int | None
    executor: Executor | None
    began: float
    on_task: Callable[[Design, Tally, float, float | None], None]
    draws_per_second: float

    def looks(self, design: Design, tally: Tally | None = None) -> Iterator[Look]:
        stopping, forecast = self.stopping, self.stopping.n
        tally = tally or self._first_tally(design)
        while True:
            if tally.is_pending.any():
                tally = self._filled(design, tally, forecast)
            result = assess(design, tally, self.options)
            shortfall, most = self._shortfall(result), self.most_draws(result.n)
            is_sure = not is_shaky(result).any()
            noise = stopping.noise_finding(result) if stopping.has_tolerance else None
            if noise is not None and noise.doubt:
                result = replace(result, converged=False, findings=(*result.findings, noise))
                break
            if shortfall <= 1 and is_sure:
                result = stopping.concluded(result, True, "")
                break
            shape = self._next_shape(design, tally, shortfall, is_sure, most / design.unit)
            if shape == (tally.replicates, tally.size):
                result = stopping.concluded(result, False, self._limit(most, result.n))
                break
            rate = decay_rate(design, Means.of(design, tally).values)
            forecast = int(min(result.n * max(shortfall, 1) ** (1 / rate), most))
            yield Look(tally, result, forecast, False)
            tally = tally.grown(*shape)
        yield Look(tally, result, result.n, True)

    def most_draws(self, done: int = 0) -> float:
        if self.stopping.seconds is None:
            return self.stopping.most_draws
        left = self.stopping.seconds - (time.perf_counter() - self.began)
        return min(self.stopping.most_draws, done + _TIME_SHARE * left * self.draws_per_second)

    def _first_tally(self, design: Design) -> Tally:
        stopping, unit = self.stopping, design.unit
        if stopping.most_draws < 2 * unit:
            raise InputError(
                f"{stopping.most_draws} draws are too few for an error: {design.rule.name} points "
                f"come {unit} at a time. Allow at least {2 * unit}."
            )
        regressed = len(design.integrand.declared.names) * (self.options.coefficients is None)
        count = self.replicates or min(max(REPLICATES, 4 * regressed), _MOST_REPLICATES)
        draws = self.most_draws()
        if stopping.n is None or stopping.seconds is not None:
            cheap = min(FIRST_DRAWS, 10 * _LOOK_COST / design.cost)
            draws = min(draws, max(cheap, stopping.min_n, count * unit))
        units = max(int(draws) // unit, 2)
        size = 1 << min(max(units // count, 1).bit_length() - 1, MOST_LEVELS)
        return Tally.empty(min(self.replicates or units, units // size), size, design.width)

    def _filled(self, design: Design, tally: Tally, forecast: int | None) -> Tally:
        began, draws = time.perf_counter(), tally.units * design.unit
        new = draws * float(tally.is_pending.mean())
        for state, share in fill(design, tally, self.executor):
            self.on_task(
                design, state, draws - new * (1 - share), forecast and max(forecast, draws)
            )
            tally = state
        self.draws_per_second = new / max(time.perf_counter() - began, 1e-9)
        return replace(tally, is_pending=np.zeros_like(tally.is_pending), tasks_done=0)

    def _shortfall(self, result: Estimate) -> float:
        """The factor by which the variance must still fall."""
        stopping = self.stopping
        if not stopping.has_tolerance:
            return 1.0 if stopping.seconds is None else math.inf
        with np.errstate(all="ignore"):
            excess = float(
                np.max(stopping.half_width(result) / stopping.tolerance(result.values)) ** 2
            )
        least = LEAST_EXACT_DRAWS if result.uncertainty.unseen.any() else 0
        return (
            math.inf if math.isnan(excess) else max(excess, max(least, stopping.min_n) / result.n)
        )

    def _next_shape(
        self, design: Design, tally: Tally, shortfall: float, is_sure: bool, most_units: float
    ) -> tuple[int, int]:
        count, size = tally.replicates, tally.size
        if not self.stopping.has_tolerance and self.stopping.seconds is None:
            return count, size
        is_cheap = tally.units * design.unit * design.cost < _LOOK_COST
        is_far = shortfall > (4 if is_cheap or not isinstance(design.rule, Sobol) else 64)
        # Errors that are far from normal stay so at every size: only more replicates tame them.
        if shortfall > _NEAR or count >= _MOST_REPLICATES:
            for factor in (4, 2)[not is_far :]:
                if factor * tally.units <= most_units and factor * size <= 1 << MOST_LEVELS:
                    return count, factor * size
        wanted = count * (min(shortfall * _MARGIN, 2) if is_sure else 2)
        return max(int(min(math.ceil(wanted), most_units // size)), count), size

    def _limit(self, most: float, draws: int) -> str:
        if most < self.stopping.most_draws:
            return f"its limit of {self.stopping.seconds:g} seconds, after {draws:,} draws"
        return f"its limit of draws (max_n), after {draws:,}"


def part_errors(parts: Array) -> Array:
    """The standard deviations of the means of quarters, halves and whole replicates: (levels, m)."""
    centred, errors = parts - parts.mean(axis=(0, 1)), []
    while True:
        rows = centred.reshape(-1, centred.shape[2])
        errors.append(column_norms(rows) / len(rows) ** 0.5)
        if len(centred) == 1:
            return np.array(errors)
        centred = (centred[::2] + centred[1::2]) / 2


def decay_rate(design: Design, parts: Array) -> float:
    """The power of the size by which the variance falls, pulled towards a usual one."""
    if not isinstance(design.rule, Sobol):
        return 1.0
    errors = np.log2(part_errors(parts) + TINY)
    seen = float(np.median(errors[0] - errors[-1])) * 2 / max(len(errors) - 1, 1)
    return (min(max(seen, 1), 4) + 1.5) / 2
