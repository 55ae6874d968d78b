"""A whole analysis of an A/B test beside tea-tasting, and of judged labels beside ppi-python."""

from importlib.util import find_spec

import numpy as np
import polars as pl

import cvmc
from benchmarks.harness import race


def experiment_calls(users, metrics, controls):
    """tea-tasting adjusts each metric by one control, and cvmc adjusts each by all of them."""
    rng = np.random.default_rng(users)
    before = {f"x{j}": rng.exponential(size=users) for j in range(controls)}
    after = {f"y{j}": before[f"x{j % controls}"] + rng.random(users) for j in range(metrics)}
    frame = pl.DataFrame({**before, **after, "arm": rng.integers(2, size=users)})

    def ours():
        result = cvmc.experiment(frame, list(after), arm="arm", controls=list(before))
        return result.confidence_interval(), result.p_value

    def theirs():
        import tea_tasting as tt

        asked = {name: tt.Mean(name, f"x{j % controls}") for j, name in enumerate(after)}
        return tt.Experiment(asked, variant="arm").analyze(frame)

    return ours, theirs if find_spec("tea_tasting") else None


def label_calls(rows, labelled):
    rng = np.random.default_rng(rows)
    judge = rng.random(rows)
    human = np.where(np.arange(rows) < labelled, rng.random(rows) < judge, np.nan)

    def ours():
        table = {"human": human, "judge": judge}
        return cvmc.prediction_powered(table, "human", "judge").confidence_interval()

    def theirs():
        from ppi_py import ppi_mean_ci

        return ppi_mean_ci(human[:labelled], judge[:labelled], judge[labelled:], alpha=0.05)

    return ours, theirs if find_spec("ppi_py") else None


def rows():
    for users, metrics, controls in ((10_000, 3, 1), (5_000_000, 20, 1), (5_000_000, 20, 20)):
        ours, theirs = experiment_calls(users, metrics, controls)
        work = f"experiment: {users:,} users, {metrics} metrics, {controls} control"
        yield race(work + "s" * (controls > 1), ours, "tea-tasting", theirs)
    for count, labelled in ((10_000, 300), (1_000_000, 1_000)):
        ours, theirs = label_calls(count, labelled)
        work = f"prediction-powered mean: {labelled:,} labels on {count:,} rows"
        yield race(work, ours, "ppi-python", theirs, target=None)
