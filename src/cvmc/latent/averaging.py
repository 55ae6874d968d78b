"""`expect`: a frozen decoder's mean under each row's posterior, a few rows at a time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, warn_of
from cvmc.core.rng import Seed, seed_of, stream
from cvmc.core.uncertainty import Replicates, Uncertainty, jackknife
from cvmc.latent.expansions import Expansion
from cvmc.latent.model import Model
from cvmc.latent.plans import Plan, PointsName
from cvmc.latent.prediction import Prediction
from cvmc.simulation.progress import ProgressOption, reporting
from cvmc.simulation.stopping import whole_number

# One call of the decoder returns about this many numbers, from at most this many draws.
_CALL_NUMBERS, _MOST_CALL_DRAWS = 1 << 19, 1 << 13


def expect(
    decoder: Callable[..., Any],
    loc: Any,
    scale: Any,
    *covariates: Any,
    n: int = 256,
    points: PointsName = "auto",
    controls: Any = "auto",
    rng: Seed = None,
    batch_size: int | None = None,
    progress: ProgressOption = None,
) -> Prediction:
    """The mean prediction of a frozen decoder under each row's Gaussian posterior.

    ``decoder(loc)`` is not that mean unless the decoder is linear. The answer here is unbiased for
    any decoder, and its error is Monte Carlo error alone: more draws add no rows, cells or donors.

    Parameters
    ----------
    decoder : callable
        ``decoder(z, *covariates)`` maps z of shape (draws, d) to (draws, ...), row by row, with no
        randomness of its own: put a network in evaluation mode. z is an array of `loc`'s kind.
    loc : (rows, d) NumPy, JAX or PyTorch array
    scale : array
        Standard deviations that broadcast to `loc`, or Cholesky factors of shape (rows, d, d).
    *covariates : arrays with one entry a row
        Such as batch and library size. Each entry is repeated for its row's draws.
    n : int
        About how many draws each row gets, in whole replicates of which there are at least two.
    points : {"auto", "spherical-radial", "sobol-antithetic", "sobol", "antithetic", "random"}
        ``"auto"`` is spherical-radial if d > 2 and `n` allows it, and antithetic Sobol otherwise.
    controls : {"auto", "polynomial", "taylor", None}, Polynomials or Taylor
        Hermite coefficients are fitted on extra draws, and Taylor's enter as they are. ``"auto"``
        adds Hermite quadratics to points that are not spherical, if that costs under half of `n`.
    rng : int, Generator or None
    batch_size : int, optional
        About how many draws one call of the decoder gets. Raise it on a GPU.
    progress : bool or callable, optional
        As in `cvmc.simulate`, counting rows.

    Returns
    -------
    Prediction

    Examples
    --------
    >>> import cvmc
    >>> loc, scale, size = np.zeros((2, 3)), 0.5, np.array([10.0, 1000.0])
    >>> def decoder(z, size):
    ...     return np.exp(z) * size[:, None]
    >>> result = cvmc.latent.expect(decoder, loc, scale, size, n=4000, rng=1)
    >>> (result.value / size[:, None]).round(2)
    array([[1.13, 1.13, 1.13],
           [1.13, 1.13, 1.13]])
    """
    began, seed = time.perf_counter(), seed_of(rng)
    model = Model(decoder, loc, scale, covariates)
    plan = Plan.of(points, whole_number("n", n, least=4), model.dimension)
    expansion = Expansion.of(controls, model, plan, stream(seed, 0))
    extra = 0 if expansion is None else len(expansion.nodes)
    if batch_size is None:
        batch_size = min(_CALL_NUMBERS // (model.outputs + model.dimension), _MOST_CALL_DRAWS)
    else:
        batch_size = whole_number("batch_size", batch_size, least=1)
    step = max(batch_size // max(plan.blocks * plan.size, extra), 1)
    table = np.empty((5, model.rows, model.outputs))
    with reporting(progress, "rows") as report:
        for first in range(0, model.rows, step):
            rows = np.arange(first, min(first + step, model.rows))
            chunk = _Chunk(model, plan, expansion, rows, stream(seed, 1, first))
            table[:, first : first + step] = chunk.summary(max(batch_size // step // plan.size, 1))
            report(rows[-1] + 1, model.rows)
    values, (error, degrees, skew, is_flat) = table[0], table[1:].reshape(4, -1)
    # Where every draw agreed, a rare one may still reach what other rows show: the rule of three.
    unseen = is_flat * np.tile(np.ptp(values, axis=0) / plan.draws, model.rows)
    zeros = np.broadcast_to(0.0, error.shape)
    result = Prediction(
        values.reshape(model.rows, *(model.shape or ())),
        Uncertainty(error, degrees, skew, zeros, degrees, zeros, unseen),
        plan.draws,
        plan.draws + extra,
        plan.replicates,
        _findings(int(is_flat.sum()), plan.draws),
        {
            "seed": seed,
            "seconds": time.perf_counter() - began,
            "points": plan.kind,
            "pilot_draws": extra,
        },
    )
    warn_of(result.findings)
    return result


@dataclass
class _Chunk:
    model: Model
    plan: Plan
    expansion: Expansion | None
    rows: Array
    rng: np.random.Generator

    def summary(self, replicates_a_call: int) -> Array:
        """The value, standard error, degrees of freedom, skew and flatness: (5, rows, outputs)."""
        model, count = self.model, self.plan.blocks
        blocks, has_ties = self._block_means(replicates_a_call)
        mean = blocks.mean(axis=0)
        if not np.isfinite(mean).all():
            row, output = np.argwhere(~np.isfinite(mean))[0]
            raise InputError(
                f"The decoder's output {output} is not finite for row {self.rows[row]}. Look for "
                "an overflow, and check that scale holds standard deviations."
            )
        blocks -= mean
        blocks /= count - 1
        factors = np.full(count, 1 - 1 / count)
        error = jackknife(Replicates(blocks.reshape(count, -1), factors, False, count - 1))
        rounding = 2 * model.precision * np.abs(mean).ravel()
        is_random = model.scale[self.rows].reshape(len(self.rows), -1).any(axis=1, keepdims=True)
        is_flat = (error.standard_error <= rounding) & (has_ties & is_random).ravel()
        standard_error = np.maximum(error.standard_error, rounding)
        columns = mean.ravel(), standard_error, error.degrees_of_freedom, error.skew, is_flat
        return np.reshape(columns, (5, *mean.shape))

    def _block_means(self, replicates_a_call: int) -> tuple[Array, Array]:
        """(blocks, rows, outputs), and which outputs took one value more than once."""
        model, plan, rows, expansion = self.model, self.plan, self.rows, self.expansion
        coefficients = None if expansion is None else expansion.coefficients(model, rows)
        centre_noise = np.zeros((len(rows), 1, model.dimension))
        centre = model(rows, centre_noise).copy() if plan.is_spherical else None
        sums = np.zeros((plan.blocks, len(rows), model.outputs))
        for _ in range(plan.passes):
            for first in range(0, plan.blocks, replicates_a_call):
                count = min(replicates_a_call, plan.blocks - first)
                noise, weights = plan.draw(self.rng, len(rows), count)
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
                    sums[first : first + count] += means.swapaxes(0, 1)
        sums /= plan.passes
        some = outputs[:, :3]
        return sums, (some == np.roll(some, 1, axis=1)).any(axis=1)


def _findings(flat: int, draws: int) -> tuple[Finding, ...]:
    message = (
        f"{flat:,} of the predictions were the same in every replicate. The decoder may be flat "
        f"there, or may differ on up to {min(3 / draws, 1):.2g} of draws, so their intervals allow "
        "for a jump as large as that output's range over the rows. Raise n to narrow them."
    )
    return (Finding("flat-prediction", message, doubt=True),) if flat else ()
