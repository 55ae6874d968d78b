"""Quantiles, shortfalls, standard deviations and regressions."""

import numpy as np
from scipy import special, stats

import cvmc
from benchmarks.calibration import Case
from cvmc.statistics import Quantile, Regression, Shortfall, StandardDeviation
from tests.problems import autoregression

NORMAL = stats.norm()
# Logarithms of the lognormal values below are z + NOISE·e, for a control z.
NOISE = 0.1
SPREAD = np.hypot(1, NOISE)


def lognormal_point(q):
    return np.exp(SPREAD * NORMAL.ppf(q))


def lognormal_shortfall(q):
    return np.exp(SPREAD**2 / 2) * NORMAL.cdf(SPREAD - NORMAL.ppf(q)) / (1 - q)


def lognormal(statistic, n, has_law=False):
    def run(rng):
        z, e = rng.standard_normal((2, n))
        known = {"distribution": stats.lognorm(1)} if has_law else {"means": np.exp(0.5)}
        return cvmc.estimate(np.exp(z + NOISE * e), np.exp(z), statistic=statistic, **known)

    return run


def counts(rng):
    u = rng.random(500)
    return cvmc.estimate(stats.poisson(20).ppf(u), u, 0.5, statistic=Quantile([0.25, 0.9]))


def waits(statistic):
    def run(rng):
        z = rng.standard_normal(1000)
        return cvmc.estimate(np.maximum(z, 0), z, 0, statistic=statistic)

    return run


def tilted(statistic):
    def run(rng):
        x = rng.normal(3, 1, 1000)
        x[::2] -= 3
        log_weights = -np.logaddexp(0, 3 * x - 4.5)
        pairs = np.arange(1000) // 2
        return cvmc.estimate(x, statistic=statistic, log_weights=log_weights, groups=pairs)

    return run


def clustered(rng):
    groups = np.repeat(np.arange(40), 25)
    x = rng.standard_normal(1000)
    y = (x + rng.standard_normal(40)[groups]) / 2**0.5
    return cvmc.estimate(y, x, 0, groups=groups, statistic=Quantile([0.5, 0.9]))


def chain(rng):
    x = autoregression(rng, 4000, 0.9)
    return cvmc.estimate(x, x, 0, statistic=Quantile([0.05, 0.5]))


def streamed(statistic):
    def run(rng):
        z, e = rng.standard_normal((2, 20_000))
        y, first = np.exp(z + NOISE * e), statistic.anchor_draws
        total = cvmc.Accumulator(0, statistic=statistic).update(y[:first], z[:first])
        return total.update(y[first:], z[first:]).estimate()

    return run


def deviation(rng):
    z, e = rng.standard_normal((2, 500))
    return cvmc.estimate(z + e / 2, np.c_[z, z * z], [0, 1], statistic=StandardDeviation())


def curved(rng):
    x, e = rng.standard_normal((2, 300))
    values = {"y": np.exp(x / 2) + x * e / 4, "x": x}
    return cvmc.estimate(values, np.c_[x, x * x, x * e], [0, 1, 0], statistic=Regression("x"))


def logistic(rng):
    x, u = rng.standard_normal(400), rng.random(400)
    guess = (u < special.expit(1.2 * x - 0.4)) - special.expit(1.2 * x - 0.4)
    values = {"y": u < special.expit(x - 0.5), "x": x}
    return cvmc.estimate(values, np.c_[guess, x * guess], 0, statistic=Regression("x", "binomial"))


def by_level(rng):
    level, z = rng.choice(3, 600, p=[0.1, 0.3, 0.6]), rng.standard_normal(600)
    return cvmc.estimate(level + z, z, 0, by=level, means_within=True, statistic=Quantile(0.75))


def study(statistic):
    def run(rng):
        inputs, laws = rng.exponential(size=(600, 4)), [stats.expon()] * 4
        return cvmc.estimate(inputs.sum(axis=1), inputs, distribution=laws, statistic=statistic)

    return run


def normal_shortfall(q):
    return NORMAL.pdf(NORMAL.ppf(q)) / (1 - q)


CASES = [
    Case(*row, repeats=300)
    for row in [
        ("Quantile", "median of 50", lognormal(Quantile(0.5), 50), 1),
        ("Quantile", "99% of 1,000", lognormal(Quantile(0.99), 1000), lognormal_point(0.99)),
        (
            "Quantile",
            "99% of 5,000, whole law",
            lognormal(Quantile(0.99), 5000, True),
            lognormal_point(0.99),
        ),
        ("Quantile", "Poisson counts", counts, stats.poisson(20).ppf([0.25, 0.9])),
        ("Quantile", "beside an atom at zero", waits(Quantile(0.51)), NORMAL.ppf(0.51)),
        ("Quantile", "99.9%, importance weights", tilted(Quantile(0.999)), NORMAL.ppf(0.999)),
        ("Quantile", "40 clusters", clustered, NORMAL.ppf([0.5, 0.9])),
        ("Quantile", "AR(0.9) chain", chain, NORMAL.ppf([0.05, 0.5])),
        ("Quantile", "anchored on 5% of a stream", streamed(Quantile(0.9)), lognormal_point(0.9)),
        ("Quantile", "study of four inputs", study(Quantile(0.9)), stats.gamma(4).ppf(0.9)),
        (
            "Shortfall",
            "study of four inputs",
            study(Shortfall(0.9)),
            40 * stats.gamma(5).sf(stats.gamma(4).ppf(0.9)),
        ),
        ("Quantile", "by level", by_level, np.arange(3) + NORMAL.ppf(0.75)),
        (
            "Shortfall",
            "lognormal 95% of 600",
            lognormal(Shortfall(0.95), 600),
            lognormal_shortfall(0.95),
        ),
        (
            "Shortfall",
            "lognormal 99% of 5,000, whole law",
            lognormal(Shortfall(0.99), 5000, True),
            lognormal_shortfall(0.99),
        ),
        ("Shortfall", "quantile inside an atom", waits(Shortfall(0.4)), NORMAL.pdf(0) / 0.6),
        (
            "Shortfall",
            "99.9%, importance weights",
            tilted(Shortfall(0.999)),
            normal_shortfall(0.999),
        ),
        ("StandardDeviation", "normal, 500 rows", deviation, 1.25**0.5),
        ("Regression", "curved, unequal variances", curved, np.exp(1 / 8) * np.array([1, 0.5])),
        ("Regression", "logistic, 400 rows", logistic, [-0.5, 1]),
    ]
]
