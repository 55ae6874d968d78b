"""From a covariance, costs and a budget to an `Allocation`."""

from typing import Any, Literal, get_args

import numpy as np

from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import as_columns
from cvmc.core.inputs.options import require_choice
from cvmc.multifidelity.allocation import Allocation
from cvmc.multifidelity.blue import Plan, plan_blue
from cvmc.multifidelity.classical import plan_mfmc, plan_mlmc
from cvmc.multifidelity.ensemble import Ensemble, read_budget, read_costs, read_covariance
from cvmc.multifidelity.rounding import affordable, require_enough

Method = Literal["blue", "mlmc", "mfmc"]

# Beyond this, floating point cannot count draws.
_MOST_DRAWS = 1e15


def allocate(covariance: Any, costs: Any, budget: float, *, method: Method = "blue") -> Allocation:
    """Share a budget among models so that the first one's mean has the least variance.

    Use this to plan runs that you make yourself, or to see what cheaper models could gain. If the
    models are Python functions, `simulate` also estimates the covariance and makes the runs.

    Parameters
    ----------
    covariance : (m, m) array
        Of the models' values on the same input. Model 0 is the target.
    costs : (m,) array
        Of one run of each model. Costs with names are matched to a dataframe's columns.
    budget : float
        In the unit of the costs.
    method : {"blue", "mlmc", "mfmc"}
        The multilevel best linear unbiased estimator is never worse than the others, which are
        here for comparison: multilevel Monte Carlo over the models in their given order, and
        multifidelity Monte Carlo.

    Returns
    -------
    Allocation
        Whole numbers of draws within the budget, at least five of them of the target.

    Examples
    --------
    >>> import cvmc
    >>> plan = cvmc.multifidelity.allocate([[1, 0.99], [0.99, 1]], [1, 0.01], budget=100)
    >>> plan.model_sets
    {(0, 1): 59, (1,): 4040}
    >>> round(plan.variance_reduction_factor)
    17
    """
    require_choice("method", method, get_args(Method))
    matrix = read_covariance(covariance)
    is_named = hasattr(covariance, "columns") and hasattr(costs, "items")
    names = as_columns(covariance, "covariance").names if is_named else None
    prices, budget = read_costs(costs, len(matrix), names), read_budget(budget)
    require_enough(budget, prices[0])
    if budget / prices.min() > _MOST_DRAWS:
        raise InputError(
            f"A budget of {budget:g} buys {budget / prices.min():.2g} runs of the cheapest model, "
            f"past the limit of {_MOST_DRAWS:.0e}. A model that cheap has in effect a known mean: "
            "give it to cvmc.simulate as a control."
        )
    deviations = np.sqrt(np.maximum(matrix.diagonal(), 0))
    # A constant model tells nothing, and the target can stand in for any that costs as much.
    is_useful = (deviations > 0) & (prices < prices[0]) & (deviations[0] > 0)
    used = np.r_[0, np.flatnonzero(is_useful)]
    scale = deviations[used]
    if len(used) == 1:
        alone: Plan = {(0,): affordable(budget, prices[0])}, {(0,): np.ones(1)}
        scale, (draws, weights) = np.ones(1), alone
    else:
        ensemble, scale = Ensemble.of(matrix[np.ix_(used, used)], prices[used]), scale / scale[0]
        if method == "mlmc":
            draws, weights = plan_mlmc(ensemble, budget, scale)
        else:
            draws, weights = (plan_blue if method == "blue" else plan_mfmc)(ensemble, budget)
    model_sets, coefficients, variance = {}, {}, 0.0
    for members in sorted(draws):
        models = used[list(members)]
        key, row = tuple(models.tolist()), weights[members] / scale[list(members)]
        model_sets[key], coefficients[key] = draws[members], row
        variance += max(float(row @ matrix[np.ix_(models, models)] @ row), 0) / draws[members]
    plain = float(matrix[0, 0] * prices[0] / budget)
    return Allocation(method, model_sets, coefficients, variance, plain, prices, budget)
