"""A test for an undeclared bound, from the draws and their scores alone.

The scores say how fast each coordinate's density falls in its tails. Draws that stop where the
scores promise many more have met a bound.
"""

import numpy as np

from cvmc.core.arrays import Array
from cvmc.mcmc.chains import Chains
from cvmc.mcmc.frames import CLIP, unbounded_frame

_TAIL_DRAWS, _LEAST_TAIL_DRAWS = 64, 8
_MOST_CORRELATED = 200
# The variance of a whitened score that its coordinate leaves unexplained.
_NEARLY_NORMAL = 0.05


def cut_coordinate(chains: Chains, chance: float) -> tuple[int, float] | None:
    """A coordinate whose draws stop short by more than `chance` allows, and where they stop.

    In a tail that falls at the rate λ, each of k independent draws is within D of the tail's start
    with chance 1 − exp(−λD). A chain's separate visits to the tail stand in for those draws.
    """
    count = min(_TAIL_DRAWS * max(round(chains.correlation_length), 1), chains.n // 16)
    if count < _LEAST_TAIL_DRAWS or chains.weights is not None:
        return None
    frame = unbounded_frame(chains)
    u, scores, d = frame.u, frame.scores, len(frame.u)
    # Given uⱼ, the score along any direction that moves uⱼ by 1 averages to the marginal score.
    # Along the regression of the others on uⱼ it has the least noise.
    if d <= min(_MOST_CORRELATED, chains.n / 10):
        covariance = np.atleast_2d(np.cov(np.clip(u[:, frame.sample], -CLIP, CLIP)))
        scores = covariance / covariance.diagonal()[:, None] @ scores
    lowest = np.argpartition(u, count, axis=1)[:, :count]
    highest = np.argpartition(u, -count - 1, axis=1)[:, -count:]
    tails, coordinates = np.sort([lowest, highest]), np.arange(d)[:, None]
    signs = np.array([1.0, -1.0])[:, None, None]
    places, slopes = signs * u[coordinates, tails], signs * scores[coordinates, tails]
    visits = 1 + (np.diff(tails) > 4 * chains.correlation_length).sum(axis=2)
    logs = _log_chances(places, slopes, visits)
    side, j = np.unravel_index(np.nan_to_num(logs).argmin(), logs.shape)
    if not logs[side, j] < np.log(chance / logs.size):
        return None
    return int(j), float(chains.draws[:, j].max() if side else chains.draws[:, j].min())


def is_nearly_normal(chains: Chains) -> bool:
    """Whether the scores are close to linear, so that only a wall could make a sampler diverge."""
    frame = unbounded_frame(chains).whitened()
    return bool((frame.scores + frame.u).var(axis=1).max() < _NEARLY_NORMAL)


def _log_chances(places: Array, slopes: Array, visits: Array) -> Array:
    """The log chance that each lower tail's draws, along the last axis, reach no further."""
    rate = slopes.mean(axis=-1) + 3 * slopes.std(axis=-1) / np.sqrt(visits)
    # Where a density falls to zero, its scores are far steeper in the last gaps than on average.
    # The mass beyond a point is about the density there over the score.
    order = places.argsort()
    places, slopes = (np.take_along_axis(table, order, axis=-1) for table in (places, slopes))
    integral = np.vecdot(slopes[..., :-1], np.diff(places))
    integral += np.log(np.fmax(slopes[..., 0] / np.abs(rate), 1))
    fall = np.maximum(np.maximum(rate * np.ptp(places, axis=-1), integral), 0.5)
    logs: Array = (visits - 1) * np.log1p(-np.exp(-fall))
    return logs
