"""Gain and coverage of the controls from the generator, on six unchanged models.

Run ``python -m benchmarks.studies.generator_controls [runs]``. It prints a Markdown table.
"""

import sys
import warnings

import numpy as np

import cvmc
from benchmarks.studies.replication_models import MODELS, call_centre


def run(model, n, seed):
    return cvmc.simulate(model, vectorized=False, n=n, rng=seed)


def gain(results):
    """The plain mean's variance over the estimate's, each averaged over the runs."""
    plain = sum(result.plain.standard_error**2 for result in results)
    return plain / sum(result.standard_error**2 for result in results)


def row(model, runs):
    long = [run(model, 2000, seed) for seed in range(max(runs // 40, 1))]
    short = [run(model, 200, 1000 + seed) for seed in range(runs)]
    # The reference pools the plain means, which have no bias, with the long runs' estimates.
    pooled = [result.plain for result in short] + long
    weights = np.array([1.0] * runs + [10 * gain(pooled[runs:])] * len(long))
    truth = np.average([result.value for result in pooled], weights=weights)
    low, high = np.transpose([result.confidence_interval() for result in short])
    coverage = np.mean((low <= truth) & (truth <= high))
    return gain(short), gain(long), coverage, runs


def main(runs=120):
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    print("| Model | Gain at 200 | Gain at 2,000 | Coverage at 200 | Runs |")
    print("|---|---|---|---|---|")
    gains = []
    for model in MODELS:
        figures = row(model, runs // 5 if model is call_centre else runs)
        gains.append(figures[:2])
        cells = "{:.1f} | {:.1f} | {:.0%} | {}".format(*figures)
        print(f"| {model.__name__.replace('_', ' ')} | {cells} |", flush=True)
    print("| geometric mean | {:.1f} | {:.1f} | | |".format(*np.exp(np.log(gains).mean(axis=0))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
