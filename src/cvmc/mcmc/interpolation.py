"""The exact control functional as a `Draft`, with an allowance for its bias."""

from dataclasses import replace

import numpy as np

from cvmc.controls.averaging import Average
from cvmc.controls.folds import Folds
from cvmc.core.arrays import Array
from cvmc.core.draft import Adjustment, Draft
from cvmc.mcmc.cubature import cubature
from cvmc.mcmc.kernels import SteinKernel
from cvmc.mcmc.targets import Targets

# How far an interpolation may stray: from the plain mean, and in errors of a cross-fitted one.
_PLAIN_LEVEL, _AGREEMENT = 0.999, 2.5


def interpolated(
    kernel: SteinKernel, polynomials: Array, targets: Targets, rows: Array, check: Average | None
) -> Draft:
    """Interpolate at `rows`. With a `check`, use that wherever the interpolation fails."""
    table, folds = targets.table[:, rows].T, Folds.of(np.full(len(rows), 1 / len(rows)))
    if check is not None and check.folds.blocks != folds.blocks:  # too few draws to compare them
        return targets.averaged(check)
    kernel = replace(kernel, draws=kernel.draws[rows], scores=kernel.scores[rows])
    fit = cubature(kernel, polynomials, table, folds.edges)
    shifts, deviations = fit.weights @ table, folds.block_sums(fit.weights, fit.residuals.T)
    # Bias dominates, and Quenouille's estimate of it is B − 1 times the mean deviation.
    bias = (folds.blocks - 1) * deviations.mean(axis=1)
    # Under heavy tails, lone draws weigh as much as the whole bulk, with or without any one block.
    low, high = targets.plain.margins(_PLAIN_LEVEL)
    is_astray = (shifts * targets.scale < -low) | (shifts * targets.scale > high)
    bias = np.where(is_astray & (np.abs(shifts) > np.abs(bias)), shifts, bias)
    unexplained = (fit.residuals**2).mean(axis=0)
    details: dict[str, object] = {"nugget": fit.nugget}
    if check is not None:
        other = check.adjusted()[0]
        error = check.folds.error(other.deviations).standard_error
        is_kept = np.hypot(folds.error(deviations).standard_error, bias) <= error
        is_kept &= np.abs(shifts - other.shifts) <= _AGREEMENT * error
        # A smaller bias than the check could see is still possible, as in a funnel's neck.
        bias = np.copysign(error, bias) * is_kept
        shifts = np.where(is_kept, shifts, other.shifts)
        deviations = np.where(is_kept[:, None], deviations, other.deviations)
        unexplained = np.where(is_kept, unexplained, other.residuals**2 @ check.folds.shares)
        details["interpolated"] = dict(zip(targets.plain.names, is_kept.tolist()))
    total = folds.error(deviations * targets.scale[:, None])
    if bias.any():
        total = total.plus((bias * targets.scale)[None])
    return replace(
        targets.draft(shifts, total, unexplained),
        adjustment=Adjustment(fit="kernel", fitted_on="from these draws"),
        details=details,
    )
