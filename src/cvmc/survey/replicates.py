"""The delete-one-cluster jackknife, with every replicate calibrated afresh."""

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.uncertainty import Replicates
from cvmc.survey.calibration import Calibration
from cvmc.survey.matrix import Matrix, class_sums
from cvmc.survey.stages import Stage

# Beyond this many clusters, one of them has too little leverage for deleting it to tell more.
_FEW_CLUSTERS = 200
_MOST_CELLS = 20_000_000
# A replicate that loses all of a category keeps the full sample's coefficient for it.
_RIDGE = 1e-8


def is_worth_replicating(stage: Stage, auxiliaries: int, columns: int) -> bool:
    cells = stage.count * (auxiliaries + 1) * (auxiliaries + columns)
    is_few = stage.count <= max(_FEW_CLUSTERS, 20 * auxiliaries)
    return bool(is_few and cells <= _MOST_CELLS and stage.scales.any())


def replicate(
    stage: Stage,
    scores: Matrix,
    denominators: Matrix | None,
    weights: Array,
    calibration: Calibration | None,
) -> Replicates:
    """Replicates of totals, or of ratios whose `scores` add up to 0 and `denominators` to 1."""
    if denominators is None:
        shifts = _shifts(stage, scores, weights, calibration)
    else:
        both = Matrix(scores.blocks + denominators.blocks)
        changes = _shifts(stage, both, weights, calibration)
        shifts, left = changes[:, : scores.width], 1 + changes[:, scores.width :]
        left = np.tile(left, scores.width // denominators.width)
        # A replicate with none of the denominator has no ratio; its linear part stands in.
        shifts = shifts / np.where(np.abs(left) > _RIDGE**0.5, left, 1.0)
    # Strata weigh their replicates differently, so the weights go into the deviations.
    sizes = stage.sizes
    roots = (np.sqrt(stage.scales) * (sizes - 1) / sizes)[stage.parents.codes]
    deviations = -(shifts * roots[:, None])[roots > 0]
    return Replicates(deviations, np.ones(len(deviations)), False, stage.degrees_of_freedom)


def _shifts(stage: Stage, values: Matrix, weights: Array, calibration: Calibration | None) -> Array:
    """How each column's estimated total moves when each cluster is deleted.

    Recalibrating moves it by the gap in the auxiliaries' totals times the replicate's own
    coefficients. That is exact for linear and ratio calibration, and one step for the others.
    """
    if calibration is None:
        units = stage.unit_of_rows()
        sums = [class_sums(units.codes, units.count, block, weights) for block in values.blocks]
        return _deleted(stage, np.concatenate(sums, axis=1))
    order, starts = stage.unit_of_rows().runs
    auxiliaries, whitener = calibration.auxiliaries.matrix, calibration.whitener
    matrix, width = auxiliaries[order], auxiliaries.width
    is_own = calibration.instruments is auxiliaries
    instruments = matrix if is_own else calibration.instruments[order]
    both, ones = Matrix(matrix.blocks + values[order].blocks), Matrix((np.ones((len(order), 1)),))
    changes = _deleted(stage, ones.cross(both, weights[order], starts)[:, 0])
    gaps, shifts = -changes[:, :width] @ whitener, changes[:, width:]
    moments = whitener.T @ instruments.cross(both, calibration.design_weights[order], starts)
    squares, products = moments[..., :width] @ whitener, moments[..., width:]
    coefficients = products.sum(axis=0)
    normal = _deleted(stage, squares) + (1 + _RIDGE) * np.eye(whitener.shape[1])
    multipliers = np.linalg.solve(normal, gaps[..., None])
    residual_products = _deleted(stage, products - squares @ coefficients)
    moved: Array = shifts + gaps @ coefficients + (multipliers.mT @ residual_products)[:, 0]
    return moved


def _deleted(stage: Stage, sums: Array) -> Array:
    """The change in a total of clusters' `sums` when each goes, and its stratum makes up for it."""
    flat, parents = sums.reshape(len(sums), -1), stage.parents.codes
    order, starts = stage.parents.runs
    strata = np.add.reduceat(flat[order], starts)
    sizes = stage.sizes[parents, None]
    change: Array = (strata[parents] - sizes * flat) / np.maximum(sizes - 1, 1)
    return change.reshape(sums.shape)
