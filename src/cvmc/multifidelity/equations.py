"""The best linear unbiased estimate of the models' means, with the covariance taken from the runs.

A set's inverse covariance is a chain of regressions: each of its models on those that were run more
often. So each regression gives one equation for the means, which says that its residuals average
zero, and the estimate solves them all by weighted least squares. Each regression is fitted on
every draw that has its models, not on the pilot alone. For nested sets this is Gaussian maximum
likelihood, and it needs no draw that ran every model.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.solver import eliminate, solve_normal
from cvmc.multifidelity.ensemble import UNIDENTIFIED, ModelSet, runs_per_model
from cvmc.multifidelity.moments import BLOCKS, Runs, centred

# A residual with no more than this share of a model's variance is rounding.
EXACT = 1e-12
# An equation's variance is taken as at least this share, so that the others keep their digits.
_LEAST_VARIANCE = 1e-9


def draws_to_fit(predictors: int) -> int:
    """The fewest draws for a regression. With fewer, its own noise takes much of what it gains."""
    return 2 * predictors + 4 if predictors else 2


@dataclass(frozen=True)
class Equation:
    """``rows @ means = sides``, for all the draws and then without each block in turn.

    `models` lists the predictors and then the model that they predict. `counts` is the number of
    draws that the equation averages, and `variances` that of one residual.
    """

    models: ModelSet
    rows: Array
    sides: Array
    counts: Array
    variances: Array
    is_exact: bool


@dataclass(frozen=True)
class Solution:
    """Every model's mean for all the draws, then without each block, in the runs' units.

    `variances` are those that the regressions predict: steadier than the jackknife's, but hopeful.
    """

    means: Array
    variances: Array
    target_equation: Equation


def solve_means(runs: Runs) -> Solution:
    """Solve all the regressions' equations for the means, by weighted least squares."""
    width = len(runs.names)
    equations = [_equation(runs, models, sets) for models, sets in _regressions(runs).items()]
    normal, right = np.zeros((BLOCKS + 1, width, width)), np.zeros((BLOCKS + 1, width))
    for equation in equations:
        weighted = equation.rows * (equation.counts / equation.variances)[:, None]
        normal += weighted[:, :, None] * equation.rows[:, None, :]
        right += weighted * equation.sides[:, None]
    means = [solve_normal(*system, tolerance=UNIDENTIFIED) for system in zip(normal, right)]
    variances = solve_normal(normal[0], np.eye(width), tolerance=UNIDENTIFIED).diagonal()
    own = [equation for equation in equations if equation.models[-1] == 0]
    return Solution(np.array(means), variances, max(own, key=lambda e: e.counts[0]))


def _regressions(runs: Runs) -> dict[ModelSet, list[ModelSet]]:
    """Each regression's models, and the sets whose draws it averages."""
    draws, width = runs.draws, len(runs.names)
    totals = runs_per_model(draws, width)
    is_member = np.array([[model in members for model in range(width)] for members in draws])
    counts = np.array(list(draws.values()))

    def draws_with(models: list[int]) -> int:
        return int(counts[is_member[:, models].all(axis=1)].sum())

    regressions = defaultdict(list)
    for members in draws:
        chain = sorted(members, key=lambda model: (-totals[model], -model))
        for place, model in enumerate(chain):
            predictors = chain[:place]
            while predictors and draws_with([*predictors, model]) < draws_to_fit(len(predictors)):
                fewer = ([p for p in predictors if p != dropped] for dropped in predictors)
                predictors = max(fewer, key=lambda rest: draws_with([*rest, model]))
            if totals[model] >= draws_to_fit(0):
                regressions[(*predictors, model)].append(members)
    return regressions


def _equation(runs: Runs, models: ModelSet, sets: list[ModelSet]) -> Equation:
    """Regress the last of `models` on the others, and average its residuals over `sets`."""
    counts, _, products = centred(_total_and_leave_one_out(runs.pooled(models)))
    squares = products[0].diagonal()
    kept = eliminate(products[0, :-1, :-1], EXACT * squares[:-1])[0]
    # A block may hold all the variation of a rare model; without it, the ridge gives a slope of 0.
    normal = products[:, kept][:, :, kept] + np.diag(EXACT / 100 * squares[kept])
    mixed = products[:, kept, -1]
    slopes = np.linalg.solve(normal, mixed[..., None])[..., 0]
    left = products[:, -1, -1] - (slopes * mixed).sum(axis=1)
    local = np.zeros((BLOCKS + 1, len(models)))
    local[:, kept], local[:, -1] = -slopes, 1
    rows = np.zeros((BLOCKS + 1, len(runs.names)))
    rows[:, list(models)] = local
    # Fitted slopes flatter the residuals, and add noise of their own.
    spare = np.maximum(counts - 1 - len(kept), 2)
    variances = left / spare * (1 + len(kept) / (spare - 1))
    floor = _LEAST_VARIANCE * (squares[-1] / counts[0] or 1)
    own = sum(runs.part(members, models) for members in sets)
    used, means, _ = centred(_total_and_leave_one_out(np.asarray(own)))
    is_exact = bool(left[0] <= EXACT * squares[-1])
    return Equation(
        models, rows, (local * means).sum(axis=1), used, np.maximum(variances, floor), is_exact
    )


def _total_and_leave_one_out(blocks: Array) -> Array:
    """The sum of all the blocks, then of all but each."""
    total = blocks.sum(axis=0)
    return np.concatenate([total[None], total - blocks])
