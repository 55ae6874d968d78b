"""Missing answers, replicate weights, quantiles and regression, against R's survey 4.5.

R's replicate designs have ``mse=TRUE``, its design effects are ``deff="replace"``, and its
quantiles have the default rule and interval.
"""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import cvmc
from cvmc.survey import Design, stages
from tests.assertions import codes
from tests.survey.test_reference import DATA

FRAME = pl.read_csv(DATA / "public_use.csv")
EXPECTED = pl.read_csv(DATA / "public_use_expected.csv", infer_schema_length=None).partition_by(
    "design", "calibration", "estimate", as_dict=True
)
TOTALS = {"x": 28166, "sex": {"f": 2423, "m": 2424}}
ESTIMATES = {
    "mean": lambda design: design.mean("y"),
    "total by sex": lambda design: design.total("y", by="sex"),
    "total of answers": lambda design: design.total("income", nan_policy="omit"),
    "subset by sex": lambda design: design.subset(FRAME["x"] > 4).mean(
        "income", by="sex", nan_policy="omit"
    ),
    "linear": lambda design: design.regression("y", ["x", "group"]),
    "logistic": lambda design: design.regression("yes", "x", family="binomial"),
    "quantiles": lambda design: design.quantile("y", [0.25, 0.5]),
}


def replicates(method):
    return [name for name in FRAME.columns if name.startswith(f"{method}_")]


def design_of(kind="stages", calibration="none", frame=FRAME):
    if kind == "stages":
        options = {"strata": "stratum", "clusters": "psu"}
    elif replicates(kind):
        options = {"replicate_weights": replicates(kind), "replicate_method": kind}
    else:
        options = {"strata": "merged", "clusters": "psu", "single_cluster": kind}
    design = Design(frame, weights="w", **options)
    return design if calibration == "none" else design.calibrate(TOTALS, method=calibration)


@pytest.mark.parametrize(("kind", "calibration", "estimate"), EXPECTED)
def test_values_and_errors_are_those_of_r(kind, calibration, estimate):
    result, expected = (
        ESTIMATES[estimate](design_of(kind, calibration)),
        EXPECTED[kind, calibration, estimate],
    )
    np.testing.assert_allclose(result.value, expected["value"], rtol=1e-8)
    np.testing.assert_allclose(result.standard_error, expected["standard_error"], rtol=1e-7)
    if not expected["design_effect"].has_nulls():
        effects = result.to_polars()["design_effect"]
        np.testing.assert_allclose(effects, expected["design_effect"], rtol=1e-7)


@pytest.mark.parametrize("rule", ["adjust", "average", "certainty"])
def test_single_clusters_follow_their_rule_among_many_domains_too(monkeypatch, rule):
    monkeypatch.setattr(stages, "_MOST_DENSE_CELLS", 0)
    result = design_of(rule, "linear").total("y", by="sex")
    expected = EXPECTED[rule, "linear", "total by sex"]["standard_error"]
    np.testing.assert_allclose(result.standard_error, expected, rtol=1e-7)
    assert "single-cluster" in codes(result)


def test_a_clustered_proportion_has_korn_and_graubards_interval():
    # R's svyciprop(method="beta") differs only in its small-sample terms for the 122 rows.
    interval = design_of().mean("yes").confidence_interval()
    np.testing.assert_allclose(interval, [0.38300853, 0.655983], atol=0.1 / 122)


def test_a_calibrated_proportion_has_the_binomial_interval_at_its_effective_size():
    result = Design(FRAME, weights="w").calibrate(TOTALS).mean("yes")
    size = result.value * (1 - result.value) / result.standard_error**2 + 1
    hits = size * result.value
    exact = stats.beta.ppf([0.025, 0.975], [hits, hits + 1], [size - hits + 1, size - hits])
    np.testing.assert_allclose(result.confidence_interval(), exact)


def test_each_column_keeps_its_own_respondents():
    design = design_of("stages", "linear")
    both = design.mean(["y", "income"], by="sex", nan_policy="omit")
    alone = design.mean("y", by="sex"), design.mean("income", by="sex", nan_policy="omit")
    np.testing.assert_allclose(
        both.confidence_interval(), np.hstack([each.confidence_interval() for each in alone])
    )
    counts = FRAME.group_by("sex").agg(pl.col("y", "income").count()).sort("sex")
    assert both.to_polars()["rows"].to_list() == [*counts["y"], *counts["income"]]
    assert f"{FRAME['income'].null_count()} for 'income'" in str(both.findings)
    with pytest.raises(cvmc.InputError, match="nan_policy='omit'"):
        design.mean("income")


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        pl.DataFrame.to_pandas,
        pl.DataFrame.to_arrow,
        lambda frame: frame.to_pandas().convert_dtypes(),
        lambda frame: frame.to_dict(as_series=False),
    ],
)
def test_omitting_gaps_of_any_type_is_taking_a_subset(convert):
    has_answer = FRAME["income"].is_not_null()
    frame = FRAME.with_columns(
        label=pl.when(has_answer).then("group"),
        code=pl.when(has_answer).then("stratum"),
        flag=pl.when(has_answer).then(pl.col("yes") == 1),
    )
    design = design_of(frame=convert(frame))
    part = design.subset(has_answer)
    for gapped, whole in [
        (design.proportions("label", nan_policy="omit"), part.proportions("group")),
        (design.mean("y", by="code", nan_policy="omit"), part.mean("y", by="stratum")),
        (design.mean("flag", nan_policy="omit"), part.mean("flag")),
        (design.subset("flag").mean("y"), part.subset("yes").mean("y")),
        (design.regression("y", "label", nan_policy="omit"), part.regression("y", "group")),
        (design.quantile("income", 0.5, nan_policy="omit"), part.quantile("income", 0.5)),
    ]:
        np.testing.assert_allclose(gapped.confidence_interval(), whole.confidence_interval())


@pytest.mark.parametrize("kind", ["stages", "sdr"])
def test_quantiles_and_regressions_by_domain_are_those_of_subsets(kind):
    design = design_of(kind, "linear")
    men = design.subset(FRAME["sex"] == "m")
    pairs = [
        (design.quantile("y", [0.5, 0.7], by="sex")["y q70: m"], men.quantile("y", 0.7)),
        (design.regression("y", "x", by="sex")["x: m"], men.regression("y", "x")["x"]),
    ]
    for entry, alone in pairs:
        np.testing.assert_allclose(entry.confidence_interval(), alone.confidence_interval())
        assert entry.plain.standard_error == pytest.approx(alone.plain.standard_error)


def test_a_quantile_beyond_the_sample_has_an_open_interval():
    result = design_of().quantile("y", 0.995)
    assert result.confidence_interval()[1] == np.inf
    assert "few-beyond" in codes(result)


@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_ordered_categories_stay_in_order(library):
    order = ["c", "unused", "a", "b"]
    frame = FRAME.to_pandas().astype({"group": pd.CategoricalDtype(order, ordered=True)})
    frames = {
        "pandas": frame,
        "polars": FRAME.cast({"group": pl.Enum(order)}),
        "arrow": pa.Table.from_pandas(frame),
    }
    design = design_of(frame=frames[library])
    result = design.mean("y", by="group")
    assert result.names == design.proportions("group").names == ("c", "a", "b")
    assert result["c"].value == design_of().mean("y", by="group")["c"].value
    assert design.regression("y", "group").names == ("intercept", "group=a", "group=b")


def test_replicates_test_the_totals_and_withhold_one_clusters_error():
    doubted = design_of("sdr").calibrate({"x": 1.4 * 28166}, size=4847, method="raking")
    assert "doubtful-total" in codes(doubted)
    for kind in ("jk1", "fay"):
        assert "one-cluster" in codes(design_of(kind).subset(FRAME["psu"] == 1).mean("y"))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ("sdr", {}, "times the variance"),
        ("sdr", {"replicate_method": "brr"}, "times the variance"),
        ("jk1", {"replicate_method": "bootstrap"}, "times the variance"),
        ("bootstrap", {"replicate_method": "jkn"}, "replicate_scale"),
        ("jk1", {"replicate_weights": ["yes", *replicates("jk1")]}, "includes 'yes'"),
        ("jk1", {"strata": "stratum"}, "already describe the design"),
        ("jk1", {"weights": 1}, "If they are factors"),
        ("jk1", {"replicate_scale": [1, 2]}, "each of the 12"),
    ],
)
def test_replicates_that_do_not_fit_their_description_are_refused(columns, options, message):
    with pytest.raises(cvmc.InputError, match=message):
        Design(FRAME, **{"weights": "w", "replicate_weights": replicates(columns)} | options)


def test_long_whole_number_replicates_are_summed_in_tiles_and_checked(rng):
    n = 70_000
    frame = {f"r{j}": rng.choice([3, 10, 10, 17], n) for j in range(8)}
    frame |= {"y": rng.normal(size=n), "odd": np.arange(n) % 2}
    options = {"weights": 10, "replicate_weights": list(frame)[:8], "replicate_method": "sdr"}
    design, odd = Design(frame, **options), frame["y"][1::2]
    shifts = [np.average(odd, weights=frame[f"r{j}"][1::2]) - odd.mean() for j in range(8)]
    for result in (design.mean("y", by="odd")["1"], design.subset("odd").mean("y")):
        assert result.standard_error == pytest.approx(np.linalg.norm(shifts) * (4 / 8) ** 0.5)
    frame["r3"] = np.where(np.arange(n) == n - 2, np.nan, frame["r3"])
    with pytest.raises(cvmc.InputError, match=r"'r3' is NaN or missing at row 69,?998"):
        Design(frame, **options).subset("odd").mean("y")


def test_a_wrong_fay_coefficient_is_doubted():
    options = {"replicate_method": "fay", "fay_coefficient": 0.5}
    design = Design(FRAME, weights="w", replicate_weights=replicates("fay"), **options)
    assert "doubtful-replicates" in codes(design.mean("y"))


def test_subsets_that_cannot_be_meant_are_refused():
    frame = FRAME.to_pandas()
    design = design_of(frame=frame)
    for mask, message in [
        (frame["x"] < 0, "no row"),
        (frame["psu"], "true or false"),
        ([True, False], "122 rows"),
        ((frame["x"] > 4)[::-1], "index"),
    ]:
        with pytest.raises(cvmc.InputError, match=message):
            design.subset(mask)
    with pytest.raises(cvmc.InputError, match="Calibrate the design first"):
        design.subset("yes").calibrate(TOTALS)
