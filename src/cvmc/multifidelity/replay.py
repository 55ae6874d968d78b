"""The batches that gave a run's extreme values, which a resumed run draws again.

A new strike, cap or threshold leaves the first few draws as they were, and shows only in these.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cvmc.core.arrays import Array
from cvmc.simulation.extreme_calls import Call, GeneratorState, most_extreme, worth_replaying

# A whole batch is drawn again from the start of its own stream, so no state is kept.
_START = GeneratorState({}, 0)


class DrawnBatch(NamedTuple):
    """A batch of the models, or the one level, in `source`, and the `outline` of its values."""

    number: int
    source: tuple[int, ...]
    size: int
    outline: Array

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "DrawnBatch":
        number, source, size, outline = record
        return cls(int(number), tuple(map(int, source)), int(size), np.asarray(outline, float))


def batches_to_replay(batches: Iterable[DrawnBatch], draws: int | None = None) -> list[DrawnBatch]:
    """Those that hold a column's least or greatest value, among batches with the same columns.

    With the run's `draws`, only as many as it can afford to draw again.
    """
    by_number = {batch.number: batch for batch in batches}
    calls = most_extreme(
        [
            Call(number, batch.size, _START, batch.outline.shape[1], batch.outline)
            for number, batch in by_number.items()
        ]
    )
    chosen = calls if draws is None else worth_replaying(calls, draws)
    return [by_number[call.batch] for call in chosen]
