"""Regression coefficients, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import cvmc
from cvmc.statistics import Regression
from tests.assertions import codes


def survey(rng, n):
    frame = pd.DataFrame({"age": rng.normal(50, 15, n), "treated": np.arange(n) % 2})
    frame["ill"] = rng.random(n) < 1 / (1 + np.exp(4 - frame.age / 15 + frame.treated))
    return frame


@pytest.mark.parametrize("family", ["normal", "binomial"])
def test_plain_coefficients_and_errors_are_statsmodels(family, rng):
    api = pytest.importorskip("statsmodels.api")
    frame = survey(rng, 5000)
    design = api.add_constant(frame[["age", "treated"]])
    model = api.OLS if family == "normal" else api.Logit
    fit = model(frame.ill.astype(float), design).fit(cov_type="HC0", disp=False)
    statistic = Regression(["age", "treated"], family)
    result = cvmc.estimate(frame, statistic=statistic, row_order="arbitrary")
    assert result.names == ("intercept", "age", "treated")
    assert_allclose(result.value, fit.params, rtol=1e-7)
    assert_allclose(result.standard_error, fit.bse, rtol=0.05)


def test_predictors_can_be_names_positions_or_a_table(rng):
    frame = survey(rng, 300)
    expected = cvmc.estimate(frame, statistic=Regression(["age", "treated"])).value
    table = frame.to_numpy(float)
    for values, predictors in (
        (table, [0, 1]),
        (frame.ill, frame.iloc[:, :2]),
        (table[:, 2], table[:, :2]),
    ):
        assert_allclose(cvmc.estimate(values, statistic=Regression(predictors)).value, expected)
    with pytest.raises(cvmc.InputError, match="different order"):
        cvmc.estimate(frame.ill, statistic=Regression(frame.age[::-1]))


@pytest.mark.parametrize("family", ["normal", "binomial"])
def test_a_small_anchor_leaves_no_bias(family, rng):
    frame, statistic = survey(rng, 400_000), Regression(["age", "treated"], family)
    total = cvmc.Accumulator(statistic=statistic).update(frame[:1024]).update(frame[1024:])
    whole = cvmc.estimate(frame, statistic=statistic)
    assert_allclose((total.estimate().value - whole.value) / whole.standard_error, 0, atol=0.25)


def test_an_unrepresentative_anchor_is_reported(rng):
    frame = survey(rng, 20_000)
    first = frame[:1100].assign(ill=~frame.ill[:1100])
    total = cvmc.Accumulator(statistic=Regression(["age", "treated"], "binomial")).update(first)
    assert "far-from-anchor" in codes(total.update(frame).estimate())


@pytest.mark.parametrize(
    ("change", "statistic", "cause"),
    [
        ({}, Regression("weight"), "not among"),
        ({}, Regression(["age", "treated", "ill"]), "Add the response"),
        ({"treated": 1}, Regression(["age", "treated"]), "'treated' is constant"),
        ({"treated": lambda f: 2 * f.age}, Regression(["age", "treated"]), "combination"),
        ({"ill": 2}, Regression(["age", "treated"], "binomial"), "between 0 and 1"),
        ({"ill": lambda f: f.age > 50}, Regression(["age", "treated"], "binomial"), "separate"),
        (
            {"ill": lambda f: f.ill & (f.treated == 0)},
            Regression(["age", "treated"], "binomial"),
            "separate",
        ),
    ],
)
def test_a_regression_without_an_answer_is_refused(change, statistic, cause, rng):
    with pytest.raises(cvmc.InputError, match=cause):
        cvmc.estimate(survey(rng, 200).assign(**change), statistic=statistic)


def test_an_expectation_has_a_plain_error_although_the_intercept_is_constant():
    result = cvmc.expect(
        lambda x: {"y": x**3, "x": x}, stats.norm(), statistic=Regression("x"), n=4096, rng=1
    )
    # The residual is x³ − 3x, whose variance is 6.
    assert_allclose(result.plain.standard_error[0], (6 / result.n) ** 0.5, rtol=0.2)
