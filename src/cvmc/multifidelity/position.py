"""All that a multifidelity run has done and has planned, and how a checkpoint stores it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from cvmc.core.arrays import Array
from cvmc.multifidelity.blue import Draws, merged
from cvmc.multifidelity.ensemble import ModelSet, runs_per_model
from cvmc.multifidelity.probes import Probes, Search
from cvmc.multifidelity.replay import DrawnBatch, batches_to_replay
from cvmc.multifidelity.running import Batch, BatchResult, Outputs
from cvmc.simulation.driver import Record


@dataclass(frozen=True)
class Position:
    """The state of a run.

    Attributes
    ----------
    costs, overhead, speedup
        The cost of one run of each model. Where they are measured, also the seconds of a draw
        outside the models, and the seconds of work in one second of the clock.
    piloted, pilot, pilot_costs
        The pilot's models, its (outputs, models, draws) values, and the costs at its end.
    stages : int
        The legs planned after the pilot.
    pending, batches
        The batches that remain of this leg, and the number ever planned.
    draws, products
        For each set of models, its draws, and each output's block products after the pilot.
    extremes : (2, outputs, models) array
        The least and greatest values on the draws that the target was run on.
    probes, probe_runs
        Each output's latest probes, None if they failed, and the runs that all probes have taken.
    drawn
        The batches so far. A checkpoint keeps only those with extreme values.
    is_capped : bool
        Whether `max_n` has cut a plan short.
    """

    costs: Array
    piloted: ModelSet
    probe_runs: Array
    overhead: float = 0.0
    speedup: float = 1.0
    outputs: Outputs | None = None
    pilot: Array = field(default_factory=lambda: np.empty((0, 0, 0)))
    pilot_costs: Array = field(default_factory=lambda: np.empty(0))
    stages: int = 0
    pending: tuple[Batch, ...] = ()
    batches: int = 0
    draws: Draws = field(default_factory=dict)
    products: Mapping[ModelSet, Array] = field(default_factory=dict)
    extremes: Array = field(default_factory=lambda: np.empty((2, 0, 0)))
    probes: Mapping[int, Probes | None] = field(default_factory=dict)
    drawn: tuple[DrawnBatch, ...] = ()
    is_capped: bool = False

    @property
    def runs(self) -> Array:
        """How often each model has been run."""
        return runs_per_model(self.draws, len(self.costs)) + self.probe_runs

    @property
    def model_sets(self) -> Draws:
        """The draws of each set of models, with the probes' runs added as nested sets."""
        sets, counts = self.draws, np.unique(np.append(self.probe_runs, 0)).tolist()
        for fewer, count in pairwise(counts):
            models = tuple(np.flatnonzero(self.probe_runs >= count).tolist())
            sets = merged(sets, {models: count - fewer})
        return sets

    @property
    def work(self) -> float:
        """What those runs cost."""
        return float(self.runs @ self.costs + self.overhead * sum(self.draws.values()))

    def extreme_batches(self, *, is_replayed: bool) -> list[DrawnBatch]:
        """The batches with each set's extreme values: all, or as many as are worth replaying."""
        return [
            batch
            for models, count in self.draws.items()
            for batch in batches_to_replay(
                (each for each in self.drawn if each.source == models),
                count if is_replayed else None,
            )
        ]

    def with_result(self, result: BatchResult) -> "Position":
        """The position after its first pending batch."""
        batch, data, extremes = result.batch, result.data, self.extremes.copy()
        if self.outputs is None:
            extremes = np.full((2, len(data), len(self.costs)), np.inf) * [[[1]], [[-1]]]
        if batch.models[0] == 0:
            for side, outermost in enumerate((np.minimum, np.maximum)):
                seen = extremes[side][:, batch.models]
                extremes[side][:, batch.models] = outermost(seen, result.extremes[side])
        state = replace(
            self,
            outputs=result.outputs,
            pending=self.pending[1:],
            draws=merged(self.draws, {batch.models: batch.size}),
            extremes=extremes,
            drawn=(*self.drawn, DrawnBatch(batch.number, batch.models, batch.size, result.outline)),
            probes={**self.probes, batch.search.output: result.probes}
            if batch.search
            else self.probes,
            probe_runs=self.probe_runs + result.probe_runs,
        )
        if self.stages:
            total = self.products.get(batch.models, 0) + data
            return replace(state, products={**self.products, batch.models: total})
        return replace(state, pilot=np.dstack([self.pilot, data]) if self.pilot.size else data)

    def record(self) -> Record:
        """The position as JSON values and arrays."""
        return {
            **{name: getattr(self, name) for name in _STORED_AS_THEY_ARE},
            "piloted": self.piloted,
            "outputs": self.outputs,
            "pending": self.pending,
            "extreme_batches": self.extreme_batches(is_replayed=False),
            "draws": list(self.draws.items()),
            "products": list(self.products.items()),
            "probes": list(self.probes.items()),
        }

    @classmethod
    def from_record(cls, record: Record) -> "Position":
        """The inverse of `record`."""
        names, is_scalar = record["outputs"]
        pending = []
        for number, models, start, size, search in record["pending"]:
            search = search and Search(*search)._replace(models=tuple(search[2]))
            pending.append(Batch(number, tuple(models), start, size, search))
        return cls(
            **{name: record[name] for name in _STORED_AS_THEY_ARE},
            piloted=tuple(record["piloted"]),
            outputs=Outputs(tuple(names), is_scalar),
            pending=tuple(pending),
            drawn=tuple(map(DrawnBatch.from_record, record["extreme_batches"])),
            draws={tuple(models): int(count) for models, count in record["draws"]},
            products={tuple(models): sums for models, sums in record["products"]},
            probes={output: own and Probes(*own) for output, own in record["probes"]},
        )


# These names are part of the checkpoint's format.
_STORED_AS_THEY_ARE = (
    "costs",
    "probe_runs",
    "overhead",
    "speedup",
    "pilot",
    "pilot_costs",
    "stages",
    "batches",
    "extremes",
    "is_capped",
)
