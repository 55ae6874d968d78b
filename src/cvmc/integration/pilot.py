"""Choose a point set and controls by variance times cost, with cost counted in operations."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cvmc.controls.family import NO_CONTROLS, ControlSet
from cvmc.core.arrays import TINY, Array
from cvmc.core.inputs.options import Options
from cvmc.core.rng import stream
from cvmc.integration.exposure import TailProbe
from cvmc.integration.fitting import Sample
from cvmc.integration.growth import REPLICATES
from cvmc.integration.integrand import NotFiniteError
from cvmc.integration.readings import ROUNDING, Means, decay_rate, part_errors
from cvmc.integration.rules import Rule, Sobol
from cvmc.integration.tally import Design, Tally, filled
from cvmc.simulation.stopping import LEAST_EXACT_DRAWS, draws_to_trust

_TRIAL_REPLICATES = 8
# What controls leave has heavy tails, which a shorter run would not show.
LEAST_DRAWS = 4096
# A pilot is noisy, and overstates what controls add to larger Sobol sets, so a change of points or
# of controls must win by this factor.
_HANDICAP = 1.6
_MOST_PROBED_DIMENSIONS = 1000


class Search(NamedTuple):
    """A pilot of about `budget` draws, for a run that has `drawn` of its `forecast` draws."""

    budget: int
    forecast: float
    tolerance: Array | None
    drawn: int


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
    """A search for a better design than `base`."""

    base: Design
    options: Options
    search: Search

    def choose(self, rules: Sequence[Rule], finds_controls: bool) -> Choice:
        sets, own, spent = self._control_sets(finds_controls)
        base = replace(self.base, controls=sets[0])
        trials = self._trials(base.rule, sets, own, 0)
        for number, rule in enumerate(rules, 1):
            if rule != base.rule:
                with suppress(NotFiniteError):  # these points go where the formula cannot
                    trials += self._trials(rule, sets, own, number)
        spent += _TRIAL_REPLICATES * sum({t.design.rule: t.points for t in trials}.values())
        draws = self._draws_needed(trials)
        costs = [trial.design.cost * _HANDICAP ** _changes(trial.design, base) for trial in trials]
        best = int(np.argmin(np.where(np.isnan(draws), np.inf, draws * costs)))
        key = (*base.key[:-1], base.key[-1] + 1)
        return Choice(replace(trials[best].design, key=key) if best else base, draws[best], spent)

    def _control_sets(self, finds_controls: bool) -> tuple[list[ControlSet], Array | None, int]:
        """The base's set and its rivals, the base's coefficients, and the draws that these took."""
        base, budget, law = self.base, self.search.budget, self.base.integrand.law
        sets, own = [base.controls], base.controls.coefficients
        if base.is_frozen and not finds_controls:
            return sets, own, 0
        sample = Sample.of(base.integrand, (*base.key, 0, 0, 0), min(max(budget // 8, 64), 2048))
        if not base.is_frozen:
            own = sample.coefficients(base.controls, self.options)
        if finds_controls:
            sets += sample.candidates(budget, budget * base.cost)
        if finds_controls and law.has_quick_quantiles and law.dimension <= _MOST_PROBED_DIMENSIONS:
            probe = TailProbe.of(base.integrand, stream(*base.key, 0, 2, 0))
            return (
                [probe.applied_to(each, sample) for each in sets],
                own,
                sample.spent + probe.draws,
            )
        return sets, own, sample.spent

    def _trials(
        self, rule: Rule, sets: Sequence[ControlSet], own: Array | None, number: int
    ) -> list[_Trial]:
        """Every set on the same few replicates of `rule`. `own` is the base's coefficients."""
        base, is_normal = self.base, self.base.integrand.law.is_normal
        has_uniforms = isinstance(rule, Sobol) and not (rule.is_mirrored and is_normal)
        usable = [each for each in sets if has_uniforms or not each.needs_uniforms]
        if not usable:
            return []
        union = replace(
            NO_CONTROLS,
            names=tuple(name for each in usable for name in each.names),
            columns=lambda points: np.concatenate([each.columns(points) for each in usable]),
        )
        design = replace(base, rule=rule, controls=union, key=(*base.key, 0, 1, number))
        units = min(max(self.search.budget // (4 * _TRIAL_REPLICATES), 8), 1024) // design.unit
        tally = Tally.empty(_TRIAL_REPLICATES, 1 << max(units.bit_length() - 1, 0), design.width)
        means, first, trials = Means.of(design, filled(design, tally)), 0, []
        for each in usable:
            coefficients, left = own if each is sets[0] else each.coefficients, means.values
            if coefficients is not None:
                columns = means.controls[..., first : first + len(coefficients)]
                left, first = left - columns @ coefficients, first + len(coefficients)
            tried = replace(base, rule=rule, controls=each)
            trials.append(_Trial(tried, part_errors(left), means.spread, tally.size * design.unit))
        return trials

    def _draws_needed(self, trials: Sequence[_Trial]) -> Array:
        """For each trial to match the first's accuracy."""
        first, (_, forecast, tolerance, _) = trials[0], self.search
        errors = np.array([trial.error for trial in trials])
        rate = decay_rate(first.design, first.errors)
        is_sobol = np.array([isinstance(trial.design.rule, Sobol) for trial in trials])
        # Sobol points will gain this much more by the end of the run, and the others nothing.
        ahead = max(2 * forecast / REPLICATES / first.points, 1) ** (rate - 1)
        scale = errors[0] if tolerance is None else np.maximum(tolerance, TINY)
        with np.errstate(all="ignore"):
            variances = ((errors / scale) ** 2).sum(axis=1)
            ratios = variances / variances[0]
            power = 1 if tolerance is None else 1 / rate
            draws: Array = forecast * np.where(is_sobol, ratios**power, ratios * ahead)
        for j, trial in enumerate(trials):
            if ((trial.spread == 0) & (first.spread > 0)).any():
                draws[j] = np.inf  # these points missed a rare event
            elif tolerance is not None:
                draws[j] = _guarded_draws(trial, draws[j], scale, is_rival=j > 0)
        return draws


def _guarded_draws(trial: _Trial, draws: float, tolerance: Array, *, is_rival: bool) -> float:
    """`draws`, or more if the run's floors on its error would not let it stop there."""
    draws = max(draws, LEAST_DRAWS, draws_to_trust(trial.spread, tolerance))
    if is_rival and (is_exact := trial.errors[0] <= ROUNDING * trial.spread).any():
        draws = max(
            draws, (3 * trial.spread[is_exact] / tolerance[is_exact]).max(), LEAST_EXACT_DRAWS
        )
    while draws < 1e12 and (2.5 * trial.design.unseen_error(draws) > tolerance).any():
        draws *= 2
    return draws


def _changes(design: Design, base: Design) -> int:
    return (design.rule != base.rule) + (design.controls is not base.controls)
