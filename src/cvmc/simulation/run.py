"""The driver's loop: draw a leg, look at the estimate, and plan the next leg."""

import math
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, replace

from cvmc.core.errors import EstimateWarning
from cvmc.core.findings import Finding
from cvmc.core.result import Estimate
from cvmc.simulation.batches import Drawer
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.schedule import Position
from cvmc.simulation.stopping import Stopping

# A run without a tolerance is first looked at here, so that a wrong mean ends it early.
_FIRST_CHECK = 4096
# A leg is planned to use this share of the time that is left.
_TIME_SHARE = 0.9


@dataclass
class Run:
    """One stage of a simulation: the pilot or the main run.

    `began` is the `time.perf_counter` reading from which the time budget counts, and `on_batch`
    sees each new position.
    """

    drawer: Drawer
    stopping: Stopping
    executor: Executor | None
    began: float
    on_batch: Callable[[Position], None]
    position: Position
    draws_per_second: float = 0.0
    noise: Finding | None = None

    def finish(self) -> Estimate:
        """Draw until the goal or a limit is reached. The findings are not yet warned of."""
        stopping = self.stopping
        while True:
            self._draw_leg()
            draws, limit, goal = self.position.draws, self._limit_reached(), stopping.most_draws
            is_due = draws >= (stopping.min_n if stopping.has_tolerance else _FIRST_CHECK)
            if limit or is_due:
                result = self.position.total.estimate(warn=False)
            if stopping.has_tolerance and not (limit or is_due):
                goal = stopping.min_n
            elif stopping.has_tolerance:
                growth = stopping.growth_needed(result)
                if growth <= 1:
                    return stopping.concluded(self._noted(result), True, "")
                if self._is_unreachable(result):
                    return replace(self._noted(result), converged=False)
                goal = growth * draws
            if limit:
                return stopping.concluded(self._noted(result), False, limit)
            goal = min(goal, stopping.most_draws, draws + self._affordable_draws())
            self.position = self.position.heading_for(
                goal, stopping.most_draws, self.drawer.call_size
            )

    def _draw_leg(self) -> None:
        start, started = self.position, time.perf_counter()
        drawer = self.drawer.like(start.total)
        with closing(map_in_order(drawer, start.rest_of_leg(), self.executor)) as summaries:
            for batch in start.rest_of_leg():
                if self._seconds_left() <= 0 and self.position.draws >= 2:
                    break
                self.position = self.position.after(batch, next(summaries))
                self.on_batch(self.position)
        if self.position is not start:
            self.draws_per_second = (self.position.draws - start.draws) / max(
                time.perf_counter() - started, 1e-9
            )

    def _seconds_left(self) -> float:
        return (self.stopping.seconds or math.inf) - (time.perf_counter() - self.began)

    def _affordable_draws(self) -> float:
        if self.stopping.seconds is None:
            return math.inf
        if not self.draws_per_second:
            return 2  # the first leg also measures the cost of a draw
        return max(_TIME_SHARE * self._seconds_left() * self.draws_per_second, 1)

    def _limit_reached(self) -> str | None:
        draws = self.position.draws
        if draws >= self.stopping.most_draws:
            return f"its limit of draws (max_n), after {draws:,}"
        left, least = self._seconds_left(), max(self.drawer.call_size or 2, draws / 50)
        if draws >= 2 and (left <= 0 or 0 < left * self.draws_per_second < least):
            return f"its limit of {self.stopping.seconds:g} seconds, after {draws:,} draws"
        return None

    def _is_unreachable(self, result: Estimate) -> bool:
        finding = self.stopping.noise_finding(result)
        if finding is None or self.position.draws < self.stopping.min_n:
            return False
        if self.noise is None and not finding.doubt:
            # The run goes on, perhaps for long, so this cannot wait for its end.
            warnings.warn(f"[{finding.code}] {finding.message}", EstimateWarning, stacklevel=4)
        self.noise = finding
        return finding.doubt

    def _noted(self, result: Estimate) -> Estimate:
        if self.noise is None:
            return result
        return replace(result, findings=(*result.findings, self.noise))
