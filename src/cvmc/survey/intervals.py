"""The linearised standard error, and an interval that covers where few clusters carry it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.uncertainty import Uncertainty, from_factor, jackknife
from cvmc.survey.calibration import Calibration
from cvmc.survey.linearised import Residuals, StageVariance, skewness, stage_variance, tail_degrees
from cvmc.survey.replicates import is_worth_replicating, replicate
from cvmc.survey.stages import Stage, design_degrees
from cvmc.survey.statistics import Linearisation

# With this many effective degrees of freedom, the symmetric t interval needs no help.
_PLENTY = 200


def concentration(stage: Stage, linearisation: Linearisation, weights: Array) -> Array:
    """The sum of squares of the clusters' shares in each denominator: 1/c for c equal ones.

    Clusters that were certain to be drawn do not count. Totals have no denominator, and give 0.
    """
    if linearisation.shares is None:
        return np.zeros(len(linearisation.values))
    shares = stage.totals(linearisation.shares.blocks[0], weights)
    is_drawn = (stage.scales > 0).astype(np.float64)[stage.parents.codes]
    squares = is_drawn @ (shares * shares)
    return np.tile(squares, len(linearisation.values) // len(squares))


def design_error(
    stages: Sequence[Stage],
    linearisation: Linearisation,
    residuals: Residuals,
    weights: Array,
    calibration: Calibration | None,
    concentrations: Array,
) -> Uncertainty:
    first, units = stages[0], linearisation.units
    variances = [stage_variance(stage, residuals, weights) for stage in stages]
    degrees = design_degrees(stages)
    error = from_factor(np.concatenate([part.factor for part in variances]) * units, degrees)
    rank = 0 if calibration is None else calibration.whitener.shape[1]
    width = 0 if calibration is None else calibration.auxiliaries.matrix.width
    if is_worth_replicating(first, width, 2 * len(units)):
        scores, shares = linearisation.scores, linearisation.shares
        replicates = replicate(first, scores, shares, weights, calibration)
        interval = jackknife(replace(replicates, deviations=replicates.deviations * units))
        # Each stratum's mean takes a degree of freedom: two clusters' replicates mirror each other.
        spare = first.degrees_of_freedom / (first.count - 1)
        interval = _capped(interval, interval.tail_degrees * spare)
        interval = _capped(interval, 1 / np.maximum(concentrations, TINY) - 1)
        if len(stages) > 1:
            second = max(stages[1].degrees_of_freedom, 1)
            interval = interval.plus(variances[1].factor * units, second)
        return replace(error, interval=_capped(interval, np.asarray(degrees)))
    fitted = rank / len(weights)
    return replace(error, interval=_widened(error, stages, variances, concentrations, fitted))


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
    is_thin = (degrees < _PLENTY) | (fitted > 1 / _PLENTY)
    if not is_thin.any() or error.factor is None:
        return None
    # Residuals about a fitted ratio and fitted coefficients are too small by their leverage.
    kept = np.where(is_thin, np.maximum(1 - concentrations, EPS) * (1 - fitted), 1.0)
    interval = from_factor(error.factor / np.sqrt(kept), error.factor_degrees)
    skew = np.where(is_thin, skewness(powers), 0.0)
    return _capped(replace(interval, skew=skew), np.where(is_thin, degrees, np.inf))


def _capped(error: Uncertainty, degrees: Array) -> Uncertainty:
    least = np.maximum(np.minimum(error.degrees_of_freedom, degrees), 1.0)
    return replace(error, degrees_of_freedom=least)
