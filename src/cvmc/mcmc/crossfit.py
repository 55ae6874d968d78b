"""Ridge regression on nested sets of controls, with each fold adjusted by a fit on the others.

Every set and penalty is a candidate. Candidates are averaged, for each target, with weights that
fall with their variance on the held-out folds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.threads import map_over_cores
from cvmc.mcmc.folds import Folds

# Relative to columns of unit norm. Near a normal posterior, the directions that carry most of the
# gain are nearly redundant, so the first is as small as Cholesky's factorisation allows.
_PENALTIES = (1e-12, 1e-6, 1e-3, 3e-2, 1.0)
# A target leaves the path once a penalty does this much worse than its best.
_WORSE = 1.2
# A penalty this far below every pivot would change nothing.
_IDLE = 3e-3
_THREADED_COLUMNS = 100
_TILE_SIZE = 1 << 21


@dataclass(frozen=True)
class Family:
    """Controls, made on demand for any rows. Each of `widths` leading columns is a candidate."""

    name: str
    columns: Callable[[slice | Array], Array]
    widths: Sequence[int]


@dataclass(frozen=True)
class Adjustment:
    """What a family of controls predicts of m targets.

    Attributes
    ----------
    held_out : (n, m) array
        Each row's prediction, from a fit without its fold. Its expectation is zero.
    coefficients : (folds, k, m) array
    feedback : (blocks, m) array
        What each block does to the estimate through the other folds' coefficients.
    variance : (m,) array
        Of the held-out residuals, times what estimating the coefficients costs. It is infinite if
        nothing could be fitted.
    """

    held_out: Array
    coefficients: Array
    feedback: Array
    variance: Array


def merit(variance: Array) -> Array:
    """A candidate's weight in an average, from its variance for a target of unit variance."""
    weights: Array = np.nan_to_num(np.maximum(variance, EPS**2) ** -2.0)
    return weights


def cross_fit(family: Family, targets: Array, folds: Folds) -> Adjustment:
    """Adjust `targets`, which are centred and of unit variance."""
    sample, y = folds.fitted, targets[folds.fitted_rows]
    columns = family.columns(folds.fitted_rows)
    equations = _Equations(columns, y, sample)
    coefficients = np.zeros((len(sample.slices), columns.shape[1], y.shape[1]))
    feedback = np.zeros((len(sample.edges) - 1, y.shape[1]))
    total, cost, best = np.zeros(y.shape[1]), np.zeros(y.shape[1]), np.zeros(y.shape[1])
    active, least_pivot = np.arange(y.shape[1]), 0.0
    for penalty in _PENALTIES:
        if not active.size or penalty < _IDLE * least_pivot:
            continue
        try:
            solutions, influences, least_pivot = equations.solve(penalty, family.widths, active)
        except np.linalg.LinAlgError:
            continue  # rounding outweighs this penalty
        leading = np.zeros(len(active))
        for width, slopes, influence in zip(family.widths, solutions, influences):
            residuals = y[:, active] - _predict(columns, slopes, sample)
            residuals -= sample.shares @ residuals
            inflation = influence @ influence * sample.effective_rows
            weights = merit(sample.shares @ residuals**2 * inflation)
            coefficients[:, :width, active] += weights * slopes
            sums = sample.block_sums(influence - sample.shares, residuals)
            feedback[:, active] += weights * sums
            total[active] += weights
            cost[active] += weights * inflation
            leading = np.maximum(leading, weights)
        best[active] = np.maximum(best[active], leading)
        active = active[leading * _WORSE**2 >= best[active]]
    share = 1 / np.maximum(total, TINY)
    coefficients *= share
    if sample.n == folds.n:
        held_out = _predict(columns, coefficients, folds)
    else:
        held_out = _predict_in_tiles(family, coefficients, folds)
    residuals = targets - held_out
    residuals -= folds.shares @ residuals
    variance = folds.shares @ residuals**2 * cost * share
    # The coefficients' noise multiplies the controls' mean over all the rows, not only those fitted.
    feedback *= share * (sample.effective_rows / folds.effective_rows) ** 0.5
    return Adjustment(
        held_out, coefficients, feedback, np.where(variance >= 0, variance, np.inf) / (total > 0)
    )


class _Equations:
    """The normal equations without each fold in turn, and last with all, on standardised columns."""

    def __init__(self, columns: Array, y: Array, folds: Folds) -> None:
        shares, k = folds.shares, columns.shape[1]
        self.map = map_over_cores if k > _THREADED_COLUMNS else lambda f, tasks: [*map(f, tasks)]
        self.scale = 1 / np.sqrt(
            np.maximum(np.einsum("i,ij,ij->j", shares, columns, columns), TINY)
        )
        self.shares, self.root = shares, np.sqrt(shares)
        self.means = shares @ columns * self.scale
        self.x = columns * self.scale
        self.x -= self.means
        self.x *= self.root[:, None]
        self.xx = np.zeros((len(folds.slices) + 1, k, k))
        self.xy = np.zeros((len(folds.slices), k, y.shape[1]))
        y = (y - shares @ y) * self.root[:, None]

        def sum_fold(fold: int) -> None:
            rows = folds.slices[fold]
            np.matmul(self.x[rows].T, self.x[rows], out=self.xx[fold])
            np.matmul(self.x[rows].T, y[rows], out=self.xy[fold])

        self.map(sum_fold, range(len(folds.slices)))
        np.subtract(self.xx.sum(axis=0), self.xx, out=self.xx)
        np.subtract(self.xy.sum(axis=0), self.xy, out=self.xy)
        for fold, rows in enumerate(folds.slices):  # centre on the other folds' own means
            root = self.root[rows] / np.sqrt(max(1 - shares[rows].sum(), EPS))
            x_sums = root @ self.x[rows]
            self.xx[fold] -= np.outer(x_sums, x_sums)
            self.xy[fold] -= np.outer(x_sums, root @ y[rows])

    def solve(
        self, penalty: float, widths: Sequence[int], targets: Array
    ) -> tuple[list[Array], list[Array], float]:
        """For each width, the folds' coefficients and the rows' weights in the full fit's intercept.

        The last result is the least pivot.
        """
        rights = [*self.xy[:, :, targets], self.means[:, None]]
        solved = self.map(partial(_solve_nested, penalty, widths), list(zip(self.xx, rights)))
        (*by_fold, whole), pivots = zip(*solved)
        solutions = [
            np.array(slopes) * self.scale[:width, None] for width, *slopes in zip(widths, *by_fold)
        ]
        influences = [self.shares - self.root * (self.x[:, : len(g)] @ g[:, 0]) for g in whole]
        return solutions, influences, min(pivots)


def _solve_nested(
    penalty: float, widths: Sequence[int], system: tuple[Array, Array]
) -> tuple[list[Array], float]:
    """One factorisation serves every width: a leading block's factor is the factor's own."""
    from scipy.linalg.blas import dtrsm

    normal, right = system[0].copy(), system[1]
    normal.flat[:: len(normal) + 1] += penalty
    upper = np.linalg.cholesky(normal).T
    half = dtrsm(1.0, upper, right, trans_a=True)
    return [dtrsm(1.0, upper[:w, :w], half[:w]) for w in widths], upper.diagonal().min() ** 2


def _predict(columns: Array, coefficients: Array, folds: Folds) -> Array:
    width = coefficients.shape[1]
    return np.concatenate(
        [columns[rows, :width] @ c for rows, c in zip(folds.slices, coefficients)]
    )


def _predict_in_tiles(family: Family, coefficients: Array, folds: Folds) -> Array:
    step = _TILE_SIZE // coefficients.shape[1]
    held_out = np.empty((folds.n, coefficients.shape[2]))

    def predict_fold(fold: int) -> None:
        whole = folds.slices[fold]
        for start in range(whole.start, whole.stop, step):
            rows = slice(start, min(start + step, whole.stop))
            with np.errstate(all="ignore"):
                held_out[rows] = family.columns(rows) @ coefficients[fold]

    map_over_cores(predict_fold, range(len(coefficients)))
    return held_out
