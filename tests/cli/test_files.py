"""What the commands may replace, and what they say of the files that they read."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import cvmc
from cvmc.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
ESTIMATE = "estimate draws.txt --target spend"
PRICE = "price --spot 100 --strike 100 --rate 0.05 --volatility 0.2 --maturity 1 --fixings 4"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses /dev/stdout and /proc")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    for name in ("draws.txt", "other.txt", "other.png"):
        shutil.copy(EXAMPLES / "households.csv", name)
    Path("link.html").symlink_to("draws.txt")


@pytest.mark.parametrize(
    "line",
    [
        *(f"{ESTIMATE} --report {name}" for name in ("draws.txt", "other.txt", "link.html")),
        "survey draws.txt --target spend --weights weight --size 7400 --export-weights other.txt",
        "mcmc absent.csv --report other.txt",
        f"{PRICE} --report other.txt",
        f"{PRICE} --report run --checkpoint run",
        "demo softplus --figure other.png",
    ],
)
def test_no_output_replaces_other_data(line, command):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "would replace" in command(*line.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_report_replaces_only_a_report(rng):
    result = cvmc.estimate(rng.random(50))
    assert cvmc.report(result, cvmc.report(result, "a.html")).is_file()
    with pytest.raises(cvmc.InputError, match="not a cvmc report"):
        cvmc.report(result, "draws.txt")


def test_exported_weights_replace_their_like_unless_it_is_standard_input(command, monkeypatch):
    options = ["--weights", 1, "--size", 7400, "--export-weights", "w.csv", "--target"]
    for _ in range(2):
        assert isinstance(command("survey", "draws.txt", *options, "spend"), dict)
    with Path("w.csv").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert "would replace standard input" in command("survey", "-", *options, "design_weight")


@on_linux
def test_a_report_to_standard_output_is_added_to_a_log():
    Path("log").write_text("earlier\n")
    with Path("log").open("a") as log:
        line = [sys.executable, "-m", "cvmc", *ESTIMATE.split(), "--report", "/dev/stdout"]
        subprocess.run(line, stdout=log, check=True)
    text = Path("log").read_text()
    assert text.index("earlier") < text.index("std. error") < text.index("<!DOCTYPE")


@on_linux
def test_a_killed_write_leaves_nothing():
    before = set(Path().iterdir())
    script = "import os, cvmc.files\nwith cvmc.files.replacing('a'): os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert set(Path().iterdir()) == before


@pytest.mark.parametrize("line", ["estimate", "survey --weights 1"])
def test_empty_rows_are_counted_and_wildcards_expanded(line, command, rng):
    for name in "ab":
        Path(f"{name}.csv").write_text("y,x\n,\n" + "".join(f"{y},1\n" for y in rng.random(50)))
    printed = command(*line.split(), "?.csv", "--target", "y")
    assert printed["n"] == 100
    assert any("2 empty rows" in finding["message"] for finding in printed["findings"])


def test_a_survey_takes_numbers_for_its_weights_and_sizes(command):
    options = ["--target", "spend", "--weights", 1, "--population-sizes", 6194]
    (found,), y = command("survey", "draws.txt", *options)["estimates"], pl.read_csv("draws.txt")
    error = y["spend"].std() * np.sqrt(1 / len(y) - 1 / 6194)
    assert (found["value"], found["standard_error"]) == pytest.approx((y["spend"].mean(), error))


def test_na_is_missing_unless_declared_a_name(command):
    pl.DataFrame({"y": range(40), "land": ["NA", "SOM"] * 20}).write_csv("a.csv")
    line = ["survey", "a.csv", "--weights", 1, "--target", "y", "--by", "land"]
    assert "column 'land': 20 of the respondents have no answer" in command(*line)
    assert [x["value"] for x in command(*line, "--not-missing", "NA")["estimates"]] == [19, 20]


def test_log_weights_may_be_far_below_zero(command, rng):
    y, logs = rng.normal(size=(2, 500))
    logs[7] = -np.inf
    pl.DataFrame({"y": y, "logs": logs - 5000}).write_csv("a.csv")
    (found,) = command("estimate", "a.csv", "--target", "y", "--log-weights", "logs")["estimates"]
    assert found["plain_value"] == pytest.approx(np.average(y, weights=np.exp(logs)))


def test_stans_diagnostic_files_are_said_to_be_unconstrained(capsys):
    files = str(EXAMPLES / "cmdstan" / "schools_diagnostic_*.csv")
    assert main(["estimate", files, "--target", "tau", "--control", "g_*=0"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "tau (unconstrained) 0.7" in printed
    assert "cvmc mcmc" in printed
