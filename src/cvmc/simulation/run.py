"""The driver's loop: draw a leg, look at the estimate, and plan the next leg."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field, replace

from cvmc.core.result import Estimate, finish
from cvmc.simulation.batches import Drawer
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.extreme_calls import most_extreme
from cvmc.simulation.repetition import RepetitionCheck
from cvmc.simulation.schedule import Position, Schedule
from cvmc.simulation.stopping import TIME_SHARE, Stopping

# A run without a tolerance is first looked at here, so that a wrong mean ends it early.
_FIRST_CHECK = 4096
_DRAWS_PER_CONTROL = 5


@dataclass
class Run:
    """One stage of a simulation: the pilot or the main run.

    `began` is the `time.perf_counter` reading from which the time budget counts, and `on_batch`
    sees each new position.
    """

    drawer: Drawer
    stopping: Stopping
    schedule: Schedule
    executor: Executor | None
    began: float
    on_batch: Callable[[Position], None]
    position: Position
    repetition: RepetitionCheck = field(default_factory=RepetitionCheck)

    def finish(self) -> Estimate:
        """Draw until the goal or a limit is reached. The findings are not yet warned of."""
        stopping = self.stopping
        while True:
            self._draw_leg()
            draws, limit = self.position.draws, self._limit_reached()
            first_look = self._first_look()
            goal = first_look if stopping.has_tolerance else math.inf
            if limit or draws >= first_look:
                result = self.position.total.estimate(warn=False)
                if stopping.has_tolerance:
                    goal = self._draws_wanted(result, may_confirm=not limit)
                    if goal <= draws:
                        return finish(replace(result.draft, converged=True))
                    if obstacle := stopping.noise_finding(result):
                        return finish(replace(result.draft.noting(obstacle), converged=False))
                if limit:
                    return stopping.concluded(result, False, limit)
            goal = min(goal, stopping.most_draws, draws + self._affordable_draws())
            is_certain = stopping.n is not None and stopping.seconds is None
            self.position = self.schedule.next_leg(
                self.position, goal, stopping.most_draws, is_certain
            )

    def _draws_wanted(self, result: Estimate, may_confirm: bool) -> float:
        """The first look that meets the tolerance commits the run to a length."""
        draws, committed = self.position.draws, self.position.committed
        growth = self.stopping.growth_needed(result, is_trusted=committed > 0)
        if growth <= 1 and not committed:
            committed = self.stopping.confirming_draws(result)
            self.position = replace(self.position, committed=committed)
        return max(draws * growth, committed * may_confirm)

    def _first_look(self) -> int:
        state = self.position.total.state
        controls = 0 if state is None else len(state[0].declared.names)
        least = self.stopping.min_n if self.stopping.has_tolerance else _FIRST_CHECK
        return max(least, _DRAWS_PER_CONTROL * controls)

    def _draw_leg(self) -> None:
        start, started = self.position, time.perf_counter()
        drawer = self.drawer.like(start.total)
        with closing(map_in_order(drawer, start.rest_of_leg(), self.executor)) as results:
            for batch in start.rest_of_leg():
                if self._seconds_left() <= 0 and self.position.draws >= 2:
                    break
                drawn = next(results)
                total, draws = self.position.total + drawn.summary, batch.start + batch.size
                self.repetition.require_fresh(drawn.fingerprint)
                calls = most_extreme(self.position.extreme_calls + drawn.extreme_calls)
                pace = (draws - start.draws) / max(time.perf_counter() - started, 1e-9)
                self.position = replace(
                    start,
                    total=total,
                    batches=batch.number + 1,
                    draws=draws,
                    draws_per_second=pace,
                    extreme_calls=calls,
                )
                self.on_batch(self.position)

    def _seconds_left(self) -> float:
        return (self.stopping.seconds or math.inf) - (time.perf_counter() - self.began)

    def _affordable_draws(self) -> float:
        if self.stopping.seconds is None:
            return math.inf
        # The first leg is as short as can be, and measures the cost of a draw.
        return max(TIME_SHARE * self._seconds_left() * self.position.draws_per_second, 2)

    def _limit_reached(self) -> str | None:
        draws, seconds = self.position.draws, self.stopping.seconds
        if draws >= self.stopping.most_draws:
            return f"its limit (max_n), after {draws:,} draws"
        if seconds is None or draws < 2:
            return None
        affordable = self._seconds_left() * self.position.draws_per_second
        if affordable < max(self.schedule.batch_size or 2, draws / 50):
            return f"its limit of {seconds:g} seconds, after {draws:,} draws"
        return None
