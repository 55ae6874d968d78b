"""Choose a point set and controls by variance times cost, with cost counted in operations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.inputs.options import Options
from cvmc.core.rng import stream
from cvmc.simulation.expectation.assessment import LEAST_EXACT_DRAWS
from cvmc.simulation.expectation.control_sets import NO_CONTROLS, ControlSet
from cvmc.simulation.expectation.exposure import TailProbe
from cvmc.simulation.expectation.fitting import Sample
from cvmc.simulation.expectation.growth import REPLICATES
from cvmc.simulation.expectation.integrand import NotFiniteError
from cvmc.simulation.expectation.readings import ROUNDING, Means, decay_rate, part_errors
from cvmc.simulation.expectation.rules import Rule, Sobol
from cvmc.simulation.expectation.tally import Design, Tally, filled

_TRIAL_REPLICATES = 8
# What controls leave has heavy tails, which a shorter run would not show.
LEAST_DRAWS = 4096
# A pilot is noisy, and overstates what controls add to larger Sobol sets, so a change of points or
# of controls must win by this factor.
_HANDICAP = 1.3
_MOST_PROBED_DIMENSIONS = 1000


class Choice(NamedTuple):
    """The best design, the draws that it should need, and the draws that finding it took."""

    design: Design
    forecast: float
    spent: int


class _Trial(NamedTuple):
    design: Design
    errors: Array
    spread: Array
    points: int

    @property
    def error(self) -> Array:
        """One point's share of the error. The levels' geometric mean is steadier than any one."""
        each = self.errors * np.sqrt(self.points / 2.0 ** np.arange(len(self.errors))[::-1, None])
        logs = np.log(np.maximum(each, ROUNDING * self.spread + TINY))
        return np.asarray(np.exp(logs.sum(axis=0) / len(logs)))


@dataclass(frozen=True)
class Pilot:
    """A search of about `budget` draws, for a run that `base` would finish in `forecast`."""

    base: Design
    options: Options
    budget: int
    forecast: float
    tolerance: Array | None

    def choose(self, rules: Sequence[Rule], finds_controls: bool) -> Choice:
        base, spent = self.base, 0
        sets, own = [base.controls], base.controls.coefficients
        if finds_controls or not base.is_frozen:
            size = min(max(self.budget // 8, 64), 2048)
            sample = Sample.of(base.integrand, (*base.key, 0, 0, 0), size)
            if finds_controls:
                sets += sample.candidates(self.budget, self.budget * base.cost)
            if not base.is_frozen:
                own = sample.coefficients(base.controls, self.options)
            spent = sample.spent
            if (
                finds_controls
                and base.integrand.law.has_quick_quantiles
                and base.integrand.law.dimension <= _MOST_PROBED_DIMENSIONS
            ):
                probe = TailProbe.of(base.integrand, stream(*base.key, 0, 2, 0))
                sets = [probe.applied_to(each, sample) for each in sets]
                base, spent = replace(base, controls=sets[0]), spent + probe.draws
        trials = self._trials(base.rule, sets, own, 0)
        spent += _TRIAL_REPLICATES * trials[0].points
        for number, rule in enumerate(rules, 1):
            try:
                found = [] if rule == base.rule else self._trials(rule, sets, own, number)
            except NotFiniteError:  # these points go where the function's formula cannot
                continue
            trials += found
            spent += _TRIAL_REPLICATES * found[0].points if found else 0
        draws = self._draws_needed(trials)
        costs = [trial.design.cost * _HANDICAP ** _changes(trial.design, base) for trial in trials]
        best = int(np.argmin(np.where(np.isnan(draws), np.inf, draws * costs)))
        key = (*base.key[:-1], base.key[-1] + 1)
        return Choice(replace(trials[best].design, key=key) if best else base, draws[best], spent)

    def _trials(
        self, rule: Rule, sets: Sequence[ControlSet], own: Array | None, number: int
    ) -> list[_Trial]:
        """Every set on the same few replicates of `rule`. `own` is the base's coefficients."""
        base = self.base
        has_uniforms = isinstance(rule, Sobol) and not (
            rule.is_mirrored and base.integrand.law.is_normal
        )
        usable = [each for each in sets if has_uniforms or not each.needs_uniforms]
        if not usable:
            return []
        union = replace(
            NO_CONTROLS,
            names=tuple(name for each in usable for name in each.names),
            rows=lambda points: np.concatenate([each.rows(points) for each in usable]),
        )
        design = replace(base, rule=rule, controls=union, key=(*base.key, 0, 1, number))
        units = min(max(self.budget // (4 * _TRIAL_REPLICATES), 8), 1024) // design.unit
        tally = Tally.empty(_TRIAL_REPLICATES, 1 << max(units.bit_length() - 1, 0), design.width)
        means, first, trials = Means.of(design, filled(design, tally, None)), 0, []
        for each in usable:
            coefficients, residuals = (
                own if each is sets[0] else each.coefficients,
                means.values,
            )
            if coefficients is not None:
                columns = means.controls[..., first : first + len(coefficients)]
                residuals, first = residuals - columns @ coefficients, first + len(coefficients)
            tried = replace(base, rule=rule, controls=each)
            trials.append(
                _Trial(tried, part_errors(residuals), means.spread, tally.size * design.unit)
            )
        return trials

    def _draws_needed(self, trials: Sequence[_Trial]) -> Array:
        """For each trial to match the first's accuracy."""
        first, tolerance = trials[0], self.tolerance
        errors = np.array([trial.error for trial in trials])
        rate = decay_rate(first.design, first.errors)
        is_sobol = np.array([isinstance(trial.design.rule, Sobol) for trial in trials])
        # Sobol points will gain this much more by the end of the run, and the others nothing.
        ahead = max(2 * self.forecast / REPLICATES / first.points, 1) ** (rate - 1)
        with np.errstate(all="ignore"):
            scale = errors[0] if tolerance is None else np.maximum(tolerance, TINY)
            variances = ((errors / scale) ** 2).sum(axis=1)
            ratios = variances / variances[0]
            power = 1 if tolerance is None else 1 / rate
            draws: Array = self.forecast * np.where(is_sobol, ratios**power, ratios * ahead)
        for j, trial in enumerate(trials[1:], 1):
            if ((trial.spread == 0) & (first.spread > 0)).any():
                draws[j] = np.inf  # these points missed a rare event
            elif (
                tolerance is not None
                and (is_exact := trial.errors[0] <= ROUNDING * trial.spread).any()
            ):
                by_rule_of_three = (3 * trial.spread / scale)[is_exact].max()
                draws[j] = max(draws[j], by_rule_of_three, LEAST_EXACT_DRAWS)
        if tolerance is not None:
            for j, trial in enumerate(trials):
                draws[j] = max(draws[j], LEAST_DRAWS)
                while draws[j] < 1e12 and (2.5 * trial.design.unseen_error(draws[j]) > scale).any():
                    draws[j] *= 2
        return draws


def _changes(design: Design, base: Design) -> int:
    return (design.rule != base.rule) + (design.controls is not base.controls)
