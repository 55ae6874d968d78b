"""The plots of quantiles, shortfalls and discrete values."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import cvmc
from cvmc import plot
from cvmc.statistics import Quantile, Regression, Shortfall


def axes():
    return Figure().subplots()


@pytest.mark.parametrize("statistic", [Quantile(0.95), Shortfall(0.05, lower=True)])
def test_the_tail_shows_the_draws_and_the_quantile(statistic, rng):
    x = rng.lognormal(size=2000)
    ax = plot.tail(cvmc.estimate(x, statistic=statistic), axes())
    points, chances = ax.lines[0].get_data()
    is_beyond = x > points[:, None] if statistic.q > 0.5 else x <= points[:, None]
    assert_allclose(chances[:-1], is_beyond.mean(axis=1)[:-1])
    assert np.mean(x <= ax.lines[1].get_xdata()[0]) == pytest.approx(statistic.q, abs=1 / 2000)


def test_a_mean_has_no_tail(rng):
    with pytest.raises(cvmc.InputError, match="no tail"):
        plot.tail(cvmc.estimate(rng.random(50)), axes())


@pytest.mark.parametrize(
    "options",
    [
        {"statistic": Quantile([0.5, 0.9999])},
        {"statistic": Shortfall(0.9), "by": np.arange(600) % 2, "means_within": True},
        {"statistic": Regression("u")},
        {"by": np.arange(600) % 2, "means_within": True},
    ],
)
def test_reports_are_written(options, rng, tmp_path):
    u = rng.random(600)
    result = cvmc.estimate({"y": rng.poisson(3 * u), "u": u}, u, 0.5, **options)
    cvmc.report(result, tmp_path / "report.html")
    assert ("The tail" in (tmp_path / "report.html").read_text()) == bool(result.draft.tails)


def test_discrete_values_do_not_hide_each_other(rng):
    guess = rng.random(400) < 0.5
    result = cvmc.estimate(guess ^ (rng.random(400) < 0.1), guess, 0.5)
    dots = plot.mechanism(result, axes()).collections[0].get_offsets()
    assert len(np.unique(dots, axis=0)) == 400
    assert_allclose(dots[:, 0].round(), guess)
