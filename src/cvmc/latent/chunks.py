"""Means and errors for a few rows at a time, and what all the rows say of each one's error."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding
from cvmc.core.uncertainty import Uncertainty, error_of_mean, from_errors
from cvmc.latent.expansions import Expansion
from cvmc.latent.model import Model
from cvmc.latent.plans import Plan

# A rough standard deviation comes from this many draws, whose range is about three of them.
_SPREAD_DRAWS = 8
# Errors up to this many times the outputs' precision are rounding.
_ROUNDINGS = 4


@dataclass
class Chunk:
    model: Model
    plan: Plan
    expansion: Expansion | None
    rows: Array
    rng: np.random.Generator

    def summary(self, replicates_a_call: int) -> Array:
        """Value, standard error, degrees of freedom, skew, draws' spread: (5, rows, outputs)."""
        blocks, spread = self._block_means(replicates_a_call)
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
        return np.array([mean, *np.reshape(columns, (3, *mean.shape)), spread])

    def _block_means(self, replicates_a_call: int) -> tuple[Array, Array]:
        """(blocks, rows, outputs), and each output's rough standard deviation."""
        model, plan, rows, expansion = self.model, self.plan, self.rows, self.expansion
        coefficients = None if expansion is None else expansion.coefficients(model, rows)
        centre_noise = np.zeros((len(rows), 1, model.dimension))
        centre = model(rows, centre_noise).copy() if plan.is_spherical else None
        sums = np.zeros((plan.blocks, len(rows), model.outputs))
        for passes, blocks in plan.calls(replicates_a_call):
            noise, weights = plan.draw(self.rng, len(rows), passes * len(sums[blocks]))
            outputs = model(rows, noise.reshape(len(rows), -1, model.dimension))
            weights, by_replicate = weights[:, :, None], outputs.reshape(*weights.shape, -1)
            rest = 1 - weights.sum(axis=3)
            with np.errstate(invalid="ignore", over="ignore"):
                means = (weights.astype(outputs.dtype) @ by_replicate)[:, :, 0]
                if centre is not None:
                    means += rest.astype(means.dtype) * centre
                if expansion is not None and coefficients is not None:
                    terms = (weights @ expansion.basis(noise))[:, :, 0]
                    terms += rest * expansion.basis(centre_noise)
                    means -= terms.astype(coefficients.dtype) @ coefficients
                means = means.reshape(len(rows), passes, -1, model.outputs)
                sums[blocks] += means.sum(axis=1, dtype=float).swapaxes(0, 1)
        sums /= plan.passes
        with np.errstate(invalid="ignore", over="ignore"):
            return sums, np.ptp(outputs[:, :_SPREAD_DRAWS], axis=1) / 3


def pooled_error(table: Array, model: Model, draws: int) -> tuple[Uncertainty, tuple[Finding, ...]]:
    """The error of every prediction, given all the rows' summaries.

    What a good rule leaves is rare and large: a kink or a tail that one row's few replicates miss.
    Other rows meet it. So no interval is narrower than the row's spread times the share of the
    spread that the rule leaves of that output, in root mean square over the rows.
    """
    values, error, degrees, skew, spread = table
    rounding = _ROUNDINGS * model.precision * (np.abs(values) + spread)
    is_random = model.scale.reshape(model.rows, -1).any(axis=1, keepdims=True)
    is_exact = (error <= rounding) & is_random
    spread = np.maximum(spread, error * draws**0.5)
    shares = np.sqrt(np.mean((error / (spread + TINY)) ** 2, axis=0))
    unseen = 2 / 3 * shares * spread * is_random
    if is_exact.any():
        # The rule of three, where an output that never moved may reach what other rows show.
        jumps = np.where(spread > rounding * draws**0.5, spread, np.ptp(values, axis=0))
        unseen = np.maximum(unseen, is_exact * jumps / draws)
    error, degrees = np.maximum(error, rounding / 2).ravel(), degrees.flatten()
    pooled = from_errors(error, degrees, skew.flatten())._replace(unseen=unseen.ravel())
    message = (
        f"{is_exact.sum():,} of the predictions were the same in every replicate, as where the "
        f"decoder is flat or a low polynomial. It may still differ on up to "
        f"{min(3 / draws, 1):.2g} of draws, and their intervals allow for that. Raise n."
    )
    return pooled, (Finding("flat-prediction", message, doubt=True),) if is_exact.any() else ()
