"""`python -m benchmarks.studies.genz_draws`: what `cvmc.expect` chooses, saves and covers.

Every run is on a fresh member of its family, to a share of that integrand's standard deviation.
"""

import warnings
from collections import Counter

import numpy as np
from scipy import stats

import cvmc
from benchmarks import genz

SHARES = {2: 1e-4, 10: 2e-4, 50: 1e-3}
REPEATS = 100
MOST_DRAWS = 1 << 21
# Runs without controls are long, so there are fewer of them.
BARE_REPEATS = 5


def run(made, seed, **options):
    cube, atol = [stats.uniform()] * made.dimension, SHARES[made.dimension] * made.spread
    return cvmc.expect(made.f, cube, atol=atol, rng=seed, **options)


def evaluations(results):
    return np.median([result.n + result.details["pilot_draws"] for result in results])


def line(family, dimension):
    problems = [genz.problem(family, dimension, 1000 + seed) for seed in range(REPEATS)]
    results = [run(made, seed) for seed, made in enumerate(problems)]
    bare = [
        run(made, seed, controls=None, points="sobol", max_n=MOST_DRAWS)
        for seed, made in enumerate(problems[:BARE_REPEATS])
    ]
    low, high = np.transpose([result.confidence_interval() for result in results])
    truths = [made.truth for made in problems]
    cells = [
        f"{family} | {dimension}",
        Counter(result.details["controls"] for result in results).most_common(1)[0][0],
        f"{evaluations(results):,.0f}",
        f"{evaluations(bare):,.0f}" if evaluations(bare) < MOST_DRAWS else f"over {MOST_DRAWS:,}",
        f"{np.mean((low <= truths) & (truths <= high)):.0%}",
    ]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    print("| Family | d | Usual controls | Evaluations | With Sobol points alone | Covered |")
    print("|---" * 6 + "|")
    for dimension in SHARES:
        for family in genz.DIFFICULTY:
            print(line(family, dimension), flush=True)
