"""The multilevel best linear unbiased estimator (Schaden and Ullmann, 2020): its plan."""

from collections.abc import Mapping

import numpy as np

from cvmc.core.arrays import Array
from cvmc.multifidelity.ensemble import Ensemble, ModelSet, multipliers_of
from cvmc.multifidelity.optimum import best_counts
from cvmc.multifidelity.rounding import LEAST_TARGET_DRAWS, affordable, whole_counts

Draws = dict[ModelSet, int]
Plan = tuple[Draws, dict[ModelSet, Array]]


def plan_blue(ensemble: Ensemble, budget: float) -> Plan:
    """The draws of each set of models, and the coefficients of that set's means."""
    draws = further_draws(ensemble, budget, {})
    if sum(count for models, count in draws.items() if models[0] == 0) < LEAST_TARGET_DRAWS:
        options: list[Draws] = [{(0,): affordable(budget, ensemble.costs[0])}]
        for models in _companions(ensemble, budget):
            first = {models: LEAST_TARGET_DRAWS}
            left = budget - LEAST_TARGET_DRAWS * ensemble.costs_of([models])[0]
            options.append(merged(first, further_draws(ensemble, left, first)))
        draws = min(options, key=lambda option: multipliers_of(_information(ensemble, option))[0])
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
    return {models: first.get(models, 0) + second.get(models, 0) for models in (*first, *second)}


def _information(ensemble: Ensemble, draws: Mapping[ModelSet, int]) -> Array:
    counts = np.array(list(draws.values()), np.float64)
    return np.tensordot(counts, ensemble.information(list(draws)), 1)


def _companions(ensemble: Ensemble, budget: float) -> list[ModelSet]:
    """Affordable sets for the target's few draws: it with ever more of the cheapest models."""
    others = (np.argsort(ensemble.costs[1:]) + 1).tolist()
    sets = [(0, *sorted(others[: count + 1])) for count in range(len(others))]
    is_affordable = LEAST_TARGET_DRAWS * ensemble.costs_of(sets) <= budget
    return [models for models, fits in zip(sets, is_affordable) if fits][-3:]
