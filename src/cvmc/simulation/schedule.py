"""How a run is cut into legs, and a leg into batches.

The stopping rule is consulted only between legs, and the batches of one leg run side by side. No
size depends on the executor, and none on the clock unless there is a time budget.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cvmc.core.accumulator import Accumulator
from cvmc.simulation.batches import Batch

# The first leg is one batch, which fixes the columns and shows a faulty simulator at once.
_FIRST_LEG, _SECOND_LEG = 8, 128
# A forecast is not trusted further ahead than this.
_MOST_GROWTH = 8
# A whole run has about this many batches: enough for a machine's cores, and few enough that
# merging them costs milliseconds.
_BATCHES = 24
_MOST_BATCH_DRAWS = 1 << 20


@dataclass(frozen=True)
class Position:
    """All that a run has done, and the leg that it is on: a value that can be saved at any time.

    `total` holds the first `batches` batches, which had `draws` draws. The leg goes on to `leg_end`
    in batches of `batch_size`, and `goal` is the forecast of the whole run.
    """

    total: Accumulator
    batches: int = 0
    draws: int = 0
    leg_end: int = 0
    batch_size: int = 0
    goal: int | None = None
    draws_per_second: float = 0.0

    def rest_of_leg(self) -> Iterator[Batch]:
        for number, start in enumerate(range(self.draws, self.leg_end, self.batch_size or 1)):
            yield Batch(self.batches + number, start, min(self.batch_size, self.leg_end - start))

    def heading_for(self, goal: float, limit: float, batch_size: int | None) -> "Position":
        """The next leg towards `goal` draws, in whole batches or pairs, but not past `limit`."""
        unit, end = batch_size or 2, max(_MOST_GROWTH * self.draws, _SECOND_LEG)
        if batch_size:
            end = max(end, _MOST_GROWTH * _BATCHES * batch_size) if self.draws else batch_size
        elif not self.draws:
            end = 3 if goal == 3 else math.ceil(min(goal / _BATCHES, _FIRST_LEG))
        if self.draws and goal < 1.25 * end:  # too little would be left for a leg of its own
            end = math.ceil(goal)
        end = int(min(math.ceil(end / unit) * unit, limit))
        size = batch_size or (batch_size_for(end - self.draws, goal) if self.draws else end)
        forecast = None if goal == math.inf else int(min(max(goal, end), limit))
        return replace(self, leg_end=end, batch_size=size, goal=forecast)


def batch_size_for(length: int, goal: float) -> int:
    """An even size that cuts `length` draws, out of a run of `goal`, into nearly equal batches."""
    batches = max(_BATCHES * length / max(goal, length), length / _MOST_BATCH_DRAWS, 1)
    size = 2 * math.ceil(length / math.ceil(batches / 2) / 4)
    # A call for a single draw trips simulators that squeeze their arrays.
    while length > 1 and length % size == 1:
        size += 2
    return size
