"""The estimator against closed forms and other implementations."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

import cvmc
from tests import problems
from tests.assertions import FALSE_ALARM, assert_mean, assert_near, codes
from tests.problems import SOFTPLUS_MEAN, SOFTPLUS_VARIANCE


def repeated(run, repeats):
    return np.array([run() for _ in range(repeats)])


def test_softplus_values(rng):
    def run():
        f, g, means = problems.softplus(rng, 100_000)
        one, two = cvmc.estimate(f, g[:, 0], 0.5), cvmc.estimate(f, g, means)
        taylor = cvmc.estimate(f, g, means, coefficients=[0.622459, 0.117502])
        gains = [r.variance_reduction_factor for r in (one, two, taylor)]
        return [two.value, one.r_squared, two.r_squared, *two.coefficients, *gains]

    exact = [SOFTPLUS_MEAN, 0.909765, 0.997612, 0.587596, 0.086074, 11.082, 418.8, 57.80]
    assert_mean(repeated(run, 30), exact)


def test_uniform_square_values(rng):
    def run():
        y, u, _ = problems.uniform_square(rng, 20_000)
        fitted = cvmc.estimate(y, u, 0.5, error="textbook")
        negated = cvmc.estimate(y, u, 0.5, coefficients=-1, error="textbook")
        unrelated = cvmc.estimate(y, rng.random(len(u)), 0.5, coefficients=1, error="textbook")
        variances = [
            len(u) * r.standard_error**2 for r in (fitted.plain, fitted, negated, unrelated)
        ]
        return [fitted.value, *fitted.coefficients, fitted.variance_reduction_factor, *variances]

    assert_mean(repeated(run, 30), [1 / 3, 1, 16, 4 / 45, 1 / 180, 61 / 180, 31 / 180])


def test_four_symmetric_points_and_a_wrong_mean():
    u = np.array([0.1, 0.3, 0.7, 0.9])
    result = cvmc.estimate(u**2, u, 0.5)
    assert (result.value, result.plain.value) == pytest.approx((0.35, 0.35))
    assert cvmc.estimate(u**2, u, 0.6, coefficients=1).value == pytest.approx(0.45)


def test_error_falls_with_slope_minus_one_half(rng):
    sizes = np.repeat([1_000, 4_000, 16_000, 64_000], 50)
    errors = [cvmc.estimate(*problems.softplus(rng, n)).value - SOFTPLUS_MEAN for n in sizes]
    line = stats.linregress(np.log(sizes), np.log(np.abs(errors)))
    assert abs(line.slope + 0.5) < stats.norm.isf(FALSE_ALARM / 2) * line.stderr


@pytest.mark.parametrize("multiple", [-0.05, 0.05, 1, 1.95, 2.05])
def test_a_fixed_coefficient_helps_between_zero_and_twice_the_optimum(rng, multiple):
    problem = problems.uniform_square(rng, 5_000)
    best = cvmc.estimate(*problem, fit="ols").coefficients
    gain = cvmc.estimate(*problem, coefficients=multiple * best).variance_reduction_factor
    assert (gain > 1) == (0 < multiple < 2)


def test_residual_mean_square_converges(rng):
    def run():
        result = cvmc.estimate(*problems.softplus(rng, 100_000), error="textbook")
        return result.n * result.standard_error**2

    assert_mean(repeated(run, 30), SOFTPLUS_VARIANCE / 418.8)


def test_only_least_squares_is_biased_and_by_order_one_over_n(rng):
    # For E², E exponential, n·bias tends to −E[residual·(E − 1)²] = −4.
    def errors(n, **options):
        def run():
            x = rng.exponential(size=n)
            return cvmc.estimate(x * x, x, 1, check_means=False, **options).value - 2

        return repeated(run, 1_200)

    least_squares = errors(200, fit="ols")
    assert_mean(200 * least_squares, -4)
    assert errors(15, fit="ols").mean() < least_squares.mean() < 0
    assert_mean(errors(15, fit="unbiased"), 0)
    x = rng.exponential(size=15)
    assert_mean(errors(15, coefficients=cvmc.estimate(x * x, x, 1)), 0)


@pytest.mark.parametrize(("n", "controls"), [(12, 2), (1_000, 5), (200, 40), (70_000, 30)])
def test_agrees_with_statsmodels(rng, n, controls):
    y, x, means = problems.linear(rng, n, controls, 1)
    weights = rng.exponential(size=n)
    for given, model in ((None, 1.0), (weights, weights)):
        theirs = sm.WLS(y[:, 0], sm.add_constant(x - means), model).fit()
        ours = cvmc.estimate(y[:, 0], x, means, fit="ols", weights=given)
        np.testing.assert_allclose([ours.value, *ours.coefficients], theirs.params, rtol=1e-9)
        assert ours.r_squared == pytest.approx(theirs.rsquared)
    textbook = cvmc.estimate(y[:, 0], x, means, fit="ols", error="textbook")
    residual_square = sm.OLS(y[:, 0], sm.add_constant(x)).fit().scale
    assert textbook.standard_error == pytest.approx(np.sqrt(residual_square / n))


@pytest.mark.parametrize(("n", "controls"), [(40, 2), (1_000, 3), (300, 30)])
def test_replicates_are_refits_without_each_block(rng, n, controls):
    y, x, means = problems.linear(rng, n, controls, 1)
    design = sm.add_constant(x - means)
    result = cvmc.estimate(y, x, means, fit="ols")
    blocks = np.split(np.arange(n), result.draft.trace.positions[:-1])
    refits = [np.linalg.lstsq(np.delete(design, b, 0), np.delete(y, b, 0))[0][0] for b in blocks]
    deviations = result.draft.error.replicates.deviations
    np.testing.assert_allclose(deviations, result.value - refits, atol=1e-12)


def test_unbiased_fit_adjusts_each_row_with_the_others(rng):
    y, x, means = problems.linear(rng, 30, 2, 1)
    design = sm.add_constant(x - means)
    slopes = [np.linalg.lstsq(np.delete(design, i, 0), np.delete(y, i))[0][1:] for i in range(30)]
    expected = np.mean(y[:, 0] - np.sum((x - means) * slopes, axis=1))
    assert cvmc.estimate(y[:, 0], x, means, fit="unbiased").value == pytest.approx(expected)


def test_long_run_fit_minimises_the_long_run_variance(rng):
    def run():
        x, w = problems.autoregression(rng, 100_000, 0.9), rng.standard_normal(100_000)
        return [cvmc.estimate(x, x + w, 0, fit=fit).coefficients[0] for fit in ("ols", "long-run")]

    # The long-run variance of x is 19, and that of w is 1.
    assert_mean(repeated(run, 30), [1 / 2, 19 / 20])


def test_ridge_finds_the_signal_among_more_controls_than_rows(rng):
    def run():
        common = rng.standard_normal(60)
        controls = common[:, None] + rng.standard_normal((60, 300))
        result = cvmc.estimate(common, controls, 0)
        assert result.fit == "ridge"
        return result.value, result.plain.value

    adjusted, plain = (repeated(run, 40) ** 2).mean(axis=0)
    assert adjusted < plain / 10  # the best possible gain is 301


def test_importance_weights(rng):
    z = rng.normal(0, 2, 20_000)
    weights = stats.norm.pdf(z, 0.5, 1.5) / stats.norm.pdf(z, 0, 2)
    f = np.logaddexp(0, z)
    result, shifted = (cvmc.estimate(f + c, z, 0.5, weights=weights) for c in (0, 1_000))
    assert_near(result, SOFTPLUS_MEAN)
    assert result.plain.value == pytest.approx(np.average(f, weights=weights))
    assert shifted.standard_error == pytest.approx(result.standard_error, rel=1e-6)


def test_a_predictor_with_the_wrong_sign_gives_the_full_gain(rng):
    y, u, _ = problems.uniform_square(rng, 2_000)
    right, negated = cvmc.estimate(y, u, 0.5), cvmc.estimate(y, -u, -0.5)
    assert negated.standard_error == pytest.approx(right.standard_error)
    assert "no-gain" not in codes(negated)
