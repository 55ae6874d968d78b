"""Gain, cost and coverage of the controls from the generator, on six unchanged models.

Run ``python -m benchmarks.studies.generator_controls [runs]``. It prints a Markdown table.
"""

import sys
import time
import warnings

import numpy as np

import cvmc
from benchmarks.studies.replication_models import MODELS, call_centre


def run(model, n, seed, **options):
    began = time.process_time()
    result = cvmc.simulate(model, vectorized=False, n=n, rng=seed, **options)
    return result, time.process_time() - began


def gain(results):
    """The plain mean's variance over the estimate's, each averaged over the runs."""
    plain = sum(result.plain.standard_error**2 for result in results)
    return plain / sum(result.standard_error**2 for result in results)


def row(model, runs):
    long = [run(model, 2000, seed) for seed in range(max(runs // 40, 1))]
    cost = np.median([seconds for _, seconds in long]) / run(model, 500, 0, controls=None)[1] / 4
    short = [run(model, 200, 1000 + seed)[0] for seed in range(runs)]
    # The reference pools the plain means, which have no bias, with the long runs' estimates.
    pooled = [result.plain for result in short] + [result for result, _ in long]
    weights = np.array([1.0] * runs + [10 * gain(pooled[runs:])] * len(long))
    truth = np.average([result.value for result in pooled], weights=weights)
    low, high = np.transpose([result.confidence_interval() for result in short])
    coverage = np.mean((low <= truth) & (truth <= high))
    return gain(short), gain([result for result, _ in long]), cost, coverage, runs


def main(runs=200):
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    print("| Model | Gain at 200 | Gain at 2,000 | Time at 2,000 | Coverage at 200 | Runs |")
    print("|---|---|---|---|---|---|")
    gains = []
    for model in MODELS:
        figures = row(model, runs // 5 if model is call_centre else runs)
        gains.append(figures[:2])
        cells = "{:.1f} | {:.1f} | {:.2f}x | {:.0%} | {}".format(*figures)
        print(f"| {model.__name__.replace('_', ' ')} | {cells} |", flush=True)
    print("| geometric mean | {:.1f} | {:.1f} | | | |".format(*np.exp(np.log(gains).mean(axis=0))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
