"""Coverage and width of `prediction_powered`, beside ppi-python and the labels alone.

    python -m benchmarks.studies.judges [held-out|tuning] [repeats] [problem ...]

The rules were chosen on `TUNING` alone. A width is the mean over repeats, over the other's mean.
"""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

import cvmc
from benchmarks.harness import heading
from cvmc.statistics import Quantile, Regression

ROWS, POPULATION = 5_000, 1_000_000


class Problem(NamedTuple):
    """`draw(rng, n)` gives the labels, then the judges, then the predictor if there is one."""

    draw: Callable
    statistic: object = None


def scores(rng, n):
    y = rng.normal(size=n)
    return y, [0.5 + 0.8 * y + 0.5 * rng.normal(size=n)]


def verdicts(share, flips):
    def draw(rng, n):
        y = rng.random(n) < share
        return y * 1.0, [(y ^ (rng.random(n) < flip)) * 1.0 for flip in flips]

    return draw


def chances(offset, slope):
    def draw(rng, n):
        odds = offset + slope * rng.normal(size=n)
        return (rng.random(n) < expit(odds)) * 1.0, [expit(1.3 * odds + 0.5 * rng.normal(size=n))]

    return draw


def amounts(spread):
    def draw(rng, n):
        z = spread * rng.normal(size=n)
        return np.exp(z + 0.3 * rng.normal(size=n)), [np.exp(0.9 * z)]

    return draw


def ratings(judges):
    def draw(rng, n):
        quality = 3.6 + rng.normal(size=n)
        y, *others = np.round(quality + 0.6 * rng.normal(size=(1 + judges, n))).clip(1, 5)
        return y, others

    return draw


def useless(rng, n):
    return rng.gamma(3, size=n), [rng.normal(size=n)]


def rewards(rng, n):
    z = rng.normal(size=n)
    return (z + 0.5 * rng.normal(size=n) > -0.3) * 1.0, [3 * z + rng.standard_t(4, n)]


def counts(rng, n):
    rate = rng.gamma(2, size=n)
    return rng.poisson(2 * rate) * 1.0, [1.5 * rate + 0.3 * rng.normal(size=n)]


def line(spread):
    def draw(rng, n):
        x, e = rng.normal(size=(2, n))
        y = 1 + x + e * (1 + spread * np.abs(x))
        return y, [0.9 * y + 0.2 * x + 0.5 * rng.normal(size=n)], x

    return draw


def classes(rng, n):
    x, z = rng.normal(size=(2, n))
    chance = expit(0.8 * x + 2.5 * z)
    return (rng.random(n) < chance) * 1.0, [chance], x


TUNING = {
    "normal scores": Problem(scores),
    "verdicts, 70% pass": Problem(verdicts(0.7, [0.1])),
    "probabilities": Problem(chances(0, 2)),
    "skewed amounts": Problem(amounts(0.8)),
    "a reward model": Problem(rewards),
    "three verdicts": Problem(verdicts(0.6, [0.1, 0.15, 0.2])),
    "median of scores": Problem(scores, Quantile(0.5)),
    "linear regression": Problem(line(0), Regression("x")),
}
HELD_OUT = {
    "ratings of 1 to 5": Problem(ratings(1)),
    "verdicts, 90% pass": Problem(verdicts(0.9, [0.04])),
    "probabilities, 15% positive": Problem(chances(-3, 2.5)),
    "counts": Problem(counts),
    "a useless judge": Problem(useless),
    "four ratings": Problem(ratings(4)),
    "upper quartile of amounts": Problem(amounts(0.6), Quantile(0.75)),
    "regression, unequal noise": Problem(line(0.7), Regression("x")),
    "logistic regression": Problem(classes, Regression("x", "binomial")),
}


def table_of(problem, rng, rows, labelled):
    y, judges, *x = problem.draw(rng, rows)
    table = {"y": np.where(np.arange(rows) < labelled, y, np.nan), **dict(zip("x", x))}
    return table | {f"judge{j}": judge for j, judge in enumerate(judges)}


def truth_of(problem):
    """From a million rows, whose error is a thirtieth of that of 1,000 labels."""
    table = table_of(problem, np.random.default_rng(0), POPULATION, POPULATION)
    values = {name: table[name] for name in ("y", "x") if name in table}
    return cvmc.estimate(values, statistic=problem.statistic).value[-1]


def ours(problem, table):
    judges = [name for name in table if name.startswith("judge")]
    result = cvmc.prediction_powered(table, ["y"], judges, statistic=problem.statistic)
    return [np.array(each.confidence_interval())[:, -1] for each in (result, result.plain)]


def theirs(problem, table, n):
    """With the first judge, which is the best where there are several."""
    import ppi_py

    data, statistic = (table["y"][:n], table["judge0"][:n], table["judge0"][n:]), problem.statistic
    if statistic is None:
        return np.ravel(ppi_py.ppi_mean_ci(*data, alpha=0.05))
    if isinstance(statistic, Quantile):
        return np.ravel(ppi_py.ppi_quantile_ci(*data, statistic.q, alpha=0.05))
    x = np.c_[np.ones(ROWS), table["x"]]
    method = ppi_py.ppi_ols_ci if statistic.family == "normal" else ppi_py.ppi_logistic_ci
    return np.array(method(x[:n], *data[:2], x[n:], data[2], alpha=0.05))[:, -1]


def main(which="held-out", repeats="600", *chosen):
    warnings.simplefilter("ignore")
    heading("problem", "labels", "covered", "ppi-python covered", "width over its", "over no judge")
    for name, problem in (TUNING if which == "tuning" else HELD_OUT).items():
        if chosen and name not in chosen:
            continue
        truth = truth_of(problem)
        for n in (50, 200):
            rng, found = np.random.default_rng(n), []
            # The peer's quantiles and regressions are slow, so it gets the first tenth of those.
            raced = int(repeats) // (10 if problem.statistic else 1)
            for repeat in range(int(repeats)):
                table = table_of(problem, rng, ROWS, n)
                peer = theirs(problem, table, n) if repeat < raced else [np.nan] * 2
                found.append([*ours(problem, table), peer])
            low, high = np.moveaxis(found, 2, 0)
            covered, width = (low <= truth) & (truth <= high), high - low
            print(
                f"| {name} | {n} | {covered[:, 0].mean():.1%} | {covered[:raced, 2].mean():.1%} "
                f"| {width[:raced, 0].mean() / width[:raced, 2].mean():.2f} "
                f"| {width[:, 0].mean() / width[:, 1].mean():.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
