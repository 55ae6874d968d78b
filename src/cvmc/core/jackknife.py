"""The standard error, degrees of freedom and skew that delete-one-block replicates imply.

Some fifty blocks allow for correlated rows and for the noise in fitted coefficients, but measure
the error only to 10%. So where shorter batches and single rows show the same variance as the
blocks, the error is taken from the rows, and the blocks supply only the cost of the fit.

References
----------
Busing, Meijer and van der Leeden (1999), Delete-m jackknife for unequal m.
Künsch (1989), The jackknife and the bootstrap for general stationary observations.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array

# Lag-one correlation of the replicates, above which neighbouring blocks count as dependent.
CORRELATED = 0.25
_MOST_CORRELATION = 0.97
# Normal deviates at which sums of rows vary too much, or too little, for independent rows. The
# second is stricter, because that mistake would narrow the interval.
_TOO_VARIABLE, _TOO_STEADY = 2.65, -3.7
# The longest runs that are tested for dependence are this many blocks.
_BLOCKS_PER_RUN = 4


class Refinement(NamedTuple):
    """The error of the same estimates with their coefficients held fixed, at finer scales.

    Attributes
    ----------
    blocks, batches : (B, m) and (F, m) arrays
        What deleting each block, and each shorter batch, does to the estimates.
    batch_factors : (F,) array
        As `Replicates.factors`, for the batches.
    row_error : (m,) array or None
        The standard error of `rows` independent rows. It is not known for weighted rows.
    correlation : (m, m) array or None
        The correlation of those errors, if it is known.
    is_dependent : (m,) boolean array or bool
        Whether the rows are known from elsewhere to be dependent.
    """

    blocks: Array
    batches: Array
    batch_factors: Array
    rows: int
    row_error: Array | None
    correlation: Array | None = None
    is_dependent: Array | bool = False


class Replicates(NamedTuple):
    """Delete-one-block results.

    Attributes
    ----------
    deviations : (B, m) array
        The estimate, less the estimate refitted without each block.
    factors : (B,) array
        The weight of each squared deviation in the variance, usually 1 − n_b/n.
    serial : bool
        Whether the blocks are in time order, so that neighbours may be correlated.
    most_degrees : float or (m,) array
        A cap on the degrees of freedom.
    refinement : Refinement or None
    """

    deviations: Array
    factors: Array
    serial: bool
    most_degrees: float | Array
    refinement: Refinement | None = None

    def select(self, chosen: slice | Array) -> "Replicates":
        """The replicates of some of the estimates."""
        fine, most = self.refinement, self.most_degrees
        if fine is not None:
            blocks, batches, factors, rows, error, correlation, flags = fine
            fine = Refinement(
                blocks[:, chosen],
                batches[:, chosen],
                factors,
                rows,
                None if error is None else error[chosen],
                None if correlation is None else correlation[chosen][:, chosen],
                flags if isinstance(flags, bool) else flags[chosen],
            )
        most = most[chosen] if isinstance(most, np.ndarray) else most
        return Replicates(self.deviations[:, chosen], self.factors, self.serial, most, fine)

    def in_units(self, scale: Array) -> "Replicates":
        """The replicates of the estimates divided by `scale`."""
        if not np.count_nonzero(scale != 1):
            return self
        if fine := self.refinement:
            error = None if fine.row_error is None else fine.row_error / scale
            blocks, batches = fine.blocks / scale, fine.batches / scale
            fine = fine._replace(blocks=blocks, batches=batches, row_error=error)
        return self._replace(deviations=self.deviations / scale, refinement=fine)

    def refined_with(self, **changes: Array | bool | None) -> "Replicates":
        """These replicates, with some fields of their refinement changed if they have one."""
        fine = self.refinement
        return self if fine is None else self._replace(refinement=fine._replace(**changes))  # type: ignore[arg-type]


class Measurement(NamedTuple):
    """What replicates say of each estimate's error. `Uncertainty` describes the fields."""

    standard_error: Array
    degrees_of_freedom: Array
    skew: Array
    lag_correlation: Array
    tail_degrees: Array
    design_degrees: Array
    is_independent: Array


@np.errstate(all="ignore")  # an error of zero fails every comparison, which leaves it to the blocks
def measure(replicates: Replicates) -> Measurement:
    """The error that the replicates imply, from single rows wherever those are independent."""
    fine, (count, width) = replicates.refinement, replicates.deviations.shape
    deviations = replicates.deviations
    if fine is not None:
        deviations = np.concatenate([deviations, fine.blocks], axis=1)
    # One row an estimate, so that each sum runs along contiguous memory.
    scaled = np.array(deviations.T, order="C")
    largest = np.maximum.reduce(np.abs(scaled), axis=1, initial=TINY)
    scaled /= largest[:, None]
    errors = largest * np.sqrt((scaled * scaled) @ replicates.factors)
    unit = scaled - np.add.reduce(scaled, 1, keepdims=True) / count
    norms, skews, fourths = _power_sums(unit)
    error, skew, fourth = errors[:width], skews[:width], fourths[:width]
    # The variance of a sum of squares follows from the kurtosis; match it to a chi-square's.
    tail_degrees = 2 / np.maximum(fourth - 1 / count, EPS)
    design, correlation = np.full(width, count - 1.0), np.zeros(width)
    if replicates.serial:
        correlation = np.vecdot(unit[:width, 1:], unit[:width, :-1]) / norms[:width]
    if np.count_nonzero(correlation > CORRELATED):
        inflation = _serial_inflation(correlation, count)
        error, design = error * np.sqrt(inflation), count / inflation - 1
    degrees, is_independent = np.minimum(tail_degrees, design), np.zeros(width, bool)
    if fine is not None:
        fixed_error, size = errors[width:] + TINY, largest[width:]
        batches = np.divide(fine.batches.T, fixed_error[:, None], order="C")
        is_independent, variance = _compare_scales(
            fine, batches, scaled[width:] * (size / fixed_error)[:, None], fixed_error, replicates
        )
        batches -= np.add.reduce(batches, 1, keepdims=True) / batches.shape[1]
        _, batch_skew, batch_fourth = _power_sums(batches)
        # Each cumulant of a sum is the same whichever way its terms are grouped.
        excess = fourth - fourths[width:] + batch_fourth - 3 / batches.shape[1]
        units = batches.shape[1] if fine.row_error is None else fine.rows
        refined = (
            errors[:width] * np.sqrt(variance),
            np.minimum(2 / np.maximum(excess + 2 / units, EPS), units - 1),
            skew - skews[width:] + batch_skew,
            np.full(width, units - 1.0),
        )
        if np.count_nonzero(is_independent) < width:
            refined = tuple(np.where(is_independent, refined, (error, degrees, skew, design)))
        error, degrees, skew, design = refined
    most = replicates.most_degrees
    degrees, design = np.maximum(np.minimum((degrees, design), most), 1.0)
    return Measurement(error, degrees, skew, correlation, tail_degrees, design, is_independent)


def _power_sums(rows: Array) -> tuple[Array, Array, Array]:
    """Each row's Σd², and its Σu³ and Σu⁴ for u = d/‖d‖."""
    squares = rows * rows
    norms = np.vecdot(rows, rows) + TINY**0.4
    return norms, np.vecdot(squares, rows) / norms**1.5, np.vecdot(squares, squares) / norms**2


def _compare_scales(
    fine: Refinement, batches: Array, blocks: Array, block_error: Array, replicates: Replicates
) -> tuple[Array, Array]:
    """Whether sums of each length vary as independent rows' would, and the finest variance.

    Deviations and variances are in multiples of the blocks' own.
    """
    by_batches = (batches * batches) @ fine.batch_factors
    finest = by_batches if fine.row_error is None else (fine.row_error / block_error) ** 2
    if not replicates.serial:
        return (finest < np.inf) & (by_batches > 0) & ~np.asarray(fine.is_dependent), finest
    count, units = blocks.shape[1], batches.shape[1] if fine.row_error is None else fine.rows
    adder, least, most = _tests(units, batches.shape[1], count)
    runs = blocks @ adder
    variances = np.array([by_batches, np.ones(len(runs)), np.vecdot(runs, runs)])
    agrees = (variances >= least * finest) & (variances <= most * finest)
    return np.logical_and.reduce(agrees) & ~np.asarray(fine.is_dependent), finest


@lru_cache(maxsize=32)
def _tests(units: int, batches: int, blocks: int) -> tuple[Array, Array, Array]:
    """The matrix that sums blocks into runs, and limits on the variance at each of three scales.

    Each variance over that of the `units` is a scaled beta variable, which is matched here to a
    chi-square and made normal by Wilson and Hilferty's cube root.
    """
    runs = max(blocks // _BLOCKS_PER_RUN, 2)
    members = np.equal.outer(np.arange(blocks) * runs // blocks, np.arange(runs))
    adder = members * ((1 - 1 / blocks) / np.sqrt(1 - members.mean(axis=0)))
    counts = np.array([[batches], [blocks], [runs]], float)
    variance = 2 / 9 * np.maximum(1 - counts / units, 0) / np.maximum(counts - 1, 1)
    least, most = (
        np.maximum(1 - variance + deviate * np.sqrt(variance), 0) ** 3
        for deviate in (_TOO_STEADY, _TOO_VARIABLE)
    )
    return adder, least * (1 - EPS**0.25), most * (1 + EPS**0.25)


def _serial_inflation(correlation: Array, count: int) -> Array:
    """The long-run variance of an AR(1) over its variance, after Kendall's bias correction."""
    corrected = np.minimum(correlation + (1 + 3 * correlation) / count, _MOST_CORRELATION)
    return np.where(correlation > CORRELATED, (1 + corrected) / (1 - corrected), 1.0)
