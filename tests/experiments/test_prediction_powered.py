"""`prediction_powered`, against ppi-python's recorded output and exact truths."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import cvmc
from cvmc.statistics import Quantile, Regression

REFERENCE = Path(__file__).parent.parent / "reference" / "ppi"


def judged(labels=300, rows=3000, seed=0):
    """The score is x plus noise, both standard normal. Prompts have ten rows each."""
    rng = np.random.default_rng(seed)
    x, noise, first, second = rng.normal(size=(4, rows))
    score, is_labelled = x + noise, rng.permutation(rows) < labels
    return {
        "human": np.where(is_labelled, score, np.nan),
        "passed": np.where(is_labelled, score > 0, np.nan),
        "judge": 5 - 2 * score + first,
        "other": score + second / 2,
        "chance": stats.norm.cdf(2 * score + first),
        "x": x,
        "prompt": np.arange(rows) // 10,
        "system": np.array(["b", "a"])[np.arange(rows) % 2],
    }


def width(result):
    low, high = result.confidence_interval()
    return high - low


@pytest.mark.parametrize(("label", "judge"), [("y", "good"), ("yb", "pb")])
def test_it_agrees_with_ppi_python(label, judge):
    import statsmodels.api as sm

    cases = json.loads((REFERENCE / "expected.json").read_text())["cases"]
    case = next(x for x in cases if x["pred"] == judge and x["lam_arg"] is None)
    table = pd.concat([pd.read_csv(REFERENCE / f"{x}.csv") for x in ("labeled", "unlabeled")])
    result = cvmc.prediction_powered(table, label, judge)
    # The peer divides by the judge's variance on all the rows. Least squares uses the labelled.
    known = table.dropna(subset=label)
    gap = table[judge].mean() - known[judge].mean()
    theirs = case["lam_used"] * len(table) / (len(table) - len(known))
    ours = np.polyfit(known[judge], known[label], 1)[0]
    assert result.value == pytest.approx(case["estimate"] + (ours - theirs) * gap)
    # Its error takes the coefficient as known. With that coefficient fitted, ours is HC3's.
    design = sm.add_constant(known[judge].to_numpy() - table[judge].mean())
    fit = sm.OLS(known[label].to_numpy(), design).fit(cov_type="HC3")
    expected = np.hypot(fit.bse[0], ours * table[judge].sem())
    assert result.standard_error == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"groups": "prompt"}, {"by": "system"}, {"statistic": Quantile(0.5)}, {"model": "tree"}],
)
def test_row_order_has_no_effect(options):
    from sklearn.tree import DecisionTreeRegressor

    if "model" in options:
        options = {"model": DecisionTreeRegressor(max_depth=3, random_state=0)}
    table = pl.DataFrame(judged())
    first, second = (
        cvmc.prediction_powered(each, "human", "judge", **options).confidence_interval()
        for each in (table, table.sort("judge"))
    )
    np.testing.assert_allclose(first, second, rtol=1e-12)


@pytest.mark.parametrize(
    ("label", "judge", "statistic", "truth", "gain"),
    [
        ("human", "judge", None, 0, 3),
        ("passed", "judge", None, 0.5, 1.8),
        ("human", "judge", Quantile([0.5, 0.8]), [0, 2**0.5 * stats.norm.ppf(0.8)], 1.8),
        ("human", "judge", Regression("x"), [0, 1], 2),
        # The logistic curve that fits Φ(x) best, by quadrature, has this slope.
        ("passed", "chance", Regression("x", "binomial"), [0, 1.6990], 1.4),
    ],
)
def test_each_statistic_finds_its_truth_with_a_gain(label, judge, statistic, truth, gain):
    result = cvmc.prediction_powered(judged(1000, 10_000), label, judge, statistic=statistic)
    assert np.all(np.abs(result.value - np.array(truth)) < 4 * result.standard_error)
    assert np.all(result.variance_reduction_factor > gain)


def test_a_second_judge_narrows_the_interval_and_a_useless_one_costs_little():
    table = judged() | {"noise": np.random.default_rng(9).random(3000)}
    one, two, none = (
        cvmc.prediction_powered(table, "human", judges)
        for judges in ("judge", ["judge", "other"], "noise")
    )
    assert width(two) < 0.95 * width(one)
    assert width(none) < 1.02 * width(none.plain)


def test_each_slice_is_estimated_as_if_alone():
    table = pl.DataFrame(judged())
    result = cvmc.prediction_powered(table, ["human", "passed"], "chance", by="system")
    assert result.names == ("human: a", "human: b", "passed: a", "passed: b")
    alone = cvmc.prediction_powered(table.filter(system="b"), "human", "chance")
    assert result["human: b"].value == pytest.approx(alone.value)
    assert width(result["human: b"]) == pytest.approx(width(alone), rel=0.05)
    assert result.covariance[0, 1] == pytest.approx(0, abs=1e-15)
    assert result.covariance[0, 2] > 0


def paired(rng, prompts=400):
    """Two systems answer the same prompts, which differ far more than the systems do."""
    score = np.tile(rng.normal(0, 2, prompts), 2) + rng.normal(0, 0.5, 2 * prompts)
    return {
        "human": np.where(np.tile(rng.random(prompts) < 0.3, 2), score, np.nan),
        "judge": score + np.tile(rng.normal(size=prompts), 2) + rng.normal(0, 0.3, 2 * prompts),
        "x": np.tile(rng.normal(size=prompts), 2),
        "prompt": np.tile(np.arange(prompts), 2),
        "system": np.repeat(["a", "b"], prompts),
    }


def test_a_difference_between_slices_allows_for_the_prompts_that_they_share():
    rng, repeats, found = np.random.default_rng(2), 60, []
    for _ in range(repeats):
        result = cvmc.prediction_powered(
            paired(rng), "human", "judge", by="system", groups="prompt"
        )
        gaps = [each.apply(lambda m: m[-1] - m[-2]) for each in (result, result.plain)]
        found.append([(gap.value, gap.standard_error) for gap in gaps])
    values, errors = np.transpose(found, (2, 0, 1))
    # Taken as independent, the slices' errors are three or four times too large.
    ratios = np.sqrt(np.mean(values**2, axis=0) / np.mean(errors**2, axis=0))
    assert ratios == pytest.approx([1, 1], abs=3.5 / np.sqrt(2 * repeats))
    assert result.n_groups == result.n // 2


@pytest.mark.parametrize(
    ("statistic", "expected"),
    # The labels' correlation, and Sheppard's formula for that of their signs.
    [(Regression("x"), 16 / 17), (Quantile(0.5), 2 / np.pi * np.arcsin(16 / 17))],
)
def test_other_statistics_of_slices_are_correlated_too(statistic, expected):
    table = paired(np.random.default_rng(3), 4000)
    result = cvmc.prediction_powered(
        table, "human", "judge", by="system", groups="prompt", statistic=statistic
    )
    adjusted, plain = (
        x.covariance[-1, -2] / x.standard_error[-2:].prod() for x in (result, result.plain)
    )
    assert plain == pytest.approx(expected, abs=4 * np.sqrt((1 - expected**2) / result.n_groups))
    assert adjusted > 0.5  # the judge's mistakes are shared too


def test_the_judges_means_have_the_error_of_independent_rows_or_of_groups():
    table = judged()
    for groups, units in ((None, table["judge"]), ("prompt", table["judge"].reshape(-1, 10))):
        (control,) = cvmc.prediction_powered(table, "human", "judge", groups=groups).controls
        expected = stats.sem(units.reshape(len(units), -1).mean(axis=1))
        assert (control.mean, control.mean_standard_error) == pytest.approx(
            (units.mean(), expected)
        )


def test_a_judge_is_blamed_once_and_only_where_it_could_have_helped():
    table = judged() | {"noise": np.random.default_rng(9).random(3000)}
    sliced = cvmc.prediction_powered(table, "human", "noise", by="system")
    assert [(x.code, x.targets) for x in sliced.findings] == [("no-gain", sliced.names)]
    assert not cvmc.prediction_powered(table, "other", "judge").findings


def test_text_labels_give_each_categorys_share():
    table = judged()
    words = [None if np.isnan(x) else ["fail", "pass"][int(x)] for x in table["passed"]]
    verdicts = np.where(table["chance"] > 0.5, "yes", "no")
    result = cvmc.prediction_powered({"label": words, "judge": verdicts}, "label", "judge")
    numeric = cvmc.prediction_powered(table | {"judge": table["chance"] > 0.5}, "passed", "judge")
    assert result.names == ("label=fail", "label=pass")
    assert result.value == pytest.approx([1 - numeric.value, numeric.value])


def test_groups_allow_for_what_a_noisy_judge_understates():
    # Every row of a prompt has the prompt's score, so no method can beat the mean of 100 scores.
    rng, prompt = np.random.default_rng(4), np.arange(10_000) // 100
    scores = rng.normal(size=100)
    table = {
        "human": np.where(np.arange(10_000) % 2, scores[prompt], np.nan),
        "judge": scores[prompt] + rng.normal(size=10_000),
        "prompt": prompt,
    }
    result = cvmc.prediction_powered(table, "human", "judge", groups="prompt")
    assert result.standard_error == pytest.approx(stats.sem(scores), rel=0.05)


def test_the_labels_needed_give_that_width():
    pilot = cvmc.prediction_powered(judged(500, 20_000), "human", "judge")
    wanted = 0.7 * width(pilot)
    more = pilot.labels_needed(wanted)
    # The pilot's own standard deviation is known to 1/√(2·500), or 3%.
    final = cvmc.prediction_powered(judged(500 + more, 20_000), "human", "judge")
    assert width(final) == pytest.approx(wanted, rel=0.1)
    assert pilot.draws_needed(wanted / 2) == 500 + more
    assert (pilot.labels_needed(10), pilot.labels_needed(1e-3)) == (0, np.inf)


def test_labelling_only_what_the_judge_passed_is_noticed():
    table = judged()
    table |= {"judge": table["chance"] > 0.5}
    table["passed"][~table["judge"]] = np.nan
    with pytest.warns(cvmc.EstimateWarning, match="unrepresentative-labels"):
        cvmc.prediction_powered(table, "passed", "judge")


@pytest.mark.parametrize("label", [0, 1])
def test_labels_that_all_agree_get_the_exact_binomial_interval(label):
    table = judged(60)
    table["passed"] = 0 * table["passed"] + label
    exact = stats.binomtest(60 * label, 60).proportion_ci()
    result = cvmc.prediction_powered(table, "passed", "chance")
    assert result.confidence_interval() == pytest.approx(tuple(exact))
    assert result.findings[0].message.startswith("Every label of 'passed' is the same")


def test_a_judge_that_agrees_with_every_label_is_described_as_one():
    table = judged(60)
    table["verdict"] = np.where(np.isnan(table["passed"]), table["chance"] > 0.5, table["passed"])
    with pytest.warns(cvmc.EstimateWarning, match="match the labels of 'passed'"):
        cvmc.prediction_powered(table, "passed", "verdict")


def test_a_model_learns_the_labels_from_features():
    from sklearn.neighbors import KNeighborsClassifier

    table = judged(600, 6000)
    table["passed"] = np.where(np.isnan(table["human"]), np.nan, np.abs(table["x"]) > 1)
    result = cvmc.prediction_powered(table, "passed", "x", model=KNeighborsClassifier())
    assert result.variance_reduction_factor > 4
    assert abs(result.value - 2 * stats.norm.sf(1)) < 4 * result.standard_error


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"human": np.where(judged()["judge"] > 8, 1.0, np.nan)}, {}, "random sample"),
        ({"human": np.full(3000, np.nan)}, {}, "missing on every row"),
        ({"human": np.full(3000, np.inf)}, {}, "infinite at row 0"),
        ({}, {"by": "prompt"}, "The slice .* has labels on"),
        ({}, {"by": "x"}, "at most 1,000"),
        ({}, {"labels": ["human", "x"]}, "one at a time"),
        ({}, {"predictions": "human"}, "both in labels and in predictions"),
        ({}, {"statistic": Regression("length")}, "no column 'length'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, options, message):
    options = {"labels": "human", "predictions": "judge"} | options
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.prediction_powered(judged() | change, **options)
