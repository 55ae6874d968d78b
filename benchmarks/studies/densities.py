"""Densities with exact first and second moments, and a random-walk sampler for any of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.special import digamma, ndtr, polygamma


@dataclass(frozen=True)
class Density:
    """`sample(rng, n)` gives (n, d) independent draws; the other functions take (..., d) points."""

    sample: Callable
    log_density: Callable
    score: Callable
    mean: Any
    second_moment: Any
    support: Any = "real"

    @property
    def moments(self):
        return np.r_[self.mean, self.second_moment]


def log_gamma(d, correlation=0.5, shape=4.0):
    """Skewed and correlated: an autoregression whose shocks are the logs of gamma variables."""
    lags = np.subtract.outer(np.arange(d), np.arange(d))
    mix = np.tril(correlation ** np.abs(lags))
    unmix = np.eye(d) - correlation * np.eye(d, k=-1)
    mean = mix.sum(axis=1) * (digamma(shape) - np.log(shape))
    return Density(
        lambda rng, n: np.log(rng.gamma(shape, 1 / shape, (n, d))) @ mix.T,
        lambda x: shape * (x @ unmix.T - np.exp(x @ unmix.T)).sum(axis=-1),
        lambda x: shape * (1 - np.exp(x @ unmix.T)) @ unmix,
        mean,
        mean**2 + (mix**2).sum(axis=1) * polygamma(1, shape),
    )


def student(d, degrees):
    """The spherical t distribution."""

    def room(x):
        return degrees + (x * x).sum(axis=-1, keepdims=True)

    return Density(
        lambda rng, n: rng.normal(size=(n, d)) / np.sqrt(rng.chisquare(degrees, (n, 1)) / degrees),
        lambda x: -(degrees + d) / 2 * np.log(room(x)[..., 0]),
        lambda x: -(degrees + d) * x / room(x),
        np.zeros(d),
        np.full(d, degrees / (degrees - 2) if degrees > 2 else np.inf),
    )


def sinh_normal(d):
    """The sinh of independent normals: lognormal tails, which no polynomial field fits exactly."""
    return Density(
        lambda rng, n: np.sinh(rng.normal(size=(n, d))),
        lambda x: -(np.arcsinh(x) ** 2 + np.log1p(x * x)).sum(axis=-1) / 2,
        lambda x: -np.arcsinh(x) / np.hypot(1, x) - x / (1 + x * x),
        np.zeros(d),
        np.full(d, np.expm1(2) / 2),
    )


def funnel(d, spread=1.0):
    """The first coordinate is the log variance of the others."""

    def sample(rng, n):
        v = spread * rng.normal(size=(n, 1))
        return np.c_[v, np.exp(v / 2) * rng.normal(size=(n, d - 1))]

    def misfit(x):
        return (x[..., 1:] ** 2).sum(axis=-1) * np.exp(-x[..., 0])

    def score(x):
        first = (misfit(x) - d + 1) / 2 - x[..., 0] / spread**2
        return np.concatenate([first[..., None], -x[..., 1:] * np.exp(-x[..., :1])], axis=-1)

    return Density(
        sample,
        lambda x: -(misfit(x) + (d - 1) * x[..., 0] + (x[..., 0] / spread) ** 2) / 2,
        score,
        np.zeros(d),
        np.r_[spread**2, np.full(d - 1, np.exp(spread**2 / 2))],
    )


def two_modes(d, offset=1.5):
    """In each coordinate, an even mixture of unit normals at ±offset."""
    return Density(
        lambda rng, n: rng.normal(size=(n, d)) + rng.choice([-offset, offset], (n, d)),
        lambda x: (np.logaddexp(offset * x, -offset * x) - x * x / 2).sum(axis=-1),
        lambda x: offset * np.tanh(offset * x) - x,
        np.zeros(d),
        np.full(d, 1 + offset**2),
    )


def half_normal(d):
    return Density(
        lambda rng, n: np.abs(rng.normal(size=(n, d))),
        lambda x: np.where(x > 0, -x * x / 2, -np.inf).sum(axis=-1),
        np.negative,
        np.full(d, (2 / np.pi) ** 0.5),
        np.ones(d),
        (0, np.inf),
    )


def mixture_quantiles(weights, means, sds, levels):
    """The (coordinate, level) quantiles of a mixture of (component, coordinate) normals."""
    found = []
    for level in levels:
        low, high = (means - 9 * sds).min(axis=0), (means + 9 * sds).max(axis=0)
        for _ in range(60):
            middle = (low + high) / 2
            is_short = weights @ ndtr((middle - means) / sds) < level
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        found.append(low)
    return np.array(found).T


def grid_quantiles(grid, log_density, levels):
    """The quantiles of a smooth density that is known on a grid, up to a constant."""
    fine = np.linspace(grid[0], grid[-1], 200_001)
    density = np.exp(CubicSpline(grid, log_density - log_density.max())(fine))
    return np.interp(levels, (np.cumsum(density) - density / 2) / density.sum(), fine)


def walk(log_density, start, root, rng, draws):
    """Random-walk Metropolis from (chain, d) points, for a target of covariance root·rootᵀ."""
    count, d = start.shape
    steps = rng.normal(size=(draws, count, d)) @ root.T * 2.38 / d**0.5
    slack = rng.exponential(size=(draws, count))
    path, x, height = np.empty((count, draws, d)), start, log_density(start)
    for t in range(draws):
        proposed = log_density(x + steps[t])
        is_accepted = proposed > height - slack[t]
        path[:, t] = x = x + steps[t] * is_accepted[:, None]
        height = np.where(is_accepted, proposed, height)
    return path


def independent(density, rng, chains, draws):
    return density.sample(rng, chains * draws).reshape(chains, draws, -1)


def metropolis(density, rng, chains, draws):
    """Chains that start in equilibrium, with steps scaled to the density's bulk."""
    pilot = density.sample(rng, 500)
    root = np.diag(np.subtract(*np.percentile(pilot, [84, 16], axis=0)) / 2)
    return walk(density.log_density, pilot[:chains], root, rng, draws)
