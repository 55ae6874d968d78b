"""Test each declared mean against the sample. A wrong one shifts the answer for good."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from cvmc.core.arrays import TINY, Array, column_norms
from cvmc.core.errors import ControlMeanError
from cvmc.core.findings import Finding, listing
from cvmc.core.fits.regression import Problem
from cvmc.core.moments.shape import Shape

# Two-sided chances over all the controls together.
_REFUSE_BELOW = 1e-12
_WARN_BELOW = 2e-3
# Mild dependence inflates the rows' t, so a warning also needs the blocks to lean the same way.
_BLOCKS_AGREE_BELOW = 0.02
# Blocks that vary this much more than independent rows would are tested in the rows' place.
_DEPENDENT = 2.0
_LEAST_EFFECTIVE_ROWS = 200


@dataclass(frozen=True)
class MeanTest:
    """For each control: its offset in standard errors, and the least that would be noticed."""

    t_statistics: Array
    detectable_offsets: Array
    findings: tuple[Finding, ...] = ()


def untested(controls: int) -> MeanTest:
    return MeanTest(np.full(controls, np.nan), np.full(controls, np.nan))


def check_means(
    problem: Problem, names: Sequence[str], means: Array, shape_of: Callable[[Array], Shape]
) -> MeanTest:
    """One t-test a control. `shape_of(columns)` is called only for those that look far off."""
    summary, k = problem.summary, problem.controls
    scale, varies = summary.geometry.basis.scale[:k], summary.geometry.varies[:k]
    noise = 0.0 if problem.noise is None else column_norms(problem.noise)
    row_error = np.sqrt(summary.row_variance[:k])
    block_error = summary.mean_error.standard_error[:k] * scale
    # A mean cannot be contradicted by less than the data's own rounding.
    offset = np.maximum(np.abs(problem.gap) - summary.precision[:k] * np.abs(means) * scale, 0)
    error = np.where(block_error > _DEPENDENT**0.5 * row_error, block_error, row_error)
    error = np.where(varies, np.hypot(error, noise), np.nan)
    threshold = -NormalDist().inv_cdf(_WARN_BELOW / 2 / k)
    t_statistics, detectable = problem.gap / error, threshold * error / scale
    least_error = np.hypot(np.minimum(row_error, block_error), noise)
    suspects = (varies & (offset > 0.8 * threshold * least_error)).nonzero()[0]
    if not suspects.size:
        return MeanTest(t_statistics, detectable)
    noises = np.broadcast_to(noise, k)[suspects]
    chance, may_refuse, t = _chances(
        problem, suspects, offset[suspects], noises, shape_of(suspects)
    )
    t_statistics[suspects] = np.copysign(t, problem.gap[suspects])

    def evidence(is_chosen: Array) -> str:
        chosen = suspects[is_chosen][np.argsort(-t[is_chosen])]
        worst = chosen[0]
        others = f" The same goes for {listing(names, chosen[1:])}." if len(chosen) > 1 else ""
        return (
            f"The control {names[worst]!r} is declared to have mean {means[worst]:.10g}, but its "
            f"sample mean is {means[worst] + problem.gap[worst] / scale[worst]:.10g}, which is "
            f"{abs(t_statistics[worst]):.1f} standard errors away.{others} A wrong mean shifts "
            "the estimate, and more draws do not repair it."
        )

    is_refused = may_refuse & (k * chance < _REFUSE_BELOW)
    if is_refused.any():
        raise ControlMeanError(
            f"{evidence(is_refused)} Check the mean and the simulator. If the mean is itself an "
            "estimate, give its standard error; if it is certainly right, turn the check off "
            "(check_means=False)."
        )
    is_doubted = k * chance < _WARN_BELOW
    if not is_doubted.any():
        return MeanTest(t_statistics, detectable)
    message = f"{evidence(is_doubted)} Check the mean; a longer run would settle it."
    return MeanTest(t_statistics, detectable, (Finding("doubtful-mean", message, doubt=True),))


def _chances(
    problem: Problem, columns: Array, offset: Array, noise: Array, shape: Shape
) -> tuple[Array, Array, Array]:
    """The two-sided chance of each offset, whether it may be refused, and its t statistic."""
    from scipy.special import stdtr

    summary = problem.summary
    row_error = np.sqrt(summary.row_variance[columns])
    if shape.n >= summary.rows:  # always so with weights, which may vary with the control
        row_error = np.abs(problem.gap[columns]) / np.maximum(np.abs(shape.t_statistics), TINY**0.5)
    blocks = summary.mean_error.select(columns)
    block_error = blocks.standard_error * summary.geometry.basis.scale[columns]
    row_t = offset / np.maximum(np.hypot(row_error, noise), TINY**0.5)
    block_t = offset / np.maximum(np.hypot(block_error, noise), TINY**0.5)
    row_chance = 2 * stdtr(shape.degrees_of_freedom, -row_t)
    block_chance = 2 * stdtr(blocks.degrees_of_freedom, -block_t)
    row_chance = np.where(block_chance < _BLOCKS_AGREE_BELOW, row_chance, block_chance)
    is_dependent = block_error**2 > _DEPENDENT * row_error**2
    has_enough = summary.effective_rows * row_error**2 >= _LEAST_EFFECTIVE_ROWS * block_error**2
    return (
        np.where(is_dependent, block_chance, row_chance),
        ~is_dependent | has_enough,
        np.where(is_dependent, block_t, row_t),
    )
