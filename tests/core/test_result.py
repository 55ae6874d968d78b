"""What an `Estimate` derives, converts to and prints."""

import json
import subprocess
import sys
from dataclasses import FrozenInstanceError

import numpy as np
import pytest

import cvmc
from tests import problems
from tests.assertions import assert_mean, assert_near


@pytest.mark.parametrize("error", ["jackknife", "textbook"])
def test_a_linear_function_equals_estimating_that_combination(rng, error):
    y, x, means = problems.linear(rng, 3_000)
    difference = cvmc.estimate(y, x, means, error=error).apply(lambda m: m[0] - 2 * m[1])
    direct = cvmc.estimate(y @ [1, -2], x, means, error=error)
    for name in ("value", "standard_error", "variance_reduction_factor", "coefficients"):
        assert getattr(difference, name) == pytest.approx(getattr(direct, name), rel=1e-6)
    assert difference.plain.value == pytest.approx(direct.plain.value)


def test_a_standard_deviation(rng):
    y, u, _ = problems.uniform_square(rng, 5_000)
    moments = cvmc.estimate(np.c_[y, y**2], u, 0.5)
    assert_near(moments.apply(lambda m: np.sqrt(m[1] - m[0] ** 2)), (4 / 45) ** 0.5)
    np.testing.assert_allclose(moments.covariance.diagonal(), moments.standard_error**2)
    with pytest.raises(cvmc.InputError, match="finite"):
        moments.apply(lambda m: np.log(-m[0]))


@pytest.mark.parametrize("options", [{}, {"coefficients": 1}, {"error": "textbook"}], ids=str)
def test_the_level_sets_the_width(rng, options):
    result = cvmc.estimate(*problems.uniform_square(rng, 500), **options)
    widths = [np.diff(result.confidence_interval(level))[0] for level in (0.5, 0.95, 0.999)]
    assert widths[0] < 2 * result.standard_error < widths[1] < widths[2]
    with pytest.raises(cvmc.InputError, match="fraction"):
        result.confidence_interval(95)


def test_draws_needed_reach_the_tolerance(rng):
    def reached():
        n = cvmc.estimate(*problems.uniform_square(rng, 5_000)).draws_needed(atol=5e-4)
        return 1.96 * (180 * n) ** -0.5

    assert_mean([reached() for _ in range(30)], 5e-4)


def test_conversions_are_strict_and_agree(rng):
    u = rng.random(100)
    result = cvmc.estimate({"y": u**2, "flat": 0 * u}, u, 0.5)
    record = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert [row["standard_error"] for row in record["estimates"]] == [
        result.standard_error[0],
        None,
    ]
    assert record["n"] == 100
    assert result.to_pandas()["value"].tolist() == result.to_polars()["value"].to_list()
    with pytest.raises(FrozenInstanceError):
        result.n = 1


def test_names_stay_text(rng):
    result = cvmc.estimate({"<b>\x1b[31m": rng.random(100)})
    assert "\x1b" not in str(result)
    assert "<b>" not in result._repr_html_()


def test_import_loads_no_heavy_library():
    code = "import sys, cvmc; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"scipy", "polars", "pandas", "narwhals", "matplotlib", "jax", "torch"} & {*loaded}


def test_names_become_text_and_odd_tolerances_are_refused(rng):
    result = cvmc.estimate(rng.random((100, 2))).apply(np.log, names=[2020, 2021])
    assert "2021" in str(result)
    for atol in ("0.1", [0.1, 0.1, 0.1]):
        with pytest.raises(cvmc.InputError, match="atol"):
            result.draws_needed(atol=atol)
