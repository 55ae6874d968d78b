"""Multilevel and multifidelity Monte Carlo, whose plans have closed forms."""

from itertools import pairwise

import numpy as np

from cvmc.core.arrays import Array
from cvmc.multifidelity.blue import Plan
from cvmc.multifidelity.ensemble import Ensemble, ModelSet
from cvmc.multifidelity.rounding import LEAST_TARGET_DRAWS, whole_counts


def plan_mlmc(ensemble: Ensemble, budget: float, scale: Array) -> Plan:
    """Giles's telescoping sum over the models in their given order, whose deviations are `scale`.

    A level is left out if it is no cheaper than the one before, or if their difference varies
    more than that one does: it could not help even if it were free.
    """
    covariance, costs = ensemble.correlation * scale * scale[:, None], ensemble.costs

    def variance_of(level: ModelSet) -> float:
        signs = np.array([1.0, -1.0])[: len(level)]
        return float(signs @ covariance[np.ix_(level, level)] @ signs)

    chain = [0]
    for model in range(1, len(costs)):
        last = chain[-1]
        if costs[model] < costs[last] and variance_of((last, model)) < variance_of((last,)):
            chain.append(model)
    while True:
        levels: list[ModelSet] = [*pairwise(chain), (chain[-1],)]
        variances, prices = np.array(list(map(variance_of, levels))), ensemble.costs_of(levels)
        if (counts := _square_root_rule(variances, prices, budget)) is not None:
            break
        chain.pop(1)
    coefficients = {s: np.array([1.0, -1.0])[: len(s)] * scale[list(s)] for s in levels}
    return dict(zip(levels, map(int, counts))), coefficients


def plan_mfmc(ensemble: Ensemble, budget: float) -> Plan:
    """Peherstorfer, Willcox and Gunzburger's nested draws, with the models in order of correlation.

    A model is left out if its cost breaks that order: it would get fewer draws than a better one.
    """
    slopes, costs = ensemble.correlation[0] / ensemble.correlation.diagonal(), ensemble.costs
    explained = slopes * ensemble.correlation[0]
    chain = np.argsort(-explained, kind="stable").tolist()
    while True:
        gains = -np.diff(explained[chain], append=0)
        is_disordered = np.diff(gains / costs[chain]) <= 0
        if is_disordered.any():
            chain.pop(int(is_disordered.argmax()) + 1)
            continue
        runs = _square_root_rule(gains, costs[chain], budget)
        if runs is not None and (np.diff(runs) > 0).all():
            break
        chain.pop(1 if runs is None else int((np.diff(runs) <= 0).argmax()) + 1)
    draws, coefficients = {}, {}
    # A draw that the models from place i on all see counts in the mean of each, and against the
    # next one's, which subtracts its mean over the earlier model's draws.
    for place, count in enumerate(np.diff(runs, prepend=0)):
        shares = count / runs[place:] - np.r_[0, count / runs[place:-1]]
        order = np.argsort(chain[place:])
        models = tuple(sorted(chain[place:]))
        draws[models], coefficients[models] = int(count), (shares * slopes[chain[place:]])[order]
    return draws, coefficients


def _square_root_rule(variances: Array, costs: Array, budget: float) -> Array | None:
    """Whole counts that minimise Σ variance/count; None if the least that serve cost too much."""
    least = np.r_[LEAST_TARGET_DRAWS, np.ones(len(costs) - 1)]
    if least @ costs > budget:
        return None
    wanted, is_held = np.sqrt(variances / costs), np.zeros(len(costs), bool)
    counts = least
    while not is_held.all():
        left = budget - least[is_held] @ costs[is_held]
        counts = np.where(is_held, least, wanted * left / (wanted[~is_held] @ costs[~is_held]))
        if (counts >= least).all():
            break
        is_held |= counts < least
    extra = whole_counts(
        np.maximum(counts - least, 0),
        costs,
        budget - least @ costs,
        lambda extra: float((variances / (least + extra)).sum()),
    )
    whole: Array = least + extra
    return whole
