"""How a run is cut into legs, and a leg into batches.

The stopping rule is consulted only between legs, and the batches of one leg run side by side. No
size depends on the executor, and none on the clock unless there is a time budget.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cvmc.core.accumulator import Accumulator
from cvmc.simulation.batches import Batch
from cvmc.simulation.extreme_calls import Call

# The first leg is one batch, which fixes the columns and shows a faulty simulator at once.
_FIRST_LEG, _SECOND_LEG = 8, 128
# A forecast is not trusted further ahead than this. A goal that is certain has longer legs, which
# are there only so that faults, progress and checkpoints show early.
_GROWTH, _CERTAIN_GROWTH = 8, 32
# A whole run has about this many batches: enough for a machine's cores, and few enough that
# merging them costs milliseconds.
_BATCHES = 16
_MOST_BATCH_DRAWS = 1 << 20


@dataclass(frozen=True)
class Position:
    """All that a run has done, and the leg that it is on: a value that can be saved at any time.

    `total` holds the first `batches` batches, which had `draws` draws. The leg goes on to `leg_end`
    in batches of `batch_size`, and `goal` is the forecast of the whole run. Once a look has met
    the tolerance, `committed` is the least draws that the run may end on. `extreme_calls` are
    those that a resumed run replays.
    """

    total: Accumulator
    batches: int = 0
    draws: int = 0
    leg_end: int = 0
    batch_size: int = 0
    goal: int | None = None
    draws_per_second: float = 0.0
    committed: int = 0
    extreme_calls: tuple[Call, ...] = ()

    def rest_of_leg(self) -> Iterator[Batch]:
        for number, start in enumerate(range(self.draws, self.leg_end, self.batch_size or 1)):
            yield Batch(self.batches + number, start, min(self.batch_size, self.leg_end - start))


@dataclass(frozen=True)
class Schedule:
    """`batch_size` fixes every batch. As few as `cheap_draws` are not worth dividing."""

    batch_size: int | None = None
    cheap_draws: int = 0

    def next_leg(self, position: Position, goal: float, limit: float, is_certain: bool) -> Position:
        """A leg towards `goal` draws, in whole batches or pairs, but not past `limit`."""
        draws, fixed = position.draws, self.batch_size
        reach = max(draws * (_CERTAIN_GROWTH if is_certain else _GROWTH), _SECOND_LEG)
        if fixed:
            reach = max(reach, _GROWTH * _BATCHES * fixed)
        if not draws:
            reach = fixed or max(math.ceil(min(goal / _BATCHES, _FIRST_LEG)), self.cheap_draws, 2)
        # What would be too little for a leg of its own joins this one.
        end = goal if goal < (1.25 * reach if draws else reach + 2) else reach
        end = int(min(math.ceil(end / (fixed or 2)) * (fixed or 2), limit))
        size = fixed or (batch_size_for(end - draws, goal, self.cheap_draws) if draws else end)
        forecast = None if goal == math.inf else int(min(max(goal, end), limit))
        return replace(position, leg_end=end, batch_size=size, goal=forecast)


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
