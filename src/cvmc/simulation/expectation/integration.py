"""One expectation from start to finish: a first look, perhaps pilots, and the run."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.declared import declare_coefficients
from cvmc.core.result import Estimate
from cvmc.core.rng import stream
from cvmc.simulation.expectation import menus
from cvmc.simulation.expectation.control_sets import richest_polynomials
from cvmc.simulation.expectation.fitting import MOST_COLUMNS, Sample
from cvmc.simulation.expectation.growth import REPLICATES, Growth, Look
from cvmc.simulation.expectation.independent import drive_independent
from cvmc.simulation.expectation.integrand import Integrand, NotFiniteError
from cvmc.simulation.expectation.laws import Law
from cvmc.simulation.expectation.pilot import LEAST_DRAWS, Choice, Pilot
from cvmc.simulation.expectation.resuming import Journal, open_checkpoint
from cvmc.simulation.expectation.rules import Independent, Rule
from cvmc.simulation.expectation.settings import Settings
from cvmc.simulation.expectation.tally import Design, Tally
from cvmc.simulation.progress import Report, reporting
from cvmc.simulation.stopping import Stopping, is_shaky

# A pilot takes about this share of the draws ahead, and this many operations of its own.
_PILOT_SHARE = 1 / 12
_PILOT_COST = 3e6
_LEAST_PILOTED_DRAWS = 2048
# Forecasts are rough, so pilots grow in steps: a small one often shortens the run enough.
_FIRST_PILOT_DRAWS, _PILOT_GROWTH, _MOST_PILOT_DRAWS = 2048, 16, 1 << 17
# The driver's streams are 0 and 1.
_FIRST_STREAM, _FIT_STREAM, _RUN_STREAM = 2, 3, 4


def integrate(
    f: Callable[[Any], Any], law: Law, stopping: Stopping, settings: Settings
) -> Estimate:
    """`cvmc.expect`, with findings recorded but not warned of."""
    if not callable(f):
        raise InputError(f"f is {f!r:.60}. Give a function of the draws, then the distribution.")
    rules = menus.rules_for(settings.points, law)
    function, means = menus.function_for(f, law, settings.controls, settings.means)
    with (
        open_checkpoint(stopping, settings, rules[0]) as saved,
        reporting(settings.progress) as report,
    ):
        first = stream(saved.seed, _FIRST_STREAM)
        integrand = Integrand.of(function, law, means, settings.cost, first)
        controls = menus.control_set_for(settings.controls, integrand, f)
        base = Design(
            integrand, rules[0], controls, (saved.seed, _RUN_STREAM, 0), settings.batch_size
        )
        job = _Job(stopping, settings, Journal(saved, []), report, base)
        try:
            design, result = job.run(base, rules)
        except NotFiniteError:
            # Stretched points go further than a plain run would, where a formula may overflow.
            if (plain := menus.rules_for(settings.points, law, stretches=False)) == rules:
                raise
            saved.state, job.journal.pilots = None, []
            design, result = job.run(replace(base, rule=plain[0]), plain)
    details = {
        "seed": result.details.get("seed", saved.seed),
        "seconds": max(time.perf_counter() - saved.began, result.details.get("seconds", 0)),
        "pilot_draws": job.spent,
        "points": design.rule.name,
        "controls": "declared" if integrand.declared.names else design.controls.kind,
    }
    return replace(result, details=details)


class _Job:
    """`spent` counts the draws that are not in the estimate."""

    def __init__(
        self, stopping: Stopping, settings: Settings, journal: Journal, report: Report, base: Design
    ) -> None:
        self.stopping, self.settings, self.journal, self.report = (
            stopping,
            settings,
            journal,
            report,
        )
        first = len(base.integrand.first_table)
        self.spent = first + base.controls.draws
        self.growth = Growth(
            stopping,
            settings.options,
            settings.replicates,
            settings.executor,
            journal.saved.began,
            self._on_task,
            first / max(base.integrand.first_seconds, 1e-6),
        )

    def run(self, base: Design, rules: list[Rule]) -> tuple[Design, Estimate]:
        stopping, settings, design = self.stopping, self.settings, self._settled(base)
        can_choose = settings.controls == "auto" or len(rules) > 1
        earlier = self.journal.earlier_pilots(base.integrand)
        if stopping.n is not None and stopping.n < _LEAST_PILOTED_DRAWS and not settings.pilot:
            design, can_choose = self._unpiloted(design, stopping.n), False
        elif can_choose and (base.rule == Independent() or (stopping.n and not stopping.seconds)):
            draws = stopping.n or min(1 << 15, self.growth.most_draws())
            budget = settings.pilot or int(min(max(draws * _PILOT_SHARE, 512), _MOST_PILOT_DRAWS))
            earlier, can_choose = earlier or [(budget, draws, None, 0)], False
        for pilot in earlier:
            design = self._piloted(design, rules, *pilot).design
        if design.rule == Independent():
            began = self.journal.saved.began
            return design, drive_independent(design, stopping, settings, began, self.report)
        tally = self.journal.earlier_tally(design) or self.growth.first_tally(design)
        while True:
            for look in self.growth.looks(design, tally):
                if look.ending is not None:
                    return design, look.ending
                if can_choose and (budget := self._pilot_budget(look)):
                    limit = (
                        stopping.tolerance(look.result.values) if stopping.has_tolerance else None
                    )
                    choice = self._piloted(design, rules, budget, look.forecast, limit, look.n)
                    break
            is_kept, design = choice.design.key == design.key, choice.design
            tally = (
                look.tally
                if is_kept
                else self.growth.first_tally(design, max(choice.forecast / 4, LEAST_DRAWS))
            )

    def _settled(self, design: Design) -> Design:
        """Freeze coefficients that were given, or that are too many to fit between replicates."""
        controls, options, integrand = design.controls, self.settings.options, design.integrand
        k, is_random = len(controls.names), design.rule == Independent()
        if k and options.coefficients is not None:
            given = declare_coefficients(options.coefficients, controls.names, integrand.names)
            controls = replace(controls, coefficients=given, fitted_on="given")
        elif k > REPLICATES // 4 and controls.coefficients is None and not is_random:
            size = self.settings.pilot or max(256, 6 * k)
            sample = Sample.of(integrand, (design.key[0], _FIT_STREAM), size)
            controls = sample.frozen(controls, sample.coefficients(controls, options))
            self.spent += size
        return design if controls is design.controls else replace(design, controls=controls)

    def _unpiloted(self, design: Design, n: int) -> Design:
        """A run too short to spare a pilot takes the few polynomials that it can fit by itself."""
        if self.settings.controls != "auto":
            return design
        most = (
            min(n // 20, MOST_COLUMNS)
            if design.rule == Independent()
            else min(n // design.unit // 16, 5)
        )
        return replace(design, controls=richest_polynomials(design.integrand.law, most))

    def _pilot_budget(self, look: Look) -> int:
        """The draws for a pilot now: none, unless enough of the run is ahead to repay them."""
        pilots, ahead = self.journal.pilots, look.forecast - look.n
        if self.settings.pilot is not None:
            budget = 0 if pilots else self.settings.pilot
        else:
            first = _FIRST_PILOT_DRAWS * max(look.design.integrand.law.dimension // 16, 1)
            most = min(pilots[-1][0] * _PILOT_GROWTH if pilots else first, _MOST_PILOT_DRAWS)
            budget = int(min(max(ahead * _PILOT_SHARE, 512), most))
            is_long = (
                ahead > _LEAST_PILOTED_DRAWS
                and ahead * look.design.cost > _PILOT_COST * 4 ** len(pilots)
            )
            budget *= is_long and (not pilots or budget >= 4 * pilots[-1][0])
        # While events are still rare, a pilot would be blind to them.
        is_blind = budget and (is_shaky(look.result) | np.isnan(look.result.standard_error)).all()
        return 0 if is_blind else budget

    def _piloted(
        self,
        design: Design,
        rules: list[Rule],
        budget: int,
        forecast: float,
        tolerance: Array | None,
        drawn: int,
    ) -> Choice:
        pilot = Pilot(design, self.settings.options, budget, forecast, tolerance)
        choice = pilot.choose(rules, self.settings.controls == "auto")
        self.journal.pilots.append((budget, forecast, tolerance, drawn))
        self.spent += choice.spent + drawn * (choice.design.key != design.key)
        return choice

    def _on_task(self, design: Design, tally: Tally, done: float, goal: float | None) -> None:
        self.journal.keep(design, tally)
        self.report(done, goal)
