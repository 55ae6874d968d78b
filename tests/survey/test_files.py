"""`cvmc survey` on public-use files: replicates, gaps, totals from a file, and labelled formats."""

import sys

import numpy as np
import polars as pl
import pyreadstat
import pytest

from cvmc.cli import main
from cvmc.survey import Design
from tests.survey.test_command import estimates
from tests.survey.test_public_use import DATA, EXPECTED, FRAME, design_of

FILE = DATA / "public_use.csv"
STAGES = "--weights w --strata stratum --clusters psu"
KNOWN = "column,category,total\nx,,28166\nsex,f,2423\nsex,m,2424\n"
OPTIONS = {
    "subset by sex": "--target income --by sex --subset x>4 --nan-policy omit",
    "quantiles": "--target y --quantile 0.25 --quantile 0.5",
    "linear": "--target y --predictor x --factor group",
    "logistic": "--target yes --predictor x --family binomial",
}
CODED = FRAME.select(
    "w",
    "stratum",
    "psu",
    "y",
    "x",
    "income",
    "yes",
    sex=pl.col("sex").replace_strict({"m": 1.0, "f": 2.0}),
    asked=pl.col("income").fill_null(99.0),
)
LABELS = {"sex": {1: "m", 2: "f"}, "asked": {99: "Refused"}, "yes": {0: "no", 1: "yes"}}
WRITERS = {
    "dta": lambda path: pyreadstat.write_dta(CODED, path, variable_value_labels=LABELS),
    "old dta": lambda path: CODED.to_pandas().to_stata(path, version=114),
    "sav": lambda path: pyreadstat.write_sav(CODED, path, variable_value_labels=LABELS),
    "xpt": lambda path: pyreadstat.write_xport(CODED, path, file_format_version=5),
}


def assert_as_in_r(found, *key):
    for column in ("value", "standard_error"):
        np.testing.assert_allclose(found[column], EXPECTED[key][column], rtol=1e-7)


def refusal(capsys, file, options):
    assert main(["survey", str(file), *options.split()]) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("estimate", OPTIONS)
def test_replicates_recalibrated_to_totals_from_a_file(capsys, tmp_path, estimate):
    (tmp_path / "totals.csv").write_text(KNOWN)
    design = f"--weights w --replicate-weights sdr_* --replicate-method sdr --totals {tmp_path}"
    found = estimates(capsys, f"{design}/totals.csv {OPTIONS[estimate]}", FILE)
    assert_as_in_r(found, "sdr", "linear", estimate)


def test_the_library_reads_totals_from_a_file(tmp_path):
    (tmp_path / "totals.csv").write_text(KNOWN)
    calibrated = Design(FRAME, weights="w").calibrate(tmp_path / "totals.csv")
    np.testing.assert_allclose(calibrated.weights, design_of("stages", "linear").weights)


def test_a_total_may_be_the_sum_of_the_counts_above_it(tmp_path):
    rows = "column,category,total\ngroup,a,1500\ngroup,b,1700\ngroup,c,1647\none,,4847\n"
    (tmp_path / "totals.csv").write_text(rows)
    design = Design(FRAME.with_columns(one=1), weights="w").calibrate(tmp_path / "totals.csv")
    assert design.weights.sum() == pytest.approx(4847)


@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_rs_figures(capsys, tmp_path, kind):
    WRITERS[kind](file := str(tmp_path / "data"))
    options = f"{STAGES} --statistic total --nan-policy omit --total x=28166"
    options += " --count sex:2=2423 --count sex:1=2424"
    for target in ("income", "asked --missing asked=99"):
        found = estimates(capsys, f"{options} --target {target}", file)
        assert_as_in_r(found, "stages", "linear", "total of answers")
    assert "--nan-policy omit" in refusal(capsys, file, f"{STAGES} --target income")


@pytest.mark.parametrize("kind", ["dta", "sav"])
def test_value_labels_name_domains_and_are_not_taken_for_quantities(capsys, tmp_path, kind):
    WRITERS[kind](file := str(tmp_path / "data"))
    found = estimates(capsys, f"{STAGES} --target yes --by sex", file)
    assert found["name"].to_list() == ["m", "f"]
    men = estimates(capsys, f"{STAGES} --target yes --subset sex=m", file)
    assert men["value"][0] == pytest.approx(design_of().mean("yes", by="sex")["m"].value)
    assert "'99 = Refused'" in refusal(capsys, file, f"{STAGES} --target asked")
    kept = estimates(capsys, f"{STAGES} --target asked --not-missing asked", file)
    assert kept["value"][0] == pytest.approx(np.average(CODED["asked"], weights=CODED["w"]))


def test_declared_missing_values_are_gaps(capsys, tmp_path):
    pyreadstat.write_sav(CODED, sav := tmp_path / "a.sav", missing_ranges={"asked": [99]})
    tagged = CODED.to_pandas().astype({"asked": object}).replace({"asked": {99.0: "r"}})
    pyreadstat.write_dta(tagged, dta := tmp_path / "a.dta", missing_user_values={"asked": ["r"]})
    for file in (sav, dta):
        options = f"{STAGES} --target asked --statistic total"
        assert "--nan-policy omit" in refusal(capsys, file, options)
        found = estimates(capsys, f"{options} --nan-policy omit", file)
        assert_as_in_r(found, "stages", "none", "total of answers")


def test_a_damaged_file_and_a_missing_reader_are_named(capsys, tmp_path, monkeypatch):
    WRITERS["dta"](file := tmp_path / "data.dta")
    file.write_bytes(file.read_bytes()[:9000])
    assert "cut off" in refusal(capsys, file, f"{STAGES} --target y")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    assert "[survey]" in refusal(capsys, file, f"{STAGES} --target y")


def test_ordered_categories_in_parquet_stay_in_order(capsys, tmp_path):
    FRAME.cast({"group": pl.Enum(["c", "a", "b"])}).write_parquet(file := tmp_path / "a.parquet")
    found = estimates(capsys, f"{STAGES} --target group --statistic proportions", file)
    assert found["name"].to_list() == ["c", "a", "b"]


def test_labels_of_one_column_are_alternatives(capsys):
    options = f"{STAGES} --target y --subset group=a --subset group=c --subset stratum!=2"
    rows = FRAME.filter(pl.col("group") != "b", pl.col("stratum") != 2).height
    assert estimates(capsys, options, FILE)["rows"].to_list() == [rows]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--subset group=z", "no row has 'z'"),
        ("--subset x>old", "Give one condition"),
        ("--missing z=9", "lacks"),
        ("--quantile 0.5 --predictor x", "Give one"),
        ("--family binomial", "--predictor"),
        ("--replicate-weights sdr_*", "times the variance"),
        ("--totals totals.csv --total x=1", "more than one total"),
        ("--totals totals.csv --export-weights totals.csv", "would replace"),
    ],
)
def test_bad_requests_name_their_cause(capsys, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "totals.csv").write_text(KNOWN)
    assert message in refusal(capsys, FILE, f"--weights w --target y {options}")
