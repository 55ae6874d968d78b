"""The design variance of weighted totals, less what the auxiliaries explain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, covariance_factor
from cvmc.survey.matrix import Matrix, OneHot
from cvmc.survey.stages import Stage

# A variance below this share of the terms that it is the difference of has too few digits left.
_CANCELLED = 1e-4
# Added to a correlation matrix that is known to about 1e-11, so that it can be factored.
_JITTER = 1e-8


@dataclass(frozen=True)
class Residuals:
    """``scores − auxiliaries @ coefficients``, which is formed only where that is cheap."""

    scores: Matrix
    auxiliaries: Matrix | None = None
    coefficients: Array | None = None

    @classmethod
    def of(cls, scores: Matrix, auxiliaries: Matrix, coefficients: Array) -> "Residuals":
        """Subtract the fit now if the scores are dense, and later if they are split by domain."""
        first = scores.blocks[0]
        if isinstance(first, OneHot):
            return cls(scores, auxiliaries, coefficients)
        return cls(Matrix((first - auxiliaries @ coefficients,)))

    def column(self, index: int) -> Array:
        """One estimate's residuals, as a matrix of one column."""
        values: Array = self.scores @ np.eye(1, self.scores.width, index)[0]
        if self.auxiliaries is not None and self.coefficients is not None:
            values -= self.auxiliaries @ self.coefficients[:, index]
        return values[:, None]


@dataclass(frozen=True)
class StageVariance:
    """One stage's covariance ``factor.T @ factor``, and the shape of the units' shares in it.

    `powers` holds, for each estimate, the sums of their squares, cubes and fourth powers.
    `lonely` is the factor of the part that comes from units which are alone in their parent.
    """

    factor: Array
    powers: Array
    lonely: Array


def stage_variance(stage: Stage, residuals: Residuals, weights: Array) -> StageVariance:
    """One stage's share of the covariance: that of its units' totals within their parents."""
    totals = [stage.totals(block, weights) for block in residuals.scores.blocks]
    if not isinstance(totals[0], np.ndarray):
        return _from_products(stage, totals, residuals, weights)
    table = totals[0] if len(totals) == 1 else np.concatenate(totals, axis=1)
    auxiliaries, coefficients = residuals.auxiliaries, residuals.coefficients
    if auxiliaries is not None and coefficients is not None:
        for block, span in zip(auxiliaries.blocks, auxiliaries.spans):
            table -= stage.totals(block, weights) @ coefficients[span]
    deviations = stage.deviations(table)
    is_tall = len(deviations) > max(8 * deviations.shape[1], 512)
    factor = covariance_factor(deviations.T @ deviations) if is_tall else deviations
    return StageVariance(factor, power_sums(deviations), deviations[stage.lonely])


def _from_products(
    stage: Stage, totals: list[Any], residuals: Residuals, weights: Array
) -> StageVariance:
    """The same covariance from sparse products, where a table of units by domains is too large."""
    from scipy import sparse

    parents, width = stage.parents, residuals.scores.width
    lonely = _lonely_deviations(stage, totals, residuals, weights)
    roots = parents.expand(np.sqrt(stage.scales))
    blocks = [sparse.hstack(totals, format="csr") if len(totals) > 1 else totals[0]]
    blocks[0].data *= roots if parents.count == 1 else roots.repeat(np.diff(blocks[0].indptr))
    if residuals.auxiliaries is not None:
        scaled = weights * (roots if parents.count == 1 else roots[stage.unit_of_rows().codes])
        blocks += [stage.totals(block, scaled) for block in residuals.auxiliaries.blocks]
    # Within a parent, Σ(t − t̄)(t − t̄)ᵀ = Σ t·tᵀ − (Σt)(Σt)ᵀ/n.
    pooling = sparse.csc_array(
        (stage.sizes[parents.codes] ** -0.5, parents.codes, np.arange(stage.count + 1))
    )
    blocks = [np.ascontiguousarray(b) if isinstance(b, np.ndarray) else b for b in blocks]
    squares = _products(blocks)
    products = squares - _products([pooling @ block for block in blocks])
    covariance, size = products[:width, :width], squares.diagonal()[:width]
    if (coefficients := residuals.coefficients) is not None:
        mixed = products[:width, width:] @ coefficients
        covariance += coefficients.T @ products[width:, width:] @ coefficients - mixed - mixed.T
        size = size + squares.diagonal()[width:] @ coefficients**2
    if len(lonely):
        covariance += lonely.T @ lonely
    variances = covariance.diagonal().copy()
    powers = power_sums(blocks[0])
    for index in np.flatnonzero(variances < _CANCELLED * size).tolist():
        deviations = stage.deviations(stage.totals(residuals.column(index), weights))
        powers[:, index] = power_sums(deviations)[:, 0]
        variances[index] = powers[0, index]
        covariance[index] = covariance[:, index] = 0
    errors = np.sqrt(variances)
    correlation = covariance / np.maximum(np.outer(errors, errors), TINY)
    np.fill_diagonal(correlation, 1 + _JITTER)
    factor = np.linalg.cholesky(correlation).T * (errors / (1 + _JITTER) ** 0.5)
    return StageVariance(factor, powers, lonely)


def _lonely_deviations(
    stage: Stage, totals: list[Any], residuals: Residuals, weights: Array
) -> Array:
    """The residuals' deviations in the units that are alone in their parent."""
    if not stage.lonely.size:
        return np.empty((0, residuals.scores.width))
    table = np.hstack([stage.lonely_deviations(block) for block in totals])
    auxiliaries, coefficients = residuals.auxiliaries, residuals.coefficients
    if auxiliaries is not None and coefficients is not None:
        for block, span in zip(auxiliaries.blocks, auxiliaries.spans):
            table -= stage.lonely_deviations(stage.totals(block, weights)) @ coefficients[span]
    return table


def _products(blocks: list[Any]) -> Array:
    """`Gᵀ·G` for dense and sparse blocks side by side."""
    parts: dict[tuple[int, int], Array] = {}
    for i, left in enumerate(blocks):
        for j, right in enumerate(blocks[i:], i):
            product = left.T @ right
            parts[i, j] = product if isinstance(product, np.ndarray) else product.toarray()
            parts[j, i] = parts[i, j].T
    places = range(len(blocks))
    return np.block([[parts[i, j] for j in places] for i in places])


def skewness(powers: Array) -> Array:
    """The skewness of each estimated total, from its units' `power_sums`."""
    skew: Array = powers[1] / np.maximum(powers[0], TINY**0.5) ** 1.5
    return skew


def tail_degrees(powers: Array, stages: Sequence[Stage]) -> Array:
    """Satterthwaite's degrees of freedom of each variance, from its units' `power_sums`."""
    kurtosis_share = powers[2] / np.maximum(powers[0], TINY**0.5) ** 2
    degrees: Array = 2 / np.maximum(kurtosis_share - 1 / sum(s.count for s in stages), EPS)
    return degrees


def power_sums(table: Any) -> Array:
    """The sums of each column's squares, cubes and fourth powers: shape (3, columns)."""
    if not isinstance(table, np.ndarray):
        entries, squares = table.data, table.data**2
        powers = (squares, squares * entries, squares * squares)
        return np.array([np.bincount(table.indices, power, table.shape[1]) for power in powers])
    squares = table * table
    pairs = ((table, table), (squares, table), (squares, squares))
    return np.array([np.einsum("ij,ij->j", *pair) for pair in pairs])
