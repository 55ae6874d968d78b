"""Combine the features into one control for each target.

There may be more features than rows, and most predict nothing. They are added one at a time, each
shrunk by its own evidence. A row's control comes from a fit that did not see that row, so it still
has mean zero, and the gain that it shows is real.

References
----------
Tipping and Faul (2003), Fast marginal likelihood maximisation for sparse Bayesian models.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.solver import eliminate, solve_normal
from cvmc.simulation.generator.features import Plan

_FOLDS, _MOST_STEPS = 10, 64
# A feature is added while its squared t statistic exceeds this.
_LEAST_SQUARED_T = 5.0
# A column is spent when the others leave less than this share of its variance.
_SPENT = 1e-10
# A simulator that foresees its draws, from the state of the generator, can move their mean. The
# controls are given up if theirs is this many standard errors from zero.
_FORESEEN = 5.0
# They are also given up if the residuals follow them from call to call, by this many.
_INTERACTING = 3.5


@dataclass(frozen=True)
class Predictor:
    """Fixed (features, controls) coefficients for the features of `plan`.

    `shares[j, s]` is the share of the variance of target j that the plan's series s explains.
    """

    plan: Plan
    coefficients: Array
    shares: Array

    def reduced(self) -> "Predictor":
        """The same controls, from only the features that they need."""
        plan, is_kept = self.plan.reduced(np.count_nonzero(self.coefficients, axis=1))
        return Predictor(plan, self.coefficients[is_kept], self.shares)


class CrossFit(NamedTuple):
    """The (rows, controls) held-out `controls`, and the `predictor` that all the rows give.

    `gain` is the geometric mean of the targets' variance reductions, beyond the user's controls.
    It leaves out targets with no variance left.
    """

    controls: Array
    predictor: Predictor
    gain: float


@np.errstate(all="ignore")
def cross_fit(
    plan: Plan, features: Array, targets: Array, given: Array, calls: Sequence[int]
) -> CrossFit:
    """Fit the (rows, m) `targets` on (features, rows) `features`, beside the `given` controls.

    `calls` has the number of rows from each call of the simulator.
    """
    width, rows = features.shape
    table = np.concatenate([features, targets.T, given.T])
    table -= table.mean(axis=1, keepdims=True)
    scales = np.abs(table).max(axis=1, initial=TINY)
    table /= scales[:, None]
    table, others = table[: len(table) - given.shape[1]], table[len(table) - given.shape[1] :]
    least = _SPENT * np.vecdot(table, table)
    if len(others):
        table -= solve_normal(others @ others.T, others @ table.T, tolerance=_SPENT).T @ others
    x, y = table[:width], table[width:]
    squares = np.vecdot(y, y)
    # If no feature would enter the fit on all the rows, there is nothing to cross-fit.
    if not ((y @ x.T) ** 2 * rows > _LEAST_SQUARED_T * np.outer(squares, np.vecdot(x, x))).any():
        nothing = Predictor(plan, np.empty((width, 0)), np.zeros((len(y), len(plan.series))))
        return CrossFit(np.empty((rows, 0)), nothing, 1.0)
    edges = np.linspace(0, rows, _FOLDS + 1).astype(int).tolist()
    folds = [slice(start, end) for start, end in pairwise(edges)]
    slopes = _forward_selection(*_training_products(table, folds), width, least)

    held_out = np.concatenate([own @ x[:, fold] for own, fold in zip(slopes, folds)], axis=1)
    left = np.vecdot(y - held_out, y - held_out)
    is_open = squares > least[width:]
    gains = np.where(is_open, squares / np.maximum(left, _SPENT * squares), 1.0)
    gains = np.maximum(gains, 1.0)
    kept = eliminate(held_out @ held_out.T, np.where(gains > 1, 1e-6 * squares, np.inf))[0]
    raw = slopes[:, kept] / scales[:width]
    controls = np.concatenate([features[:, fold].T @ own.T for own, fold in zip(raw, folds)])
    is_foreseen = np.abs(controls.mean(axis=0)) > _FORESEEN * controls.std(axis=0) / rows**0.5
    if is_foreseen.any() or (len(kept) and _rows_interact(y[kept], held_out[kept], calls)):
        gains[:] = 1
    gain = float(np.exp(np.log(gains).sum() / max(np.count_nonzero(is_open), 1)))
    shares = _shares(plan, slopes[-1] * (y @ x.T)) * (1 - 1 / gains)[:, None]
    return CrossFit(controls, Predictor(plan, raw[-1].T, shares), gain)


def _rows_interact(targets: Array, predicted: Array, calls: Sequence[int]) -> bool:
    """Whether the sums of whole calls deny the slope that their (targets, rows) tables show.

    Moment matching and ranking take the luck out of a call's sum, but leave each row following its
    draws. A control would put that luck back. If the rows are independent, a call's sum of
    residuals is uncorrelated with its sum of controls, and this is the score test of that.
    """
    sizes = np.array(calls)
    starts, residuals = sizes.cumsum() - sizes, targets - predicted
    luck = np.add.reduceat(predicted, starts, axis=1) / sizes**0.5
    squares = np.add.reduceat(residuals**2, starts, axis=1)
    # An outlier raises its own call's variance, so one in a small call is no evidence.
    variances = np.maximum(squares, sizes * squares.sum(axis=1, keepdims=True) / sizes.sum())
    # Nor is the rounding of an exact fit.
    variances += _SPENT * sizes * targets.var(axis=1, keepdims=True)
    scores = np.vecdot(luck, np.add.reduceat(residuals, starts, axis=1) / variances**0.5)
    return bool((scores**2 > _INTERACTING**2 * np.vecdot(luck, luck)).any())


def _training_products(table: Array, folds: list[slice]) -> tuple[Array, Array]:
    """The centred products and the row counts, without each fold and then with all the rows."""
    own = np.array([table[:, fold] @ table[:, fold].T for fold in folds])
    sums = np.array([table[:, fold].sum(axis=1) for fold in folds])
    counts = table.shape[1] - np.array([*(fold.stop - fold.start for fold in folds), 0])
    products = np.empty((len(counts), len(table), len(table)))
    products[...] = own.sum(axis=0)
    # The table is centred, so the other rows sum to minus what the fold does.
    products[:-1] -= own + sums[:, :, None] * (sums / counts[:-1, None])[:, None]
    return products, counts


def _forward_selection(products: Array, counts: Array, width: int, least: Array) -> Array:
    """The (training sets, targets, features) slopes. All the fits advance together."""
    targets = products.shape[1] - width
    sets, columns = np.divmod(np.arange(len(products) * targets), targets)
    fits, columns = np.arange(len(sets)), columns + width
    crossed, residual = products[sets, columns, :width], products[sets, columns, columns]
    spare = products.diagonal(axis1=1, axis2=2)[sets, :width]
    # The rows of Cholesky's factor for the features chosen so far, with their penalties.
    factor = np.empty((len(fits), _MOST_STEPS, width))
    chosen, pivots, loadings = [], [], []
    for step in range(_MOST_STEPS):
        evidence = np.where(spare > least[:width], crossed**2 / spare, 0.0)
        best = evidence.argmax(axis=1)
        squared_t = evidence[fits, best] * counts[sets] / np.maximum(residual, TINY)
        is_added = (squared_t > _LEAST_SQUARED_T) & (residual > least[columns])
        if not is_added.any():
            break
        # The penalty that maximises the marginal likelihood shrinks the slope by 1 − 1/t².
        noise = np.maximum(1 / squared_t - 1 / counts[sets], 0)
        pivot = np.where(is_added, np.sqrt(spare[fits, best] / (1 - noise)), 1.0)
        earlier = factor[fits, :step, best][:, None] @ factor[:, :step]
        row = (products[sets, best, :width] - earlier[:, 0]) * (is_added / pivot)[:, None]
        loading = crossed[fits, best] * is_added / pivot
        factor[:, step] = row
        crossed -= row * loading[:, None]
        spare -= row * row
        residual -= loading**2
        chosen.append(best)
        pivots.append(pivot)
        loadings.append(loading)
    slopes = np.zeros((len(fits), width))
    for step in reversed(range(len(chosen))):
        later = np.vecdot(factor[:, step], slopes)
        slopes[fits, chosen[step]] += (loadings[step] - later) / pivots[step]
    return slopes.reshape(len(products), targets, width)


def _shares(plan: Plan, parts: Array) -> Array:
    """Each series' share of the (targets, features) `parts`. Two series halve their product's."""
    owners = np.zeros((len(plan.blocks), len(plan.series)))
    for owner, block in zip(owners, plan.blocks):
        owner[block.first] += 0.5
        owner[block.second] += 0.5
    shares = np.maximum(parts @ owners[plan.block_of_feature], 0)
    return np.asarray(shares / np.maximum(shares.sum(axis=1, keepdims=True), TINY))
