"""`estimate` and `Accumulator`, error bar and checks included, beside what people write today."""

import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import statsmodels.api as sm

import cvmc
from benchmarks.harness import Row, best_times, race

HAND = "np.cov, solve, residuals"


def by_hand(values, controls, weights=None, groups=None):
    """The usual lines, with the textbook error."""
    values, controls = np.asarray(values), np.asarray(controls)
    k, n = controls.shape[1], len(values)
    covariance = np.cov(controls, values, rowvar=False, aweights=weights)
    adjusted = values - controls @ np.linalg.solve(covariance[:k, :k], covariance[:k, k:]).squeeze(
        axis=1 if values.ndim == 1 else ()
    )
    mean = np.average(adjusted, axis=0, weights=weights)
    if weights is not None:
        return mean, np.linalg.norm(weights * (adjusted - mean)) / weights.sum()
    if groups is not None:
        units = np.unique(groups, return_inverse=True)[1]
        return mean, np.linalg.norm(np.bincount(units, adjusted - mean)) / n
    return mean, adjusted.std(axis=0, ddof=k + 1) / np.sqrt(n)


def by_statsmodels(values, controls):
    return sm.OLS(values, sm.add_constant(controls)).fit().conf_int()[0]


def ours(values, controls, means=0, **options):
    return cvmc.estimate(values, controls, means, **options).confidence_interval()


def streamed(values, controls, size):
    accumulator = cvmc.Accumulator(0)
    for start in range(0, len(values), size):
        accumulator.update(values[start : start + size], controls[start : start + size])
    return accumulator.estimate().confidence_interval()


def problem(n, k, targets=None):
    rng = np.random.default_rng(n + k)
    controls = rng.standard_normal((n, k))
    shape = () if targets is None else (targets,)
    return np.sin(controls @ rng.normal(0, 0.5 / k**0.5, (k, *shape))), controls


def against_hand(work, values, controls, target=2.0, **options):
    extras = {name: options[name] for name in ("weights", "groups") if name in options}
    theirs = partial(by_hand, values, controls, **extras)
    return race(work, partial(ours, values, controls, **options), HAND, theirs, target=target)


def sizes():
    for n, k, over_hand, over_statsmodels in [
        (30, 2, None, 1),
        (1_000, 2, None, 1),
        (100_000, 5, 2, 2),
        (10_000_000, 1, 5, 30),
        (2_000_000, 10, 4, 30),
        (120_000, 90, 2.5, None),
        (20_000, 500, None, 2),
    ]:
        data, work = problem(n, k), f"estimate, {n:,} x {k}"
        if over_hand:
            yield against_hand(work, *data, over_hand)
        if over_statsmodels:
            calls = partial(ours, *data), "statsmodels OLS", partial(by_statsmodels, *data)
            yield race(work, *calls, target=over_statsmodels, rounds=2)


def forms():
    values, controls = problem(1_000_000, 10)
    n, rng = len(values), np.random.default_rng(0)
    for label, given, options in [
        ("C order", controls, {}),
        ("F order", np.asfortranarray(controls), {}),
        ("float32", np.float32(controls), {}),
        ("pandas", pd.DataFrame(controls), {}),
        ("offset by 1e6", controls + 1e6, {"means": 1e6}),
        ("weights", controls, {"weights": rng.exponential(size=n)}),
        ("pairs as groups", controls, {"groups": np.arange(n) // 2}),
        ("800 shuffled groups", controls, {"groups": rng.integers(800, size=n)}),
        ("arbitrary order", controls, {"row_order": "arbitrary"}),
        ("ridge", controls, {"fit": "ridge"}),
        ("unbiased", controls, {"fit": "unbiased"}),
        ("long-run", controls, {"fit": "long-run"}),
    ]:
        yield against_hand(f"estimate, 1,000,000 x 10, {label}", values, given, **options)
    for size in (4_000, 100_000):
        work = f"Accumulator, 1,000,000 x 10, chunks of {size:,}"
        theirs = partial(by_hand, values, controls)
        yield race(work, partial(streamed, values, controls, size), HAND, theirs)
    yield race(
        "Mean.from_draws, 1,000,000 x 10",
        partial(cvmc.Mean.from_draws, controls),
        "mean and np.cov",
        lambda: (controls.mean(axis=0), np.cov(controls, rowvar=False)),
    )
    yield against_hand("estimate, 20,000 x 10, 500 targets", *problem(20_000, 10, 500))


def rows():
    yield from sizes()
    yield from forms()
    imports = [[sys.executable, "-c", f"import {name}"] for name in ("cvmc", "numpy")]
    times = best_times(*(partial(subprocess.run, command) for command in imports), rounds=10)
    yield Row("import cvmc", times[0], "import numpy", times[1], target=0.5)
