"""Means and errors for a few rows at a time, and what all the rows say of each one's error."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.draft import Adjustment, Context, Draft
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, listing
from cvmc.core.floors import Scatter, allow_for_exceptions
from cvmc.core.uncertainty import Uncertainty, error_of_mean, from_errors
from cvmc.latent.controls import RowControls, columns_at
from cvmc.latent.model import Model
from cvmc.latent.plans import Plan

# The predictions that are pooled at a time, so that the working arrays stay in cache.
_SLICE_NUMBERS = 1 << 14
# A deviation comes from about this many draws, since a second pass over all would cost too much.
_SPREAD_DRAWS = 16
# Errors up to this many times the outputs' precision are rounding.
_ROUNDINGS = 4
# What a kink or a step may hide from one row's replicates, in standard deviations over n. One draw
# that crosses an even step moves the mean by this much.
_HIDDEN = 2.0
# One prediction's gain is too noisy to judge, and an exact fit is reported as a flat prediction.
_PREDICTIONS = Context(unit="draw", skipped=("constant-values", "exact-fit", "no-gain"))


class Summary(NamedTuple):
    """(rows, outputs) arrays. The last two are the means without controls, and single draws' sd."""

    values: Array
    standard_error: Array
    degrees_of_freedom: Array
    skew: Array
    plain_values: Array
    deviation: Array


@dataclass
class Chunk:
    """Some rows, with the random stream for their draws."""

    model: Model
    plan: Plan
    controls: RowControls | None
    rows: Array
    rng: np.random.Generator

    def summary(self, replicates_a_call: int) -> Summary:
        """Each prediction of these rows, with its error."""
        blocks, adjustment, deviation = self._block_means(replicates_a_call)
        with np.errstate(invalid="ignore"):
            mean = blocks.mean(axis=0)
        if not np.isfinite(mean).all():
            row, output = np.argwhere(~np.isfinite(mean))[0]
            raise InputError(
                f"The decoder's output {output} is not finite for row {self.rows[row]}. Look for "
                "an overflow, and check that scale holds standard deviations."
            )
        error = error_of_mean(blocks.reshape(len(blocks), -1), mean.ravel())
        columns = error.standard_error, error.degrees_of_freedom, error.skew
        shaped = [column.reshape(mean.shape) for column in columns]
        return Summary._make([mean, *shaped, mean + adjustment, deviation])

    def _block_means(self, replicates_a_call: int) -> tuple[Array, Array | float, Array]:
        """(blocks, rows, outputs), what the controls took from their mean, and the deviations."""
        model, plan, rows = self.model, self.plan, self.rows
        fitted = self.controls and self.controls.fitted(model, rows)
        centre_noise = np.zeros((len(rows), 1, model.dimension))
        centre = model(rows, centre_noise).copy() if plan.is_spherical else None
        sums, adjustment = np.zeros((plan.blocks, len(rows), model.outputs)), 0.0
        for passes, blocks in plan.calls(replicates_a_call):
            noise, weights = plan.draw(self.rng, len(rows), passes * len(sums[blocks]))
            outputs = model(rows, noise.reshape(len(rows), -1, model.dimension))
            weights, by_replicate = weights[:, :, None], outputs.reshape(*weights.shape, -1)
            rest = 1 - weights.sum(axis=3)
            with np.errstate(invalid="ignore", over="ignore"):
                means = (weights.astype(outputs.dtype) @ by_replicate)[:, :, 0]
                if centre is not None:
                    means += rest.astype(means.dtype) * centre
                if fitted:
                    controls, coefficients = fitted
                    terms = (weights @ columns_at(controls, noise))[:, :, 0]
                    terms += rest * columns_at(controls, centre_noise)
                    predicted = terms.astype(coefficients.dtype) @ coefficients
                    means -= predicted
                    adjustment += predicted.sum(axis=1, dtype=float) / plan.replicates
                means = means.reshape(len(rows), passes, -1, model.outputs)
                sums[blocks] += means.sum(axis=1, dtype=float).swapaxes(0, 1)
        sums /= plan.passes
        plain = sums.mean(axis=0) + adjustment
        return sums, adjustment, _deviation(outputs, weights[:, :, 0], centre, plain)


@np.errstate(invalid="ignore", over="ignore")
def _deviation(outputs: Array, weights: Array, centre: Array | None, mean: Array) -> Array:
    """The standard deviation of (rows, draws, outputs), from the first few draws."""
    unit = (np.abs(mean) + np.abs(outputs[:, 0]) + TINY)[:, None]
    if centre is None:
        centre, count = mean[:, None], min(_SPREAD_DRAWS, outputs.shape[1])
        shares = np.full((1, 1, count), 1 / count)
    else:  # spherical points are not normal draws, so it takes whole replicates, with their weights
        used = weights[:, : max(_SPREAD_DRAWS // weights.shape[2], 1)]
        shares = used.reshape(len(used), 1, -1) / used.shape[1]
    offsets = np.subtract(outputs[:, : shares.shape[2]], centre, dtype=float)
    offsets /= unit
    squares = shares @ np.square(offsets, out=offsets)
    # The mean is seldom far from the centre, and noise must not make the difference negative.
    variance = np.maximum(squares - ((mean[:, None] - centre) / unit) ** 2, squares / 4)
    deviation: Array = (np.sqrt(variance) * unit)[:, 0]
    return deviation


def pooled_draft(summary: Summary, model: Model, plan: Plan) -> Draft:
    """All the predictions, row by row, with what the rows together say of each one's error.

    What a good rule leaves is rare and large: a kink or a tail that one row's few replicates miss.
    Other rows meet it. So each interval allows for the row's standard deviation, times the share of
    it that the rule leaves of that output, in root mean square over the rows. One more row, which
    hid a kink, is counted among them; it matters only where they are few.

    The predictions can fill the memory, so this works on a few rows at a time, and in place.
    """
    values, error, degrees, skew, plain_values, deviation = summary
    draws, root = plan.draws, plan.draws**0.5
    is_random = np.asarray(model.scale.reshape(model.rows, -1).any(axis=1, keepdims=True))
    step = max(_SLICE_NUMBERS // model.outputs, 1)
    slices = [slice(first, first + step) for first in range(0, model.rows, step)]

    def spread_of(rows: slice) -> Array:
        return np.asarray(np.maximum(deviation[rows], error[rows] * root))

    squares = sum(np.sum((error[x] / (spread_of(x) + TINY)) ** 2, axis=0) for x in slices)
    left_share = np.sqrt((squares + (_HIDDEN / draws) ** 2) / model.rows)
    ranges, flat = np.ptp(values, axis=0), 0
    beyond, unseen = np.empty_like(values), np.zeros(values.shape)
    is_proportion = np.zeros(values.shape, bool)
    for rows in slices:
        spread = spread_of(rows)
        rounding = _ROUNDINGS * model.precision * (np.abs(values[rows]) + deviation[rows])
        beyond[rows] = 2 * left_share * spread * is_random[rows]
        # An output that never moved in one row may still reach what the other rows show. A row
        # with no posterior spread is certain, and must not pass for a constant of unknown error.
        spread = np.where(spread > rounding * root, spread, ranges)
        flat += int(np.count_nonzero((error[rows] <= rounding) & is_random[rows] & (spread > 0)))
        spread = np.where(is_random[rows], spread, TINY)
        scatter = Scatter(plain_values[rows], spread, error[rows] * root, rounding * root, draws)
        is_proportion[rows] = scatter.is_proportion
        plain_error = np.where(deviation[rows] > 0, deviation[rows] / root, error[rows])
        deviation[rows] = np.maximum(plain_error, rounding / 2)
        measured = from_errors(np.maximum(error[rows], rounding / 2), degrees[rows])
        floored = allow_for_exceptions(measured, scatter)
        error[rows], unseen[rows] = floored.standard_error, floored.unseen
    names = tuple(f"output {j}" for j in range(model.outputs)) * model.rows
    plain = _unrelated(deviation.ravel(), _SPREAD_DRAWS - 1)
    own = _unrelated(error.ravel(), degrees.ravel(), skew.ravel())._replace(unseen=unseen.ravel())
    return Draft(
        values.ravel(),
        own,
        names,
        draws,
        n_groups=plan.replicates,
        plain=Draft(plain_values.ravel(), plain, names, draws, context=_PREDICTIONS),
        adjustment=Adjustment(fit="unbiased"),
        scatter=_proportions(is_proportion.ravel(), plain, own, draws),
        beyond=np.broadcast_to(beyond.ravel(), (2, beyond.size)),
        findings=_findings(np.asarray(np.isnan(error).any(axis=0)), flat, draws),
        context=_PREDICTIONS,
    )


def _unrelated(error: Array, degrees: Array | float, skew: Array | float = 0.0) -> Uncertainty:
    """`from_errors`, which holds no second copy of the errors unless some are withheld."""
    unrelated = from_errors(error, degrees, skew)
    return unrelated if np.isnan(error).any() else unrelated._replace(unshared=error)


def _proportions(
    is_proportion: Array, plain: Uncertainty, own: Uncertainty, draws: int
) -> Scatter | None:
    """The scatter from which outputs of 0 and 1 get binomial intervals, if there are any."""
    if not is_proportion.any():
        return None
    # The floors are already in the errors, and nothing here is small enough to set them again.
    deviation, residual = (each.standard_error * draws**0.5 + TINY for each in (plain, own))
    unknown, zeros = (np.broadcast_to(x, deviation.shape) for x in (np.nan, 0.0))
    return Scatter(unknown, deviation, residual, zeros, draws, is_proportion, near_identity=0)


def _findings(is_constant: Array, flat: int, draws: int) -> tuple[Finding, ...]:
    """Name the outputs that never moved, and count the predictions whose replicates agreed."""
    findings, share = [], f"{min(3 / draws, 1):.2g}"
    if names := tuple(f"output {j}" for j in np.flatnonzero(is_constant)):
        message = (
            f"{listing(names)} is the same on every draw of every row, so its standard error is "
            f"withheld. It may still differ on up to {share} of a row's draws. Raise n."
        )
        findings.append(Finding("constant-values", message, True, names))
    if flat:
        message = (
            f"{flat:,} of the predictions were the same in every replicate, as where the decoder "
            f"is flat or a low polynomial. It may still differ on up to {share} of draws, and "
            "their intervals allow for that. Raise n."
        )
        findings.append(Finding("flat-prediction", message, doubt=True))
    return tuple(findings)
