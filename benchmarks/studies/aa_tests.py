"""False positives of `experiment` at the 5% level, when the arms do not differ.

    python -m benchmarks.studies.aa_tests [repeats]

Beside it is CUPED with Welch's test, as tea-tasting computes it. The allowance for skew was chosen
on other distributions, at splits from 5% to 50%.
"""

import sys
import warnings

import numpy as np
from scipy import stats

import cvmc
from benchmarks.harness import heading


def revenue(rng, n):
    """One user in eight buys, and orders have a lognormal size."""
    appetite = rng.gamma(0.5, 2, n)
    before, after = rng.poisson(0.15 * appetite, (2, n)) * rng.lognormal(3, 1, (2, n))
    return {"before": before, "y": after}


def minutes(rng, n):
    before, after = (1 + rng.pareto(2.5, n)) * rng.gamma(3, size=(2, n))
    return {"before": before, "y": after}


def conversions(rng, n):
    before, after = rng.random((2, n)) < rng.beta(0.3, 9.7, n)
    return {"before": before * 1.0, "y": after * 1.0}


def clicks(rng, n):
    views, rate = 1 + rng.negative_binomial(1, 0.1, n), rng.beta(2, 18, n)
    return {"before": rng.binomial(10, rate), "y": rng.binomial(views, rate), "views": views}


def shops(rng, n):
    shop = rng.choice(30, n, p=rng.dirichlet(np.full(30, 3)))
    before, after = rng.lognormal(0, 0.4, 30)[shop] * rng.gamma(2, size=(2, n))
    return {"before": before, "y": after * rng.lognormal(0, 0.2, 30)[shop], "shop": shop}


TESTS = [
    ("revenue", revenue, 4_000, 0.5),
    ("revenue", revenue, 4_000, 0.1),
    ("minutes, with a Pareto tail", minutes, 2_000, 0.5),
    ("minutes, with a Pareto tail", minutes, 2_000, 0.2),
    ("3% conversions", conversions, 4_000, 0.1),
    ("clicks per view", clicks, 1_000, 0.5),
    ("30 unequal shops", shops, 2_000, 0.5),
]


def p_values(table, share, rng):
    units = table.get("shop", np.arange(len(table["y"])))
    is_treated = (rng.permutation(units.max() + 1) < share * (units.max() + 1))[units]
    result = cvmc.experiment(
        table | {"arm": is_treated},
        "y/views" if "views" in table else "y",
        arm="arm",
        controls="before",
        groups="shop" if "shop" in table else None,
    )
    if len(table) > 2:
        return result.p_value, np.nan
    x, y = table["before"], table["y"]
    rest = y - np.cov(x, y)[0, 1] / x.var(ddof=1) * x
    parts = rest[is_treated], rest[~is_treated]
    moments = [each for part in parts for each in (part.mean(), part.std(ddof=1), len(part))]
    return result.p_value, stats.ttest_ind_from_stats(*moments, equal_var=False).pvalue


def main(repeats="1500"):
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    heading("metric", "users", "treated", "false positives", "with CUPED and Welch's test")
    for seed, (name, draw, users, share) in enumerate(TESTS):
        rng = np.random.default_rng(seed)
        found = np.array([p_values(draw(rng, users), share, rng) for _ in range(int(repeats))])
        ours, theirs = (found < 0.05).mean(axis=0)
        peer = "-" if np.isnan(found[:, 1]).all() else f"{theirs:.1%}"
        print(f"| {name} | {users:,} | {share:.0%} | {ours:.1%} | {peer} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
