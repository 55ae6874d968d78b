"""A family of controls, with each fold adjusted by fits on the others.

Every width and penalty is a candidate. Candidates are averaged, for each target, with weights that
fall with their variance on the held-out folds. Arrays here have one row a column or target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.threads import map_over_cores, serial_blas
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.ridge_path import RidgePath

# A target leaves the path once a penalty does this much worse than its best.
_WORSE = 1.2
# With this many rows a column, no penalty rescues a fit that does no better than the plain mean.
_AMPLE_ROWS = 3
# A penalty this far below every pivot would change nothing.
_IDLE = 3e-3
_TILE_SIZE = 1 << 21


@dataclass(frozen=True)
class Family:
    """Controls, made on demand as a (k, rows) array. The first `widths[i]` of them are one set.

    Near a normal posterior, the directions that carry most of the gain are nearly redundant, so the
    first penalty is as small as Cholesky's factorisation allows.
    """

    name: str
    columns: Callable[[slice | Array], Array]
    widths: Sequence[int]
    penalties: Sequence[float] = (1e-12, 1e-6, 1e-3, 3e-2, 1.0)


@dataclass(frozen=True)
class Adjustment:
    """What a family predicts of m targets.

    Attributes
    ----------
    held_out : (m, n) array
        Each row's prediction, from fits without its fold. Its expectation is zero.
    coefficients : (folds, m, k) array
    feedback : (m, blocks) array
        What each block does to the estimate through the other folds' coefficients.
    merit : (m,) array
        The weight that it deserves in an average: 1 for the plain mean, 0 if the fit failed.
    dissent : (m,) array
        The weighted variance of its candidates' estimates.
    """

    held_out: Array
    coefficients: Array
    feedback: Array
    merit: Array
    dissent: Array


@np.errstate(all="ignore")  # a fit that overflows has no merit
def cross_fit(family: Family, targets: Array, folds: Folds) -> Adjustment:
    """Adjust (m, n) `targets`, whose variances are about 1."""
    sample, y, m = folds.fitted, targets[:, folds.fitted_rows], len(targets)
    with serial_blas():
        path = RidgePath(family.columns(folds.fitted_rows), y, sample)
        coefficients = np.zeros((len(sample.slices), m, len(path.columns)))
        feedback, held_out = np.zeros((m, sample.blocks)), np.zeros(y.shape)
        merits, means, costs = np.zeros((3, len(family.penalties), len(family.widths), m))
        plain = sample.long_run_variances(sample.centred(y)[1])
        active, least_pivot = np.arange(m), 0.0
        floor = float(sample.n > _AMPLE_ROWS * len(path.columns))
        for step, penalty in enumerate(family.penalties):
            if not active.size or penalty < _IDLE * least_pivot:
                continue
            try:
                candidates, least_pivot = path.solve(penalty, family.widths, active)
            except np.linalg.LinAlgError:
                continue
            own = slice(None) if len(active) == m else active
            for stage, (width, fit) in enumerate(zip(family.widths, candidates)):
                mean, residuals = sample.centred(y[own] - fit.held_out)
                cost = fit.influence @ fit.influence * sample.effective_rows
                merit = _merit(sample.long_run_variances(residuals) / plain[own] * cost)
                merits[step, stage, own], means[step, stage, own] = merit, mean
                costs[step, stage] = cost
                weights = merit[:, None]
                coefficients[:, own, :width] += weights * fit.coefficients
                held_out[own] += weights * fit.held_out
                feedback[own] += weights * sample.block_sums(
                    fit.influence - sample.shares, residuals
                )
            best = np.maximum(merits.max(axis=(0, 1)) / _WORSE**2, floor)
            active = active[merits[step].max(axis=0)[own] >= best[own]]
        total = np.maximum(merits.sum(axis=(0, 1)), TINY)
        coefficients /= total[:, None]
        is_thinned = sample.n < folds.n
        held_out = (
            _predict(family, coefficients, folds) if is_thinned else held_out / total[:, None]
        )
    shares = (merits / total).reshape(-1, m)
    cost = (shares * costs.reshape(-1, m)).sum(axis=0)
    before, after = (
        folds.long_run_variances(folds.centred(table)[1]) for table in (targets, targets - held_out)
    )
    merit = _merit(after / before * cost) * (cost > 0)
    # The coefficients' noise multiplies the controls' mean over all rows, not only those fitted.
    thinning = sample.effective_rows / folds.effective_rows
    feedback *= thinning**0.5 / total[:, None]
    dissent = weighted_variance(means.reshape(-1, m), shares) * thinning
    return Adjustment(held_out, coefficients, feedback, merit, dissent)


def weighted_variance(estimates: Array, shares: Array) -> Array:
    """Down each column, whose shares sum to one."""
    variance: Array = (shares * (estimates - (shares * estimates).sum(axis=0)) ** 2).sum(axis=0)
    return variance


def _merit(variance: Array) -> Array:
    merit: Array = np.fmax(np.maximum(variance, EPS**2) ** -2.0, 0)
    return merit


def _predict(family: Family, coefficients: Array, folds: Folds) -> Array:
    step = _TILE_SIZE // coefficients.shape[2]
    held_out = np.empty((coefficients.shape[1], folds.n))

    @np.errstate(all="ignore")
    def predict_fold(fold: int) -> None:
        whole = folds.slices[fold]
        for start in range(whole.start, whole.stop, step):
            rows = slice(start, min(start + step, whole.stop))
            held_out[:, rows] = coefficients[fold] @ family.columns(rows)

    map_over_cores(predict_fold, range(len(coefficients)))
    return held_out
