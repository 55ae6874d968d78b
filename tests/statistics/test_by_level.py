"""`by=`: one entry a level."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import cvmc
from cvmc.statistics import Quantile
from tests.assertions import assert_near, codes

MEANS = {"north": 0.0, "south": 1.0}


@pytest.fixture
def frame(rng):
    region = rng.choice(["south", "north"], 2000)
    x = rng.standard_normal(2000) + (region == "south")
    return pd.DataFrame({"y": x + 0.1 * rng.standard_normal(2000), "x": x, "region": region})


@pytest.mark.parametrize("statistic", [None, Quantile(0.9)])
def test_each_level_is_the_estimate_from_its_own_rows(frame, statistic):
    result = cvmc.estimate(frame.y, frame.x, MEANS, by=frame.region, statistic=statistic)
    assert result.names == ("north", "south")
    for level, rows in frame.groupby("region"):
        alone = cvmc.estimate(rows.y, rows.x, MEANS[level], statistic=statistic)
        for ours, theirs in (result[level], alone), (result[level].plain, alone.plain):
            assert_allclose(ours.value, theirs.value)
            assert_allclose(ours.confidence_interval(0.9), theirs.confidence_interval(0.9))


def test_an_overall_mean_is_not_taken_to_hold_within_levels(frame):
    result = cvmc.estimate(frame.y, frame.x, 0.5, by=frame.region)
    assert_near(result, [0, 1], most_error=1.5 * frame.groupby("region").y.sem().max())
    assert "overall-means" in codes(result)
    with pytest.raises(cvmc.ControlMeanError, match="level 'north'"):
        cvmc.estimate(frame.y, frame.x, 0.5, by=frame.region, means_within=True)


def test_means_that_hold_within_levels_give_the_whole_gain(frame):
    centred = frame.x - frame.region.map(MEANS)
    result = cvmc.estimate(frame.y, centred, 0, by=pl.Series(list(frame.region)), means_within=True)
    assert_near(result, [0, 1])
    assert (result.variance_reduction_factor > 50).all()


def test_target_level_and_group_are_separate_columns(frame):
    result = cvmc.estimate(frame[["y", "x"]], by=frame.region, statistic=Quantile([0.1, 0.9]))
    entries = result.to_dict()["estimates"]
    assert [(e["target"], e["level"], e["group"]) for e in entries] == [
        (target, level, group) for target in "yx" for level in (0.1, 0.9) for group in MEANS
    ]
    assert_allclose(result["x q90[south]"].value, frame.x[frame.region == "south"].quantile(0.9))


def test_a_difference_of_levels_uses_the_groups_that_they_share(rng):
    before = rng.standard_normal(2000)
    after = before + 0.01 * rng.standard_normal(2000)
    values, by = np.r_[before, after], np.repeat([1, 2], 2000)
    paired = cvmc.estimate(values, by=by, groups=np.tile(np.arange(2000), 2))
    assert paired.n_groups == 2000
    # The jackknife measures an error to 9%.
    assert_allclose(paired.apply(np.diff).standard_error, 0.01 / 2000**0.5, rtol=0.35)
    apart = cvmc.estimate(values, by=by)
    assert_allclose(apart.apply(np.diff).standard_error, np.hypot(*apart.standard_error))


@pytest.mark.parametrize("gap", [None, np.nan, pd.NA, "", "NA"])
def test_a_missing_label_is_refused(frame, gap):
    by = list(frame.region)
    by[7] = gap
    with pytest.raises(cvmc.InputError, match="no label at row 7"):
        cvmc.estimate(frame.y, by=by)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda f: {"by": "region"}, "one label for each row"),
        (lambda f: {"by": f.region[::-1]}, "different order"),
        (lambda f: {"by": f.region.where(f.index != 3, "west")}, "level 'west'.*one row"),
        (lambda f: {"by": f.region, "controls": f.x, "means": {"north": 0}}, "'south'"),
        (lambda f: {"means_within": True}, "Give by"),
    ],
)
def test_bad_levels_are_refused(frame, options, cause):
    with pytest.raises(cvmc.InputError, match=cause):
        cvmc.estimate(frame.y, **options(frame))


def test_a_continuous_column_is_refused_at_once(rng):
    with pytest.raises(cvmc.InputError, match="limit of 5,000"):
        cvmc.estimate(rng.random(10_000), by=rng.random(10_000))


def test_dates_are_levels_that_json_can_hold(frame):
    days = pd.to_datetime(frame.region.map({"north": "2020-01-01", "south": "2021-01-01"}))
    record = json.loads(json.dumps(cvmc.estimate(frame.y, by=days).to_dict()))
    assert record["estimates"][1]["group"].startswith("2021-01-01")


def test_each_level_may_have_its_own_distribution(frame):
    laws = {level: stats.norm(mean) for level, mean in MEANS.items()}
    result = cvmc.estimate(
        frame.y, frame.x, distribution=laws, by=frame.region, statistic=Quantile(0.9)
    )
    assert_near(result, stats.norm([0, 1], 1.01**0.5).ppf(0.9))
    assert (result.variance_reduction_factor > 3).all()


def test_levels_may_get_different_numbers_of_controls_from_one_distribution(rng):
    z, by = rng.standard_normal(3200), np.repeat(["few", "many"], [200, 3000])
    options = {"distribution": stats.norm(), "statistic": Quantile(0.95)}
    result = cvmc.estimate(np.exp(z), z, by=by, means_within=True, **options)
    alone = [cvmc.estimate(np.exp(own), own, **options) for own in (z[:200], z[200:])]
    assert len(alone[0].controls) < len(alone[1].controls) == len(result.controls)
    assert_allclose(result.value, [own.value for own in alone])


def test_the_tail_plot_names_the_level(frame):
    result = cvmc.estimate(frame.y, by=frame.region, statistic=Quantile(0.9))
    assert cvmc.plot.tail(result, target="south").get_xlabel() == "y, south"
