"""How many draws of every model to start with, and what they show."""

import math

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.solver import eliminate
from cvmc.multifidelity.equations import EXACT, draws_to_fit
from cvmc.multifidelity.rounding import LEAST_TARGET_DRAWS

# The pilot's draws count towards the estimate, so it may take this much of a small budget.
_MOST_SHARE = 0.6
_MOST_DRAWS = 50_000
# A model is dropped as a predictor when its squared t statistic is below this.
_SIGNIFICANT = 4.0
# Planning for this multiple of the target's residual variance loses at most 3% if it was right.
_CAUTION = 2.0


def affordable_models(costs: Array, budget: float) -> list[int]:
    """The target and the cheapest others, as many as a pilot can pay for."""
    models = [0]
    for model in np.argsort(costs, kind="stable").tolist():
        price = draws_to_fit(len(models)) * costs[[*models, model]].sum()
        if costs[model] < costs[0] and price <= _MOST_SHARE * budget:
            models.append(model)
    return sorted(models)


def pilot_size(models: int, affordable: float) -> int:
    """For a budget that would pay for `affordable` draws of every model.

    A plan's loss from a noisy covariance falls as 1/size, and the pilot's own cost rises as size,
    so the best size grows as the square root of the budget.
    """
    wanted = max(3 * models + 5, 2 * math.sqrt(affordable))
    least = max(draws_to_fit(models - 1), LEAST_TARGET_DRAWS)
    return int(max(min(wanted, _MOST_SHARE * affordable, _MOST_DRAWS), least))


def useful_covariance(values: Array, costs: Array) -> tuple[list[int], Array]:
    """The models that help, and their covariance, from the pilot's (models, draws) `values`.

    A cheap model that correlates by chance would draw budget and add a coefficient's noise. So a
    model stays only if it clearly predicts the target, or a dearer model that stays.
    """
    n = values.shape[1]
    deviations = values - values.mean(axis=1, keepdims=True)
    products = deviations @ deviations.T
    # Of models that determine one another, the cheapest are enough.
    others = np.array([j for j in np.argsort(costs, kind="stable") if costs[j] < costs[0]], int)
    if others.size:
        others = others[
            eliminate(products[np.ix_(others, others)], EXACT * products[others, others])[0]
        ]
    direct = _clear_predictors(products, 0, others.tolist(), n)
    useful = {0, *direct}
    for place in range(len(others) - 1, 0, -1):
        if others[place] in useful:
            useful.update(_clear_predictors(products, others[place], others[:place].tolist(), n))
    models = sorted(useful)
    covariance = products[np.ix_(models, models)] / (n - 1)
    if direct:
        covariance[0, 0] += _unseen_variance(deviations[0], deviations[direct].T)
    return models, covariance


def _unseen_variance(target: Array, predictors: Array) -> float:
    """What to add to the target's own variance, so that the plan does not starve it of draws.

    A few draws seldom show the tail of the residuals, and too few draws of the target cost far
    more than too many. So the plan takes the residuals of draws left out of the fit, and more.
    """
    n, basis = len(target), np.linalg.qr(predictors)[0]
    residuals = target - basis @ (basis.T @ target)
    variance = float(target @ target) / n
    if residuals @ residuals <= EXACT * n * variance:  # the next draw may be the first that differs
        return variance / n
    held_out = residuals / np.maximum(1 - 1 / n - (basis * basis).sum(axis=1), 1 / n)
    return float(_CAUTION * np.mean(held_out**2) - np.mean(residuals**2))


def _clear_predictors(products: Array, model: int, candidates: list[int], n: int) -> list[int]:
    """What backward elimination leaves of `candidates`, as predictors of `model`."""
    while candidates:
        kept, whitener = eliminate(
            products[np.ix_(candidates, candidates)], np.zeros(len(candidates))
        )
        candidates = [candidates[place] for place in kept]
        whitened = whitener.T @ products[candidates, model]
        left = products[model, model] - whitened @ whitened
        losses = (whitener @ whitened) ** 2 / (whitener * whitener).sum(axis=1)
        noise = max(left, EXACT * products[model, model]) / (n - 1 - len(candidates))
        if losses.min() > _SIGNIFICANT * noise:
            return candidates
        candidates.pop(int(losses.argmin()))
    return []
