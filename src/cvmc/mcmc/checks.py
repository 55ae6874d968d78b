"""Whether the scores obey Stein's identity on these draws, and whether the chains agree."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, power_of_two_below
from cvmc.core.errors import ControlMeanError
from cvmc.core.findings import Finding, listing
from cvmc.core.uncertainty import Replicates, Uncertainty, jackknife
from cvmc.mcmc.chains import Chains

_BLOCKS = 64
# Two-sided chances over all the coordinates together.
_REFUSE_BELOW, _WARN_BELOW = 1e-9, 1e-3
# A coordinate that has not mixed breaks the identity too, through no fault of the scores.
_LEAST_EFFECTIVE_DRAWS = 50
# Over all coordinates, a covariance this clearly positive is never seen with the right sign.
_WRONG_COVARIANCE, _WRONG_SIGN_BELOW = 0.2, 2e-3
_MOST_R_HAT = 1.05
_LEAST_CHECKED_DRAWS = 8


@dataclass(frozen=True)
class _BlockMeans:
    """For equal runs within each chain: (blocks, d) means, with the draws about their centre.

    `weighted` holds the scores, their products with the draws, and what those should cancel. Within
    bounds, the last is the taper and the scores are tapered.
    """

    draws: Array
    squares: Array
    weighted: Array
    shares: Array
    length: int

    @classmethod
    def of(cls, chains: Chains, count: int) -> "_BlockMeans":
        draws = chains.n // count
        per_chain = min(max(_BLOCKS // count, 2), draws) // 2 * 2
        length = draws // per_chain

        def blocked(table: Array) -> Array:
            used = table.reshape(count, draws, -1)[:, draws - per_chain * length :]
            return used.reshape(count, per_chain, length, -1)

        taper, scores = chains.support.tapered(chains.draws, chains.scores, chains.centre)
        x, s, even = chains.draws - chains.centre, blocked(scores), np.full(length, 1 / length)
        x *= 1 / (scale := _magnitudes(x))
        x, weights = blocked(x), blocked(chains.shares).mT
        shares = weights.sum(axis=-1)
        taper_sums = shares + 0 * scale if taper is None else (weights @ blocked(taper))[:, :, 0]
        sums = [(weights @ s)[:, :, 0] * scale, (weights @ (x * s))[:, :, 0] * scale, taper_sums]
        shape, total = (count * per_chain, -1), max(shares.sum(), TINY)
        means, squares = ((even @ table).reshape(shape) for table in (x, x * x))
        return cls(
            means,
            squares,
            np.array(sums).reshape(3, *shape[:1], -1) / total,
            shares.ravel() / total,
            length,
        )


def check_chains(chains: Chains) -> list[Finding]:
    """Raise `ControlMeanError` for scores that are surely wrong, and report lesser doubts."""
    if chains.n < _LEAST_CHECKED_DRAWS:
        return []
    count = chains.count if chains.n >= 4 * chains.count else 1
    blocks = _BlockMeans.of(chains, count)
    r_hat, limit = _split_r_hat(blocks, count)
    findings = _check_scores(blocks, chains.names, is_mixed=r_hat <= limit)
    if (r_hat > limit).any():
        subject = "The chains, or their halves," if count > 1 else "The halves of the chain"
        worst_first = np.argsort(-r_hat)[: np.count_nonzero(r_hat > limit)]
        message = (
            f"{subject} disagree about {listing(chains.names, worst_first)} (split R-hat "
            f"{r_hat.max():.3g}). Controls do not repair a sampler: the estimate can be wrong by far "
            "more than its error. Drop the warm-up, run longer, or reparameterise."
        )
        findings.insert(0, Finding("chains-disagree", message, doubt=True))
    return findings


def _magnitudes(centred: Array) -> Array:
    reach = np.abs(centred[:: max(len(centred) // 64, 1)]).max(axis=0)
    return power_of_two_below(reach)


def _split_r_hat(blocks: _BlockMeans, count: int) -> tuple[Array, float]:
    """Gelman and Rubin's statistic over half chains, and the most that mixed chains would give."""
    from scipy.special import chdtri

    halves, d = 2 * count, blocks.draws.shape[1]
    means = blocks.draws.reshape(halves, -1, d).mean(axis=1)
    within = blocks.squares.mean(axis=0) - (means * means).mean(axis=0)
    length = len(blocks.draws) * blocks.length / halves
    r_hat = np.sqrt(
        1 - 1 / length + means.var(axis=0, ddof=1) / np.maximum(within, EPS) * (1 - 1 / length)
    )
    # Short chains of independent draws pass any fixed limit by chance.
    by_chance = (1 + chdtri(halves - 1, _WARN_BELOW / d) / (halves - 1) / (length - 1)) ** 0.5
    return r_hat, max(_MOST_R_HAT, float(by_chance))


def _check_scores(blocks: _BlockMeans, names: tuple[str, ...], is_mixed: Array) -> list[Finding]:
    """Test that each score has mean 0, and covariance −1 with its coordinate."""
    from scipy.special import stdtr

    scores, products, tapers = blocks.weighted
    d, even = len(names), np.full(len(blocks.draws), 1 / len(blocks.draws))
    pooled = np.c_[products.mean(axis=1), (products + tapers).mean(axis=1)]
    means, error = _mean_and_error(np.hstack([scores, products + tapers, pooled]), blocks.shares)
    t = np.abs(means) / np.maximum(error.standard_error, 64 * EPS)
    chances = 2 * stdtr(error.degrees_of_freedom, -t)
    covariances = products.sum(axis=0) / np.maximum(tapers.sum(axis=0), TINY)
    if covariances.mean() > _WRONG_COVARIANCE and chances[-2] < _WRONG_SIGN_BELOW:
        raise ControlMeanError(_wrong_sign("the draws", covariances.mean()))
    by_coordinate = chances[: 2 * d].reshape(2, d) * 2 * d
    is_doubted = (by_coordinate < _WARN_BELOW).any(axis=0)
    if not (is_doubted.any() or chances[-1] < _WARN_BELOW / 2):
        return []
    centres, spread = _mean_and_error(blocks.draws * even[:, None], even)
    variances = blocks.squares.mean(axis=0) - centres**2
    is_mixed = is_mixed & (variances > _LEAST_EFFECTIVE_DRAWS * spread.standard_error**2)
    is_refused = is_mixed & (by_coordinate < _REFUSE_BELOW).any(axis=0)
    is_sure = is_refused.any() or (is_mixed.all() and chances[-1] < _REFUSE_BELOW)
    suspects = (
        is_refused if is_refused.any() else is_doubted if is_doubted.any() else np.ones(d, bool)
    )
    j = int(np.where(suspects, by_coordinate.min(axis=0), np.inf).argmin())
    if is_sure and covariances[j] > 0.5:
        raise ControlMeanError(_wrong_sign(repr(names[j]), covariances[j]))
    if by_coordinate[0, j] < max(by_coordinate[1, j], _REFUSE_BELOW):
        message = (
            f"The score of {names[j]!r} should have mean 0, but is {t[j]:.3g} standard errors from "
            "it. That happens at a boundary: if the parameter has bounds, declare them with "
            "support=(lower, upper). If it was mapped to an unconstrained space, the scores must "
            "include the gradient of the log Jacobian."
        )
    else:
        message = (
            f"The covariance of {names[j]!r} with its score should be −1, but is "
            f"{covariances[j]:.3g}. The scores may belong to another space or order than the draws: "
            "a sampler's scores go with its unconstrained draws. Or the parameter has a boundary: "
            "declare it with support=(lower, upper)."
        )
    if is_sure:
        raise ControlMeanError(message)
    message += " A chain that has not mixed does the same. The estimate may be biased."
    return [Finding("doubtful-scores", message, doubt=True)]


def _mean_and_error(sums: Array, shares: Array) -> tuple[Array, Uncertainty]:
    """From blocks' weighted sums, and their shares of the weight."""
    means, left = sums.sum(axis=0), np.maximum(1 - shares, EPS)
    deviations = (sums - shares[:, None] * means) / left[:, None]
    factors = np.full(len(sums), 1 - 1 / len(sums))
    return means, jackknife(Replicates(deviations, factors, serial=True, most_degrees=np.inf))


def _wrong_sign(subject: str, covariance: float) -> str:
    return (
        f"The scores have the wrong sign: their covariance with {subject} is {covariance:+.3g}, and "
        "should be −1. Give the gradient of the log density. Stan and NumPyro store the gradient "
        "of the potential energy, which is its negative."
    )
