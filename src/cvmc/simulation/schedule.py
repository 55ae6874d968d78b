"""How a run is cut into legs, and a leg into batches.

The stopping rule is consulted only between legs, and the batches of one leg run side by side. No
size depends on the executor, and none on the clock unless there is a time budget.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cvmc.core.accumulator import Accumulator
from cvmc.simulation.batches import Batch

_FIRST_LEG = 16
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

    def rest_of_leg(self) -> Iterator[Batch]:
        number, start = self.batches, self.draws
        while start < self.leg_end:
            left = self.leg_end - start
            # A call for a single draw trips simulators that squeeze their arrays.
            size = left if left <= self.batch_size + 1 and self.batch_size > 1 else self.batch_size
            yield Batch(number, start, size)
            number, start = number + 1, start + size

    def after(self, batch: Batch, summary: Accumulator) -> "Position":
        return replace(
            self,
            total=self.total + summary,
            batches=batch.number + 1,
            draws=batch.start + batch.size,
        )

    def heading_for(self, goal: float, limit: float, batch_size: int | None) -> "Position":
        """The next leg towards `goal` draws. Sizes are even, unless `limit` cuts one short."""
        unit = batch_size or 2
        end = min(goal, max(_MOST_GROWTH * self.draws, _FIRST_LEG))
        if batch_size and goal == limit < math.inf and self.draws:
            end = goal  # nothing to learn on the way, so every worker can start
        end = int(min(math.ceil(end / unit) * unit, limit))
        length = end - self.draws
        pairs = math.ceil(max(_BATCHES * length / max(goal, end), length / _MOST_BATCH_DRAWS) / 2)
        size = batch_size or 2 * math.ceil(length / max(pairs, 1) / 4)
        forecast = None if goal == math.inf else int(min(max(goal, end), limit))
        return replace(self, leg_end=end, batch_size=size, goal=forecast)
