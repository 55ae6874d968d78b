"""Coefficients that minimise the long-run variance: the regression of batch means."""

from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS
from cvmc.core.fits.least_squares import fit_auto
from cvmc.core.fits.regression import Fit, Problem
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.batches import Batches
from cvmc.core.moments.layout import Consecutive, Dealt
from cvmc.core.moments.summary import summarise_rows

# The blocks' own regression is tried only with this many blocks for each of its terms.
_BLOCKS_PER_TERM = 8


def fit_groups(problem: Problem) -> Fit:
    """The rows' fit, unless fitting the groups' means at least halves the variance.

    It does when groups cancel part of the noise themselves, as antithetic pairs do: the rows' fit
    then spends its coefficients on noise that never reaches the estimate.
    """
    summary, by_rows = problem.summary, fit_auto(problem)
    if not 0 < problem.rank < len(summary.factors) // _BLOCKS_PER_TERM or problem.noise is not None:
        return by_rows
    by_groups = fit_long_run(problem, None)
    old, new = summary.variance_of(by_rows.deviations), summary.variance_of(by_groups.deviations)
    return by_groups if (2 * new < old).any() and (new <= 1.25 * old).all() else by_rows


def fit_long_run(problem: Problem, batches: Batches | None) -> Fit:
    """Without `batches` the rows are in groups, and the blocks' own means are regressed."""
    summary, k = problem.summary, problem.controls
    geometry = summary.geometry
    if batches is None:
        offsets, weights = summary.block_offsets, summary.shares
    else:
        offsets = (batches.means() - geometry.basis.shift) * geometry.basis.scale - geometry.means
        weights = batches.weights / batches.weights.sum()
    # Batch means carry the rows' rounding, which is large beside their own smaller spread. Adding
    # the rows' size back lets the rank decision see that.
    size = np.hypot(geometry.means + geometry.basis.shift * geometry.basis.scale,
                    np.sqrt(geometry.squares / geometry.weight))  # fmt: skip
    table = np.where(geometry.varies, offsets, 0) + size
    rows = Rows(Columns("values", table[:, k:]), Columns("controls", table[:, :k]), weights)
    layout = Consecutive() if summary.serial else Dealt()
    precision = np.maximum(summary.precision, 8 * EPS)
    batched = summarise_rows(rows, layout, precision, float(1 / (weights @ weights)))
    fit = fit_auto(Problem.of(batched, size[:k] - problem.gap, problem.noise))
    scale = batched.geometry.basis.scale
    return replace(
        fit,
        name="long-run",
        coefficients=fit.coefficients * scale[:k, None] / scale[k:],
        deviations=fit.deviations / scale[k:],
        batches=batched,
    )
