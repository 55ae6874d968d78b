"""A replicated run in a checkpoint.

Only the newest tally is saved. A resumed run repeats its pilots, which are short and give the same
choices, and then takes up the tally of the design that it had reached. First it replays the tally's
witnesses, or in a file that has none its most extreme part, to see that the function is the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.integration.integrand import Integrand
from cvmc.integration.pilot import Search
from cvmc.integration.rules import Independent, Rule, Sobol
from cvmc.integration.settings import Settings
from cvmc.integration.tally import Design, Tally, filled
from cvmc.integration.witnesses import Witnesses
from cvmc.simulation.checkpoint import Checkpoint, agree
from cvmc.simulation.stopping import Stopping

_MOST_REPLAYED_PARTS = 8
# A part is replayed in calls of other sizes, which may round a long calculation differently.
_PART_DRIFT = 1e-5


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
            **stopping.settings,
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
                "witnesses": tally.witnesses and vars(tally.witnesses),
            }
        )

    def earlier_searches(self, integrand: Integrand) -> list[Search]:
        """Refuses a checkpoint of another function or distribution."""
        if (state := self.saved.state) is None:
            return []
        with self.saved.reading():
            ours = _identity(integrand)
            theirs = {"probability": ours["probability"], **state}
            differing = [name for name in ours if not agree(ours[name], theirs[name], 1e-9)]
            witnesses = _witnesses_in(state)
            searches = [
                Search(int(budget), float(forecast), None if limit is None else limit + 0.0, int(n))
                for budget, forecast, limit, n in state["searches"]
            ]
        if not (differing or witnesses is None or witnesses.are_reproduced_by(integrand)):
            differing = ["function"]
        if differing:
            cause = differing[0].replace("probability", "distribution")
            raise self.saved.refusal(f"comes from a run with another {cause}")
        return searches

    def earlier_tally(self, design: Design) -> Tally | None:
        if (state := self.saved.state) is None:
            return None
        if state.get("design") != _description(design):
            raise self.saved.refusal("comes from other points or controls")
        with self.saved.reading():
            size, sums, done = int(state["size"]), state["sums"], int(state["tasks_done"])
            tally = Tally(
                size,
                sums,
                state["is_pending"].astype(bool),
                done,
                int(state["committed"]),
                _witnesses_in(state),
            )
            shape = Tally.empty(tally.replicates, size, design.width).sums.shape
            is_sized = sums.shape == shape == (*tally.is_pending.shape, design.width)
            if not (is_sized and size.bit_count() == 1 and done >= 0 and tally.replicates > 1):
                raise ValueError("its sums have the wrong shape")
            if not np.isfinite(sums[..., : len(design.integrand.origin)]).all():
                raise ValueError("its sums are not finite")
        if (
            tally.witnesses is None
            and isinstance(design.rule, Sobol)
            and not _extreme_parts_recur(design, tally)
        ):
            raise self.saved.refusal("comes from a run with another function or distribution")
        return tally


def _witnesses_in(state: Mapping[str, Any]) -> Witnesses | None:
    if (record := state.get("witnesses")) is None:
        return None
    z, table = np.asarray(record["z"], float), np.asarray(record["table"], float)
    if z.ndim != 2 or table.ndim != 2 or not 0 < z.shape[1] == len(table):
        raise ValueError("its replayed draws have the wrong shape")
    return Witnesses(z, table)


def _extreme_parts_recur(design: Design, tally: Tally) -> bool:
    """Whether the parts with the largest sums of squares, if drawn again, give the same sums.

    Any part of a Sobol replicate can be drawn on its own, and holds about 1% of the run.
    """
    own, is_chosen = len(design.integrand.origin), np.zeros_like(tally.is_pending)
    # Pending parts are filled in order, so those before the last with any weight are complete.
    is_complete = ~tally.is_pending
    begun = np.flatnonzero(tally.is_pending & (tally.sums[..., -1] != 0))
    is_complete.flat[begun[:-1]] = True
    squares = np.where(is_complete[..., None], tally.sums[..., -own - 1 : -1], -1).reshape(-1, own)
    is_chosen.flat[squares.argmax(axis=0)[:_MOST_REPLAYED_PARTS]] = True
    if not (is_chosen := is_chosen & is_complete).any():
        return True
    again = filled(design, Tally(tally.size, np.zeros_like(tally.sums), is_chosen))
    ours, theirs = again.sums[is_chosen], tally.sums[is_chosen]
    # By Cauchy-Schwarz, the terms of a sum have at most this total size.
    sizes = np.sqrt(np.abs(theirs[:, -own - 1 : -1] * theirs[:, -1:])) + theirs[:, -1:]
    share = max(_PART_DRIFT, design.integrand.precision**0.5)
    return bool((np.abs(ours - theirs)[:, :own] <= share * sizes).all())


def _identity(integrand: Integrand) -> dict[str, Array]:
    return {
        "distribution": integrand.law.place(integrand.first.z),
        "function": integrand.first_table,
        "mean": integrand.declared.values[None],
        "probability": integrand.law.probabilities(integrand.first.z),
    }


def _description(design: Design) -> str:
    return f"{design.rule} {design.key} {design.controls.names}"
