"""Fractional numbers of draws as whole ones, within the budget."""

from collections.abc import Callable

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError

# With fewer draws of the target, nothing could be said of the estimate's error.
LEAST_TARGET_DRAWS = 5
# Above this count, rounding down costs less than trying both ways does.
_MANY = 500
# Held back, so that a plan's cost is within the budget in whatever order it is added up.
BUDGET_MARGIN = 1 - 1e-14


def affordable(budget: float, cost: float) -> int:
    """The most draws whose cost, as floating point computes it, is within the budget."""
    count = round(budget / cost)
    return max(count - bool(count * cost > budget), 0)


def require_enough(budget: float, cost: float) -> None:
    """Refuse a budget that cannot buy enough draws of the target for an error bar."""
    if budget < LEAST_TARGET_DRAWS * cost:
        raise InputError(
            f"A budget of {budget:g} is too small: {LEAST_TARGET_DRAWS} draws of the target are "
            f"the fewest that give an error bar, and they cost {LEAST_TARGET_DRAWS * cost:g}. "
            "Raise the budget, or check that it is in the costs' unit."
        )


def whole_counts(
    counts: Array, costs: Array, budget: float, variance: Callable[[Array], float]
) -> Array:
    """Round the dearest set up or down, let the cheaper ones share what is left, and so on.

    `variance(counts)` is infinite for counts that give no estimate.
    """
    if len(counts) == 1:
        return np.array([affordable(budget, costs[0])])
    counts, order = counts.copy(), np.argsort(-costs)
    for place, index in enumerate(order):
        settled, later = order[:place], order[place + 1 :]
        left = budget * BUDGET_MARGIN - counts[settled] @ costs[settled]
        most = affordable(left, costs[index])
        down = min(np.floor(counts[index]), most) if later.size else most
        options = []
        for count in {down, min(down + (down < _MANY), most)}:
            option = counts.copy()
            option[index] = count
            if (wanted := counts[later] @ costs[later]) > 0:
                option[later] *= max(left - count * costs[index], 0) / wanted
            options.append(option)
        counts = min(options, key=variance) if len(options) > 1 else options[0]
    return counts
