"""Whether the scores obey Stein's identity on these draws, and whether the chains agree."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, power_of_two_below
from cvmc.core.errors import ControlMeanError
from cvmc.core.findings import Finding, listing
from cvmc.core.jackknife import Replicates
from cvmc.core.uncertainty import Uncertainty, jackknife
from cvmc.mcmc.chains import Chains

_BLOCKS = 64
_LEAST_CHECKED_DRAWS, _LEAST_WEIGHTED_BLOCKS = 8, 4
# Two-sided chances over all the coordinates together.
_REFUSE_BELOW, _WARN_BELOW = 1e-8, 1e-3
# A coordinate that has not mixed breaks the identity too, through no fault of the scores.
_LEAST_EFFECTIVE_DRAWS = 50
# True scores never give a covariance this clearly positive, on average over the coordinates.
_WRONG_COVARIANCE, _WRONG_SIGN_BELOW = 0.2, 1e-2
_MOST_R_HAT = 1.05


@dataclass(frozen=True)
class _Blocks:
    """Equal runs of `length` draws within each half chain, as (blocks, d) arrays.

    `draws` and `squares` are means about the centre. The next three are weighted sums: of the
    scores, of their products with the draws, and of what those should cancel, which is 1. Within
    bounds, that is the taper, and the scores are tapered.
    """

    draws: Array
    squares: Array
    scores: Array
    products: Array
    tapers: Array
    shares: Array
    length: int

    @classmethod
    def of(cls, chains: Chains, count: int) -> "_Blocks":
        draws = chains.n // count
        per_chain = min(max(_BLOCKS // count, 2), draws) // 2 * 2
        length = draws // per_chain

        def blocked(table: Array) -> Array:
            used = table.reshape(count, draws, -1)[:, draws - per_chain * length :]
            return used.reshape(count, per_chain, length, -1)

        def sums(weights: Array, table: Array) -> Array:
            return np.reshape(weights @ blocked(table), (count * per_chain, -1))

        taper, scores = chains.support.tapered(chains.draws, chains.scores, chains.centre)
        x = chains.draws - chains.centre
        unit = power_of_two_below(np.abs(x[:: max(chains.n // 64, 1)]).max(axis=0))
        x *= 1 / unit
        even, weights = np.full(length, 1 / length), blocked(chains.shares).mT
        weights = weights / max(weights.sum(), TINY)
        shares = weights.sum(axis=-1).reshape(-1, 1)
        return cls(
            sums(even, x),
            sums(even, x * x),
            sums(weights, scores) * unit,
            sums(weights, x * scores) * unit,
            shares + 0 * unit if taper is None else sums(weights, taper),
            shares,
            length,
        )


@np.errstate(all="ignore")
def check_chains(chains: Chains, *, scores: bool) -> list[Finding]:
    """Report chains that disagree and, if asked, doubtful `scores`; refuse surely wrong ones."""
    if chains.n < _LEAST_CHECKED_DRAWS:
        return []
    count = chains.count if chains.n >= 4 * chains.count else 1
    blocks = _Blocks.of(chains, count)
    r_hat, limit = _split_r_hat(blocks, count)
    findings = _check_scores(blocks, chains.names, r_hat <= limit) if scores else []
    if (r_hat > limit).any():
        subject = "The chains, or their halves," if count > 1 else "The halves of the chain"
        worst_first = np.argsort(-r_hat)[: np.count_nonzero(r_hat > limit)]
        message = (
            f"{subject} disagree about {listing(chains.names, worst_first)} (split R-hat "
            f"{r_hat.max():.3g}). Controls do not repair a sampler: the estimate can be wrong by "
            "far more than its error. Drop the warm-up, run longer, or reparameterise."
        )
        findings.insert(0, Finding("chains-disagree", message, doubt=True))
    return findings


def _split_r_hat(blocks: _Blocks, count: int) -> tuple[Array, float]:
    """Gelman and Rubin's statistic over half chains, and the most that mixed chains would give."""
    from scipy.special import chdtri

    halves, d = 2 * count, blocks.draws.shape[1]
    means = blocks.draws.reshape(halves, -1, d).mean(axis=1)
    within = np.maximum(blocks.squares.mean(axis=0) - (means * means).mean(axis=0), EPS)
    length = len(blocks.draws) * blocks.length / halves
    r_hat = np.sqrt((1 - 1 / length) * (1 + means.var(axis=0, ddof=1) / within))
    # Short chains of independent draws pass any fixed limit by chance.
    by_chance = (1 + chdtri(halves - 1, _WARN_BELOW / d) / (halves - 1) / (length - 1)) ** 0.5
    return r_hat, max(_MOST_R_HAT, float(by_chance))


def _check_scores(blocks: _Blocks, names: tuple[str, ...], agrees: Array) -> list[Finding]:
    """Test that each score has mean 0, and covariance −1 with its coordinate."""
    if not 0 < np.square(blocks.shares).sum() < 1 / _LEAST_WEIGHTED_BLOCKS:
        return []
    d, excess = len(names), blocks.products + blocks.tapers
    covariances = blocks.products.sum(axis=0) / blocks.tapers.sum(axis=0)
    if covariances.mean() > _WRONG_COVARIANCE:
        pooled = _mean_and_error(blocks.products.mean(axis=1, keepdims=True), blocks.shares)
        if _rejects(*pooled, _WRONG_SIGN_BELOW).all():
            raise ControlMeanError(_wrong_sign("the draws", covariances.mean()))
    # The last column, the average, is steady even where the coordinates are highly correlated.
    columns = np.column_stack([blocks.scores, excess, excess.mean(axis=1)])
    means, error = _mean_and_error(columns, blocks.shares)
    is_doubted = _rejects(means, error, _WARN_BELOW / len(means))
    if not is_doubted.any():
        return []
    even = np.full_like(blocks.shares, 1 / len(blocks.shares))
    centres, spread = _mean_and_error(blocks.draws * even, even)
    effective_draws = (blocks.squares.mean(axis=0) - centres**2) / spread.standard_error**2
    is_mixed = agrees & (effective_draws > _LEAST_EFFECTIVE_DRAWS)
    is_refused = _rejects(means, error, _REFUSE_BELOW / len(means))
    is_refused &= np.r_[is_mixed, is_mixed, is_mixed.all()]
    t = np.abs(means) / np.maximum(error.standard_error, EPS)
    suspects = (is_refused if is_refused.any() else is_doubted)[:-1]
    worst = int((t[:-1] * suspects).argmax() if suspects.any() else d + t[d:-1].argmax())
    j = worst % d
    if is_refused.any() and covariances[j] > 0.5:
        raise ControlMeanError(_wrong_sign(repr(names[j]), covariances[j]))
    message = _off_centre(names[j], t[j]) if suspects[j] else _off_scale(names[j], covariances[j])
    if is_refused.any():
        raise ControlMeanError(message)
    message += (
        " A jump in the density does the same, and so does a chain that has not mixed. The "
        "controls were not used, and the estimates are plain averages."
    )
    return [Finding("doubtful-scores", message, doubt=True)]


def off_zero(columns: Array, weights: Array, chance: float, *, least: float) -> bool:
    """Whether the mean of any of the (n, k) columns is beyond `least`, and beyond its noise."""
    starts = np.arange(_BLOCKS) * len(columns) // _BLOCKS
    weights = weights[:, None] / max(weights.sum(), TINY)
    sums, shares = (np.add.reduceat(table, starts) for table in (columns * weights, weights))
    if not 0 < np.square(shares).sum() < 1 / _LEAST_WEIGHTED_BLOCKS:
        return False
    means, error = _mean_and_error(sums, shares)
    return bool((_rejects(means, error, chance / len(means)) & (np.abs(means) > least)).any())


def _mean_and_error(sums: Array, shares: Array) -> tuple[Array, Uncertainty]:
    """From blocks' weighted sums, and their shares of the weight."""
    means, factors = sums.sum(axis=0), np.full(len(sums), 1 - 1 / len(sums))
    deviations = (sums - shares * means) / np.maximum(1 - shares, EPS)
    return means, jackknife(Replicates(deviations, factors, serial=True, most_degrees=np.inf))


def _rejects(means: Array, error: Uncertainty, chance: float) -> Array:
    """Whether zero is outside the interval, which allows for skew and for autocorrelation."""
    below, above = error.margins(1 - chance)
    is_outside: Array = np.maximum(means - below, -means - above) > 64 * EPS
    return is_outside


def _wrong_sign(subject: str, covariance: float) -> str:
    return (
        f"The scores have the wrong sign: their covariance with {subject} is {covariance:+.3g}, "
        "and should be −1. Give the gradient of the log density. Stan and NumPyro store the "
        "gradient of the potential energy, which is its negative."
    )


def _off_centre(name: str, t: float) -> str:
    return (
        f"The scores of {name!r} should have mean 0, but are {t:.3g} standard errors from it. That "
        "happens at a boundary: if the parameter has bounds, declare them with support=(lower, "
        "upper). If it was mapped to an unconstrained space, give the draws in that space, and "
        "scores that include the gradient of the log Jacobian. If the density jumps, as at a "
        "change point, no Stein control is valid."
    )


def _off_scale(name: str, covariance: float) -> str:
    return (
        f"The covariance of {name!r} with its scores should be −1, but is {covariance:.3g}. The "
        "scores may belong to another space or order than the draws: a sampler's scores go with "
        "its unconstrained draws. Or the parameter has a boundary: declare it with "
        "support=(lower, upper)."
    )
