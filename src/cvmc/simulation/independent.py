"""The policy for independent draws: legs of growing length, each cut into batches.

No size depends on the executor, and none on the clock unless there is a time budget.
"""

import math
from collections.abc import Generator, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field, replace

from cvmc.core.result import finish
from cvmc.simulation.batches import Batch, Drawer
from cvmc.simulation.driver import Need, Policy, Record
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.extreme_calls import most_extreme
from cvmc.simulation.position import Position, identity_of
from cvmc.simulation.repetition import RepetitionCheck
from cvmc.simulation.stopping import Look, Stopping

# The first leg is one batch, which fixes the columns and shows a faulty simulator at once.
_FIRST_LEG, _SECOND_LEG = 8, 128
# A forecast is not trusted further ahead than this. A goal that is certain has longer legs, which
# are there only so that faults, progress and checkpoints show early.
_GROWTH, _CERTAIN_GROWTH = 8, 32
# A whole run has about this many batches: enough for a machine's cores, and few enough that
# merging them costs milliseconds.
_BATCHES = 16
_MOST_BATCH_DRAWS = 1 << 20
# A run without a tolerance is first looked at here, so that a wrong mean ends it early.
_FIRST_CHECK = 4096
# With fewer draws than this for each control, a fit is too poor to forecast from.
_DRAWS_PER_CONTROL = 5


@dataclass
class IndependentDraws(Policy[Position]):
    """Batches from `drawer`, merged in order.

    As few as `cheap_draws` are not worth dividing, and `spent` draws went to an earlier stage.
    """

    drawer: Drawer
    stopping: Stopping
    cheap_draws: int = 0
    spent: int = 0
    repetition: RepetitionCheck = field(default_factory=RepetitionCheck)

    def steps(self, state: Position, executor: Executor | None) -> Generator[Position, None, None]:
        drawer, batches = self.drawer.like(state.total), _rest_of_leg(state)
        with closing(map_in_order(drawer, _rest_of_leg(state), executor)) as results:
            for batch, drawn in zip(batches, results):
                total = state.total + drawn.summary
                self.repetition.require_fresh(drawn.fingerprint)
                is_identified = state.first_batch is not None or not drawer.keeps_extremes
                state = replace(
                    state,
                    total=total,
                    batches=batch.number + 1,
                    draws=batch.start + batch.size,
                    first_batch=state.first_batch if is_identified else identity_of(total, batch),
                    extreme_calls=most_extreme(state.extreme_calls + drawn.extreme_calls),
                )
                yield state

    def draws(self, state: Position) -> float:
        return state.draws

    def look(self, state: Position) -> Look:
        return Look.at_rows(finish(state.total.draft()))

    def grown(self, state: Position, need: Need) -> Position | None:
        stopping, draws, fixed = self.stopping, state.draws, self.drawer.call_size
        if draws and need.most < min(draws + (fixed or 2), stopping.most_draws):
            return None
        if not stopping.has_tolerance and draws >= max(_FIRST_CHECK, _least_draws(state)):
            state.total.draft(solved=False)
        # Under a time budget the first leg is as short as can be, and measures the cost of a draw.
        goal = min(need.goal, need.most if draws or stopping.seconds is None else 2)
        is_certain = stopping.n is not None and stopping.seconds is None
        reach = max(draws * (_CERTAIN_GROWTH if is_certain else _GROWTH), _SECOND_LEG)
        if fixed:
            reach = max(reach, _GROWTH * _BATCHES * fixed)
        if not draws:
            reach = fixed or max(math.ceil(min(goal / _BATCHES, _FIRST_LEG)), self.cheap_draws, 2)
        # What would be too little for a leg of its own joins this one.
        end = goal if goal < (1.25 * reach if draws else reach + 2) else reach
        end = int(min(math.ceil(end / (fixed or 2)) * (fixed or 2), stopping.most_draws))
        size = fixed or (batch_size_for(end - draws, goal, self.cheap_draws) if draws else end)
        forecast = None if goal == math.inf else int(min(max(goal, end), stopping.most_draws))
        return replace(state, leg_end=end, batch_size=size, goal=forecast)

    def record(self, state: Position) -> Record:
        return state.record()

    def earliest_stop(self, state: Position, stopping: Stopping) -> float:
        return max(stopping.min_n, _least_draws(state))

    def can_pause(self, state: Position) -> bool:
        return state.draws >= 2

    def progress(self, state: Position) -> tuple[float, float | None]:
        return self.spent + state.draws, state.goal and self.spent + state.goal


def batch_size_for(length: int, goal: float, least: int = 0) -> int:
    """An even size that cuts `length` draws, out of a run of `goal`, into nearly equal batches."""
    batches = max(_BATCHES * length / max(goal, length), length / _MOST_BATCH_DRAWS)
    # An even count shares out well, unless the leg is too small a part of the run to matter.
    count = 1 if batches < 0.25 else 2 * math.ceil(batches / 2)
    size = 2 * math.ceil(max(length / count, least, 1) / 2)
    # A call for a single draw trips simulators that squeeze their arrays.
    while length > 1 and length % size == 1:
        size += 2
    return size


def _rest_of_leg(state: Position) -> Iterator[Batch]:
    for number, start in enumerate(range(state.draws, state.leg_end, state.batch_size or 1)):
        yield Batch(state.batches + number, start, min(state.batch_size, state.leg_end - start))


def _least_draws(state: Position) -> int:
    schema = state.total.state and state.total.state[0]
    return _DRAWS_PER_CONTROL * len(schema.declared.names) if schema else 0
