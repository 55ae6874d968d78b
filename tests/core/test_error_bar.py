"""The error is steady on independent rows, stays in range, and allows for unseen tails."""

import tracemalloc

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests import problems
from tests.assertions import assert_rate_at_least, codes, covers


def half_width(result):
    return np.diff(result.confidence_interval())[0] / 2


@pytest.mark.parametrize("order", ["serial", "arbitrary"])
def test_the_error_of_independent_rows_is_steady(rng, order):
    results = [
        cvmc.estimate(*problems.linear(rng, 2_000, 2, 1), row_order=order) for _ in range(200)
    ]
    truth = 0.3 / 2_000**0.5
    assert_rate_at_least([abs(r.standard_error[0] / truth - 1) < 0.05 for r in results], 0.95)
    assert np.median([np.ptp(r.confidence_interval()) for r in results]) < 1.03 * 3.92 * truth


def test_shuffling_leaves_the_error_alone(rng):
    y, u, _ = problems.uniform_square(rng, 4_000)
    orders = [rng.permutation(4_000) for _ in range(100)]
    errors = np.array([cvmc.estimate(y[order], u[order], 0.5).standard_error for order in orders])
    assert_rate_at_least(np.abs(errors / np.median(errors) - 1) < 0.01, 0.95)


@pytest.mark.parametrize("correlation", [-0.5, 0.1, 0.9])
def test_correlated_rows_get_their_long_run_error(rng, correlation):
    def run():
        x = rng.standard_normal(4_000)
        return cvmc.estimate(x + problems.autoregression(rng, 4_000, correlation), x, 0)

    results, truth = (
        [run() for _ in range(200)],
        ((1 + correlation) / (1 - correlation) / 4e3) ** 0.5,
    )
    assert_rate_at_least([covers(result, 0) for result in results], 0.93)
    assert np.median([r.standard_error for r in results]) == pytest.approx(truth, rel=0.1)


@pytest.mark.parametrize(
    ("n", "cap", "noise"), [(100, 10, 0.05), (300, 10, 0.05), (1_000, 25, 0.05), (400, 20, 0)]
)
def test_a_cap_beyond_the_rows_is_allowed_for(rng, n, cap, noise):
    truth = np.exp(0.5) * stats.norm.cdf(np.log(cap) - 1) + cap * stats.norm.sf(np.log(cap))

    def run():
        x = rng.lognormal(size=n)
        return cvmc.estimate(np.minimum(x, cap) + noise * rng.standard_normal(n), x, np.exp(0.5))

    assert_rate_at_least([covers(run(), truth) for _ in range(300)], 0.88)


@pytest.mark.parametrize(("draw", "mean", "most"), [("random", 0.5, 1.02), ("normal", 0, 1.4)])
def test_what_the_unseen_tail_costs_a_straight_line(rng, draw, mean, most):
    def run():
        x = getattr(rng, draw)(size=1_000)
        result = cvmc.estimate(x + 0.01 * rng.standard_normal(1_000), x, mean)
        return half_width(result) / (1.96 * 0.01 / 1_000**0.5)

    assert np.median([run() for _ in range(50)]) < most


@pytest.mark.parametrize("sizes", [[400, 100, 50, 30, 20, 10, 5, 5], [500, 20, 20, 20, 20, 20]])
def test_very_unequal_groups(rng, sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)

    def run():
        x, noise = rng.standard_normal((2, len(groups)))
        return cvmc.estimate(
            x + noise + rng.standard_normal(len(sizes))[groups], x, 0, groups=groups
        )

    assert_rate_at_least([covers(run(), 0) for _ in range(300)], 0.9)


@pytest.mark.parametrize(("hits", "n"), [(0, 50), (1, 50), (2, 3), (49, 50), (50, 50), (7, 9_000)])
@pytest.mark.parametrize("level", [0.8, 0.95])
def test_booleans_get_clopper_and_pearsons_interval(rng, hits, n, level):
    result = cvmc.estimate(rng.permutation(np.arange(n) < hits), row_order="arbitrary")
    exact = stats.binomtest(hits, n).proportion_ci(level)
    np.testing.assert_allclose(result.confidence_interval(level), exact, rtol=1e-6, atol=1e-12)


def test_an_adjusted_proportion_stays_in_range(rng):
    for _ in range(100):
        z = rng.standard_normal(40)
        result = cvmc.estimate(z + 0.3 * rng.standard_normal(40) > -1.8, z, 0)
        low, high = result.confidence_interval()
        assert 0 <= low <= result.value <= high <= 1


def test_the_allowance_for_an_exact_fit_fades_without_a_step(rng):
    u, noise = rng.random(1_000), rng.standard_normal(1_000)
    widths = np.array(
        [half_width(cvmc.estimate(u + size * noise, u, 0.5)) for size in np.logspace(-17, -1, 65)]
    )
    assert widths[:30] == pytest.approx(3 * u.std() / 1_000, rel=0.01)
    assert np.abs(np.diff(np.log(widths))).max() < 1.5 * np.log(10) / 4


def test_apply_changes_only_what_depends_on_a_constant_or_exact_target(rng):
    y, u, _ = problems.uniform_square(rng, 3_000)
    alone = cvmc.estimate(y, u, 0.5).apply(np.sqrt)
    together = cvmc.estimate(np.c_[y, 0 * y, 40 * u], u, 0.5).apply(np.sqrt)
    assert half_width(together["result[0]"]) == pytest.approx(half_width(alone), rel=1e-6)
    assert not together["result[0]"].findings
    assert np.isnan(together.standard_error).tolist() == [False, True, False]
    assert codes(together["result[2]"]) == {"exact-fit"}


def test_apply_to_many_targets_holds_no_square_matrix(rng):
    result = cvmc.estimate(rng.random((40, 6_000)))
    tracemalloc.start()
    doubled = result.apply(lambda means: 2 * means)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(doubled.standard_error, 2 * result.standard_error, rtol=1e-6)
    assert peak < 8 * 6_000**2 / 4


def test_a_chain_gets_the_long_run_fit_where_the_rows_fit_would_not_help(rng):
    slow = problems.autoregression(rng, 50_000, 0.95)
    shocks = rng.standard_normal(50_001)
    result = cvmc.estimate(slow + 0.3 * rng.standard_normal(50_000), slow + 5 * np.diff(shocks), 0)
    assert result.fit == "long-run"
    assert result.variance_reduction_factor > 20
