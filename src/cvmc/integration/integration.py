"""One expectation from start to finish: a first look, perhaps pilots, and the run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cvmc.core.errors import InputError
from cvmc.core.inputs.declared import declare_coefficients
from cvmc.core.result import Estimate, finish
from cvmc.core.rng import stream
from cvmc.distributions.laws import Law
from cvmc.integration import budgets, menus
from cvmc.integration.control_sets import richest_polynomials
from cvmc.integration.fitting import MOST_COLUMNS, Sample
from cvmc.integration.growth import REPLICATES, Growth
from cvmc.integration.independent import drive_independent
from cvmc.integration.integrand import Integrand, NotFiniteError
from cvmc.integration.pilot import LEAST_DRAWS, Choice, Pilot, Search
from cvmc.integration.resuming import Journal
from cvmc.integration.rules import Independent, Rule
from cvmc.integration.settings import Settings
from cvmc.integration.tally import Design, Tally
from cvmc.integration.witnesses import PROBES, Witnesses
from cvmc.simulation.progress import Report, reporting
from cvmc.simulation.stopping import Stopping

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
    journal = Journal.open(stopping, settings, rules[0])
    with journal.saved as saved, reporting(settings.progress) as report:
        first = stream(saved.seed, _FIRST_STREAM)
        integrand = Integrand.of(function, law, means, settings.cost, first)
        controls = menus.control_set_for(settings.controls, integrand, f, first)
        key = saved.seed, _RUN_STREAM, 0
        base = Design(
            integrand, rules[0], controls, key, settings.batch_size, saved.path is not None
        )
        job = _Job(
            stopping,
            settings,
            journal,
            report,
            len(integrand.first_table) + PROBES + controls.draws,
        )
        try:
            design, result = job.run(base)
        except NotFiniteError:
            # Stretched points go further than a plain run would, where a formula may overflow.
            if not journal.stretches or menus.rules_for(settings.points, law, False) == rules:
                raise
            job.journal = journal.without_stretching()
            design, result = job.run(base)
    details = {
        "seed": result.details.get("seed", saved.seed),
        "seconds": max(time.perf_counter() - saved.began, result.details.get("seconds", 0)),
        "pilot_draws": job.spent,
        "points": design.rule.name,
        "controls": "declared" if integrand.declared.names else design.controls.kind,
    }
    return finish(replace(result.draft, details=details))


@dataclass
class _Job:
    """`spent` counts the draws that are not in the estimate."""

    stopping: Stopping
    settings: Settings
    journal: Journal
    report: Report
    spent: int
    is_unmixed: bool = False

    def run(self, base: Design) -> tuple[Design, Estimate]:
        stopping, settings, integrand = self.stopping, self.settings, base.integrand
        rules = menus.rules_for(settings.points, integrand.law, self.journal.stretches)
        began, pace = self.journal.saved.began, integrand.draws_per_second
        growth = Growth(stopping, settings, began, self._on_task, pace)
        design = self._settled(base if base.rule == rules[0] else replace(base, rule=rules[0]))
        searches = self.journal.earlier_searches(integrand)
        can_choose = settings.controls == "auto" or len(rules) > 1
        if stopping.n is not None and stopping.n < budgets.LEAST_PILOTED and not settings.pilot:
            design, can_choose = self._unpiloted(design, stopping.n), False
        elif can_choose and (base.rule == Independent() or (stopping.n and not stopping.seconds)):
            # No look at the run will forecast its length, so the one pilot comes first.
            draws = stopping.n or min(1 << 15, growth.most_draws())
            searches, can_choose = searches or [budgets.at_start(draws, settings.pilot)], False
        for search in searches:
            design = self._piloted(design, rules, search).design
        if design.rule == Independent():
            self._require_unmixed(integrand, Witnesses(integrand.first.z, integrand.first_table))
            return design, drive_independent(design, stopping, settings, began, self.report)
        return self._replicated(design, rules if can_choose else [], growth)

    def _replicated(
        self, design: Design, rules: list[Rule], growth: Growth
    ) -> tuple[Design, Estimate]:
        """Grow the run, and start afresh whenever a pilot among `rules` finds a better design."""
        tally = self.journal.earlier_tally(design) or growth.first_tally(design)
        while (look := growth.look(design, tally)).ending is None:
            tally, earlier = look.next_tally, self.journal.searches
            if rules and (search := budgets.due(look, earlier, self.stopping, self.settings.pilot)):
                choice = self._piloted(design, rules, search)
                if choice.design.key != design.key:
                    tally = growth.first_tally(choice.design, max(choice.forecast / 4, LEAST_DRAWS))
                design = choice.design
        return design, look.ending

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
        is_random = design.rule == Independent()
        most = min(n // 20, MOST_COLUMNS) if is_random else min(n // design.unit // 16, 5)
        return replace(design, controls=richest_polynomials(design.integrand.law, most))

    def _piloted(self, design: Design, rules: list[Rule], search: Search) -> Choice:
        pilot = Pilot(design, self.settings.options, search)
        choice = pilot.choose(rules, self.settings.controls == "auto")
        self.journal.searches.append(search)
        self.spent += choice.spent + search.drawn * (choice.design.key != design.key)
        return choice

    def _on_task(self, design: Design, tally: Tally, done: float, goal: float | None) -> None:
        if tally.witnesses is not None:
            self._require_unmixed(design.integrand, tally.witnesses)
        self.journal.keep(design, tally)
        self.report(done, goal)

    def _require_unmixed(self, integrand: Integrand, witnesses: Witnesses) -> None:
        if not self.is_unmixed:
            witnesses.require_unmixed(integrand)
            self.is_unmixed = True
