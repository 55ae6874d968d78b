"""Ordinary least squares, and its default form that backs off when the controls do not help."""

import numpy as np

from cvmc.core.arrays import TINY
from cvmc.core.fits.fixed import fit_fixed
from cvmc.core.fits.regression import Fit, Problem, Regression
from cvmc.core.fits.ridge import fit_ridge


def fit_least_squares(problem: Problem) -> Fit:
    problem.require_spare_rows("ols")
    return Regression.on_kept_controls(problem).solve().as_fit("ols", problem.rank)


def fit_auto(problem: Problem) -> Fit:
    """Least squares where it clearly helps, scaled down where not, and ridge if rows are scarce."""
    summary, rank = problem.summary, problem.rank
    geometry, k = summary.geometry, problem.controls
    if rank == 0:
        return fit_fixed(problem, np.zeros((k, len(geometry.y_mean))), "none")
    spare = summary.effective_rows - 1 - rank
    is_exact = spare >= 2 and (geometry.least_squares <= geometry.rounding_squares).all()
    if spare < max(rank / 2, 2) and not is_exact:
        return fit_ridge(problem)
    fit = fit_least_squares(problem)
    plain = problem.plain_deviations
    variance, plain_variance = summary.variance_of(fit.deviations), summary.variance_of(plain)
    # 1/F, for the regression's F statistic.
    explained = np.maximum(geometry.squares[k:] - geometry.least_squares, TINY**0.5)
    weakness = geometry.least_squares / explained * (rank / spare)
    is_trusted = (weakness <= 1 / 4) & (
        variance <= np.where(weakness <= 1 / 10, 1.5, 1) * plain_variance
    )
    if is_trusted.all():
        return fit
    # The deviations are linear in the scaling, so the jackknife variance is a parabola in it.
    gained = plain - fit.deviations
    best = summary.factors @ (plain * gained) / np.maximum(summary.variance_of(gained), TINY**0.5)
    scaling = np.where(is_trusted, 1.0, np.clip(np.minimum(best, 1 - weakness), 0, 1))
    deviations = fit.deviations + (1 - scaling) * gained
    return Fit("shrunk", fit.coefficients * scaling, deviations, fit.parameters * scaling)
