"""One expectation from start to finish: a first look, perhaps a pilot, and the run."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from cvmc.core.accumulator import Accumulator
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.declared import declare_coefficients
from cvmc.core.inputs.options import Options
from cvmc.core.result import Estimate
from cvmc.core.rng import Seed, seed_of, stream
from cvmc.simulation.driver import drive
from cvmc.simulation.executors import require_executor
from cvmc.simulation.expectation import menus
from cvmc.simulation.expectation.control_sets import richest_polynomials
from cvmc.simulation.expectation.growth import REPLICATES, Growth, Look
from cvmc.simulation.expectation.integrand import Integrand, NotFiniteError, require_finite
from cvmc.simulation.expectation.laws import Law
from cvmc.simulation.expectation.pilot import MOST_KURTOSIS, Sample, choose
from cvmc.simulation.expectation.rules import Independent, Points, Rule
from cvmc.simulation.expectation.tally import Design
from cvmc.simulation.progress import ProgressOption, Report, reporting
from cvmc.simulation.stopping import Stopping, is_shaky, positive, whole_number

# A pilot takes about this share of the draws, and this many operations of its own.
_PILOT_SHARE = 1 / 12
_PILOT_COST = 8e6
_LEAST_PILOTED_DRAWS = 2048
_MOST_PILOT_DRAWS = 1 << 17
# So few controls can be fitted between replicates.
_FEW_CONTROLS = REPLICATES // 4
_FIRST_STREAM, _RUN_STREAM = 2, 5


@dataclass(frozen=True)
class Settings:
    """`cvmc.expect`'s arguments, other than when to stop."""

    _: KW_ONLY
    controls: Any = "auto"
    means: Any = None
    points: str = "auto"
    replicates: int | None = None
    pilot: int | None = None
    cost: float | None = None
    rng: Seed = None
    executor: Executor | None = None
    batch_size: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: ProgressOption = None
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        require_executor(self.executor)
        object.__setattr__(self, "controls", menus.read_controls(self.controls, self.means))
        for name in ("replicates", "pilot", "batch_size"):
            if getattr(self, name) is not None:
                least = 1 if name == "batch_size" else 2
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if self.cost is not None and np.ndim(positive("cost", self.cost)):
            raise InputError(f"cost is {self.cost!r}. Give one number.")
        if self.options.coefficients is not None and self.controls == "auto":
            raise InputError("coefficients was given, but controls is 'auto'. Name the controls.")


def integrate(
    f: Callable[[Any], Any], law: Law, stopping: Stopping, settings: Settings
) -> Estimate:
    """`cvmc.expect`, with findings recorded but not warned of."""
    if not callable(f):
        raise InputError(f"f is {f!r:.60}. Give a function of the draws, then the distribution.")
    began, seed = time.perf_counter(), seed_of(settings.rng)
    rules = menus.rules_for(settings.points, law)
    function, means = menus.function_for(f, law, settings.controls, settings.means)
    integrand = Integrand.of(function, law, means, settings.cost, stream(seed, _FIRST_STREAM))
    controls = menus.control_set_for(settings.controls, integrand, f)
    base = Design(integrand, rules[0], controls, (seed, _RUN_STREAM, 0), settings.batch_size)
    with reporting(settings.progress) as report:
        job = _Job(stopping, settings, began, report, len(integrand.first_table) + controls.draws)
        try:
            design, result = job.run(base, rules)
        except NotFiniteError:
            # Stretched points go further than a plain run would, where a formula may overflow.
            if (plain := menus.rules_for(settings.points, law, stretches=False)) == rules:
                raise
            design, result = job.run(replace(base, rule=plain[0]), plain)
    details = {"seed": seed, "seconds": time.perf_counter() - began, "pilot_draws": job.spent}
    kind = "declared" if integrand.declared.names else design.controls.kind
    return replace(result, details={**details, "points": design.rule.name, "controls": kind})


@dataclass
class _Job:
    """`spent` counts the draws that are not in the estimate."""

    stopping: Stopping
    settings: Settings
    began: float
    report: Report
    spent: int

    def run(self, base: Design, rules: list[Rule]) -> tuple[Design, Estimate]:
        stopping, settings, integrand = self.stopping, self.settings, base.integrand
        rate = len(integrand.first_table) / max(integrand.first_seconds, 1e-6)
        growth = Growth(
            stopping, settings.options, settings.replicates, settings.executor, self.began,
            lambda design, tally, done, goal: self.report(done, goal), rate,
        )  # fmt: skip
        design, tally = self._settled(base), None
        can_choose = settings.controls == "auto" or len(rules) > 1
        if stopping.n is not None and stopping.n < _LEAST_PILOTED_DRAWS and not settings.pilot:
            design = self._unpiloted(design, stopping.n)
        elif can_choose and (
            (stopping.n is not None and stopping.seconds is None) or _is_random(base)
        ):
            forecast = stopping.n or min(1 << 15, growth.most_draws())
            design = self._chosen(design, rules, forecast, None)
        elif can_choose:
            look = next(look for look in growth.looks(design) if self._is_decisive(design, look))
            if look.is_last:
                return design, look.result
            tolerance = stopping.tolerance(look.result.values) if stopping.has_tolerance else None
            chosen = self._chosen(design, rules, look.forecast, tolerance)
            if chosen is design:
                tally = look.tally
            else:
                design, self.spent = chosen, self.spent + look.result.n
        if _is_random(design):
            return design, self._driven(design)
        return design, next(look for look in growth.looks(design, tally) if look.is_last).result

    def _settled(self, design: Design) -> Design:
        """Freeze coefficients that were given, or that are too many to fit between replicates."""
        controls, options, integrand = design.controls, self.settings.options, design.integrand
        k = len(controls.names)
        if k and options.coefficients is not None:
            given = declare_coefficients(options.coefficients, controls.names, integrand.names)
            return replace(
                design, controls=replace(controls, coefficients=given, fitted_on="given")
            )
        if k <= _FEW_CONTROLS or controls.coefficients is not None or _is_random(design):
            return design
        size = self.settings.pilot or max(256, 6 * k)
        self.spent += size
        sample = Sample.of(integrand, design.key[0], size)
        return replace(design, controls=sample.frozen(integrand, controls, options))

    def _unpiloted(self, design: Design, n: int) -> Design:
        """A run too short to spare a pilot takes the few polynomials that it can fit by itself."""
        if self.settings.controls != "auto":
            return design
        columns = min(n // 20, 70 if _is_random(design) else 5)
        return replace(
            design, controls=richest_polynomials(design.integrand.law, columns, MOST_KURTOSIS)
        )

    def _is_decisive(self, design: Design, look: Look) -> bool:
        """Whether the run is over, or has enough ahead of it to repay a pilot."""
        ahead = look.forecast - look.result.n
        is_long = ahead > _LEAST_PILOTED_DRAWS and ahead * design.cost > _PILOT_COST
        # While events are still rare, a pilot would be blind to them.
        is_seen = not (
            is_shaky(look.result) | np.isnan(look.result.uncertainty.standard_error)
        ).all()
        return look.is_last or (is_seen and (is_long or self.settings.pilot is not None))

    def _chosen(
        self, base: Design, rules: list[Rule], forecast: float, tolerance: Array | None
    ) -> Design:
        settings = self.settings
        budget = settings.pilot or int(min(max(forecast * _PILOT_SHARE, 256), _MOST_PILOT_DRAWS))
        finds = settings.controls == "auto"
        rule, controls, spent = choose(
            base, rules, finds, settings.options, budget, forecast, tolerance
        )
        self.spent += spent
        if rule == base.rule and controls is base.controls:
            return base
        chosen = replace(base, rule=rule, controls=controls, key=(base.key[0], _RUN_STREAM, 1))
        return (
            replace(chosen, controls=replace(controls, coefficients=None))
            if finds and _is_random(chosen)
            else chosen
        )

    def _driven(self, design: Design) -> Estimate:
        """Independent draws are rows like any simulator's."""
        integrand, controls, settings = design.integrand, design.controls, self.settings

        def simulator(rng: np.random.Generator, size: int) -> tuple[Columns, Columns]:
            z = integrand.law.sample(rng, size)
            built = Columns("controls", controls.rows(Points(z)).T, controls.names)
            values, declared = integrand.columns(z.copy())
            require_finite(values.take(slice(None)), integrand.law, z)
            return values, built if controls.names else declared

        options = settings.options
        if controls.coefficients is not None:
            options = replace(options, fit="auto", coefficients=controls.coefficients)
        blank = Accumulator(
            controls.means if controls.names else integrand.means,
            fit=options.fit,
            coefficients=options.coefficients,
            check_means=options.check_means and not controls.names,
        )
        seconds = self.stopping.seconds
        left = seconds and max(seconds - (time.perf_counter() - self.began), seconds / 100)
        return drive(
            simulator,
            blank,
            replace(self.stopping, seconds=left),
            rng=design.key[0],
            executor=settings.executor,
            batch_size=settings.batch_size,
            checkpoint=settings.checkpoint,
            progress=self.report,
        )


def _is_random(design: Design) -> bool:
    return design.rule == Independent()
