"""Ridge regressions on nested sets of columns, each without one fold of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from cvmc.controls.folds import Folds
from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.threads import map_over_cores

Result = TypeVar("Result")

# With fewer columns, starting threads costs more than the solves.
_THREADED_COLUMNS = 100


@dataclass(frozen=True)
class Candidate:
    """One width and penalty, fitted to m targets.

    Attributes
    ----------
    coefficients : (folds, m, width) array
    held_out : (m, n) array
        Each row's prediction, by the fit without its fold.
    influence : (n,) array
        The rows' weights in the intercept of the fit on all the rows.
    """

    coefficients: Array
    held_out: Array
    influence: Array


class RidgePath:
    """The normal equations of (k, n) columns and (m, n) targets: without each fold, then with all.

    Penalties are relative to columns of unit norm.
    """

    def __init__(self, columns: Array, targets: Array, folds: Folds) -> None:
        self.columns, self.folds, self.root = columns, folds, np.sqrt(folds.shares)
        k, shares = len(columns), folds.shares
        x = columns * self.root
        self.scale = 1 / np.sqrt(np.maximum(np.einsum("ji,ji->j", x, x), TINY))
        self.means = x @ self.root * self.scale
        x *= self.scale[:, None]
        y = (targets - (targets @ shares)[:, None]) * self.root
        self.xx = np.zeros((len(folds.slices) + 1, k, k))
        self.yx = np.zeros((len(folds.slices), len(y), k))

        def sum_fold(fold: int) -> Array:
            rows = folds.slices[fold]
            own = x[:, rows] - self.means[:, None] * self.root[rows]
            np.matmul(own, own.T, out=self.xx[fold])
            np.matmul(y[:, rows], own.T, out=self.yx[fold])
            # The other folds' sums are the negatives of these, since the total's are zero.
            unit = self.root[rows] / np.sqrt(max(1 - shares[rows].sum(), EPS))
            sums: Array = np.concatenate([own @ unit, y[:, rows] @ unit])
            return sums

        offsets = self._map(sum_fold, len(folds.slices))
        np.subtract(self.xx.sum(axis=0), self.xx, out=self.xx)
        np.subtract(self.yx.sum(axis=0), self.yx, out=self.yx)
        for xx, yx, sums in zip(self.xx, self.yx, offsets):  # centre on the other folds' own means
            xx -= sums[:k, None] * sums[:k]
            yx -= sums[k:, None] * sums[:k]

    def solve(
        self, penalty: float, widths: Sequence[int], chosen: Array
    ) -> tuple[list[Candidate], float]:
        """A candidate for each width, for the chosen targets; and the least pivot.

        Raises `LinAlgError` if rounding outweighs the penalty.
        """
        from scipy.linalg.blas import dtrsm

        slices, shares, m = self.folds.slices, self.folds.shares, len(chosen)
        candidates = [
            Candidate(np.empty((len(slices), m, width)), np.empty((m, len(shares))), shares.copy())
            for width in widths
        ]

        def solve_without(fold: int) -> float:
            normal, is_whole = self.xx[fold].copy(), fold == len(slices)
            normal.flat[:: len(normal) + 1] += penalty
            upper = np.linalg.cholesky(normal).T
            right = self.means[None] if is_whole else self.yx[fold, chosen]
            half = dtrsm(1.0, upper, right.T, trans_a=True)
            # One factorisation serves every width: a leading block's factor is the factor's own.
            for w, candidate in zip(widths, candidates):
                slopes = dtrsm(1.0, upper[:w, :w], half[:w]).T * self.scale[:w]
                if is_whole:
                    fitted = slopes[0] @ self.columns[:w]
                    candidate.influence[:] *= 1 - (fitted - fitted @ shares)
                else:
                    candidate.coefficients[fold] = slopes
                    candidate.held_out[:, slices[fold]] = slopes @ self.columns[:w, slices[fold]]
            return float(upper.diagonal().min() ** 2)

        return candidates, min(self._map(solve_without, len(self.xx)))

    def _map(self, work: Callable[[int], Result], count: int) -> list[Result]:
        if len(self.columns) <= _THREADED_COLUMNS:
            return [work(fold) for fold in range(count)]
        return map_over_cores(np.errstate(all="ignore")(work), range(count))
