"""Means that are themselves estimates, which is prediction-powered inference."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cvmc
from cvmc import Mean
from tests import problems
from tests.assertions import assert_mean, assert_rate_at_least, assert_rate_at_most, codes, covers

REFERENCE = Path(__file__).parents[1] / "reference" / "ppi"
LABELLED, UNLABELLED = (pd.read_csv(REFERENCE / f"{name}.csv") for name in ("labeled", "unlabeled"))
CASES = json.loads((REFERENCE / "expected.json").read_text())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['pred']}-{case['lam_arg']}")
def test_agrees_with_ppi_and_does_as_well_when_fitted(case):
    problem = LABELLED[case["y"]], LABELLED[case["pred"]], Mean.from_draws(UNLABELLED[case["pred"]])
    fixed = cvmc.estimate(*problem, coefficients=case["lam_used"], error="textbook")
    assert fixed.value == pytest.approx(case["estimate"], rel=1e-10)
    # The reference divides by n, and we by n − 1.
    assert fixed.standard_error == pytest.approx(case["se"], rel=1 / len(LABELLED))
    fitted = cvmc.estimate(*problem, error="textbook")
    assert fitted.standard_error < case["se"] * (1 + 2 / len(LABELLED))


def predictions(rng, n):
    """Values of mean 1 and variance 1.25, and two close predictors whose difference matters."""
    signal, shared = rng.standard_normal((2, n))
    return 1 + signal + rng.normal(0, 0.5, n), np.c_[3 * shared + signal, 3 * shared]


MEANS = {
    "together": lambda sample, extra: Mean.from_draws(extra),
    "apart": lambda sample, extra: [Mean.from_draws(column) for column in extra.T],
    "declared": lambda sample, extra: Mean.from_draws(np.r_[sample, extra], includes_sample=True),
    "noticed": lambda sample, extra: Mean.from_draws(np.r_[extra, sample]),
}


@pytest.mark.parametrize("form", MEANS)
def test_fifty_labelled_rows_cover_without_waste(rng, form):
    def run():
        values, sample = predictions(rng, 50)
        return cvmc.estimate(values, sample, MEANS[form](sample, predictions(rng, 150)[1]))

    results = [run() for _ in range(400)]
    assert_rate_at_least([covers(result, 1) for result in results], 0.93)
    assert_rate_at_most([covers(result, 1, 0.5) for result in results], 0.56)
    assert {"repeated-rows" in codes(result) for result in results} == {form == "noticed"}


def test_the_coefficient_shrinks_for_the_noise(rng):
    def run():
        y, u, _ = problems.uniform_square(rng, 2_000)
        noisy = Mean(rng.random(2_000).mean(), standard_error=(12 * 2_000) ** -0.5)
        result = cvmc.estimate(y, u, noisy, error="textbook")
        return result.coefficients[0], 2_000 * result.standard_error**2

    assert_mean([run() for _ in range(50)], [1 / 2, 1 / 180 + 1 / 24])


@pytest.mark.parametrize("coefficient", [0.3, 1, 1.8])
def test_a_fixed_coefficient_on_rows_that_include_the_sample(rng, coefficient):
    def run():
        u = rng.random(4_000)
        mean = Mean.from_draws(u, includes_sample=True)
        y, sample = u[:2_000] ** 2, u[:2_000]
        result = cvmc.estimate(y, sample, mean, coefficients=coefficient, error="textbook")
        assert result.value == pytest.approx(y.mean() - coefficient * (sample.mean() - u.mean()))
        return result.standard_error**2

    residual = 1 / 180 + (1 - coefficient) ** 2 / 12
    assert_mean([run() for _ in range(30)], residual / 2_000 + (4 / 45 - residual) / 4_000)


def test_the_samples_own_mean_gains_nothing(rng):
    y, u, _ = problems.uniform_square(rng, 2_000)
    result = cvmc.estimate(y, u.round(), Mean.from_draws(u.round()))
    assert result.value == pytest.approx(y.mean())
    assert result.variance_reduction_factor == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("digits", [0, 2, 4])
def test_ties_are_not_taken_for_repeats(rng, digits):
    for size in rng.integers(20, 3_000, 40):
        sample, extra = (rng.standard_normal(n).round(digits) for n in (size, 5_000))
        assert "repeated-rows" not in codes(
            cvmc.estimate(sample**3, sample, Mean.from_draws(extra))
        )


def test_correlated_extra_rows_count_for_fewer(rng):
    chains = [problems.autoregression(rng, 50_000, 0.9) for _ in range(30)]
    assert_mean([Mean.from_draws(chain).standard_error ** 2 * 50_000 for chain in chains], 19)


def test_chunks_names_and_accumulators_agree(rng):
    values, sample = predictions(rng, 2_000)
    extra = predictions(rng, 200_000)[1]
    expected = cvmc.estimate(values, sample, Mean.from_draws(extra))
    chunks = ({"b": part[:, 1], "a": part[:, 0]} for part in np.array_split(extra, 7))
    accumulator = cvmc.Accumulator(Mean.from_draws(chunks))
    result = accumulator.update(values, {"a": sample[:, 0], "b": sample[:, 1]}).estimate()
    assert result.confidence_interval() == pytest.approx(expected.confidence_interval())


def test_bad_extra_rows_name_their_cause(rng):
    values, sample = predictions(rng, 100)
    with pytest.raises(cvmc.InputError, match="1 entries for 2 controls"):
        cvmc.estimate(values, sample, Mean.from_draws(rng.random(500)))
    with pytest.raises(cvmc.InputError, match="50 rows and the sample has 100"):
        cvmc.estimate(values, sample, Mean.from_draws(sample[:50], includes_sample=True))
    with pytest.raises(cvmc.ControlMeanError):
        cvmc.estimate(values, sample, Mean.from_draws(predictions(rng, 500)[1] + 10))
    with pytest.raises(cvmc.InputError, match=r"extra rows: .* row 1"):
        Mean.from_draws([1, np.nan, 2])
    with pytest.raises(cvmc.InputError, match="fewer than two"):
        Mean.from_draws([])


def test_predictions_that_match_every_label_are_an_exact_fit(rng):
    labels = np.arange(50) % 5 == 0
    with pytest.warns(cvmc.EstimateWarning, match="exactly"):
        result = cvmc.estimate(labels, labels, Mean.from_draws(rng.random(20_000) < 0.2))
    low, high = result.confidence_interval()
    assert (high - low) / 2 == pytest.approx(3 / 50, rel=0.01)
