"""Where a run of independent draws stands, and how a checkpoint stores and restores that.

A run is picked up again only with the same simulator, means and columns.
"""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cvmc.core.accumulator import Accumulator
from cvmc.core.arrays import Array, column_norms
from cvmc.core.errors import ControlMeanError
from cvmc.core.inputs.declared import declare_coefficients
from cvmc.simulation.batches import Batch, Drawer
from cvmc.simulation.checkpoint import agree
from cvmc.simulation.driver import Record, Run
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.extreme_calls import Call, worth_replaying
from cvmc.simulation.stored_sums import record_of, stream_from

# Another machine may round a declared number differently, by this share of it.
_DECLARED = 1e-12


@dataclass(frozen=True)
class Position:
    """All that a run has done, and the leg that it is on.

    `total` holds the first `batches` batches, which had `draws` draws. The leg goes on to `leg_end`
    in batches of `batch_size`, and `goal` is the forecast of the whole run. A resumed run must
    reproduce the `first_batch` and the `extreme_calls`.
    """

    total: Accumulator
    batches: int = 0
    draws: int = 0
    leg_end: int = 0
    batch_size: int = 0
    goal: int | None = None
    first_batch: Record | None = None
    extreme_calls: tuple[Call, ...] = ()

    def record(self) -> Record:
        assert self.total.state is not None
        return {
            "batches": self.batches,
            "draws": self.draws,
            "leg_end": self.leg_end,
            "batch_size": self.batch_size,
            "goal": self.goal,
            "first_batch": self.first_batch,
            "extreme_calls": [call.record() for call in self.extreme_calls],
            "sums": record_of(self.total.state[1]),
        }


def resumed(run: Run, stage: str, drawer: Drawer, most_draws: float) -> Position:
    """Where `stage` stopped, or its start if the checkpoint does not have it."""
    record, checkpoint = run.saved(stage), run.checkpoint
    if record is None:
        return Position(drawer.blank)
    with checkpoint.reading():
        counts = (_count(record[name]) for name in ("batches", "draws", "leg_end", "batch_size"))
        batches, draws, leg_end, size = counts
        first = Batch(0, 0, _count(record["first_batch"]["size"]))
        if not max(batches, first.size) <= draws <= leg_end <= most_draws:
            raise ValueError("its counts are out of order")
        calls = tuple(map(Call.from_record, record["extreme_calls"]))
        if any(call.size > draws for call in calls):
            raise ValueError("a call has more draws than the run")
    (drawn,) = map_in_order(drawer, [first], run.executor)
    total = drawn.summary
    ours = identity_of(total, first)
    with checkpoint.reading():
        differing = [name for name in ours if not _same(name, ours, record["first_batch"])]
    if differing == ["draws"]:
        raise checkpoint.refusal(
            "comes from another simulator, or from one that does not take all its randomness "
            "from `rng`: the same seed now gives other draws"
        )
    if differing:
        raise checkpoint.refusal(f"comes from a run with other {' and '.join(differing)}")
    replays = drawer.like(total).replays
    if not all(map_in_order(replays, worth_replaying(calls, draws), run.executor)):
        raise checkpoint.refusal(
            "comes from another simulator: the draws that gave its extreme values now give "
            "other values"
        )
    with checkpoint.reading(), np.errstate(all="raise", under="ignore"):
        goal = record["goal"] and int(record["goal"])
        total = _restored(total, record["sums"], draws)
        return Position(total, batches, draws, leg_end, size, goal, ours, calls)


def identity_of(first: Accumulator, batch: Batch) -> Record:
    """What tells this run from another, given the rows of its first batch."""
    assert first.state is not None
    (schema, stream), fixed = first.state, first.options.coefficients
    declared = schema.declared
    noise = np.zeros((1, len(declared.names))) if declared.noise is None else declared.noise
    matrix = np.empty((0, 0))
    if fixed is not None:
        matrix = declare_coefficients(fixed, declared.names, schema.names)
    sample = stream.total().sample
    return {
        "size": batch.size,
        "columns": [
            list(schema.names),
            list(declared.names),
            schema.has_weights,
            schema.has_groups,
        ],
        "means": np.array([[*declared.values, *column_norms(noise)]]),
        "coefficients": matrix,
        "draws": sample.table if sample.weights is None else np.c_[sample.table, sample.weights],
    }


def _same(name: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    if name in ("size", "columns"):
        return bool(ours[name] == theirs[name])
    if name == "means":
        return agree(ours[name], theirs[name], _DECLARED)
    return agree(ours[name], theirs[name])


def _restored(first: Accumulator, sums: Mapping[str, Any], draws: int) -> Accumulator:
    assert first.state is not None
    total, schema = copy.copy(first), first.state[0]
    total.state = schema, stream_from(sums, schema.layout)
    _require_alike(
        sums, record_of(replace(first.state[1], sums=first.state[1].total(), buffered=0))
    )
    if total.n < draws or (total.n > draws and not schema.has_groups):
        raise ValueError(f"it has {total.n} rows for {draws} draws")
    # Sums that are not those of any rows fail here, while the file is still untouched.
    with suppress(ControlMeanError):
        if not np.isfinite((total + first).draft().values).all():
            raise ValueError("its sums are not finite")
    return total


def _require_alike(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Where both records have an array, it is of one type, with as many axes."""
    for name, own in ours.items():
        if isinstance(own, dict) and theirs[name] is not None:
            _require_alike(theirs[name], own)
        elif isinstance(own, np.ndarray) and _kind(theirs[name]) != _kind(own):
            raise ValueError(f"{name} has the wrong type")


def _kind(array: Array) -> tuple[str, int]:
    return array.dtype.kind, array.ndim


def _count(number: Any) -> int:
    if not (isinstance(number, int) and 0 < number < 2**62):
        raise ValueError(f"{number!r} is not a count")
    return number
