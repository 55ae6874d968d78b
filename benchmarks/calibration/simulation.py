"""Coverage after stopping at a tolerance, and of option prices."""

import json
from pathlib import Path

import numpy as np
from scipy import special, stats

import cvmc
from benchmarks.calibration import Case

ASIAN = json.loads((Path(__file__).parents[2] / "tests/pricing/asian.json").read_text())


def lognormal(rng, size):
    z = rng.standard_normal(size)
    return np.exp(z), np.c_[z, z * z - 1]


def wild(rng, size):
    z = rng.standard_normal(size)
    return np.exp(2 * z), z


def rare_payoff(rng, size):
    z = rng.standard_normal(size)
    return z > -special.ndtri(2e-4), z


def rare_residual(rng, size):
    u = rng.random(size)
    return u + 50 * (rng.random(size) < 2e-4), u - 0.5


def student(rng, size):
    t = rng.standard_t(3, (2, size))
    return t[0] + 0.3 * t[1], t[0]


def hidden_jump(rng, size):
    x = rng.standard_normal(size)
    return x + 0.1 * rng.standard_normal(size) + 20 * (rng.random(size) < 0.002), x


def capped_loss(rng, size):
    x = rng.lognormal(size=size)
    return np.minimum(x, 10) + 0.05 * rng.standard_normal(size), x - np.exp(0.5)


CAPPED = np.exp(0.5) * special.ndtr(np.log(10) - 1) + 10 * special.ndtr(-np.log(10))


def branching(rng):
    """The progeny of a subcritical process over 12 generations, capped at 30 a generation."""
    alive, total = 10, 0
    for _ in range(12):
        alive = rng.poisson(0.9 * alive)
        total += min(alive, 30)
    return total


def branching_mean(most=400):
    counts = np.arange(most)
    step, chances, total = stats.poisson.pmf(counts, 0.9 * counts[:, None]), 1.0 * (counts == 10), 0
    for _ in range(12):
        chances = chances @ step
        total += chances @ np.minimum(counts, 30)
    return total


def longest_of_five(rng):
    return max(rng.exponential() for _ in range(5))


def replicated(problem, model, truth, **options):
    def run(rng):
        return cvmc.simulate(model, vectorized=False, rng=rng, **options)

    return Case("simulate", problem, run, truth, repeats=200)


def stopped(problem, simulator, truth, **options):
    def run(rng):
        return cvmc.simulate(simulator, 0, rng=rng, **options)

    return Case("simulate", problem, run, truth)


def priced(case, method, **goal):
    terms = {name: case[name] for name in ("spot", "strike", "rate", "volatility")}
    times = case["maturity"] * np.arange(1, case["fixings"] + 1) / case["fixings"]

    def run(rng):
        return cvmc.pricing.asian(**terms, fixing_times=times, method=method, rng=rng, **goal)

    problem = f"{method}: strike {case['strike']}, volatility {case['volatility']}"
    return Case("pricing.asian", problem, run, case["arithmetic_call"])


FARTHEST = max(ASIAN, key=lambda case: case["strike"])
WILDEST = max(ASIAN, key=lambda case: case["volatility"])
CASES = [
    stopped("exp(Z), to 3%", lognormal, np.exp(0.5), rtol=0.03),
    stopped("exp(Z), to 1% after a pilot", lognormal, np.exp(0.5), rtol=0.01, pilot=200),
    stopped("exp(2Z), to 30%", wild, np.exp(2), rtol=0.3),
    stopped("a payoff once in 5,000, to 30%", rare_payoff, 2e-4, rtol=0.3),
    stopped("a residual once in 5,000", rare_residual, 0.51, atol=0.004),
    stopped("t(3) noise", student, 0, atol=0.03),
    stopped("a jump once in 500, behind noise", hidden_jump, 0.04, atol=0.02),
    stopped("a capped loss, to 0.02", capped_loss, CAPPED, atol=0.02),
    stopped("a capped loss, 300 draws", capped_loss, CAPPED, n=300),
    replicated("a capped branching process, 200 replications", branching, branching_mean(), n=200),
    replicated("the longest of five tasks, to 0.07", longest_of_five, 137 / 60, atol=0.07),
    *(priced(case, "auto") for case in (FARTHEST, WILDEST)),
    *(priced(case, "geometric", rtol=0.02) for case in (FARTHEST, WILDEST)),
]
