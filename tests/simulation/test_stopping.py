import numpy as np
import pytest
from scipy import stats

import cvmc
from tests.assertions import assert_near, assert_rate_at_least, assert_rate_at_most, codes, covers
from tests.simulation.simulators import RARE, rare_payoff, rare_residual, simulate_unaided, square

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")


def half_width(result, level=0.95):
    low, high = result.confidence_interval(level)
    return np.maximum(result.value - low, high - result.value)


@pytest.mark.parametrize(
    ("simulator", "truth", "atol"),
    [
        (square, 1 / 3, 0.004),
        (rare_payoff, RARE, RARE / 2),
        (rare_residual, 0.5 + 100 * RARE, 0.01),
    ],
)
def test_runs_seldom_miss_their_tolerance(simulator, truth, atol, rng):
    runs = [simulate_unaided(simulator, 0.5, atol=atol, rng=rng) for _ in range(60)]
    assert all(run.converged and half_width(run) <= atol for run in runs)
    assert_rate_at_most([abs(run.value - truth) > atol for run in runs], 0.07)


def nearly_exact(rng, size):
    z = rng.standard_normal(size)
    return np.minimum(z, 3) + 1e-4 * (z * z - 1), z


def rare_control(rng, size):
    is_hit = rng.random(size) < RARE
    return rng.normal(0, 0.1, size) + 500 * is_hit, is_hit


@pytest.mark.parametrize(
    ("simulator", "mean", "truth", "atol"),
    [
        (nearly_exact, 0, 3 * stats.norm.sf(3) - stats.norm.pdf(3), 3e-4),
        (rare_control, RARE, 500 * RARE, 0.03),
    ],
)
def test_slight_noise_does_not_hide_a_rare_event(simulator, mean, truth, atol, rng):
    runs = [simulate_unaided(simulator, mean, atol=atol, rng=rng) for _ in range(30)]
    assert_rate_at_most([abs(run.value - truth) > atol for run in runs], 0.07)


@pytest.mark.parametrize(("given", "off"), [("atol", "rtol"), ("rtol", "atol")])
def test_zero_switches_one_tolerance_off(given, off):
    alone = simulate_unaided(square, 0.5, rng=1, **{given: 0.01})
    assert simulate_unaided(square, 0.5, rng=1, **{given: 0.01, off: 0}).value == alone.value
    with pytest.raises(cvmc.InputError, match="tol is 0"):
        simulate_unaided(square, 0.5, atol=0, rtol=0)


def test_stopping_keeps_coverage_on_heavy_tails(rng):
    def lognormal(rng, size):
        z = rng.standard_normal(size)
        return np.exp(z), np.c_[z, z * z - 1]

    runs = [simulate_unaided(lognormal, 0, atol=0.1, rng=rng) for _ in range(600)]
    assert_rate_at_least([covers(run, np.exp(0.5)) for run in runs], 0.93)


@pytest.mark.parametrize("level", [0.8, 0.999])
def test_the_draws_are_close_to_what_theory_requires(level, rng):
    needed = (stats.t.isf((1 - level) / 2, 47) / 0.001) ** 2 / 180
    runs = [
        simulate_unaided(square, 0.5, atol=0.001, confidence_level=level, rng=rng)
        for _ in range(30)
    ]
    assert all(half_width(run, level) <= 0.001 and run.n > 0.9 * needed for run in runs)
    assert_rate_at_least([run.n < 1.6 * needed for run in runs], 0.75)


def test_each_target_meets_the_larger_of_its_tolerances(rng):
    def two(rng, size):
        u = rng.random(size)
        return np.c_[1000 * u**2, u**2 - 1 / 3], u

    result = simulate_unaided(two, 0.5, atol=[1e-9, 0.01], rtol=0.01, rng=rng)
    assert result.converged
    assert (half_width(result) <= [0.01 * result.value[0], 0.01]).all()


def test_a_limit_gives_the_reason_and_the_draws_needed(rng):
    with pytest.warns(cvmc.EstimateWarning, match=r"not-converged.*max_n.*Allow about 2\.\de\+08"):
        result = simulate_unaided(square, 0.5, atol=1e-5, max_n=50_000, rng=rng)
    assert (result.converged, result.n) == (False, 50_000)
    with pytest.warns(cvmc.EstimateWarning, match="limit of 0.01 seconds"):
        assert simulate_unaided(square, 0.5, atol=1e-9, seconds=0.01).converged is False


def test_a_payoff_that_never_pays_does_not_converge():
    with pytest.warns(cvmc.EstimateWarning, match="never varied"):
        result = simulate_unaided(lambda rng, size: np.zeros(size), atol=1, max_n=100_000)
    assert (result.converged, result.n) == (False, 100_000)


def test_an_identity_converges_once_a_rare_residual_would_have_shown(rng):
    def identity(rng, size):
        u = rng.random(size)
        return 3 * u, u

    result = simulate_unaided(identity, 0.5, atol=0.1, rng=rng)
    assert result.converged
    assert 3 / RARE < result.n < 100_000
    assert simulate_unaided(identity, 0.5, atol=0.1, max_n=1000, rng=rng).converged is False


@pytest.mark.parametrize("options", [{}, {"coefficients": 1}, {"pilot": 200, "max_n": 10**9}])
def test_a_noisy_mean_that_blocks_the_tolerance_is_reported_at_once(options, rng):
    noisy = cvmc.Mean(0.5, standard_error=0.01)
    result = simulate_unaided(square, noisy, atol=1e-4, rng=rng, **options)
    assert result.converged is False
    assert result.n <= 4096
    assert "unreachable-tolerance" in codes(result)


def test_draws_can_make_up_for_a_noisy_mean(rng):
    mean = cvmc.Mean(rng.normal(0.5, 0.01), standard_error=0.01)
    result = simulate_unaided(square, mean, atol=5e-4, max_n=10**7, rng=rng)
    assert result.converged
    assert_near(result, 1 / 3)


def test_a_mean_from_extra_draws_keeps_the_tolerance(rng):
    runs = [
        simulate_unaided(square, cvmc.Mean.from_draws(rng.random(10_000)), atol=0.008, rng=rng)
        for _ in range(60)
    ]
    assert all(run.converged for run in runs)
    assert_rate_at_most([abs(run.value - 1 / 3) > 0.008 for run in runs], 0.07)
    with pytest.raises(cvmc.InputError, match="includes_sample"):
        simulate_unaided(square, cvmc.Mean.from_draws(rng.random(99), includes_sample=True), n=50)


def test_a_jump_behind_noise_is_seen_unless_min_n_says_otherwise(rng):
    def simulator(rng, size):
        x = rng.standard_normal(size)
        return x + 0.1 * rng.standard_normal(size) + 20 * (rng.random(size) < 0.002), x

    runs = [cvmc.simulate(simulator, 0, atol=0.02, rng=rng) for _ in range(40)]
    assert_rate_at_least([covers(run, 0.04) for run in runs], 0.92)
    assert f"rarer than 1 in {runs[0].n / 3:,.0f}" in " ".join(str(runs[0]).split())
    assert simulate_unaided(square, 0.5, atol=0.02, rng=rng).n == 4096
    for limit in ({"min_n": 200}, {"max_n": 200}):
        short = simulate_unaided(square, 0.5, atol=0.02, rng=1, **limit)
        assert (short.converged, short.n) == (True, 200)
