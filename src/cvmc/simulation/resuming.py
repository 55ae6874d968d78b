"""Save a run's position, and pick it up again only with the same simulator, means and columns."""

import copy
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cvmc.core.accumulator import Accumulator
from cvmc.core.arrays import Array, column_norms
from cvmc.core.errors import ControlMeanError
from cvmc.core.inputs.declared import declare_coefficients
from cvmc.simulation.batches import Batch, Drawer
from cvmc.simulation.checkpoint import Checkpoint
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.extreme_calls import Call, worth_replaying
from cvmc.simulation.schedule import Position
from cvmc.simulation.stored_sums import record_of, stream_from, upgraded

_COUNTS = ("batches", "draws", "leg_end", "batch_size")
# Another machine may round differently, by more in a long simulation than in a declared number.
_DRAWN, _DECLARED = 1e-5, 1e-12


class Journal:
    """The stages of one `simulate` call, as they go into its checkpoint and come out again."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        with checkpoint.reading():
            self.stages: dict[str, Any] = dict((checkpoint.state or {}).get("stages", {}))

    def has(self, stage: str) -> bool:
        return stage in self.stages

    def note(self, stage: str, position: Position) -> None:
        if self.checkpoint.path is None:
            return
        if position.batches == 1:
            first = {"size": position.draws, **_identity(position.total)}
        else:
            first = self.stages[stage]["first_batch"]
        assert position.total.state is not None
        record = {
            **{name: getattr(position, name) for name in _COUNTS},
            "goal": position.goal,
            "committed": position.committed,
            "draws_per_second": position.draws_per_second,
            "first_batch": first,
            "extreme_calls": [call.record() for call in position.extreme_calls],
            "sums": record_of(position.total.state[1]),
        }
        stages = self.stages = {**self.stages, stage: record}
        self.checkpoint.keep(lambda: {"stages": stages})

    def position(
        self, stage: str, drawer: Drawer, executor: Executor | None, most_draws: float
    ) -> Position:
        """Where `stage` stopped. Its first batch and extreme calls must come out the same again."""
        if not self.has(stage):
            return Position(drawer.blank)
        record, checkpoint = self.stages[stage], self.checkpoint
        with checkpoint.reading():
            batches, draws, leg_end, size = (_count(record[name]) for name in _COUNTS)
            first = Batch(0, 0, _count(record["first_batch"]["size"]))
            if not max(batches, first.size) <= draws <= leg_end <= most_draws:
                raise ValueError("its counts are out of order")
            calls = tuple(map(Call.from_record, record.get("extreme_calls", ())))
            if any(call.size > draws for call in calls):
                raise ValueError("a call has more draws than the run")
        (drawn,) = map_in_order(drawer, [first], executor)
        total = drawn.summary
        ours = _identity(total)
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
        if not all(map_in_order(replays, worth_replaying(calls, draws), executor)):
            raise checkpoint.refusal(
                "comes from another simulator: the draws that gave its extreme values now give "
                "other values"
            )
        with checkpoint.reading(), np.errstate(all="raise", under="ignore"):
            goal = record["goal"] and int(record["goal"])
            total = _restored(total, record["sums"], draws)
            pace = float(record["draws_per_second"])
            committed = record["committed"] and _count(record["committed"])
            return Position(total, batches, draws, leg_end, size, goal, pace, int(committed), calls)


def agree(ours: Array, theirs: Array, tolerance: float = _DRAWN) -> bool:
    """Whether two tables of draws differ by no more than rounding."""
    if ours.shape != theirs.shape:
        return False
    return bool((np.abs(ours - theirs) <= tolerance * np.abs(ours).max(axis=0, initial=0)).all())


def _identity(first: Accumulator) -> dict[str, Any]:
    assert first.state is not None
    (schema, stream), fixed = first.state, first.options.coefficients
    declared = schema.declared
    noise = np.zeros((1, len(declared.names))) if declared.noise is None else declared.noise
    matrix = np.empty((0, 0))
    if fixed is not None:
        matrix = declare_coefficients(fixed, declared.names, schema.names)
    sample = stream.total().sample
    return {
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
    if name == "columns":
        return bool(ours[name] == theirs[name])
    return agree(ours[name], theirs[name], _DECLARED if name == "means" else _DRAWN)


def _restored(first: Accumulator, sums: Mapping[str, Any], draws: int) -> Accumulator:
    assert first.state is not None
    total, schema = copy.copy(first), first.state[0]
    sums = upgraded(sums)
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
