"""Values, errors and intervals against formulas written out independently."""

import itertools
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import cvmc
from benchmarks.calibration.survey import CASES
from cvmc.survey import Design, intervals, matrix, stages
from tests.assertions import assert_rate_at_least, codes, covers
from tests.survey.samples import (
    clustered,
    dense,
    design_of,
    linearised_covariance,
    regression_weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")


def assert_same(ours, theirs, rtol=1e-9):
    np.testing.assert_allclose(ours.value, theirs.value, rtol=rtol)
    np.testing.assert_allclose(ours.standard_error, theirs.standard_error, rtol=rtol)
    np.testing.assert_allclose(ours.confidence_interval(), theirs.confidence_interval(), rtol=rtol)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("rows", [(1, 2), (3, 12)])
def test_ratios_by_domain_have_the_residuals_covariance(rng, monkeypatch, is_sparse, rows):
    if is_sparse:
        monkeypatch.setattr(stages, "_MOST_DENSE_CELLS", 0)
    frame, totals = clustered(rng, clusters=600, rows=rows)
    del totals["owner"]
    x, targets = dense(frame, totals)
    w = regression_weights(frame["w"], x, targets)
    values, scores = [], []
    for name, level in itertools.product("yz", ["no", "yes"]):
        inside = frame["owner"] == level
        size = w @ (frame["x"] * inside)
        values.append(w @ (frame[name] * inside) / size)
        scores.append((frame[name] - values[-1] * frame["x"]) * inside / size)
    covariance = linearised_covariance(frame, frame["w"], w, x, np.transpose(scores))
    clusters = None if rows == (1, 2) else "cluster"
    design = Design(frame, weights="w", strata="stratum", clusters=clusters).calibrate(totals)
    result = design.ratio(["y", "z"], "x", by="owner")
    assert result.names == ("y/x: no", "y/x: yes", "z/x: no", "z/x: yes")
    np.testing.assert_allclose(design.weights, w, rtol=1e-9)
    np.testing.assert_allclose(result.value, values, rtol=1e-8)
    np.testing.assert_allclose(result.covariance, covariance, atol=1e-7 * covariance.max())
    gap = np.array([-1, 1, 0, 0])
    difference = result.apply(lambda ratios: ratios @ gap)
    assert difference.standard_error == pytest.approx((gap @ covariance @ gap) ** 0.5, rel=1e-6)


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("method", ["none", "linear", "ratio"])
def test_the_jackknife_recalibrates_each_replicate(rng, monkeypatch, method, is_long):
    if is_long:
        monkeypatch.setattr(matrix, "_SHORT_RUN", 0)
        monkeypatch.setattr(matrix, "_THREADED_ROWS", 0)
        monkeypatch.setattr(intervals, "_SORTED_ROWS", 20)
        monkeypatch.setattr(intervals, "_LEAST_RUN", 0)
    frame, totals = clustered(rng)
    totals = {"x": totals["x"]} if method == "ratio" else totals
    x, targets = dense(frame, totals)

    def means(d):
        if method != "none":
            d = regression_weights(d, x, targets) if method == "linear" else d * targets / (d @ x)
        owners = [frame["owner"] == level for level in ("no", "yes")]
        return np.array([np.average(frame["y"], weights=d * inside) for inside in owners])

    variance = 0
    for stratum, cluster in itertools.product(range(3), range(8)):
        scale = np.where(frame["stratum"] == stratum, (frame["cluster"] != cluster) * 8 / 7, 1)
        variance += 7 / 8 * (means(frame["w"] * scale) - means(frame["w"])) ** 2
    design = design_of(frame)
    design = design if method == "none" else design.calibrate(totals, method=method)
    interval = design.mean("y", by="owner").draft.error.interval
    np.testing.assert_allclose(interval.standard_error, variance**0.5, rtol=1e-6)
    assert (interval.degrees_of_freedom <= 21).all()


def test_many_clusters_give_the_t_interval_at_the_designs_degrees_of_freedom(rng):
    frame, totals = clustered(rng, clusters=3000)
    result = design_of(frame).calibrate(totals).mean("y")
    expected = stats.t.interval(0.9, 2997, result.value, result.standard_error)
    np.testing.assert_allclose(result.confidence_interval(0.9), expected, rtol=1e-12)


@pytest.mark.parametrize("problem", ["15 unequal clusters, linear", "400 rows, domains"])
def test_intervals_cover_where_few_clusters_carry_the_estimate(rng, problem):
    case = next(case for case in CASES if case.problem.startswith(problem))
    hits = [np.atleast_1d(covers(case.run(rng), case.truth))[0] for _ in range(500)]
    assert_rate_at_least(hits, 0.94)


def test_two_stage_variance_is_unbiased_over_every_possible_sample(rng):
    population = rng.normal(5, 2, size=(3, 3))
    pairs, values, variances = list(itertools.combinations(range(3), 2)), [], []
    for (a, b), first, second in itertools.product(pairs, repeat=3):
        frame = {"y": np.r_[population[a, first], population[b, second]], "c": [a, a, b, b]}
        result = Design(frame, weights=9 / 4, clusters="c", population_sizes=[3, 3]).total("y")
        values.append(result.value)
        variances.append(result.standard_error**2)
    assert np.mean(values) == pytest.approx(population.sum())
    assert np.mean(variances) == pytest.approx(np.var(values))


def test_one_stratum_is_adjusted_and_unequal_clusters_keep_their_weight(rng):
    frame, totals = clustered(rng, strata=1, rows=(1, 200))
    x, targets = dense(frame, totals)
    w = regression_weights(frame["w"], x, targets)
    result = design_of(frame).calibrate(totals).total("y")
    variance = linearised_covariance(frame, frame["w"], w, x, frame["y"][:, None])[0, 0]
    assert result.value == pytest.approx(w @ frame["y"])
    assert result.standard_error == pytest.approx(variance**0.5)
    assert_same(result.plain, design_of(frame).total("y"))
    assert_same(result, Design(frame, weights="w", clusters="cluster").calibrate(totals).total("y"))


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda frame: {name: column.tolist() for name, column in frame.items()},
        lambda frame: pl.DataFrame(frame).with_columns(pl.col("age").cast(pl.Categorical)),
        lambda frame: pd.DataFrame(frame).astype({"age": "category", "cluster": "Int64"})[::-1],
    ],
)
def test_every_kind_of_frame_gives_the_same_sorted_domains(rng, convert):
    frame, totals = clustered(rng)
    result = design_of(convert(frame)).calibrate(totals).mean("y", by="age")
    assert result.names == ("middle", "old", "young")
    assert_same(result, design_of(frame).calibrate(totals).mean("y", by="age"))


def test_numbers_sort_as_numbers_and_columns_cross(rng):
    frame, _ = clustered(rng)
    frame["band"] = np.where(frame["z"] > 0, 10, -2)
    result = design_of(frame).total("y", by=["band", "owner"])
    assert result.names == ("-2, no", "-2, yes", "10, no", "10, yes")
    inside = (frame["band"] == 10) & (frame["owner"] == "no")
    assert result.value[2] == pytest.approx(frame["w"] @ (frame["y"] * inside))


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_any_units_give_the_same_answer(rng, scale):
    frame, totals = clustered(rng)
    expected = design_of(frame).calibrate(totals).mean("y")
    frame |= {"x": frame["x"] * scale, "y": frame["y"] * scale}
    result = design_of(frame).calibrate(totals | {"x": totals["x"] * scale}).mean("y")
    np.testing.assert_allclose(
        np.divide(result.confidence_interval(), scale), expected.confidence_interval()
    )


def test_a_large_offset_keeps_the_errors_of_many_domains(rng, monkeypatch):
    monkeypatch.setattr(stages, "_MOST_DENSE_CELLS", 0)
    frame = {"y": 1e7 + rng.normal(size=900), "s": np.arange(900) % 3}
    result = Design(frame, weights=2, strata="s").total("y", by="s")
    expected = [2 * 300**0.5 * frame["y"][s::3].std(ddof=1) for s in range(3)]
    np.testing.assert_allclose(result.standard_error, expected, rtol=1e-6)


def test_proportions_are_means_of_indicators(rng):
    frame, totals = clustered(rng)
    frame["owns"] = frame["owner"] == "yes"
    design = design_of(frame).calibrate({"x": totals["x"]})
    shares = design.proportions("owner")
    assert shares.names == ("no", "yes")
    assert shares.value[1] == pytest.approx(design.mean("owns").value)
    assert shares.standard_error[0] == pytest.approx(design.mean("owns").standard_error)


@pytest.mark.parametrize("hits", [0, 1, 20, 49, 50])
def test_a_simple_random_proportion_has_the_clopper_pearson_interval(hits):
    result = Design({"yes": np.arange(50) < hits}, weights=40).mean("yes")
    exact = stats.binomtest(hits, 50).proportion_ci()
    np.testing.assert_allclose(result.confidence_interval(), exact, atol=1e-9)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_proportions_by_domain_always_have_intervals_inside_the_range(rng, is_calibrated):
    frame, totals = clustered(rng)
    frame["answer"] = np.where(frame["z"] > 1.8, "rare", "usual")
    design = design_of(frame).calibrate(totals) if is_calibrated else design_of(frame)
    result = design.proportions("answer", by=["stratum", "cluster"])
    low, high = result.confidence_interval()
    assert ((low >= 0) & (low <= result.value) & (result.value <= high) & (high <= 1)).all()
    assert (low < high).all()


def test_a_calibrated_share_is_known_exactly(rng):
    frame, totals = clustered(rng)
    low, high = design_of(frame).calibrate(totals).proportions("age").confidence_interval()
    np.testing.assert_allclose(low, high, atol=4 * np.finfo(float).eps ** 0.5)


def test_a_census_has_no_error_and_a_certain_cluster_adds_none(rng):
    y = rng.normal(size=12)
    assert Design({"y": y}, weights=1, population_sizes=12).mean("y").standard_error == 0
    frame = {"y": y, "s": [0] + [1] * 11, "N": [1] + [55] * 11, "w": [1] + [5] * 11}
    result = Design(frame, weights="w", strata="s", population_sizes="N").total("y")
    assert result.standard_error == pytest.approx(55 * (0.8 * y[1:].var(ddof=1) / 11) ** 0.5)


def test_errors_that_the_sample_cannot_measure_are_not_given_as_zero(rng):
    frame, _ = clustered(rng)
    frame["area"] = np.where((frame["stratum"] == 0) & (frame["cluster"] == 0), "isle", "main")
    with pytest.warns(cvmc.EstimateWarning, match="'isle' rests on a single cluster"):
        result = design_of(frame).mean("y", by="area")
    assert np.isnan(result.standard_error).tolist() == [True, False]
    assert np.isnan(result.confidence_interval()[0]).tolist() == [True, False]
    sick = np.r_[np.zeros(100), np.arange(100) % 2]
    design = Design({"sick": sick, "old": np.arange(200) >= 100, "none": 0 * sick}, weights=10)
    result = design.mean("sick", by="old")
    assert "constant-values" in codes(result)
    assert result.confidence_interval()[1][0] == pytest.approx(1 - 0.025 ** (1 / 100))
    assert np.isnan(design.total("none").standard_error)


def test_the_result_records_the_calibration(rng):
    frame, totals = clustered(rng)
    result = design_of(frame).calibrate(totals).mean("y")
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert record["details"]["totals"]["age=old"] == totals["age"]["old"]
    assert record["fit"] == "linear calibration"
    assert record["n_groups"] == 24
    gaps = [control.sample_mean - control.mean for control in result.controls]
    assert result.value == pytest.approx(result.plain.value - result.coefficients @ gaps)


def test_pandas_objects_serve_as_names_and_totals(rng):
    frame = pd.DataFrame(rng.random((200, 3)), columns=["x", "y", "z"])
    design, totals = Design(frame, weights=10), {"x": 1_000.0}
    found = design.calibrate(pd.Series(totals)).mean(frame.columns[1:])
    assert found.to_dict() == design.calibrate(totals).mean(["y", "z"]).to_dict()


@pytest.mark.parametrize("size", [None, 2100])
def test_a_domain_with_one_answer_has_an_interval_by_the_rule_of_three(size):
    rows = np.arange(200)
    is_young, cluster = rows % 2 == 0, rows // 10
    frame = {"grade": np.where(is_young, 3, rows % 5 + 1), "old": ~is_young, "cluster": cluster}
    frame["debt"] = np.where(is_young, 0, frame["grade"])
    design = Design(frame, weights=10, clusters="cluster")
    design = design if size is None else design.calibrate(size=size)
    means, totals = design.mean("grade", by="old"), design.total("debt", by="old")
    assert codes(means) == codes(totals) == {"constant-values", *codes(design)}
    # Answers run from 1 to 5, and debts from 0 to 5, in 20 equal clusters.
    reach = -np.log(0.05) * 4 / 20
    assert means["False"].confidence_interval() == pytest.approx((3 - reach, 3 + reach))
    assert "3.00 " in str(means)
    assert not means["False"].variance_reduction_factor < 1
    each = (size or 2000) / 2 / 20
    assert totals.confidence_interval()[1][0] == pytest.approx(-np.log(0.05) * 5 * each)
    low, high = means.apply(lambda x: x[1] - x[0]).confidence_interval()
    assert high - low >= 2 * reach * (1 - 1e-6)
    assert np.isnan(design.subset(is_young).mean("grade").confidence_interval()).all()


def test_the_total_of_equal_answers_has_no_design_effect(rng):
    frame = {"y": np.full(300, 3.0), "w": rng.uniform(500, 3000, 300), "g": np.arange(300) % 10}
    totals = Design(frame, weights="w").total("y", by="g")
    assert np.isnan(totals.to_pandas()["design_effect"]).all()
    assert (totals.standard_error > 0).all()


def test_the_cells_of_a_cross_table_are_counted_by_tuples():
    frame = {"sex": ["f", "m"] * 20, "band": [1, 1, 2, 2] * 10}
    counts = {("f", 1): 90, ("m", 1): 110, ("f", 2): 105, ("m", 2): 95}
    weights = Design(frame, weights=10).calibrate({("sex", "band"): counts}).weights
    np.testing.assert_allclose(weights[:4], [9, 11, 10.5, 9.5])


def test_near_misses_are_told_the_form_that_works():
    design = Design({"age": [10, 20, 30]}, weights=10)
    with pytest.raises(cvmc.InputError, match=r"the text 'age>=18'.*frame\['age'\] >= 18"):
        design.subset("age>=18")
    with pytest.raises(cvmc.InputError, match="totals is a table"):
        design.calibrate(pl.DataFrame({"column": ["age"], "category": [None], "total": [600]}))
    with pytest.raises(cvmc.InputError, match=r"'w\*'.*full name"):
        Design({"w": [1, 2]}, weights="w", replicate_weights="w*")
