"""The loop over replicated point sets: fill, look, and grow until the run can stop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from cvmc.core.errors import InputError
from cvmc.core.inputs.options import Options
from cvmc.core.result import Estimate, finish
from cvmc.integration.assessment import assess
from cvmc.integration.readings import Means, decay_rate, part_errors, square_degrees
from cvmc.integration.rules import Sobol
from cvmc.integration.settings import Settings
from cvmc.integration.tally import Design, Tally, fill
from cvmc.points.sobol import MOST_LEVELS
from cvmc.simulation.stopping import (
    LEAST_EXACT_DRAWS,
    TIME_SHARE,
    Stopping,
    confirming_growth,
    draws_to_trust,
    is_shaky,
)

REPLICATES = 32
_MOST_REPLICATES = 256
# Up to this shortfall in variance, adding replicates costs less than doubling their size.
_NEAR = 1.5
_MARGIN = 1.15
# A look costs about this many operations, so cheaper steps are not worth taking.
_LOOK_COST = 5e5
_FIRST_DRAWS = 1024, 4096


class Look:
    """A run so far. At its end, `ending` is set.

    Until then, `forecast` is the draws that it should take in all, and `next_tally` its next step.
    """

    def __init__(self, design: Design, tally: Tally, options: Options) -> None:
        self.design, self.tally, self.options = design, tally, options
        self.n, self.means = tally.units * design.unit, Means.of(design, tally)
        coefficients = design.controls.coefficients
        self.errors = part_errors(self.means.residuals(coefficients)) if design.is_frozen else None
        self.forecast: float = self.n
        self.ending: Estimate | None = None
        self.next_tally = tally

    @cached_property
    def result(self) -> Estimate:
        return finish(assess(self.design, self.means, self.errors, self.n, self.options))

    def shortfall(self, stopping: Stopping) -> tuple[float, bool]:
        """The factor by which the variance must still fall, and whether the error is trusted."""
        if not stopping.has_tolerance:
            return 1.0 if stopping.seconds is None else math.inf, True
        if self.errors is not None and (least := self._least_shortfall(stopping)) > _NEAR:
            return least, True
        result, tolerance = self.result, stopping.tolerance(self.result.draft.values)
        with np.errstate(all="ignore"):
            excess = float((stopping.half_width(result) / tolerance).max() ** 2)
        fewest = max(draws_to_trust(self.means.spread, tolerance), stopping.min_n)
        if result.draft.floored_error.is_floored.any():
            fewest = max(fewest, LEAST_EXACT_DRAWS)
        growth = math.inf if math.isnan(excess) else max(excess, fewest / self.n)
        is_sure = self.tally.committed > 0 or not is_shaky(result).any()
        if growth <= 1 and is_sure and not self.tally.committed:
            further = confirming_growth(square_degrees(self.design, self.tally))
            self.tally = replace(self.tally, committed=math.floor(self.n * further))
        # A limit may cut the confirming draws short, and the tolerance is met all the same.
        return max(growth, min(self.tally.committed, stopping.most_draws / 2) / self.n), is_sure

    def _least_shortfall(self, stopping: Stopping) -> float:
        """A lower bound that needs no jackknife, and usually settles the matter."""
        assert self.errors is not None
        design, quantile = self.design, NormalDist().inv_cdf(0.5 + stopping.confidence_level / 2)
        residuals = self.means.residuals(design.controls.coefficients)
        tolerance = stopping.tolerance(design.integrand.origin + residuals.mean(axis=(0, 1)))
        with np.errstate(all="ignore"):
            error = np.hypot(
                self.errors[-1] / self.tally.replicates**0.5, design.unseen_error(self.n)
            )
            excess = float((quantile * error / tolerance).max() ** 2)
        least = draws_to_trust(self.means.spread, tolerance) / self.n
        return max(excess * _MARGIN if excess > _NEAR else 0, least)


@dataclass
class Growth:
    """`began` is the `time.perf_counter` reading from which a time budget counts.

    `on_task(design, tally, draws, forecast)` sees each new state.
    """

    stopping: Stopping
    settings: Settings
    began: float
    on_task: Callable[[Design, Tally, float, float | None], None]
    draws_per_second: float
    forecast: float = 0

    def look(self, design: Design, tally: Tally) -> Look:
        """Complete the tally, and either end the run or plan its next size."""
        stopping = self.stopping
        look = Look(design, self._filled(design, tally), self.settings.options)
        (shortfall, is_sure), most = look.shortfall(stopping), self.most_draws(look.n)
        is_estimated = stopping.has_tolerance and design.integrand.declared.noise is not None
        shape = self._next_shape(look, shortfall, is_sure, most / design.unit)
        if shortfall <= 1 and is_sure:
            look.ending = stopping.concluded(look.result, True, "")
        elif is_estimated and (obstacle := stopping.noise_finding(look.result)):
            look.ending = finish(replace(look.result.draft.noting(obstacle), converged=False))
        elif shape == (tally.replicates, tally.size):
            look.ending = stopping.concluded(look.result, False, self._limit(most, look.n))
        else:
            rate = 1.25 if look.errors is None else decay_rate(design, look.errors)
            look.forecast = self.forecast = min(look.n * max(shortfall, 1) ** (1 / rate), most)
            look.next_tally = look.tally.grown(*shape)
        return look

    def most_draws(self, done: int = 0) -> float:
        if self.stopping.seconds is None:
            return self.stopping.most_draws
        left = self.stopping.seconds - (time.perf_counter() - self.began)
        return min(self.stopping.most_draws, done + TIME_SHARE * left * self.draws_per_second)

    def first_tally(self, design: Design, least_draws: float = 0) -> Tally:
        stopping, unit = self.stopping, design.unit
        if stopping.most_draws < 2 * unit:
            raise InputError(
                f"{stopping.most_draws} draws are too few for an error: {design.rule.name} points "
                f"come {unit} at a time. Allow at least {2 * unit}."
            )
        regressed = len(design.integrand.declared.names) * (
            self.settings.options.coefficients is None
        )
        count = self.settings.replicates or min(max(REPLICATES, 4 * regressed), _MOST_REPLICATES)
        draws = self.most_draws()
        if stopping.n is None or stopping.seconds is not None:
            cheap = min(max(_LOOK_COST / design.cost, _FIRST_DRAWS[0]), _FIRST_DRAWS[1])
            cheap = min(cheap, 100 * _LOOK_COST / design.cost)
            draws = min(draws, max(cheap, least_draws, stopping.min_n, count * unit))
        units = max(int(draws) // unit, 2)
        size = 1 << min(max(units // count, 1).bit_length() - 1, MOST_LEVELS)
        is_spent = draws == stopping.n and self.settings.replicates is None
        return Tally.empty(units // size if is_spent else min(count, units), size, design.width)

    def _filled(self, design: Design, tally: Tally) -> Tally:
        if not (share_new := np.count_nonzero(tally.is_pending) / tally.is_pending.size):
            return tally
        began, draws, is_resumed = time.perf_counter(), tally.units * design.unit, tally.tasks_done
        forecast = self.stopping.n or self.forecast
        goal = round(max(forecast, draws)) if 0 < forecast < math.inf else None
        for state, done in fill(design, tally, self.settings.executor):
            self.on_task(design, state, round(draws * (1 - share_new * (1 - done))), goal)
            tally = state
        if not is_resumed:
            self.draws_per_second = draws * share_new / max(time.perf_counter() - began, 1e-9)
        return replace(tally, is_pending=np.zeros_like(tally.is_pending), tasks_done=0)

    def _next_shape(
        self, look: Look, shortfall: float, is_sure: bool, most_units: float
    ) -> tuple[int, int]:
        design, count, size = look.design, look.tally.replicates, look.tally.size
        is_cheap = look.n * design.cost < _LOOK_COST
        is_far = shortfall > (4 if is_cheap or not isinstance(design.rule, Sobol) else 64)
        # Errors that are far from normal stay so at every size: only more replicates tame them.
        if shortfall > _NEAR or count >= _MOST_REPLICATES:
            for factor in (4, 2)[not is_far :]:
                if factor * size <= min(most_units / count, 1 << MOST_LEVELS):
                    return count, factor * size
        wanted = count * (min(shortfall * _MARGIN, 2) if is_sure else 2)
        return max(int(min(math.ceil(wanted), most_units / size)), count), size

    def _limit(self, most: float, draws: int) -> str:
        if most < self.stopping.most_draws:
            return f"its limit of {self.stopping.seconds:g} seconds, after {draws:,} draws"
        return f"its limit (max_n), after {draws:,} draws"
