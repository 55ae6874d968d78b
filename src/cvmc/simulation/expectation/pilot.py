"""Choose a point set and controls by variance times cost, with cost counted in operations."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cvmc.controls.requests import Taylor
from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import TINY, Array
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import Rows
from cvmc.core.rng import stream
from cvmc.simulation.expectation.assessment import ROUNDING, Means
from cvmc.simulation.expectation.control_sets import NO_CONTROLS, ControlSet, richest_polynomials
from cvmc.simulation.expectation.expansions import taylor_set
from cvmc.simulation.expectation.growth import (
    LEAST_EXACT_DRAWS,
    REPLICATES,
    decay_rate,
    part_errors,
)
from cvmc.simulation.expectation.integrand import Integrand, NotFiniteError, require_finite
from cvmc.simulation.expectation.rules import Points, Rule, Sobol
from cvmc.simulation.expectation.surrogates import index_set, product_set
from cvmc.simulation.expectation.tally import Design, Tally, filled

# Heavier controls leave heavier residuals, whose intervals cover badly. Hermite's fourth has 639.
MOST_KURTOSIS = 1000
_MOST_COLUMNS = 70
# Controls that are made for each output apart are tried for this many outputs at most.
_FEW_OUTPUTS = 4
_PILOT_REPLICATES = 8
# A pilot is noisy, and overstates what controls add to larger Sobol sets: a change must win by this.
_HANDICAP = 1.5
_FIT_STREAM, _TRIAL_STREAM = 3, 4


class Sample(NamedTuple):
    """Independent draws on which to fit coefficients."""

    points: Points
    table: Array

    @classmethod
    def of(cls, integrand: Integrand, seed: int, size: int) -> "Sample":
        points = Points(integrand.law.sample(stream(seed, _FIT_STREAM), size))
        table = integrand.table(points.z.copy()).copy()
        require_finite(table, integrand.law, points.z)
        return cls(points, table)

    def coefficients(self, integrand: Integrand, controls: ControlSet, options: Options) -> Array:
        """For the declared controls if there are any, and otherwise for `controls`."""
        m, declared = len(integrand.names), integrand.declared
        if controls.coefficients is not None:
            return controls.coefficients
        if not (declared.names or controls.names):
            return np.zeros((0, m))
        columns = self.table[:, m:] if declared.names else controls.rows(self.points).T
        rows = Rows(
            Columns("values", self.table[:, :m], integrand.names),
            Columns("controls", columns, declared.names or controls.names),
        )
        means = integrand.means if declared.names else 0.0
        return estimate_rows(rows, means, replace(options, check_means=False)).coefficient_matrix

    def frozen(self, integrand: Integrand, controls: ControlSet, options: Options) -> ControlSet:
        if controls.coefficients is not None:
            return controls
        coefficients = self.coefficients(integrand, controls, options)
        source = f"from a pilot of {len(self.table):,} rows"
        return replace(controls, coefficients=coefficients, fitted_on=source)


def choose(
    base: Design,
    rules: Sequence[Rule],
    finds_controls: bool,
    options: Options,
    budget: int,
    forecast: float,
    tolerance: Array | None,
) -> tuple[Rule, ControlSet, int]:
    """The best pair for a run that `base` would finish in `forecast` draws, and the draws spent.

    `rules` starts with the rule of `base`.
    """
    integrand, seed = base.integrand, base.key[0]
    sets, spent = [base.controls], 0
    if finds_controls or base.controls.names or integrand.declared.names:
        sample = Sample.of(integrand, seed, min(max(budget // 4, 64), 2048))
        if finds_controls:
            built = _candidates(integrand, budget, len(sample.table))
            sets += [sample.frozen(integrand, each, options) for each in built]
        spent = len(sample.table) + sum(each.draws for each in sets[1:])
        own = sample.coefficients(integrand, base.controls, options)
    else:
        own = np.zeros((0, len(integrand.names)))
    scorer, scores = _Scorer(forecast, tolerance), {}
    for number, rule in enumerate(rules):
        usable = [each for each in sets if not each.needs_uniforms or _has_uniforms(base, rule)]
        trial = replace(base, rule=rule, controls=_union(usable), key=(seed, _TRIAL_STREAM, number))
        units = min(max(budget // (4 * _PILOT_REPLICATES), 8), 1024) // trial.unit
        tally = Tally.empty(_PILOT_REPLICATES, 1 << max(units.bit_length() - 1, 0), trial.width)
        try:
            means = Means.of(trial, filled(trial, tally, None))
        except NotFiniteError:
            if number == 0:
                raise
            continue
        spent += tally.units * trial.unit
        ends = np.cumsum([len(integrand.declared.names) or len(each.names) for each in usable])
        for each, columns in zip(usable, np.split(means.controls, ends[:-1], axis=2)):
            residuals = means.values - columns @ (
                own if each is base.controls else each.coefficients
            )
            design = replace(trial, controls=each)
            changes = (number > 0) + (each is not base.controls)
            score = scorer.score(design, residuals, means.spread, tally.size) * _HANDICAP**changes
            scores[rule, each] = np.nan_to_num(score, nan=np.inf)
    return *min(scores, key=scores.__getitem__), spent


def _candidates(integrand: Integrand, budget: int, rows: int) -> list[ControlSet]:
    law, m = integrand.law, len(integrand.names)
    d, order = law.dimension, min(law.own_orders)
    makers: list[Callable[[], ControlSet]] = [
        lambda: richest_polynomials(law, min(_MOST_COLUMNS, rows // 6), MOST_KURTOSIS)
    ]
    if m <= _FEW_OUTPUTS and d > 1:
        # Differences would call the function between a discrete distribution's atoms.
        if law.is_continuous and order >= 1 and 4 * d < budget:
            makers.append(lambda: index_set(integrand, MOST_KURTOSIS))
        if law.is_continuous and _is_light(integrand) and 20 < 2 * d * d < budget:
            makers.append(lambda: taylor_set(integrand, Taylor(2)))
        cells = min(1 << (budget // d).bit_length() >> 2, 1024)
        if law.has_quick_quantiles and cells >= 8:
            makers.append(lambda: product_set(integrand, cells))
    found = []
    for make in makers:
        with suppress(NotFiniteError):  # the function has no such expansion
            found.append(make())
    return [each for each in found if each.names]


def _is_light(integrand: Integrand) -> bool:
    recurrences = [family.polynomials for family in integrand.law.rows_of]
    return all(each.order >= 2 and each.kurtoses[1] <= MOST_KURTOSIS for each in recurrences)


def _has_uniforms(design: Design, rule: Rule) -> bool:
    return isinstance(rule, Sobol) and not (rule.is_mirrored and design.integrand.law.is_normal)


def _union(sets: Sequence[ControlSet]) -> ControlSet:
    return replace(
        NO_CONTROLS,
        names=tuple(name for each in sets for name in each.names),
        rows=lambda points: np.vstack([each.rows(points) for each in sets]),
    )


class _Scorer:
    """The operations that a design needs to match the first one that was scored."""

    def __init__(self, forecast: float, tolerance: Array | None) -> None:
        self.forecast, self.tolerance = forecast, tolerance
        self.first: tuple[Array, Array, float, float] | None = None

    def score(self, design: Design, residuals: Array, spread: Array, size: int) -> float:
        errors, points = part_errors(residuals), size * design.unit
        # One point's share of the error at each level; their geometric mean is steadier than any.
        each = errors * np.sqrt(points / 2.0 ** np.arange(len(errors))[::-1, None])
        error = np.exp(np.log(np.maximum(each, ROUNDING * spread + TINY)).mean(axis=0))
        if self.first is None:
            scale = error if self.tolerance is None else np.maximum(self.tolerance, TINY)
            rate = decay_rate(design, residuals)
            ahead = max(2 * self.forecast / REPLICATES / points, 1) ** (rate - 1)
            self.first = scale, spread, rate, ahead
            self.variance = self._pooled(error)
        _, first_spread, rate, ahead = self.first
        if ((spread == 0) & (first_spread > 0)).any():
            return np.inf  # these points missed a rare event
        ratio = self._pooled(error) / self.variance
        if not isinstance(design.rule, Sobol):
            ratio *= ahead
        elif self.tolerance is not None:
            ratio **= 1 / rate
        is_exact = errors[0] <= ROUNDING * spread
        if self.tolerance is not None and is_exact.any():
            needed = np.max(3 * spread / self.first[0], where=is_exact, initial=LEAST_EXACT_DRAWS)
            ratio = max(ratio, needed / self.forecast)
        return ratio * design.cost

    def _pooled(self, error: Array) -> float:
        assert self.first is not None
        with np.errstate(over="ignore"):
            return float(np.sum((error / self.first[0]) ** 2)) + TINY
