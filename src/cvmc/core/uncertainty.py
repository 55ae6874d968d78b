"""The error bar: a block jackknife with degrees of freedom and skew taken from its replicates."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, column_norms

# Lag-one correlation of the replicates, above which neighbouring blocks count as dependent.
_CORRELATED = 0.25
_MOST_CORRELATION = 0.97
# The samples that miss are those that have seen least of the tail, and so understate its skew.
_SKEW_ALLOWANCE = 1.5


@dataclass(frozen=True)
class Replicates:
    """Delete-one-block results.

    Attributes
    ----------
    deviations : (B, m) array
        The estimate, less the estimate refitted without each block.
    factors : (B,) array
        The weight of each squared deviation in the variance: 1 − n_b/n.
    serial : bool
        Whether the blocks are in time order, so that neighbours may be correlated.
    most_degrees : float
        A cap on the degrees of freedom.
    """

    deviations: Array
    factors: Array
    serial: bool
    most_degrees: float


@dataclass(frozen=True)
class Uncertainty:
    """The error of m estimates, as a sum of independent parts.

    Build one with `jackknife` or `from_factor`, and add to it with `plus`.

    Attributes
    ----------
    standard_error, degrees_of_freedom, skew : (m,) arrays
        What an interval needs. A standard error of NaN is withheld.
    replicates : Replicates or None
        The jackknife's part.
    lag_correlation, tail_degrees : (m,) arrays
        The replicates' lag-one correlation, and the degrees of freedom that their kurtosis allows.
    factor : (r, m) array or None
        A further part, with covariance ``factor.T @ factor``.
    independent : (m,) array
        A part that the estimates do not share, such as rounding.
    unseen : (m,) array
        What one more, unusual row could add. The half-width at 95% is at least three times this.
    interval : Uncertainty or None
        Sets the intervals, where convention fixes the standard error but it would cover too seldom.
    """

    standard_error: Array
    degrees_of_freedom: Array
    skew: Array
    lag_correlation: Array
    tail_degrees: Array
    independent: Array
    unseen: Array
    replicates: Replicates | None = None
    factor: Array | None = None
    factor_degrees: float = np.inf
    interval: "Uncertainty | None" = None

    def margins(self, confidence_level: float) -> tuple[Array, Array]:
        """The distances from the estimate down and up to the interval's ends."""
        from scipy.special import stdtrit

        if self.interval is not None:
            return self.interval.margins(confidence_level)
        quantile = stdtrit(self.degrees_of_freedom, 0.5 + confidence_level / 2)
        # Hall's first Edgeworth term, applied only outward so that the interval never shrinks.
        lean = _SKEW_ALLOWANCE * self.skew * (2 * quantile**2 + 1) / 6
        least = self.unseen * -np.log1p(-confidence_level)
        below = self.standard_error * (quantile + np.maximum(-lean, 0))
        above = self.standard_error * (quantile + np.maximum(lean, 0))
        return np.maximum(below, least), np.maximum(above, least)

    def covariance(self) -> Array:
        """The (m, m) covariance, whose diagonal is the squared standard error."""
        parts = [np.diag(self.independent)]
        if self.replicates is not None:
            stretch = np.sqrt(self.replicates.factors[:, None] * _inflation(self))
            parts.append(self.replicates.deviations * stretch)
        if self.factor is not None:
            parts.append(self.factor)
        stacked = np.concatenate(parts)
        stacked *= self.standard_error / np.maximum(column_norms(stacked), TINY)
        covariance: Array = stacked.T @ stacked
        return covariance

    def plus(self, factor: Array, degrees_of_freedom: float = np.inf) -> "Uncertainty":
        """Add an independent error with covariance ``factor.T @ factor``."""
        return replace(
            self._widened(column_norms(factor), degrees_of_freedom),
            factor=factor if self.factor is None else np.concatenate([self.factor, factor]),
            factor_degrees=min(self.factor_degrees, degrees_of_freedom),
            interval=self.interval and self.interval.plus(factor, degrees_of_freedom),
        )

    def plus_independent(self, error: Array) -> "Uncertainty":
        """Add to each estimate an error of its own, such as rounding or a bias allowance."""
        if (error <= EPS**0.5 * self.standard_error).all():  # lost in the sum of squares
            return self
        return replace(
            self._widened(error, np.inf),
            independent=np.hypot(self.independent, error),
            interval=self.interval and self.interval.plus_independent(error),
        )

    def select(self, chosen: slice | Array) -> "Uncertainty":
        """The error of some of the estimates."""
        replicates = self.replicates
        if replicates is not None:
            replicates = Replicates(
                replicates.deviations[:, chosen],
                replicates.factors,
                replicates.serial,
                replicates.most_degrees,
            )
        return Uncertainty(
            self.standard_error[chosen],
            self.degrees_of_freedom[chosen],
            self.skew[chosen],
            self.lag_correlation[chosen],
            self.tail_degrees[chosen],
            self.independent[chosen],
            self.unseen[chosen],
            replicates,
            None if self.factor is None else self.factor[:, chosen],
            self.factor_degrees,
            self.interval and self.interval.select(chosen),
        )

    def through(
        self, function: Callable[[Array], Array], values: Array, slopes: Array
    ) -> "Uncertainty":
        """The error of `function(values)`, whose (m, outputs) Jacobian is `slopes`.

        Replicates go through the function itself; the other parts go through its tangent.
        """
        if self.replicates is None:
            result = from_factor(np.zeros((0, slopes.shape[1])), np.inf)
        else:
            centre, old = function(values), self.replicates
            moved = np.array([centre - function(values - d) for d in old.deviations])
            # A replicate may leave the function's domain, as a variance under a root can.
            moved = np.where(np.isfinite(moved), moved, old.deviations @ slopes)
            result = jackknife(replace(old, deviations=moved))
        if self.factor is not None:
            result = result.plus(self.factor @ slopes, self.factor_degrees)
        result = result.plus_independent(column_norms(self.independent[:, None] * slopes))
        withheld = (slopes[np.isnan(self.standard_error)] != 0).any(axis=0)
        return replace(
            result,
            standard_error=np.where(withheld, np.nan, result.standard_error),
            unseen=self.unseen @ np.abs(slopes),
            interval=self.interval and self.interval.through(function, values, slopes),
        )

    def _widened(self, error: Array, degrees: float) -> "Uncertainty":
        total = np.hypot(self.standard_error, error)
        with np.errstate(divide="ignore", invalid="ignore"):
            share = np.where(total > 0, self.standard_error / total, 1.0) ** 2
            # Welch and Satterthwaite's degrees of freedom for a sum of variances.
            combined = 1 / (share**2 / self.degrees_of_freedom + (1 - share) ** 2 / degrees)
        return replace(
            self, standard_error=total, degrees_of_freedom=combined, skew=self.skew * share**1.5
        )


def jackknife(replicates: Replicates) -> Uncertainty:
    """The error that delete-one-block replicates imply."""
    count, width = replicates.deviations.shape
    largest = np.maximum.reduce(np.abs(replicates.deviations), initial=TINY)
    # One row an estimate, so that each sum runs along contiguous memory.
    unit = np.divide(replicates.deviations.T, largest[:, None], order="C")
    variance = (unit * unit) @ replicates.factors
    unit -= np.add.reduce(unit, 1, keepdims=True) / count
    unit /= np.sqrt(np.vecdot(unit, unit) + TINY)[:, None]
    squares = unit * unit
    # The variance of a sum of squares follows from the kurtosis; match it to a chi-square's.
    tail_degrees = 2 / np.maximum(np.vecdot(squares, squares) - 1 / count, EPS)
    degrees = np.minimum(tail_degrees, min(count - 1, replicates.most_degrees))
    zeros = np.zeros(width)
    correlation = np.vecdot(unit[:, 1:], unit[:, :-1]) if replicates.serial else zeros
    if np.count_nonzero(correlation > _CORRELATED):
        inflation = _serial_inflation(correlation, count)
        variance *= inflation
        degrees = np.minimum(degrees, count / inflation - 1)
    return Uncertainty(
        standard_error=largest * np.sqrt(variance),
        degrees_of_freedom=np.maximum(degrees, 1.0),
        skew=np.vecdot(squares, unit),
        lag_correlation=correlation,
        tail_degrees=tail_degrees,
        independent=zeros,
        unseen=zeros,
        replicates=replicates,
    )


def error_of_mean(blocks: Array, mean: Array) -> Uncertainty:
    """The error of `mean`, the average of independent and equal `blocks`, one a row."""
    count = len(blocks)
    deviations = blocks - mean
    deviations /= count - 1
    return jackknife(Replicates(deviations, np.full(count, 1 - 1 / count), False, count - 1))


def from_factor(factor: Array, degrees_of_freedom: float) -> Uncertainty:
    """An error with covariance ``factor.T @ factor``, for a symmetric t interval."""
    zeros = np.zeros(factor.shape[1])
    return Uncertainty(
        standard_error=column_norms(factor),
        degrees_of_freedom=zeros + degrees_of_freedom,
        skew=zeros,
        lag_correlation=zeros,
        tail_degrees=zeros + np.inf,
        independent=zeros,
        unseen=zeros,
        factor=factor,
        factor_degrees=degrees_of_freedom,
    )


def _serial_inflation(correlation: Array, count: int) -> Array:
    """The long-run variance of an AR(1) over its variance, after Kendall's bias correction."""
    corrected = np.minimum(correlation + (1 + 3 * correlation) / count, _MOST_CORRELATION)
    return np.where(correlation > _CORRELATED, (1 + corrected) / (1 - corrected), 1.0)


def _inflation(uncertainty: Uncertainty) -> Array:
    assert uncertainty.replicates is not None
    return _serial_inflation(uncertainty.lag_correlation, len(uncertainty.replicates.factors))
