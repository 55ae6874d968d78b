"""The variance that the controls saved, measured more steadily than the jackknife can."""

import math

import numpy as np

from cvmc.core.arrays import TINY, Array, diagonal
from cvmc.core.fits.regression import Fit, Problem
from cvmc.core.records import Spread
from cvmc.core.uncertainty import Uncertainty


def spread_of(problem: Problem, fit: Fit, products: Array) -> Spread | None:
    """The covariances that independent rows give, or None if the blocks show them to be wrong.

    `products` are the centred products of the fit's residuals.
    """
    summary, k = problem.summary, problem.controls
    geometry, rows = summary.geometry, summary.effective_rows
    if fit.batches is not None or rows - fit.parameters.max() < 3:
        return None
    per_row = 1 / (geometry.weight * (rows - 1))
    plain = geometry.value_products
    squares = np.array([diagonal(plain), diagonal(products)])
    deviations = problem.plain_deviations, problem.residual_deviations(fit.coefficients)
    by_blocks = summary.variance_of(np.array(deviations))
    is_real = squares > geometry.rounding_squares
    ratios = np.log(np.maximum(by_blocks[is_real] / squares[is_real] / per_row, TINY))
    # For independent rows a ratio is about χ²/B; the largest of many strays further.
    limit = (3 + math.log(squares.size) / 2) * (2 / len(summary.factors)) ** 0.5
    if np.count_nonzero((ratios > 0.8 * limit) | (ratios < -1.3 * limit)):
        return None
    # Fitted coefficients flatter the residuals, and add noise of their own.
    spare = rows - 1 - fit.parameters
    cost = (rows - 1) * (rows - 2) * per_row / (spare * (spare - 1))
    cost = cost if products.ndim == 1 else np.sqrt(cost) * np.sqrt(cost[:, None])
    return Spread(plain * per_row, products * cost, 1 / geometry.basis.scale[k:])


def gains_of(
    spread: Spread | None, error: Uncertainty, plain: Uncertainty, noise: Array | None
) -> Array:
    """The variance reduction factors. `noise` is what estimated means add to the error."""
    with np.errstate(all="ignore"):
        if spread is None:
            return (plain.standard_error / error.standard_error) ** 2
        variance = np.maximum(diagonal(spread.adjusted), 0)
        if noise is not None:
            variance = variance + (noise / spread.unit) ** 2
        return np.where(plain.standard_error > 0, diagonal(spread.plain) / variance, np.nan)
