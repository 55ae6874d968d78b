"""The worked examples, against their published values."""

import json
import sys

import numpy as np
import pytest
from matplotlib.image import imread
from scipy import stats

from cvmc.cli import main
from tests.assertions import FALSE_ALARM
from tests.views.pages import Page

FAR = stats.t.isf(FALSE_ALARM / 20, 30)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record_of(capsys, rng, *arguments):
    assert main(["demo", *arguments, "--json", "--seed", str(rng.integers(1000))]) == 0
    record = json.loads(capsys.readouterr().out)
    return record, {
        key: np.array([e[key] for e in record["estimates"]], object)
        for key in record["estimates"][0]
    }


def test_softplus(capsys, rng, tmp_path):
    record, table = record_of(capsys, rng, "softplus", "--report", "r.html")
    assert record["truth"] == pytest.approx(1.197046487946, abs=1e-12)
    assert record["exact_coefficients"] == pytest.approx([0.587596, 0.086074], abs=1e-6)
    assert table["coefficients"][3] == pytest.approx([0.622459, 0.117502], abs=1e-6)
    assert table["exact_variance"][0] == pytest.approx(0.8539082174, abs=1e-10)
    gains = [1, 11.08, 418.8, 57.80]
    assert list(table["exact_variance_reduction_factor"]) == pytest.approx(gains, rel=3e-4)
    assert (abs(table["value"] - record["truth"]) < FAR * table["standard_error"]).all()
    # The logarithm of the root mean square of 200 normal errors has this standard deviation.
    noise = (2 * 200) ** -0.5
    for curve, gain in zip(record["error_curves"], gains):
        lengths = np.log(curve["n"])
        assert abs(curve["slope"] + 0.5) < FAR * noise / (lengths.std() * len(lengths) ** 0.5)
        assert (
            abs(np.log(curve["below_plain"] / gain**0.5)) < FAR * noise * (2 / len(lengths)) ** 0.5
        )
    mechanism, errors = Page(tmp_path / "r.html").plots.values()
    assert "fitted line" in mechanism
    assert {"√11", "√419"} <= set(errors)
    assert [path.name for path in tmp_path.iterdir()] == ["r.html"]


def test_uniform_square(capsys, rng, tmp_path):
    record, table = record_of(capsys, rng, "uniform-square", "--report", "r.html")
    variances = np.array([16, 1, 61, 31, 1]) / 180
    assert list(table["exact_variance"]) == pytest.approx(variances)
    # A sample variance's relative error is √((kurtosis − 1)/n), and these kurtoses are under 3.
    gains = pytest.approx(variances[0] / variances, rel=FAR * 2 * (2 / record["n"]) ** 0.5)
    assert list(table["variance_reduction_factor"]) == gains
    truths = 1 / 3 + np.array([0, 0, 0, 0, 0.1])
    assert (abs(table["value"] - truths) < FAR * table["standard_error"]).all()
    four = record["symmetric_points"]
    assert [four["plain_value"], four["value"]] == pytest.approx([0.35, 0.35])
    assert record["wrong_mean"]["shift"] == pytest.approx(0.1)
    assert "declared to have mean 0.6" in record["wrong_mean"]["refusal"]
    assert len(Page(tmp_path / "r.html").plots) == 2


def test_the_panels_are_drawn_by_default(capsys):
    assert main(["demo", "uniform-square"]) == 0
    assert "cvmc-uniform-square.png" in capsys.readouterr().out
    assert imread("cvmc-uniform-square.png").std() > 0


def test_without_matplotlib_the_numbers_are_still_printed(capsys, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["demo", "uniform-square"]) == 0
    printed = capsys.readouterr()
    assert "16x" in printed.out
    assert "[plot]" in printed.err
    assert main(["demo", "uniform-square", "--figure", "panels.png"]) == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("hardplus", "uniform-square"),
        ("softplus --seed -1", "non-negative"),
        ("softplus --figure panels.csv", ".png"),
        ("softplus --figure absent/panels.png", "cannot be written"),
    ],
)
def test_bad_input_is_refused_before_the_run(capsys, arguments, message):
    assert main(["demo", *arguments.split()]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out
