"""What the automatic method and the tuned kernel gain, and that they do no harm."""

import numpy as np
import pytest
from scipy import signal, stats

from benchmarks.studies.densities import log_gamma, sinh_normal, student
from cvmc import mcmc
from tests.assertions import FALSE_ALARM, assert_near, assert_rate_at_least, covers


def assert_no_worse(results, truth):
    """A paired t-test that the squared error is at most 1.25 times the plain mean's."""
    excess = [(r.value - truth) ** 2 - 1.25 * (r.plain.value - truth) ** 2 for r in results]
    assert stats.ttest_1samp(excess, 0, alternative="greater").pvalue > FALSE_ALARM


def test_general_fields_beat_gradients_and_are_reported(rng):
    density = log_gamma(3)
    x = density.sample(rng, 2000)
    auto, cubic = (
        mcmc.estimate(x, x, density.score(x), support="real", method=method)
        for method in ("auto", mcmc.Polynomial(3))
    )
    assert_near(auto, density.mean)
    assert np.all(auto.standard_error**2 * 2 < cubic.standard_error**2)
    for weights in auto.details["chosen"].values():
        assert sum(weights.values()) == pytest.approx(1, abs=0.03)  # each is rounded to 0.01


def test_aimed_controls_gain_tenfold_in_200_dimensions(rng):
    density = log_gamma(200)
    x, truth = density.sample(rng, 4000), density.moments[::4]
    result = mcmc.estimate(np.c_[x, x * x][:, ::4], x, density.score(x), support="real")
    assert_near(result, truth)
    assert np.all(np.median(result.variance_reduction_factor.reshape(2, -1), axis=1) > 10)


def test_the_radius_adds_no_bias_in_high_dimension(rng):
    density = student(100, 10)
    samples = (density.sample(rng, 2000) for _ in range(20))
    results = [mcmc.estimate(x[:, 0] ** 2, x, density.score(x), support="real") for x in samples]
    assert_rate_at_least([covers(r, 1.25) for r in results], 0.92)


def test_a_long_run_is_fitted_thinned_but_averaged_whole(rng):
    x = rng.logistic(size=100_000)
    result = mcmc.estimate(np.abs(x), x, -np.tanh(x / 2), support="real")
    assert_near(result, 2 * np.log(2))
    assert result.variance_reduction_factor > 10


def test_no_harm_to_a_target_that_oscillates_along_a_slow_chain(rng):
    paths = signal.lfilter([0.6], [1, -0.8], rng.normal(size=(40, 450, 25)), axis=1)[:, 50:]
    results = [mcmc.estimate(np.cos(3 * x[:, 0]), x, -x, support="real") for x in paths]
    assert_no_worse(results, np.exp(-4.5))


@pytest.mark.parametrize("method", ["auto", mcmc.ControlFunctional()], ids=repr)
def test_no_harm_under_cauchy_tails(method, rng):
    density = student(2, 1)
    results = [
        mcmc.estimate(np.log1p(x[:, 0] ** 2), x, density.score(x), support="real", method=method)
        for x in density.sample(rng, 50 * 200).reshape(50, 200, 2)
    ]
    assert_no_worse(results, np.log(4))
    assert_rate_at_least([covers(r, np.log(4)) for r in results], 0.92)


def test_a_fixed_kernel_that_strays_widens_its_interval(rng):
    density, method = student(2, 1), mcmc.ControlFunctional(length_scale=3.0)
    x = density.sample(rng, 1000)
    values = np.log1p(x[:, 0] ** 2)
    result = mcmc.estimate(values, x, density.score(x), support="real", method=method)
    assert_near(result, np.log(4), most_error=np.inf)  # here the error is meant to grow


def test_a_kernel_turns_low_rank_on_a_long_run(rng):
    x, method = rng.normal(size=(7000, 2)), mcmc.ControlFunctional(length_scale=2.0)
    result = mcmc.estimate(np.cos(x.sum(axis=1)), x, -x, support="real", method=method)
    assert_near(result, np.exp(-1))
    assert result.details["rank"] == 600
    assert result.variance_reduction_factor > 100


@pytest.mark.parametrize("method", ["auto", mcmc.Polynomial(), mcmc.ControlFunctional()], ids=repr)
@pytest.mark.parametrize("n", [2, 3, 5, 12])
def test_a_handful_of_draws_gives_a_finite_answer(method, n, rng):
    x = rng.normal(size=(1, n, 4))
    result = mcmc.estimate(np.sin(x[..., 0]), x, -x, support="real", method=method)
    assert np.isfinite(result.value)
    assert not result.standard_error <= 0


def test_the_error_is_steady_where_the_draws_are_independent(rng):
    def error():
        x = rng.normal(size=2000)
        return mcmc.estimate(x > 0, x, -x, support="real").standard_error

    errors = np.array([error() for _ in range(30)])
    # An error from 48 blocks alone varies by 1/√94.
    assert np.median(np.abs(errors / np.median(errors) - 1)) < 0.675 * 94**-0.5 / 1.5


@pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")
def test_the_interval_allows_for_a_tail_that_the_fit_misses(rng):
    density = sinh_normal(1)

    def covered():
        x = density.sample(rng, 2000)
        result = mcmc.estimate(x**2, x, density.score(x), support="real")
        return covers(result, density.second_moment)[0]

    assert_rate_at_least(np.array([covered() for _ in range(100)]), 0.9)


@pytest.mark.parametrize("d", [3, 30])
def test_targets_beyond_those_that_the_wide_families_serve_still_gain(rng, d):
    density = log_gamma(d)
    x, columns = density.sample(rng, 2000), np.arange(400) % d
    values = x[..., columns] + np.arange(400)
    result = mcmc.estimate(values, x, density.score(x), support="real")
    assert_near(result, density.mean[columns] + np.arange(400))
    assert result.variance_reduction_factor.min() > 8
    assert "polynomial fields" not in result.details["chosen"]["value[399]"]
