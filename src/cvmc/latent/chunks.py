"""Means and errors for a few rows at a time, and what all the rows say of each one's error."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.draft import Adjustment, Context, Draft
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding
from cvmc.core.floors import Scatter
from cvmc.core.uncertainty import error_of_mean, from_errors
from cvmc.latent.controls import RowControls, columns_at
from cvmc.latent.model import Model
from cvmc.latent.plans import Plan

# The fields of a chunk's summary: value, standard error, degrees of freedom, skew, the value
# without controls, and the standard deviation of single draws.
SUMMARY_FIELDS = 6
# That deviation comes from about this many draws, since a second pass over all would cost too much.
_SPREAD_DRAWS = 16
# Errors up to this many times the outputs' precision are rounding.
_ROUNDINGS = 4
# What a kink or a step may hide from one row's replicates, in standard deviations over n. One draw
# that crosses an even step moves the mean by this much.
_HIDDEN = 2.0
# One prediction's gain is too noisy to judge, and an exact fit is reported as a flat prediction.
_PREDICTIONS = Context(unit="draw", skipped=("exact-fit", "no-gain"))


@dataclass
class Chunk:
    """Some rows, with the random stream for their draws."""

    model: Model
    plan: Plan
    controls: RowControls | None
    rows: Array
    rng: np.random.Generator

    def summary(self, replicates_a_call: int) -> Array:
        """The summary's fields, as (fields, rows, outputs)."""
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
        return np.array(
            [mean, *np.reshape(columns, (3, *mean.shape)), mean + adjustment, deviation]
        )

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


def pooled_draft(table: Array, model: Model, plan: Plan) -> Draft:
    """All the predictions, row by row, with what the rows together say of each one's error.

    What a good rule leaves is rare and large: a kink or a tail that one row's few replicates miss.
    Other rows meet it. So each interval allows for the row's standard deviation, times the share of
    it that the rule leaves of that output, in root mean square over the rows. One more row, which
    hid a kink, is counted among them; it matters only where they are few.
    """
    values, error, degrees, skew, plain_values, deviation = table
    draws, root = plan.draws, plan.draws**0.5
    rounding = _ROUNDINGS * model.precision * (np.abs(values) + deviation)
    is_random = model.scale.reshape(model.rows, -1).any(axis=1, keepdims=True)
    spread = np.maximum(deviation, error * root)
    squares = np.sum((error / (spread + TINY)) ** 2, axis=0) + (_HIDDEN / draws) ** 2
    beyond = 2 * np.sqrt(squares / model.rows) * spread * is_random
    plain_error = np.maximum(np.where(deviation > 0, deviation / root, error), rounding / 2)
    # An output that never moved in one row may still reach what the other rows show. A row with no
    # posterior spread is certain, and must not pass for a constant whose error is unknown.
    spread = np.where(spread > rounding * root, spread, np.ptp(values, axis=0))
    spread = np.where(is_random, spread, TINY).ravel()
    scatter = Scatter(
        plain_values.ravel(), spread, error.ravel() * root, rounding.ravel() * root, draws
    )
    names = tuple(f"output {j}" for j in range(model.outputs)) * model.rows
    plain = Draft(
        plain_values.ravel(),
        from_errors(plain_error.ravel(), _SPREAD_DRAWS - 1),
        names,
        draws,
        context=_PREDICTIONS,
    )
    draft = Draft(
        values.ravel(),
        from_errors(np.maximum(error, rounding / 2).ravel(), degrees.ravel(), skew.ravel()),
        names,
        draws,
        n_groups=plan.replicates,
        plain=plain,
        adjustment=Adjustment(fit="unbiased"),
        scatter=scatter,
        beyond=np.broadcast_to(beyond.ravel(), (2, beyond.size)),
        context=_PREDICTIONS,
    )
    flat = np.count_nonzero((error <= rounding) & is_random & (spread.reshape(error.shape) > 0))
    message = (
        f"{flat:,} of the predictions were the same in every replicate, as where the decoder is "
        f"flat or a low polynomial. It may still differ on up to {min(3 / draws, 1):.2g} of draws, "
        "and their intervals allow for that. Raise n."
    )
    return draft.noting(Finding("flat-prediction", message, doubt=True)) if flat else draft
