"""Least squares: ordinary, cross-fitted, and the default that backs off when it does not help."""

import numpy as np

from cvmc.core.arrays import TINY
from cvmc.core.fits.regression import Fit, Problem, Regression, fit_fixed
from cvmc.core.fits.ridge import fit_ridge

# Least squares is trusted from the first F statistic if the jackknife shows a gain, and from the
# second unless it shows more of a loss than its own noise explains.
_LEAST_F, _CLEAR_F, _JACKKNIFE_NOISE = 4, 10, 1.5


def fit_least_squares(problem: Problem) -> Fit:
    problem.require_spare_rows("ols")
    return Regression.on_kept_controls(problem).solve().as_fit("ols", problem.rank)


def fit_auto(problem: Problem) -> Fit:
    """Least squares where it clearly helps, scaled down where not, and ridge if rows are scarce."""
    summary, rank = problem.summary, problem.rank
    geometry, k = summary.geometry, problem.controls
    if rank == 0:
        return fit_fixed(problem, np.zeros((k, geometry.targets)), "none")
    spare = summary.effective_rows - 1 - rank
    if spare < 2 or (
        spare < rank / 2 and (geometry.least_squares > geometry.rounding_squares).any()
    ):
        return fit_ridge(problem)
    fit = fit_least_squares(problem)
    plain = problem.plain_deviations
    variance, plain_variance = summary.variance_of(fit.deviations), summary.variance_of(plain)
    # 1/F, for the regression's F statistic.
    explained = np.maximum(geometry.squares[k:] - geometry.least_squares, TINY**0.5)
    weakness = geometry.least_squares / explained * (rank / spare)
    is_trusted = (weakness <= 1 / _CLEAR_F) & (variance <= _JACKKNIFE_NOISE * plain_variance)
    if np.count_nonzero(is_trusted) < len(is_trusted):
        is_trusted |= (weakness <= 1 / _LEAST_F) & (variance <= plain_variance)
    if np.count_nonzero(is_trusted) == len(is_trusted):
        return fit
    # The deviations are linear in the scaling, so the jackknife variance is a parabola in it.
    gained = plain - fit.deviations
    best = summary.factors @ (plain * gained) / np.maximum(summary.variance_of(gained), TINY**0.5)
    scaling = np.where(is_trusted, 1.0, np.clip(np.minimum(best, 1 - weakness), 0, 1))
    deviations = fit.deviations + (1 - scaling) * gained
    return Fit("shrunk", fit.coefficients * scaling, deviations, fit.parameters * scaling)


def fit_unbiased(problem: Problem) -> Fit:
    """Cross-fitting: each block is adjusted with coefficients fitted without it."""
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
