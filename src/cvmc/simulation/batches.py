"""One batch of draws: call the simulator, check what it returns, and keep only a summary."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cvmc.core.accumulator import Accumulator
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.rows import Rows, read_rows
from cvmc.core.memory import keep_freed_memory
from cvmc.core.rng import stream
from cvmc.simulation.extreme_calls import Call, GeneratorState, most_extreme, outline_of
from cvmc.simulation.repetition import REMEDY, Fingerprint

Simulator: TypeAlias = Callable[[np.random.Generator, int], Any]

_PARTS = ("values", "controls", "weights", "groups", "log_weights")
# The simulator's own arrays stay small, and mostly in cache, at this many draws a call.
_MOST_CALL_DRAWS = 1 << 14
# The output of several calls is summarised in one pass, once it holds this many numbers.
_PASS_SIZE = 1 << 19


class Batch(NamedTuple):
    """The `number`th batch of a run: `size` draws, after `start` earlier ones."""

    number: int
    start: int
    size: int


class Drawn(NamedTuple):
    """What a worker sends back: a batch's sums, and what the guards need to know of its rows."""

    summary: Accumulator
    fingerprint: Fingerprint
    extreme_calls: tuple[Call, ...]


@dataclass(frozen=True)
class Drawer:
    """All that a worker needs to turn a `Batch` into an accumulator.

    `blank` is an accumulator with no rows. `stage` keeps a pilot's random streams apart from the
    main run's. Without a `call_size`, the width of the rows sets it. `keeps_extremes` is for a run
    with a checkpoint, and `is_copied` for one whose workers each get a copy of the simulator.
    """

    simulator: Simulator
    blank: Accumulator
    seed: int
    stage: int
    call_size: int | None
    keeps_extremes: bool = False
    is_copied: bool = False

    def __call__(self, batch: Batch) -> Drawn:
        keep_freed_memory()
        rng, summary = stream(self.seed, self.stage, batch.number), copy.copy(self.blank)
        step, end = self._step(), batch.start + batch.size
        held: list[Rows] = []
        calls: list[Call] = []
        for start in range(batch.start, end, step):
            size, state = min(step, end - start), GeneratorState.of(rng)
            output = self.simulator(rng, size)
            with self._naming(batch):
                rows = self._rows_of(output, size, start)
                is_last = start + size == end or (len(held) + 1) * step * rows.width >= _PASS_SIZE
                # A simulator may write its next draws into the same arrays.
                held.append(rows if is_last else _joined([rows]))
                if is_last:
                    summary.add(_joined(held) if len(held) > 1 else rows)
                    held = []
            is_first, uses_rng = start == batch.start, GeneratorState.of(rng) != state
            is_doubted = is_first and self.is_copied and not (uses_rng and batch.number)
            if is_first:
                fingerprint = Fingerprint.of(rows.values.take(slice(None)), uses_rng)
            if self.keeps_extremes or is_doubted:
                calls.append(Call(batch.number, size, state, rows.values.width, outline_of(rows)))
            if is_doubted and np.isfinite(calls[0].outline).all() and not self.replays(calls[0]):
                raise InputError(
                    "The simulator gave other draws from the same `rng`, so it has randomness or "
                    f"state of its own, which the workers would copy and repeat. {REMEDY}"
                )
        return Drawn(summary, fingerprint, most_extreme(calls) if self.keeps_extremes else ())

    def replays(self, call: Call) -> bool:
        """Whether the simulator, given the same generator again, returns the same rows."""
        output = self.simulator(call.state.generator(self.seed, self.stage, call.batch), call.size)
        return call.matches(self._rows_of(output, call.size, 0))

    def like(self, total: Accumulator) -> "Drawer":
        """A drawer whose batches take their columns and means from the rows already in `total`."""
        if total.state is None:
            return self
        schema = total.state[0]
        if any(source.extra.includes_sample for source in schema.declared.sources):
            raise InputError(
                "A mean was given with includes_sample=True, but its rows cannot include draws "
                "that are yet to be made. Leave includes_sample out."
            )
        return replace(self, blank=total.emptied())

    def _rows_of(self, output: object, size: int, start: int) -> Rows:
        """One call's output, with its columns in the order that the run began with."""
        rows = _read(output, size, start, has_means=self.blank.means is not None)
        if self.blank.state is None:
            return rows
        schema = self.blank.state[0]
        controls = rows.controls.ordered_as(schema.declared.names)
        return replace(rows, values=rows.values.ordered_as(schema.names), controls=controls)

    @contextmanager
    def _naming(self, batch: Batch) -> Iterator[None]:
        """Say in which batch the enclosed code refused the simulator's output."""
        try:
            yield
        except InputError as error:
            raise type(error)(
                f"The simulator's output is refused, in the batch from draw {batch.start:,} "
                f"of the run with rng={self.seed}. {error}"
            ) from None

    def _step(self) -> int:
        state = self.blank.state
        width = 1 if state is None else len(state[0].names) + len(state[0].declared.names)
        return self.call_size or min(_MOST_CALL_DRAWS, 2 * max(_PASS_SIZE // width, 1))


def _read(output: Any, size: int, start: int, has_means: bool) -> Rows:
    log_weights = None
    if isinstance(output, Mapping) and "values" in output and set(output) <= set(_PARTS):
        *parts, log_weights = (output.get(name) for name in _PARTS)
    elif isinstance(output, tuple) or (isinstance(output, list) and has_means):
        parts = [*output, None, None, None][: max(len(output), 4)]
    else:
        parts = [output, None, None, None]
    if len(parts) > 4 or parts[0] is None or np.isscalar(parts[0]):
        raise InputError(
            f"It returned {output!r:.60} for size={size}. Return (values, controls), each with "
            "one row a draw; weights and groups may follow."
        )
    rows = read_rows(parts[0], parts[1], parts[2], parts[3], log_weights=log_weights)
    if "log_weights" in (rows.values.given_names or ()):
        raise InputError(
            'It returned "log_weights" among the values, where they would be averaged. Return '
            '{"values": ..., "controls": ..., "log_weights": ...}.'
        )
    units = rows.n
    if rows.labels is not None:
        # Labels mean something only within one call, so each call gets a range of its own.
        distinct, ranks = np.unique(rows.labels, return_inverse=True)
        rows, units = replace(rows, labels=ranks + start), len(distinct)
    if size not in (rows.n, units):
        raise InputError(
            f"It returned {rows.n:,} rows for size={size:,}. Return one row a draw, along the "
            "first axis, or label `size` independent groups of rows."
        )
    return rows


def _joined(calls: Sequence[Rows]) -> Rows:
    """A copy of the calls' rows, which keeps the columns' names and types."""
    log_scale = max(rows.log_scale for rows in calls)
    return Rows(
        _stacked([rows.values for rows in calls]),
        _stacked([rows.controls for rows in calls]),
        _chained([rows.on_scale(log_scale).weights for rows in calls], "weights"),
        _chained([rows.labels for rows in calls], "groups"),
        log_scale,
    )


def _stacked(tables: Sequence[Columns]) -> Columns:
    first = tables[0]
    parts = [table.ordered_as(first.names).data for table in tables]
    if isinstance(first.data, np.ndarray) and all(isinstance(part, np.ndarray) for part in parts):
        return replace(first, data=np.concatenate(parts))
    columns = zip(*(part if isinstance(part, tuple) else part.T for part in parts))
    return replace(first, data=tuple(map(np.concatenate, columns)))


def _chained(vectors: Sequence[Array | None], role: str) -> Array | None:
    given = [vector for vector in vectors if vector is not None]
    if 0 < len(given) < len(vectors):
        raise InputError(f"Some calls return {role} and others do not. Return them every time.")
    return np.concatenate(given) if given else None
