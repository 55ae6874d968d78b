"""`cvmc survey` against R's figures, and what it writes."""

import json

import numpy as np
import polars as pl
import pytest

from cvmc.cli import main
from tests.survey.test_reference import CASES, DATA

DESIGN = "--weights pw --strata stratum --clusters psu --clusters ssu"
DESIGN += " --population-sizes N1 --population-sizes N2"
TOTALS = "--size 7493 --count grp:B=2325 --count grp:C=1405"
TOTALS += " --total x1=213187.515 --total x2=75064.885"


def estimates(capsys, options, file=DATA / "twostage.csv"):
    assert main(["survey", str(file), *options.split(), "--json"]) == 0
    return pl.DataFrame(json.loads(capsys.readouterr().out)["estimates"])


def test_logit_calibration_by_domain(capsys):
    options = "--method logit --weight-ratio-bounds 0.8 1.4 --target y --statistic total --by dom"
    found, expected = estimates(capsys, f"{DESIGN} {TOTALS} {options}"), CASES[5]["results"][1]
    expected = pl.DataFrame(expected["by"])
    assert found["name"].to_list() == expected["level"].to_list()
    np.testing.assert_allclose(found["value"], expected["estimate"], rtol=1e-8)
    np.testing.assert_allclose(found["standard_error"], expected["se"], rtol=1e-8)


def test_ratios_proportions_and_numbered_domains(capsys):
    frame = pl.read_csv(DATA / "twostage.csv")
    ratios = estimates(capsys, "--weights pw --target x? --over y")
    assert ratios["name"].to_list() == ["x1/y", "x2/y"]
    assert ratios["value"][1] == pytest.approx(
        frame["pw"].dot(frame["x2"]) / frame["pw"].dot(frame["y"])
    )
    shares = estimates(capsys, f"{DESIGN} {TOTALS} --target grp --statistic proportions")
    np.testing.assert_allclose(shares["value"], np.array([3763, 2325, 1405]) / 7493)
    domains = estimates(capsys, "--weights pw --target y --by N1")
    assert domains["name"].to_list() == ["3", "12", "25", "40", "60"]


def test_exported_weights_are_in_row_order_and_text_stays_text(capsys, tmp_path):
    frame = pl.read_csv(DATA / "twostage.csv")
    names = ["=1+1", "@x", "-5", "+cmd", "a,b"] + ["plain"] * (len(frame) - 5)
    frame.with_columns(pl.Series("=id", names)).write_csv(tmp_path / "in.csv")
    export = f"--export-weights {tmp_path / 'out.csv'} --keep =id"
    estimates(capsys, f"{DESIGN} {TOTALS} --target y {export}", tmp_path / "in.csv")
    written = pl.read_csv(tmp_path / "out.csv")
    assert written.columns == ["row", "'=id", "design_weight", "calibrated_weight"]
    assert written["'=id"][:5].to_list() == ["'=1+1", "'@x", "-5", "'+cmd", "a,b"]
    np.testing.assert_allclose(written["calibrated_weight"][:5], CASES[1]["weights_head"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--size 7493 --export-weights in.csv", "would replace"),
        ("--size 7493 --export-weights link.csv", "would replace"),
        ("--size 7493 --export-weights out.html --report out.html", "would replace"),
        ("--size 7493 --export-weights nowhere/out.csv", "nowhere"),
        ("--total x1=28.4 --export-weights out.csv", "looks like a mean"),
        ("--total x1=213,187", "thousands separator"),
        ("--total 213187", "COLUMN=TOTAL"),
        ("--total x1=2e5 --total x1=3e5", "more than one"),
        ("--count grp=5", "COLUMN:CATEGORY=COUNT"),
        ("--method raking", "nothing to calibrate"),
        ("--over x1 --statistic total", "Give one"),
        ("--strata psu --clusters psu", "only one cluster in stratum 13"),
    ],
)
def test_bad_requests_exit_2_and_write_nothing(capsys, tmp_path, monkeypatch, options, message):
    original = (DATA / "twostage.csv").read_bytes()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_bytes(original)
    (tmp_path / "link.csv").symlink_to("in.csv")
    assert main(f"survey in.csv --weights pw --target y {options}".split()) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "in.csv").read_bytes() == original
    assert len(list(tmp_path.iterdir())) == 2


def test_codes_stored_as_floats_sort_and_match_as_numbers(capsys, tmp_path):
    file = tmp_path / "coded.parquet"
    pl.DataFrame({"w": 5, "y": range(40), "code": [2.0, 10.0] * 20}).write_parquet(file)
    options = "--weights w --target w --statistic total --by code"
    found = estimates(capsys, f"{options} --count code:2=90 --count code:10.0=120", file)
    np.testing.assert_allclose(found["value"], [450, 600])


def test_both_encodings_of_an_accent_are_one_label(capsys, tmp_path):
    file, towns = tmp_path / "towns.csv", ["L\u00e9on", "Le\u0301on", "Oslo", "Oslo"]
    pl.DataFrame({"w": 5, "y": range(40), "town": towns * 10}).write_csv(file)
    counts = f"--count town:{towns[1]}=90 --count town:Oslo=120"
    found = estimates(capsys, f"--weights w --target y --by town {counts}", file)
    assert found["name"].to_list() == [towns[0], "Oslo"]


def test_a_second_spelling_does_not_replace_a_total(capsys):
    options = "--weights pw --target y --total x1=213187 --total X1=220000"
    assert main(["survey", str(DATA / "twostage.csv"), *options.split()]) == 2
    assert "spelled in two ways" in capsys.readouterr().err


def test_rows_that_did_not_answer_a_condition_are_counted(capsys, tmp_path):
    file = tmp_path / "people.csv"
    file.write_text("age,income,y\n30,50,1\n41,,7\n9,,4\n52,70,3\n38,20,9\n27,,2\n66,90,8\n")
    options = "--weights 10 --target y --subset income>30 --subset age>=18"
    assert main(["survey", str(file), *options.split()]) == 0
    assert "out of the subset: 2 for 'income'" in " ".join(capsys.readouterr().out.split())
    file.write_text("age,income,y\n")
    assert main(["survey", str(file), *options.split()]) == 2
    assert "no rows below it" in capsys.readouterr().err
