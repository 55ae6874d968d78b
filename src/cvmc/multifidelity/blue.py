"""The allocation of the multilevel best linear unbiased estimator (Schaden and Ullmann, 2020).

Sharing a budget among sets of models is a c-optimal design problem. With information A_S for each
unit of budget spent on the set S, the variance is the first entry of y = (Σ w_S·A_S)⁻¹·e₀, which is
convex in the shares w. Its slope in w_S is −yᵀ·A_S·y, and that quadratic form is the set's
sensitivity. By the equivalence theorem, the shares are optimal when the sensitivity is equal on the
sets in use and no greater on any other. They are then rounded to whole draws.
"""

from collections.abc import Mapping

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.solver import solve_normal
from cvmc.multifidelity.ensemble import Ensemble, ModelSet, multipliers_of
from cvmc.multifidelity.rounding import LEAST_TARGET_DRAWS, affordable, whole_counts

# The number of draws of each set of models; and those with the coefficients of each set's means.
Draws = dict[ModelSet, int]
Plan = tuple[Draws, dict[ModelSet, Array]]
# The search stops when no set could lower the variance by more than this share.
_DUALITY_GAP = 1e-4
# At this barrier, the shares of the sets that are not in use are far below `_NEGLIGIBLE_SHARE`.
_FINAL_BARRIER = 1e-10
# Backstops on Newton's steps, and on the rounds of adding sets. Stopping early gives a valid plan.
_MOST_STEPS, _MOST_ROUNDS = 80, 40
# So few models form at most 63 sets, and one solve over them all is quicker than a search.
_ALL_SETS_UP_TO = 6
# A set with a smaller share stays only if the variance needs it.
_NEGLIGIBLE_SHARE = 1e-4


def plan_blue(ensemble: Ensemble, budget: float) -> Plan:
    """The draws of each set of models, and the coefficients of that set's means."""
    draws = further_draws(ensemble, budget, {})
    if sum(count for models, count in draws.items() if models[0] == 0) < LEAST_TARGET_DRAWS:
        options: list[Draws] = [{(0,): affordable(budget, ensemble.costs[0])}]
        for models in _affordable_target_sets(ensemble, budget):
            first = {models: LEAST_TARGET_DRAWS}
            left = budget - LEAST_TARGET_DRAWS * ensemble.costs_of([models])[0]
            options.append(merged(first, further_draws(ensemble, left, first)))
        draws = min(options, key=lambda option: variance_of(ensemble, option))
    multipliers = multipliers_of(_information(ensemble, draws))
    counts = np.array(list(draws.values()), np.float64)
    coefficients = counts[:, None] * (ensemble.information(list(draws)) @ multipliers)
    # Whatever the rounding, each model's coefficients must add up to 1 for the target, else 0.
    excess = coefficients.sum(axis=0) - np.eye(len(multipliers))[0]
    largest = (counts[:, None] * ensemble.membership(list(draws))).argmax(axis=0)
    coefficients[largest, np.arange(len(excess))] -= excess
    return draws, {models: row[list(models)] for models, row in zip(draws, coefficients)}


def further_draws(ensemble: Ensemble, budget: float, drawn: Mapping[ModelSet, int]) -> Draws:
    """The whole draws that `budget` is best spent on, given those already `drawn`."""
    if budget < ensemble.costs.min() + ensemble.overhead:
        return {}
    known = _information(ensemble, drawn)
    sets, counts = best_counts(ensemble, budget, known)
    information = ensemble.information(sets)

    def variance(counts: Array) -> float:
        return float(multipliers_of(known + np.tensordot(counts, information, 1))[0])

    counts = whole_counts(counts, ensemble.costs_of(sets), budget, variance)
    return {models: int(count) for models, count in zip(sets, counts) if count}


def merged(first: Mapping[ModelSet, int], second: Mapping[ModelSet, int]) -> Draws:
    """The draws of two plans added together, set by set."""
    return {models: first.get(models, 0) + second.get(models, 0) for models in (*first, *second)}


def variance_of(ensemble: Ensemble, draws: Mapping[ModelSet, int]) -> float:
    """The best estimator's variance after `draws`, for a target whose own variance is 1."""
    return float(multipliers_of(_information(ensemble, draws))[0])


def _information(ensemble: Ensemble, draws: Mapping[ModelSet, int]) -> Array:
    """The information about the means: each set's draws times its inverse correlation."""
    counts = np.array(list(draws.values()), np.float64)
    return np.tensordot(counts, ensemble.information(list(draws)), 1)


def _affordable_target_sets(ensemble: Ensemble, budget: float) -> list[ModelSet]:
    """Affordable sets for the target's few draws: it with ever more of the cheapest models."""
    others = (np.argsort(ensemble.costs[1:]) + 1).tolist()
    sets = [(0, *sorted(others[: count + 1])) for count in range(len(others))]
    is_affordable = LEAST_TARGET_DRAWS * ensemble.costs_of(sets) <= budget
    return [models for models, fits in zip(sets, is_affordable) if fits][-3:]


def best_counts(ensemble: Ensemble, budget: float, drawn: Array) -> tuple[list[ModelSet], Array]:
    """The sets to spend `budget` on, with their fractional draws. `drawn` is information in hand.

    This is column generation: a set joins the problem when its sensitivity is above that of those
    in it, so few of the sets are ever formed.
    """
    models = range(len(ensemble.costs))
    indices = set(range(1, 1 << len(models))) if len(models) <= _ALL_SETS_UP_TO else set()
    by_cost = np.argsort(ensemble.costs).tolist()
    indices |= {1 << j for j in models} | {sum(1 << j for j in by_cost[: n + 1]) for n in models}
    for _ in range(_MOST_ROUNDS):
        sets = [tuple(j for j in models if index >> j & 1) for index in sorted(indices)]
        most = budget / ensemble.costs_of(sets)
        rates = ensemble.information(sets) * most[:, None, None]
        shares, slacks, multipliers = _interior_point(rates, drawn)
        if len(models) <= _ALL_SETS_UP_TO:
            break
        sensitivities = ensemble.sensitivities(multipliers)
        better = np.flatnonzero(
            sensitivities > (1 + _DUALITY_GAP) * sensitivities[list(indices)].max()
        )
        if not better.size:
            break
        indices.update(_entering_sets(better[np.argsort(-sensitivities[better])], len(models)))
    kept = _support(rates, drawn, shares * (slacks < _NEGLIGIBLE_SHARE**0.5))
    counts = most * shares / shares[kept].sum()
    return [sets[index] for index in kept], counts[kept]


def _entering_sets(ranked: Array, models: int) -> list[int]:
    """The sets to add to the problem: the best few, and for variety the best of each size."""
    firsts = np.unique(np.bitwise_count(ranked), return_index=True)[1]
    return [*ranked[:models].tolist(), *ranked[firsts].tolist()]


def _interior_point(rates: Array, drawn: Array) -> tuple[Array, Array, Array]:
    """The optimal shares, each set's relative shortfall in sensitivity, and the multipliers y.

    This is the primal-dual Newton method for sensitivity + slack = price and share·slack → 0.
    Its steps do not depend on the problem's scaling, which spans twenty orders of magnitude.
    """
    count, flat = len(rates), rates.reshape(len(rates), -1)
    shares, slacks, identity = np.full(count, 1 / count), None, np.eye(len(drawn))
    length = 0.0
    for _ in range(_MOST_STEPS):
        inverse = solve_normal(drawn + (shares @ flat).reshape(drawn.shape), identity)
        multipliers = inverse[0]
        gradients = rates @ multipliers
        sensitivities = gradients @ multipliers
        unit = shares @ sensitivities
        sensitivities /= unit
        if slacks is None:
            slacks = 2 * sensitivities.max() - sensitivities
        barrier, shortfalls = shares @ slacks / count, 1 - sensitivities / sensitivities.max()
        if barrier < _FINAL_BARRIER and shares @ shortfalls < _DUALITY_GAP:
            break
        # Long steps earn a bolder aim; the barrier never runs far ahead of the true gap.
        aim = max(barrier * max(0.05, (1 - length) ** 2), 0.01 * (shares @ shortfalls) / count)
        aim = max(min(aim, barrier), _FINAL_BARRIER / 2)
        curvature = 2 * gradients @ inverse @ gradients.T / unit + np.diag(slacks / shares)
        pulls = solve_normal(curvature, np.c_[sensitivities + aim / shares, np.ones(count)])
        step = pulls[:, 0] - pulls[:, 1] * pulls[:, 0].sum() / pulls[:, 1].sum()
        slack_step = aim / shares - slacks - slacks * step / shares
        length = 1 / max(1, (-step / shares).max() / 0.9)
        shares = shares + length * step
        slacks = slacks + slack_step / max(1, (-slack_step / slacks).max() / 0.99)
    return shares, shortfalls, multipliers


def _support(rates: Array, drawn: Array, shares: Array) -> Array:
    """The sets in use, after dropping each negligible one that the variance does not need."""

    def variance() -> float:
        return float(multipliers_of(drawn + np.tensordot(shares, rates, 1))[0])

    allowed = variance() * (1 + _DUALITY_GAP / 10)
    for index in np.flatnonzero((shares > 0) & (shares < _NEGLIGIBLE_SHARE)):
        share, shares[index] = shares[index], 0
        if variance() > allowed:
            shares[index] = share
    return np.flatnonzero(shares)
