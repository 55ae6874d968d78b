"""Quantiles and probabilities, against exact distributions."""

import numpy as np
import pytest
from scipy import stats

import cvmc
from cvmc.mcmc import Polynomial
from cvmc.statistics import Quantile
from tests.assertions import assert_rate_at_least, codes

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")

LEVELS = np.array([0.05, 0.5, 0.95])


def quantiles(values, x, scores, q=LEVELS, **options):
    options = {"support": "real", "method": Polynomial(1)} | options
    return cvmc.mcmc.estimate(values, x, scores, statistic=Quantile(q), **options)


def assert_near(result, truth, least_gain):
    assert np.all(np.abs(result.value - truth) < 4.5 * result.standard_error)
    assert np.all(result.variance_reduction_factor > least_gain)


def test_a_skewed_parameter_s_quantiles_cover_and_the_gain_is_real(rng):
    truth, results = stats.gamma(6).ppf(LEVELS), []
    for _ in range(100):
        y = rng.gamma(6, size=1000)
        results.append(quantiles(y, np.log(y), 6 - y))
    low, high = np.array([result.confidence_interval() for result in results]).swapaxes(0, 1)
    assert_rate_at_least(((low < truth) & (truth < high)).ravel(), 0.94)
    ours, plain = np.array([[r.value, r.plain.value] for r in results]).swapaxes(0, 1) - truth
    assert np.all((plain**2).mean(axis=0) > 50 * (ours**2).mean(axis=0))


def test_monotone_functions_and_contrasts_of_correlated_parameters_gain(rng):
    mix = np.array([[1, 0, 0], [0.999, 0.045, 0], [-3, 1, 2]])
    white = rng.normal(size=(4, 500, 3))
    x, scores, z = white @ mix.T, -white @ np.linalg.inv(mix), stats.norm.ppf(LEVELS)
    values = {"falling": np.exp(-2 * x[..., 0]), "contrast": x[..., 2] - x[..., 1]}
    result = quantiles(values, x, scores, method="auto")
    assert result.names[:2] == ("falling q5", "falling q50")
    assert result.to_polars()["level"].to_list() == [*LEVELS, *LEVELS]
    assert_near(result, np.r_[np.exp(2 * z), np.linalg.norm(mix[2] - mix[1]) * z], 30)
    np.testing.assert_allclose(result.plain.value[:3], np.quantile(values["falling"], LEVELS))


def test_bounds_weights_and_one_level(rng):
    x = np.abs(1.3 * rng.normal(size=3000))
    logs = (x / 1.3) ** 2 / 2 - x**2 / 2
    result = quantiles(x, x, -x, 0.9, support=(0, None), log_weights=logs, method="auto")
    assert isinstance(result.value, float)
    assert_near(result, stats.halfnorm.ppf(0.9), 20)


def test_noise_that_no_score_predicts_is_left_nearly_plain(rng):
    x, noise = rng.normal(size=4000), rng.standard_cauchy(size=(4000, 30))
    result = quantiles(noise, x, -x)
    assert np.all(np.abs(result.value - result.plain.value) < result.plain.standard_error)
    assert np.median(result.variance_reduction_factor) == pytest.approx(1, abs=0.05)


def test_a_quantile_on_an_atom_is_that_atom(rng):
    x = rng.normal(size=4000)
    result = quantiles(np.c_[np.round(x), np.maximum(x, 0)], x, -x, [0.2, 0.6], method="auto")
    assert result.value[:3].tolist() == [-1, 0, 0]
    assert result.standard_error[:3].tolist() == [0, 0, 0]
    assert_near(result["value[1] q60"], stats.norm.ppf(0.6), 100)
    edge = quantiles(np.floor(x), x, -x, 0.5)  # the true median is at the edge of two atoms
    low, high = edge.confidence_interval()
    assert low <= -1 < 0 <= high


def test_too_few_draws_in_the_tail_are_reported(rng):
    x = rng.normal(size=1000)
    assert "few-beyond" in codes(quantiles(x, x, -x, 0.999))


def test_wrong_scores_give_the_plain_quantiles(rng):
    x = rng.normal(size=4000)
    result = quantiles(x, x, 0.1 - x, log_density=-(x**2) / 2)
    assert "wrong-scores" in codes(result)
    np.testing.assert_allclose(result.value, np.quantile(x, LEVELS))


def test_a_probability_gains_as_a_quantile_does(rng):
    truth, results = stats.gamma(6).sf(8), []
    for _ in range(30):
        y = rng.gamma(6, size=1000)
        results.append(cvmc.mcmc.estimate(y > 8, np.log(y), 6 - y, support="real"))
    low, high = np.array([result.confidence_interval() for result in results]).T
    assert_rate_at_least((low < truth) & (truth < high), 0.94)
    assert results[-1].plain.value == pytest.approx(np.mean(y > 8))
    errors = np.array([result.value for result in results]) - truth
    assert np.mean(errors**2) < truth * (1 - truth) / 1000 / 50


def test_a_log_density_function_is_searched_for_a_wall(rng):
    x = rng.normal(size=(4200, 2))
    x = x[x.sum(axis=1) > -3.8][:4000]

    def whole(point):
        return -(point @ point) / 2

    def cut(point):
        return whole(point) if point.sum() > -3.8 else -np.inf

    def summary(x, function):
        return cvmc.mcmc.summary(
            {"x": x.reshape(4, -1, 2)},
            model=lambda draw: {"x": -draw["x"]},
            support="real",
            log_density=lambda draw: function(draw["x"]),
        )

    assert "wrong-scores" in codes(cvmc.mcmc.estimate(x, x, -x, support="real", log_density=cut))
    assert "wrong-scores" in codes(summary(x, cut))
    assert "wrong-scores" not in codes(summary(rng.normal(size=(4000, 2)), whole))


def test_tensors_that_need_a_gradient_or_have_few_digits(rng):
    torch = pytest.importorskip("torch")
    x = rng.normal(size=(2, 1000, 1))
    for convert in (
        lambda array: torch.tensor(array, requires_grad=True),
        lambda array: torch.tensor(array).bfloat16(),
    ):
        draws, scores, heights = map(convert, (x, -x, -(x[..., 0] ** 2) / 2))
        result = cvmc.mcmc.estimate(draws, draws, scores, support="real", log_density=heights)
        table = cvmc.mcmc.summary({"x": draws}, model=lambda d: {"x": -d["x"]}, support="real")
        assert "wrong-scores" not in {*codes(result), *codes(table)}
        assert abs(table.q95[0] - stats.norm.ppf(0.95)) < 0.02
