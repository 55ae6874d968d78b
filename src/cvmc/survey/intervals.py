"""The linearised standard error, and an interval that covers where few clusters carry it.

With few clusters, the interval comes from the delete-one-cluster jackknife, with every replicate
calibrated afresh. With many, it is the t interval of the linearised error; where a small domain, a
long tail or many auxiliaries leave few degrees of freedom, that is corrected for leverage and skew.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.inputs.levels import Partition
from cvmc.core.jackknife import Replicates
from cvmc.core.uncertainty import Uncertainty, from_factor, jackknife
from cvmc.survey.calibration import Calibration
from cvmc.survey.estimands import Linearisation
from cvmc.survey.linearised import Residuals, StageVariance, skewness, stage_variance, tail_degrees
from cvmc.survey.matrix import Matrix, class_sums, map_indexes
from cvmc.survey.replicates import ReplicateWeights
from cvmc.survey.stages import Stage, design_degrees

# With this many effective degrees of freedom, the symmetric t interval needs no help.
_AMPLE_DEGREES = 200
# Beyond this many clusters, one of them has too little leverage for deleting it to tell more.
_FEW_CLUSTERS = 200
# The replicates' normal equations are held together, and take 160 MB at this many numbers.
_MOST_REPLICATE_CELLS = 20_000_000
# A replicate that loses all of a category keeps the full sample's coefficient for it.
_RIDGE = 1e-8
# A slice of this many rows stays in cache, and a cluster's run of this many repays a call to BLAS.
_SORTED_ROWS, _LEAST_RUN = 65_536, 300
_TASKS = 4


class Spread(NamedTuple):
    """How each estimate's denominator is spread over a stage's units. Certain units do not count.

    Attributes
    ----------
    concentration : array
        The sum of squares of the units' shares: 1/c for c equal ones, and 0 for a total.
    occupied : array
        The number of units that have a share; for a total, all of them.
    """

    concentration: Array
    occupied: Array

    @classmethod
    def of(cls, stage: Stage, linearisation: Linearisation, weights: Array) -> "Spread":
        count = len(linearisation.values)
        if linearisation.shares is None:
            return cls(np.zeros(count), np.full(count, stage.count))
        is_drawn = (stage.scales > 0).astype(np.float64)[stage.parents.codes]
        tables = [stage.totals(block, weights) for block in linearisation.shares.blocks]
        squares = np.concatenate([is_drawn @ (table * table) for table in tables])
        occupied = np.concatenate([(table != 0).sum(axis=0) for table in tables])
        repeated = np.arange(count) % len(squares)
        return cls(squares[repeated], occupied[repeated])


def design_error(
    stages: Sequence[Stage],
    linearisation: Linearisation,
    residuals: Residuals,
    weights: Array,
    calibration: Calibration | None,
    concentrations: Array,
) -> Uncertainty:
    """The linearised standard error of each estimate, with the error that sets its interval."""
    first, units = stages[0], linearisation.units
    variances = [stage_variance(stage, residuals, weights) for stage in stages]
    degrees = design_degrees(stages)
    error = from_factor(np.concatenate([part.factor for part in variances]) * units, degrees)
    rank = 0 if calibration is None else calibration.whitener.shape[1]
    width = 0 if calibration is None else calibration.auxiliaries.matrix.width
    if _is_worth_replicating(first, width, 2 * len(units)):
        scores, shares = linearisation.scores, linearisation.shares
        replicates = _jackknife_replicates(first, scores, shares, weights, calibration)
        interval = jackknife(replicates._replace(deviations=replicates.deviations * units))
        # Each stratum's mean takes a degree of freedom: two clusters' replicates mirror each other.
        spare = first.degrees_of_freedom / (first.count - 1)
        occupied = 1 / np.maximum(concentrations, TINY) - 1
        interval = capped(interval, np.minimum(interval.tail_degrees * spare, occupied))
        if first.lonely.size:
            interval = interval.plus(variances[0].lonely * units, first.lonely.size)
        if len(stages) > 1:
            second = max(stages[1].degrees_of_freedom, 1)
            interval = interval.plus(variances[1].factor * units, second)
        return error._replace(interval=capped(interval, np.asarray(degrees)))
    fitted = rank / len(weights)
    return error._replace(interval=_widened(error, stages, variances, concentrations, fitted))


def replicate_error(
    replicates: ReplicateWeights,
    linearisation: Linearisation,
    weights: Array,
    concentrations: Array,
    shifts: Array | None,
) -> tuple[Uncertainty, Array]:
    """The error that replicate weights give, and each denominator's concentration in clusters.

    `concentrations` are those in rows. The clusters are hidden, but a domain that lies in c equal
    ones has a size whose relative variance is about 1/c. `shifts` are the replicates' estimates
    less the full sample's, if the caller has them.
    """
    scores, shares = linearisation.scores, linearisation.shares
    both = scores if shares is None else Matrix(scores.blocks + shares.blocks)
    changes = replicates.sums(both) - both.sums(weights)
    if shares is not None:
        relative = replicates.scales @ changes[:, scores.width :] ** 2
        concentrations = np.maximum(concentrations, np.tile(relative, scores.width // shares.width))
        changes = _ratio_shifts(changes, scores.width)
    shifts = changes * linearisation.units if shifts is None else shifts
    error = from_factor(shifts * np.sqrt(replicates.scales)[:, None], replicates.degrees_of_freedom)
    interval = capped(error, 1 / np.maximum(concentrations, TINY) - 1)
    return error._replace(interval=interval), concentrations


def _ratio_shifts(changes: Array, count: int) -> Array:
    """The change in each of `count` ratios, from those in the totals of scores, then shares."""
    left = np.tile(1 + changes[:, count:], count // (changes.shape[1] - count))
    # A replicate with none of the denominator has no ratio; its linear part stands in.
    return np.asarray(changes[:, :count] / np.where(np.abs(left) > _RIDGE**0.5, left, 1.0))


def _widened(
    error: Uncertainty,
    stages: Sequence[Stage],
    variances: Sequence[StageVariance],
    concentrations: Array,
    fitted: float,
) -> Uncertainty | None:
    """Among many clusters, allow for an estimate that rests on few: a small domain, a long tail.

    The units' linearised shares stand in for the replicates. `fitted` is the number of
    auxiliaries over the number of rows.
    """
    powers = np.sum([part.powers for part in variances], axis=0)
    degrees = np.minimum(tail_degrees(powers, stages), 1 / np.maximum(concentrations, TINY) - 1)
    is_thin = (degrees < _AMPLE_DEGREES) | (fitted > 1 / _AMPLE_DEGREES)
    if not is_thin.any() or error.factor is None:
        return None
    # Residuals about a fitted ratio and fitted coefficients are too small by their leverage.
    kept = np.where(is_thin, np.maximum(1 - concentrations, EPS) * (1 - fitted), 1.0)
    interval = from_factor(error.factor / np.sqrt(kept), error.factor_degrees)
    skew = np.where(is_thin, skewness(powers), 0.0)
    return capped(interval._replace(skew=skew), np.where(is_thin, degrees, np.inf))


def capped(error: Uncertainty, degrees: Array) -> Uncertainty:
    """`error` with at most these degrees of freedom, and at least one."""
    least = np.maximum(np.minimum(error.degrees_of_freedom, degrees), 1.0)
    return error._replace(degrees_of_freedom=least)


def _is_worth_replicating(stage: Stage, auxiliaries: int, columns: int) -> bool:
    """Whether the clusters are few enough for a jackknife to matter, and to fit in memory."""
    cells = stage.count * (auxiliaries + 1) * (auxiliaries + columns)
    is_few = stage.count <= max(_FEW_CLUSTERS, 20 * auxiliaries)
    return bool(is_few and cells <= _MOST_REPLICATE_CELLS and stage.scales.any())


def _jackknife_replicates(
    stage: Stage,
    scores: Matrix,
    denominators: Matrix | None,
    weights: Array,
    calibration: Calibration | None,
) -> Replicates:
    """Replicates of totals, or of ratios whose `scores` add up to 0 and `denominators` to 1."""
    if denominators is None:
        shifts = _replicate_changes(stage, scores, weights, calibration)
    else:
        both = Matrix(scores.blocks + denominators.blocks)
        changes = _replicate_changes(stage, both, weights, calibration)
        shifts = _ratio_shifts(changes, scores.width)
    # Strata weigh their replicates differently, so the weights go into the deviations.
    sizes = stage.sizes
    roots = (np.sqrt(stage.scales) * (sizes - 1) / sizes)[stage.parents.codes]
    deviations = -(shifts * roots[:, None])[roots > 0]
    return Replicates(deviations, np.ones(len(deviations)), False, stage.degrees_of_freedom)


def _replicate_changes(
    stage: Stage, values: Matrix, weights: Array, calibration: Calibration | None
) -> Array:
    """How each column's estimated total moves when each cluster is deleted.

    Recalibrating moves it by the gap in the auxiliaries' totals times the replicate's own
    coefficients. That is exact for linear and ratio calibration, and one step for the others.
    """
    if calibration is None:
        units = stage.unit_of_rows()
        sums = [class_sums(units.codes, units.count, block, weights) for block in values.blocks]
        return _deletion_changes(stage, np.concatenate(sums, axis=1))
    whitener, width = calibration.whitener, calibration.auxiliaries.matrix.width
    totals, moments = _cluster_moments(stage, values, calibration)
    changes = _deletion_changes(stage, totals)
    gaps, shifts = -changes[:, :width] @ whitener, changes[:, width:]
    moments = whitener.T @ moments
    squares, products = moments[..., :width] @ whitener, moments[..., width:]
    coefficients = products.sum(axis=0)
    normal = _deletion_changes(stage, squares) + (1 + _RIDGE) * np.eye(whitener.shape[1])
    multipliers = np.linalg.solve(normal, gaps[..., None])
    residual_products = _deletion_changes(stage, products - squares @ coefficients)
    moved: Array = shifts + gaps @ coefficients + (multipliers.mT @ residual_products)[:, 0]
    return moved


def _cluster_moments(stage: Stage, values: Matrix, calibration: Calibration) -> tuple[Array, Array]:
    """Each cluster's totals of the auxiliaries and values, and their products with the instruments.

    The totals have the calibrated weights, and the products have the design weights. The rows are
    sorted by cluster a slice at a time, because that is several times quicker within the cache.
    """
    codes, auxiliaries = stage.unit_of_rows().codes, calibration.auxiliaries.matrix
    both = Matrix(auxiliaries.blocks + values.blocks)
    step = max(_SORTED_ROWS, _LEAST_RUN * stage.count)

    def add_up(firsts: Sequence[int]) -> Array:
        sums = np.zeros((stage.count, 1 + calibration.instruments.width, both.width))
        for first in firsts:
            order, starts = Partition.of(codes[first : first + step]).runs
            rows = order + first
            taken, present = both[rows], codes[rows[starts]]
            instruments = Matrix(taken.blocks[: len(auxiliaries.blocks)])
            if calibration.instruments is not auxiliaries:
                instruments = calibration.instruments[rows]
            ones = Matrix((np.ones((len(rows), 1)),))
            sums[present, :1] += ones.cross(taken, calibration.weights[rows], starts)
            sums[present, 1:] += instruments.cross(taken, calibration.design_weights[rows], starts)
        return sums

    firsts = range(0, len(codes), step)
    # A fixed number of tasks keeps the order of the sums, and so their digits, on any machine.
    tasks = min(len(firsts), _TASKS)
    sums = np.sum(map_indexes(lambda task: add_up(firsts[task::tasks]), tasks, len(codes)), axis=0)
    return sums[:, 0], sums[:, 1:]


def _deletion_changes(stage: Stage, sums: Array) -> Array:
    """The change in a total of clusters' `sums` when each goes, and its stratum makes up for it."""
    flat, parents = sums.reshape(len(sums), -1), stage.parents.codes
    order, starts = stage.parents.runs
    strata = np.add.reduceat(flat[order], starts)
    sizes = stage.sizes[parents, None]
    change: Array = (strata[parents] - sizes * flat) / np.maximum(sizes - 1, 1)
    return change.reshape(sums.shape)
