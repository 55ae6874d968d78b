"""A replicated run in a checkpoint.

Only the newest tally is saved. A resumed run repeats its pilots, which are short and give the same
choices, and then takes up the tally of the design that it had reached.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cvmc.simulation.checkpoint import Checkpoint
from cvmc.simulation.expectation.integrand import Integrand
from cvmc.simulation.expectation.rules import Independent, Rule
from cvmc.simulation.expectation.settings import Settings
from cvmc.simulation.expectation.tally import Design, Tally
from cvmc.simulation.stopping import Stopping


def open_checkpoint(stopping: Stopping, settings: Settings, rule: Rule) -> Checkpoint:
    if rule == Independent():
        # The driver has the file and the seed. Controls are chosen alike whatever seed it holds.
        return Checkpoint(None, {}, 0)
    chosen = ("points", "replicates", "pilot", "cost", "batch_size")
    controls = settings.controls
    described = {
        "run": "expect",
        **vars(stopping),
        **{name: getattr(settings, name) for name in chosen},
        "controls": controls if isinstance(controls, str) else type(controls).__name__,
        "fit": settings.options.fit,
    }
    return Checkpoint(settings.checkpoint, described, settings.rng)


@dataclass
class Journal:
    """The pilots that a run has called, as (budget, forecast, tolerance, draws set aside)."""

    saved: Checkpoint
    pilots: list[Any]

    def keep(self, design: Design, tally: Tally) -> None:
        pilots = list(self.pilots)
        self.saved.keep(
            lambda: {
                "first": _fingerprint(design.integrand),
                "design": _description(design),
                "pilots": pilots,
                "size": tally.size,
                "sums": tally.sums,
                "is_pending": tally.is_pending.astype(np.int64),
                "tasks_done": tally.tasks_done,
            }
        )

    def earlier_pilots(self, integrand: Integrand) -> list[Any]:
        """Refuses a checkpoint of another function or distribution."""
        if (state := self.saved.state) is None:
            return []
        with self.saved.reading():
            first, ours = state["first"], _fingerprint(integrand)
            is_same = first.shape == ours.shape and np.allclose(first, ours, rtol=1e-9, atol=0)
            pilots = [
                (
                    int(budget),
                    float(forecast),
                    limit if limit is None else np.array(limit, float),
                    int(n),
                )
                for budget, forecast, limit, n in state["pilots"]
            ]
        if not is_same:
            raise self.saved.refusal("comes from another function or distribution")
        return pilots

    def earlier_tally(self, design: Design) -> Tally | None:
        if (state := self.saved.state) is None:
            return None
        with self.saved.reading():
            is_same = state["design"] == _description(design)
            size, sums, done = int(state["size"]), state["sums"], int(state["tasks_done"])
            tally = Tally(size, sums, state["is_pending"].astype(bool), done)
            shape = Tally.empty(tally.replicates, size, design.width).sums.shape
            is_sized = sums.shape == shape == (*tally.is_pending.shape, design.width)
            if is_same and not (
                is_sized and size.bit_count() == 1 and size > 0 <= done and shape[1] > 1
            ):
                raise ValueError("its sums have the wrong shape")
            if not np.isfinite(sums[..., : len(design.integrand.origin)]).all():
                raise ValueError("its sums are not finite")
        if not is_same:
            raise self.saved.refusal("comes from other points or controls")
        return tally


def _fingerprint(integrand: Integrand) -> Any:
    draws = integrand.law.place(integrand.first.z)
    return np.concatenate([draws.ravel(), integrand.first_table.ravel(), integrand.declared.values])


def _description(design: Design) -> str:
    return f"{design.rule} {design.key} {design.controls.names}"
