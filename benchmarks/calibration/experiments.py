"""Coverage of real effects in experiments, and of judged labels, where the truth is exact."""

import numpy as np

import cvmc
from benchmarks.calibration import Case
from cvmc.statistics import Quantile


def experiment(users, share, **options):
    """Spending has mean 1, and the treatment multiplies it by 1.2. A fifth have no history."""

    def run(rng):
        shop = rng.integers(40, size=users)
        size = rng.gamma(8, 1 / 8, 40)[shop] if "groups" in options else 1
        before, after = size * rng.exponential(size=users) * rng.gamma(4, 0.25, (2, users))
        arm = shop % 2 if "groups" in options else rng.random(users) < share
        before[rng.random(users) < 0.2] = np.nan
        table = {"arm": arm, "before": before, "spend": after * (1 + 0.2 * arm), "shop": shop}
        return cvmc.experiment(table, "spend", arm="arm", controls="before", **options)

    return run


def judged(labels, **options):
    """Scores have mean and median 0. With groups, a prompt's rows share half the variance."""

    def run(rng):
        prompt = np.arange(1000) // 10
        score = rng.normal(size=1000) + rng.normal(size=100)[prompt] * ("groups" in options)
        human = np.where(rng.permutation(1000) < labels, score, np.nan)
        table = {"human": human, "judge": score + rng.normal(size=1000), "prompt": prompt}
        return cvmc.prediction_powered(table, "human", "judge", **options)

    return run


CASES = [
    Case("experiment", "200 users, skewed spending", experiment(200, 0.5), 0.2),
    Case("experiment", "relative effect, 10% treated", experiment(2000, 0.1, relative=True), 0.2),
    Case("experiment", "40 shops", experiment(2000, 0.5, groups="shop"), 0.2),
    Case("prediction_powered", "50 labels", judged(50), 0.0),
    Case("prediction_powered", "median, 50 labels", judged(50, statistic=Quantile(0.5)), 0.0),
    Case("prediction_powered", "400 labels on 100 prompts", judged(400, groups="prompt"), 0.0),
]
