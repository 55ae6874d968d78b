"""Cross-fitting: each block is adjusted with coefficients fitted without it."""

import numpy as np

from cvmc.core.fits.regression import Fit, Problem, Regression


def fit_unbiased(problem: Problem) -> Fit:
    problem.require_spare_rows("unbiased")
    summary, regression = problem.summary, Regression.on_kept_controls(problem)
    solution = regression.solve()
    pooled = solution.as_fit("ols", problem.rank)
    weights = regression.blocks.x_sums[:, :1]
    feature_means = regression.blocks.x_sums / weights
    # What each block's adjustment changes by when its own rows are left out of the slopes.
    changes = solution.deletion_effects(feature_means - regression.known_point)
    adjusted = regression.blocks.y_sums / weights - feature_means @ solution.terms + changes
    deviations = (adjusted - summary.shares @ adjusted) * summary.odds[:, None]
    # Blocks share their training rows, which their spread alone does not show: take the larger.
    is_larger = summary.variance_of(deviations) > summary.variance_of(pooled.deviations)
    return Fit(
        "unbiased",
        pooled.coefficients,
        np.where(is_larger, deviations, pooled.deviations),
        pooled.parameters,
        correction=summary.shares @ changes,
    )
