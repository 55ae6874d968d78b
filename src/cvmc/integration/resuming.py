"""A replicated run in a checkpoint.

Only the newest tally is saved. A resumed run repeats its pilots, which are short and give the same
choices, and then takes up the tally of the design that it had reached.
"""

from dataclasses import dataclass, field

import numpy as np

from cvmc.core.arrays import Array
from cvmc.integration.integrand import Integrand
from cvmc.integration.pilot import Search
from cvmc.integration.rules import Independent, Rule
from cvmc.integration.settings import Settings
from cvmc.integration.tally import Design, Tally
from cvmc.simulation.checkpoint import Checkpoint
from cvmc.simulation.resuming import agree
from cvmc.simulation.stopping import Stopping


@dataclass
class Journal:
    """What a run has decided: whether its points may be stretched, and the pilots it has called."""

    saved: Checkpoint
    stretches: bool = True
    searches: list[Search] = field(default_factory=list)

    @classmethod
    def open(cls, stopping: Stopping, settings: Settings, rule: Rule) -> "Journal":
        if rule == Independent():
            # The driver has the file and the seed. Controls are chosen alike whatever seed it has.
            return cls(Checkpoint(None, {}, 0))
        chosen, controls = (
            ("points", "replicates", "pilot", "cost", "batch_size"),
            settings.controls,
        )
        described = {
            "run": "expect",
            **vars(stopping),
            **{name: getattr(settings, name) for name in chosen},
            "controls": controls if isinstance(controls, str) else type(controls).__name__,
            "fit": settings.options.fit,
        }
        saved = Checkpoint(settings.checkpoint, described, settings.rng)
        return cls(saved, saved.state is None or saved.state.get("stretches") is not False)

    def without_stretching(self) -> "Journal":
        self.saved.state = None
        return Journal(self.saved, False)

    def keep(self, design: Design, tally: Tally) -> None:
        searches = list(self.searches)
        self.saved.keep(
            lambda: {
                **_identity(design.integrand),
                "design": _description(design),
                "stretches": self.stretches,
                "searches": searches,
                "size": tally.size,
                "sums": tally.sums,
                "is_pending": tally.is_pending.astype(np.int64),
                "tasks_done": tally.tasks_done,
                "committed": tally.committed,
            }
        )

    def earlier_searches(self, integrand: Integrand) -> list[Search]:
        """Refuses a checkpoint of another function or distribution."""
        if (state := self.saved.state) is None:
            return []
        with self.saved.reading():
            ours = _identity(integrand)
            differing = [name for name in ours if not agree(ours[name], state[name], 1e-9)]
            searches = [
                Search(int(budget), float(forecast), None if limit is None else limit + 0.0, int(n))
                for budget, forecast, limit, n in state["searches"]
            ]
        if differing:
            raise self.saved.refusal(f"comes from a run with another {differing[0]}")
        return searches

    def earlier_tally(self, design: Design) -> Tally | None:
        if (state := self.saved.state) is None:
            return None
        if state.get("design") != _description(design):
            raise self.saved.refusal("comes from other points or controls")
        with self.saved.reading():
            size, sums, done = int(state["size"]), state["sums"], int(state["tasks_done"])
            tally = Tally(
                size, sums, state["is_pending"].astype(bool), done, int(state["committed"])
            )
            shape = Tally.empty(tally.replicates, size, design.width).sums.shape
            is_sized = sums.shape == shape == (*tally.is_pending.shape, design.width)
            if not (is_sized and size.bit_count() == 1 and done >= 0 and tally.replicates > 1):
                raise ValueError("its sums have the wrong shape")
            if not np.isfinite(sums[..., : len(design.integrand.origin)]).all():
                raise ValueError("its sums are not finite")
        return tally


def _identity(integrand: Integrand) -> dict[str, Array]:
    return {
        "distribution": integrand.law.place(integrand.first.z),
        "function": integrand.first_table,
        "mean": integrand.declared.values[None],
    }


def _description(design: Design) -> str:
    return f"{design.rule} {design.key} {design.controls.names}"
