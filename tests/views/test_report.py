"""The report of every kind of result."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import polars as pl
import pytest

import cvmc
from cvmc.cli import main
from cvmc.core.text import printable
from tests.views import results
from tests.views.pages import Page
from tests.views.results import EXAMPLES, NAMES, RESULTS


@pytest.fixture
def page_of(tmp_path):
    return lambda result, **options: Page(cvmc.report(result, tmp_path / "r.html", **options))


@pytest.mark.filterwarnings("error::UserWarning", "ignore::cvmc.EstimateWarning")
@pytest.mark.parametrize("kind", RESULTS)
def test_every_result_has_a_self_contained_report(rng, page_of, kind):
    result = RESULTS[kind](rng)
    page = page_of(result)
    assert page.plots
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert not {"script", "iframe", "object"} & set(page.tags)
    assert page.after("cvmc") == [cvmc.__version__]
    for finding in getattr(result, "findings", ()):
        assert printable(finding.message) in page.pieces


def test_a_colleague_can_check_the_result(page_of):
    mean = cvmc.Mean(0.5, reason="uniform draws")
    result = cvmc.simulate(results.square, mean, n=4000, pilot=300, rng=987654)
    page = page_of(result, confidence_level=0.8)
    (value,), (plain,) = page.after("Estimate"), page.after("Plain, without controls")
    assert float(value) == pytest.approx(result.value, abs=result.standard_error / 10)
    assert float(plain) == pytest.approx(result.plain.value, abs=result.plain.standard_error / 10)
    interval = page.after("Estimate", 2)[1].removeprefix("80% interval ").strip("[]").split(",")
    limits = pytest.approx(result.confidence_interval(0.8), abs=result.standard_error / 10)
    assert list(map(float, interval)) == limits
    control = result.controls[0]
    sample_mean, check = page.after("uniform draws", 2)
    assert float(sample_mean) == pytest.approx(control.sample_mean, abs=1e-4)
    assert f"passed: {abs(control.t_statistic):.1f} standard errors" in check
    assert "from a pilot of 300 rows" in page.text
    assert f"{result.coefficients[0]:.5g}" in page.pieces
    facts = [page.after(name)[0] for name in ("Rows", "Pilot draws", "Seed", "NumPy")]
    assert facts == ["4,000", "300", "987654", np.__version__]
    assert page.after("Time")[0].endswith(" s")
    assert {"The mechanism", "Residuals", "The running estimate"} <= set(page.plots)
    assert "80% interval" in page.plots["Intervals"]


def test_a_survey_report_names_its_file_design_and_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    options = "--target spend --by owner --weights weight --strata region --clusters village"
    options += f" --total income=3.6e5 --subset income>30 --report {tmp_path / 'r.html'}"
    assert main(f"survey households.csv {options}".split()) == 0
    page, weights = Page(tmp_path / "r.html"), pl.read_csv("households.csv")["weight"]
    facts = [page.after(name)[0] for name in ("File", "Target", "Domains", "Strata", "Clusters")]
    assert facts == ["households.csv", "spend", "owner", "region (3)", "village (24)"]
    assert "Mean of spend by owner" in page.pieces
    assert "income>30" in page.after("Subset")[0]
    spread = [weights.min(), weights.mean(), weights.max(), weights.std(ddof=0) / weights.mean()]
    assert list(map(float, page.after("design", 4))) == pytest.approx(spread, abs=0.005)
    assert not any(word in page.text.lower() for word in ("seed", "pilot", "draws"))


def test_a_table_had_no_seed_or_pilot(rng, page_of):
    text = page_of(cvmc.estimate(*results.square(rng, 500), 0.5)).text.lower()
    assert not any(word in text for word in ("seed", "pilot", "not recorded"))


def test_a_doubtful_mean_and_an_untested_one_are_told_apart(rng, page_of):
    y, u = results.square(rng, 5000)
    mean = u.mean() + 5.5 * u.std() / 5000**0.5
    groups = np.arange(5000) // 2
    doubted = page_of(cvmc.estimate(y, u, mean, groups=groups))
    assert "DOUBTFUL" in doubted.text
    assert "This result is in doubt" in doubted.text
    assert doubted.after("Independent groups") == ["2,500"]
    unchecked = page_of(cvmc.estimate(y, u, mean, check_means=False))
    assert "not tested" in unchecked.pieces
    assert "in doubt" not in unchecked.text


@pytest.mark.filterwarnings("error::UserWarning", "ignore::cvmc.EstimateWarning")
def test_names_stay_text(rng, page_of):
    page = page_of(results.named(rng))
    assert "script" not in page.tags
    for name in map(printable, NAMES):
        assert name in page.pieces
        assert f"since {name}" in page.pieces
        assert name in page.plots["Intervals"]
        assert name in page.plots["Moves"]


def test_neither_the_users_settings_nor_threads_change_the_file(rng, tmp_path):
    result, paths = results.survey(), [tmp_path / f"{j}.html" for j in range(4)]
    cvmc.report(result, paths[0])
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        before = dict(matplotlib.rcParams)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(cvmc.report, [result] * 3, paths[1:]))
        assert dict(matplotlib.rcParams) == before
    assert len({path.read_bytes() for path in paths}) == 1


def test_a_failed_report_leaves_the_old_file_and_nothing_else(rng, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    result, path = results.survey(), tmp_path / "report.html"
    old = cvmc.report(cvmc.estimate(rng.random(50)), path).read_text()
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cvmc.report(result, path)
    with pytest.raises(FileNotFoundError, match="absent"):
        cvmc.report(result, tmp_path / "absent" / "report.html")
    with pytest.raises(cvmc.InputError, match=r"\.estimate\(\)"):
        cvmc.report(cvmc.Accumulator(), path)
    with pytest.raises(cvmc.InputError, match="Give a file name"):
        cvmc.report(path, result)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, old)]


@pytest.mark.parametrize("module", ["matplotlib", "jinja2"])
def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[plot\]"):
        cvmc.report(results.survey(), tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "estimate softplus.csv --target softplus --control z=0.5",
        "mcmc cmdstan --var-names mu --order 1",
        "survey households.csv --target spend --weights weight --total income=3.6e5",
        "price --spot 100 --strike 100 --rate 0.05 --volatility 0.2 --maturity 1 --fixings 4",
    ],
    ids=lambda command: command.split()[0],
)
def test_every_command_writes_a_report(tmp_path, monkeypatch, command):
    monkeypatch.chdir(EXAMPLES)
    path = tmp_path / "report.html"
    assert main([*command.split(), "--report", str(path), "--confidence-level", "0.9"]) == 0
    if ".csv" in command:
        assert Page(path).after("File") == [command.split()[1]]
    title = "Credible intervals" if command.startswith("mcmc") else "Intervals"
    assert any(re.search("90% (credible )?interval", word) for word in Page(path).plots[title])
