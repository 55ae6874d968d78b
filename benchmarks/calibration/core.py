"""`estimate` on tables."""

import numpy as np
from scipy import stats

import cvmc
from benchmarks.calibration import Case
from tests.problems import autoregression


def skewed(n):
    def run(rng):
        x = rng.gamma(2, size=n)
        return cvmc.estimate(x**1.5, x, 2)

    return run


def lognormal(rng):
    z = rng.standard_normal(300)
    return cvmc.estimate(np.exp(1.5 * z), np.c_[z, z * z], [0, 1])


def heavy(rng):
    x = rng.standard_t(3, 500)
    return cvmc.estimate(np.abs(x) + x, x, 0)


def rare(rng):
    z = rng.standard_normal(500)
    return cvmc.estimate(z > 2.3, np.c_[z, z > 2], [0, stats.norm.sf(2)])


def rare_payoff(rng):
    z = rng.standard_normal(300)
    return cvmc.estimate(np.maximum(z - 1.9, 0), np.maximum(z - 2, 0), call(2))


def call(strike):
    return stats.norm.pdf(strike) - strike * stats.norm.sf(strike)


def chain(rng):
    x = autoregression(rng, 2_000, 0.98)
    return cvmc.estimate(np.cos(x), x * x, 1)


def wide(n, k):
    def run(rng):
        x = rng.standard_normal((n, k))
        return cvmc.estimate(np.tanh(x[:, :10].sum(axis=1) / 4), x, 0)

    return run


def weighted(rng):
    x = rng.exponential(2, 200)
    return cvmc.estimate(np.sqrt(x), x, 1, weights=np.exp(-x / 2))


def clustered(rng):
    groups = np.repeat(np.arange(12), rng.geometric(0.05, 12))
    x = rng.standard_normal(len(groups))
    return cvmc.estimate(x + rng.standard_normal(12)[groups], x, 0, groups=groups)


def predicted(rng):
    chances = rng.beta(0.5, 1.5, 2_050)
    labels = rng.random(50) < chances[:50]
    return cvmc.estimate(labels, chances[:50] ** 2, cvmc.Mean.from_draws(chances[50:] ** 2))


GAMMA_POWER = stats.gamma(2).expect(lambda x: x**1.5)
CASES = [
    Case("estimate", problem, run, truth, 1_000)
    for problem, run, truth in [
        ("skewed: Gamma(2)^1.5, n = 20", skewed(20), GAMMA_POWER),
        ("skewed: Gamma(2)^1.5, n = 200", skewed(200), GAMMA_POWER),
        ("heavy: exp(1.5 Z), n = 300", lognormal, np.exp(1.125)),
        ("heavy: Student t(3), n = 500", heavy, 2 * 3**0.5 / np.pi),
        ("rare: chance 1%, n = 500", rare, stats.norm.sf(2.3)),
        ("rare: a call that pays on 3%, n = 300", rare_payoff, call(1.9)),
        ("AR(0.98) chain, n = 2,000", chain, np.exp(-0.5)),
        ("60 controls, n = 150", wide(150, 60), 0),
        ("200 controls, n = 80", wide(80, 200), 0),
        ("importance weights, n = 200", weighted, np.pi**0.5 / 2),
        ("12 unequal groups", clustered, 0),
        ("50 binary labels, estimated mean", predicted, 0.25),
    ]
]
