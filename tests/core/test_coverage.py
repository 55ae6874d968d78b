"""Intervals cover at their stated rates, and the default never loses much to the plain mean."""

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests import problems
from tests.assertions import FALSE_ALARM, assert_rate_at_least, assert_rate_at_most, covers
from tests.problems import SOFTPLUS_MEAN


@pytest.mark.parametrize(
    ("problem", "truth", "n", "rate"),
    [
        (problems.softplus, SOFTPLUS_MEAN, 30, 0.88),
        (problems.softplus, SOFTPLUS_MEAN, 100, 0.90),
        (problems.exponential, np.exp(0.5), 100, 0.88),
        (problems.exponential, np.exp(0.5), 1_000, 0.90),
    ],
)
def test_small_and_skewed_samples(rng, problem, truth, n, rate):
    assert_rate_at_least([covers(cvmc.estimate(*problem(rng, n)), truth) for _ in range(600)], rate)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fit": "ridge"},
        {"fit": "unbiased"},
        {"fit": "long-run"},
        {"row_order": "arbitrary"},
        {"coefficients": 0.8},
    ],
    ids=str,
)
def test_smooth_problems_cover_without_waste_or_warning(rng, options):
    results = [cvmc.estimate(*problems.uniform_square(rng, 1_000), **options) for _ in range(500)]
    assert_rate_at_least([covers(result, 1 / 3) for result in results], 0.93)
    assert_rate_at_most([any(f.doubt for f in result.findings) for result in results], 0.01)
    widths = [np.diff(result.confidence_interval()) for result in results]
    assert np.mean(widths) < 1.25 * 2 * 1.96 * np.std([result.value for result in results])


def test_many_targets_and_controls_seldom_warn(rng):
    results = [cvmc.estimate(*problems.linear(rng, 2_000, 20, 50)) for _ in range(100)]
    assert_rate_at_most([any(f.doubt for f in result.findings) for result in results], 0.01)
    assert_rate_at_least([covers(result, 1) for result in results], 0.93)


@pytest.mark.parametrize("correlation", [0.9, 0.99])
def test_correlated_residuals(rng, correlation):
    def run():
        control = rng.standard_normal(1_024)
        values = 3 * control + problems.autoregression(rng, 1_024, correlation)
        return covers(cvmc.estimate(values, control, 0), 0)

    assert_rate_at_least([run() for _ in range(400)], 0.92)


def test_groups_are_the_units(rng):
    def run():
        groups = rng.permutation(np.repeat(np.arange(25), rng.integers(5, 60, 25)))
        control = rng.standard_normal(len(groups))
        result = cvmc.estimate(control + rng.standard_normal(25)[groups], control, 0, groups=groups)
        assert (result.n, result.n_groups) == (len(groups), 25)
        return covers(result, 0)

    assert_rate_at_least([run() for _ in range(400)], 0.93)


def test_antithetic_pairs_gain_as_much_as_their_means_would(rng):
    def run():
        pairs = np.abs([0, 1] - rng.random((500, 1)))
        grouped = cvmc.estimate(
            pairs.ravel() ** 8, pairs.ravel() ** 3, 0.25, groups=np.arange(1_000) // 2
        )
        averaged = cvmc.estimate((pairs**8).mean(axis=1), (pairs**3).mean(axis=1), 0.25)
        return covers(grouped, 1 / 9), grouped.standard_error / averaged.standard_error

    covered, ratios = np.transpose([run() for _ in range(200)])
    assert_rate_at_least(covered, 0.93)
    assert np.median(ratios) < 1.1  # the rows' own fit gives 1.7


def test_ratio_of_adjusted_means(rng):
    def run():
        u = rng.random(200)
        ratio = cvmc.estimate(np.c_[u**2, np.sqrt(u)], u, 0.5).apply(lambda m: m[0] / m[1])
        return covers(ratio, 0.5)

    assert_rate_at_least([run() for _ in range(400)], 0.93)


def test_a_rare_residual_behind_an_exact_fit(rng):
    truth = -(stats.norm.pdf(3) - 3 * stats.norm.sf(3))
    draws = rng.standard_normal((400, 200))
    results = [cvmc.estimate(np.minimum(z, 3), z, 0) for z in draws]
    assert_rate_at_least([covers(result, truth) for result in results], 0.92)


@pytest.mark.parametrize(("n", "controls"), [(30, 20), (30, 10), (30, 28), (30, 100), (200, 20)])
def test_useless_controls_cost_little(rng, n, controls):
    def run():
        result = cvmc.estimate(rng.standard_normal(n), rng.standard_normal((n, controls)), 0)
        return result.value**2 - 1.25**2 * result.plain.value**2

    excess = [run() for _ in range(200)]
    assert stats.ttest_1samp(excess, 0, alternative="greater").pvalue > FALSE_ALARM


def test_an_indicator_that_its_control_often_fits_exactly(rng):
    draws = rng.random((400, 100))
    results = [cvmc.estimate(u < 0.1, u < 0.115, 0.115) for u in draws]
    assert_rate_at_least([covers(result, 0.1) for result in results], 0.93)
