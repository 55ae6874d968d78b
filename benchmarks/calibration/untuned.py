"""Twenty problems from practice.

They were written after the error bar was designed, and come from insurance, queues, reliability and
experiments. Only the Pareto claims with a limit have influenced it since.
Each truth is a closed form or a one-dimensional quadrature.
"""

import numpy as np
from scipy import integrate, special, stats

import cvmc
from benchmarks.calibration import Case


def layer(law, attachment, limit, n):
    """What a reinsurer pays of one claim, with the whole claim as the control."""
    mean = law.mean()

    def run(rng):
        claims = law.rvs(n, random_state=rng)
        return cvmc.estimate(np.clip(claims - attachment, 0, limit), claims, mean)

    return run, integrate.quad(law.sf, attachment, attachment + limit)[0]


def stop_loss(n, rate=8, retention=14):
    """A year of Poisson claims of exponential size, less a retention."""
    counts = np.arange(1, 80)
    excess = counts * stats.gamma.sf(retention, counts + 1)
    excess -= retention * stats.gamma.sf(retention, counts)

    def run(rng):
        count = rng.poisson(rate, n)
        total = rng.gamma(count)
        return cvmc.estimate(np.maximum(total - retention, 0), np.c_[count, total], rate)

    return run, stats.poisson.pmf(counts, rate) @ excess


def annuity(n, force=0.04):
    """The present value of a life annuity, with the Gompertz lifetime as the control."""
    law = stats.gompertz(0.1, scale=10)
    mean = integrate.quad(law.sf, 0, 80)[0]

    def run(rng):
        years = law.rvs(n, random_state=rng)
        return cvmc.estimate((1 - np.exp(-force * years)) / force, years, mean)

    return run, integrate.quad(lambda t: np.exp(-force * t) * law.sf(t), 0, 80)[0]


def single_server(rng, n, load):
    """Successive waits of a stationary M/M/1 queue, and each customer's service less the gap."""
    steps = rng.exponential(load, n) - rng.exponential(1, n)
    first = (rng.random() < load) * rng.exponential(load / (1 - load))
    walk = first + np.cumsum(steps)
    return walk - np.minimum(np.minimum.accumulate(walk), 0), steps


def waits(n, load):
    def run(rng):
        return cvmc.estimate(*single_server(rng, n, load), load - 1)

    return run, load**2 / (1 - load)


def long_waits(n, load=0.7, limit=5):
    def run(rng):
        wait, steps = single_server(rng, n, load)
        return cvmc.estimate(wait > limit, steps, load - 1)

    return run, load * np.exp(-limit * (1 - load) / load)


def fork_join(n, branches=5):
    """The slowest of several exponential tasks, with their sum as the control."""

    def run(rng):
        times = rng.exponential(size=(n, branches))
        return cvmc.estimate(times.max(axis=1), times.sum(axis=1), branches)

    return run, np.sum(1 / np.arange(1, branches + 1))


def overflow(n, calls=20, lines=26):
    """The calls that find no line, with all the calls as the control."""
    counts = np.arange(lines, 120)

    def run(rng):
        offered = rng.poisson(calls, n)
        return cvmc.estimate(np.maximum(offered - lines, 0), offered, calls)

    return run, stats.poisson.pmf(counts, calls) @ (counts - lines)


def series_life(n, parts=4, shape=1.5):
    def run(rng):
        lives = rng.weibull(shape, (n, parts))
        return cvmc.estimate(lives.min(axis=1), lives, special.gamma(1 + 1 / shape))

    return run, special.gamma(1 + 1 / shape) * parts ** (-1 / shape)


def two_of_three(n, chance=0.1):
    def run(rng):
        failed = (rng.random((n, 3)) < chance).sum(axis=1)
        return cvmc.estimate(failed >= 2, failed, 3 * chance)

    return run, stats.binom.sf(1, 3, chance)


def stress_strength(n, margin=4):
    """A rare failure, drawn from a shifted normal and weighted back."""

    def run(rng):
        z = rng.normal(margin / 2, 1.5, n)
        logs = stats.norm.logpdf(z) - stats.norm.logpdf(z, margin / 2, 1.5)
        return cvmc.estimate(z > margin, z, 0, log_weights=logs)

    return run, stats.norm.sf(margin)


def replacement(n, age=2.2, shape=2):
    """The time in service of a part that is replaced at a fixed age."""

    def run(rng):
        life = rng.weibull(shape, n)
        return cvmc.estimate(np.minimum(life, age), life, special.gamma(1 + 1 / shape))

    return run, integrate.quad(lambda t: np.exp(-(t**shape)), 0, age)[0]


def spending(n, sigma):
    """The effect on skewed spending, with the spending before the test as the control."""

    def run(rng):
        before, sign = rng.lognormal(0, sigma, n), rng.choice([-2, 2], n)
        after = before * rng.gamma(4, 0.25, n) + 0.05 * (sign > 0)
        return cvmc.estimate(sign * after, np.c_[sign, sign * before], 0)

    return run, 0.05


def conversion(n):
    def run(rng):
        propensity, sign = rng.beta(0.5, 20, n), rng.choice([-2, 2], n)
        bought = rng.random(n) < propensity * np.where(sign > 0, 1.2, 1)
        return cvmc.estimate(sign * bought, np.c_[sign, sign * propensity], 0)

    return run, 0.2 * 0.5 / 20.5


def stores(count):
    """Whole stores are assigned, and they differ greatly in size."""

    def run(rng):
        store = np.repeat(np.arange(count), 1 + rng.lognormal(2.5, 1, count).astype(int))
        level, sign = rng.normal(size=count), rng.choice([-2, 2], count)[store]
        before = level[store] + rng.normal(size=len(store))
        after = level[store] + rng.normal(size=len(store)) + 0.3 * (sign > 0)
        return cvmc.estimate(sign * after, np.c_[sign, sign * before], 0, groups=store)

    return run, 0.3


def ratings(labelled):
    """Ratings from one to five, with a judge's noisy score on many more rows."""

    def run(rng):
        rating = 1 + rng.binomial(4, 0.85, 3_000)
        score = rating + rng.normal(0.3, 0.5, 3_000)
        mean = cvmc.Mean.from_draws(score[labelled:])
        return cvmc.estimate(rating[:labelled], score[:labelled], mean)

    return run, 4.4


CASES = [
    Case(field, problem, *made, 500)
    for field, problem, made in [
        (
            "insurance",
            "Pareto(3) claims, layer 2 over 1, n = 500",
            layer(stats.lomax(3), 1, 2, 500),
        ),
        ("insurance", "Pareto(2.5), limit 12, n = 400", layer(stats.lomax(2.5), 0, 12, 400)),
        ("insurance", "gamma claims, deductible, n = 150", layer(stats.gamma(0.7), 0.2, 50, 150)),
        ("insurance", "stop-loss on a Poisson year, n = 300", stop_loss(300)),
        ("insurance", "life annuity, n = 60", annuity(60)),
        ("queues", "M/M/1 waits at load 0.5, n = 5,000", waits(5_000, 0.5)),
        ("queues", "M/M/1 waits at load 0.9, n = 20,000", waits(20_000, 0.9)),
        ("queues", "M/M/1 waits over 5 at load 0.7, n = 10,000", long_waits(10_000)),
        ("queues", "fork and join, n = 80", fork_join(80)),
        ("queues", "calls that overflow, n = 200", overflow(200)),
        ("reliability", "four Weibull parts in series, n = 100", series_life(100)),
        ("reliability", "two of three fail, n = 200", two_of_three(200)),
        ("reliability", "failure at 4 sd by importance sampling, n = 500", stress_strength(500)),
        ("reliability", "replacement at a fixed age, n = 100", replacement(100)),
        ("reliability", "replacement at a fixed age, n = 2,000", replacement(2_000, 2.7)),
        ("experiments", "lognormal(1) spending, n = 500", spending(500, 1)),
        ("experiments", "lognormal(2) spending, n = 5,000", spending(5_000, 2)),
        ("experiments", "conversion of 2%, n = 1,000", conversion(1_000)),
        ("experiments", "24 stores of unequal size", stores(24)),
        ("experiments", "40 ratings and a judge", ratings(40)),
    ]
]
