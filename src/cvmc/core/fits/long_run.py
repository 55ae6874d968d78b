"""Coefficients that minimise the long-run variance: the regression of batch means."""

from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS
from cvmc.core.fits.least_squares import fit_auto
from cvmc.core.fits.regression import Fit, Problem
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.rows import Rows
from cvmc.core.sums.layout import BLOCKS, Consecutive, Dealt
from cvmc.core.sums.summary import Summary

# Fitting k coefficients on N batches inflates the variance by about 1 + k/N.
BATCHES_PER_CONTROL = 12
# The default tries the batches' regression only with this many of them for each of its terms.
_LEAST_BATCHES_PER_TERM = 8
# It must halve some target's variance, and add no more than the jackknife's noise to any other's.
_LEAST_GAIN, _MOST_LOSS = 2, 1.25


def long_run_if_better(problem: Problem, by_rows: Fit) -> Fit:
    """The rows' fit, unless fitting the means of batches or groups is clearly better.

    It is when neighbours cancel part of the noise themselves, as antithetic pairs do, or when a
    control mixes slow and fast noise. The rows' fit then spends its coefficients on noise that
    never reaches the estimate.
    """
    summary = problem.summary
    if problem.rank >= len(summary.batches) // _LEAST_BATCHES_PER_TERM or problem.noise is not None:
        return by_rows
    by_batches = fit_long_run(problem)
    old = summary.variance_of(by_rows.deviations)
    new = (by_batches.batches or summary).variance_of(by_batches.deviations)
    is_better = (_LEAST_GAIN * new < old).any() and (new <= _MOST_LOSS * old).all()
    return by_batches if is_better else by_rows


def fit_long_run(problem: Problem) -> Fit:
    """Regress the means of runs of rows, as long as there can be enough of them; or of groups."""
    summary, k = problem.summary, problem.controls
    geometry, sums = summary.geometry, summary.batches
    if summary.serial:
        most = max(BLOCKS, 2 << (BATCHES_PER_CONTROL * k - 1).bit_length())
        sums = np.add.reduceat(sums, np.arange(0, len(sums), Consecutive(len(sums), most).length))
    offsets, weights = summary.offsets_of(sums), sums[:, 0] / geometry.weight
    # Batch means carry the rows' rounding, which is large beside their own smaller spread. Adding
    # the rows' size back lets the rank decision see that.
    size = np.hypot(geometry.means + geometry.basis.shift * geometry.basis.scale,
                    np.sqrt(geometry.squares / geometry.weight))  # fmt: skip
    table = np.where(geometry.varies, offsets, 0) + size
    rows = Rows(Columns("values", table[:, k:]), Columns("controls", table[:, :k]), weights)
    layout = Consecutive() if summary.serial else Dealt()
    precision = np.maximum(summary.precision, 8 * EPS)
    batched = Summary.of_rows(rows, layout, precision)
    fit = fit_auto(Problem.of(batched, size[:k] - problem.gap, problem.noise))
    scale = batched.geometry.basis.scale
    return replace(
        fit,
        name="long-run",
        coefficients=fit.coefficients * scale[:k, None] / scale[k:],
        deviations=fit.deviations / scale[k:],
        batches=batched,
    )
