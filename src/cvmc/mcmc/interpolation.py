"""The exact control functional as an `Estimate`, with an allowance for its bias."""

from dataclasses import replace
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.draft import Adjustment, Draft
from cvmc.mcmc.averaging import Average
from cvmc.mcmc.cubature import cubature
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.kernels import SteinKernel
from cvmc.mcmc.targets import Outcome, Targets

# How far an interpolation may stray: from the plain mean, and in errors of a cross-fitted one.
_PLAIN_LEVEL, _AGREEMENT = 0.999, 2.5


def interpolated(
    kernel: SteinKernel, polynomials: Array, targets: Targets, rows: Array, check: Average | None
) -> Draft:
    """Interpolate at `rows`. With a `check`, use that wherever the interpolation fails."""
    table, folds = targets.table[:, rows].T, Folds.of(np.full(len(rows), 1 / len(rows)))
    if check is not None and check.folds.blocks != folds.blocks:  # too few draws to compare them
        return check.estimate()
    kernel = replace(kernel, draws=kernel.draws[rows], scores=kernel.scores[rows])
    fit = cubature(kernel, polynomials, table, folds.edges)
    shifts, deviations = fit.weights @ table, folds.block_sums(fit.weights, fit.residuals.T)
    # Bias dominates, and Quenouille's estimate of it is B − 1 times the mean deviation.
    bias = (folds.blocks - 1) * deviations.mean(axis=1)
    # Under heavy tails, lone draws weigh as much as the whole bulk, with or without any one block.
    low, high = targets.plain.margins(_PLAIN_LEVEL)
    is_astray = (shifts * targets.scale < -low) | (shifts * targets.scale > high)
    bias = np.where(is_astray & (np.abs(shifts) > np.abs(bias)), shifts, bias)
    outcome = Outcome(shifts, deviations, bias, (fit.residuals**2).mean(axis=0))
    details: dict[str, Any] = {"nugget": fit.nugget}
    if check is not None:
        other = check.outcome()[0]
        error = other.standard_error(check.folds)
        is_kept = outcome.standard_error(folds) <= error
        is_kept &= np.abs(shifts - other.shifts) <= _AGREEMENT * error
        # A smaller bias than the check could see is still possible, as in a funnel's neck.
        outcome = outcome._replace(bias=np.copysign(error, bias)).where(is_kept, other)
        details["interpolated"] = dict(zip(targets.plain.names, is_kept.tolist()))
    result = targets.estimate(outcome, folds)
    return replace(
        result, adjustment=Adjustment(fit="kernel", fitted_on="from these rows"), details=details
    )
