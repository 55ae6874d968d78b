"""Every statistic runs through `simulate` alike."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import cvmc
from cvmc.statistics import Quantile, Regression, Shortfall, StandardDeviation
from tests.assertions import assert_near
from tests.simulation.simulators import Counted, answer

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")
Z90 = stats.norm.ppf(0.9)


def loss(rng, size):
    z = rng.standard_normal(size)
    return 0.8 * z + 0.6 * rng.standard_normal(size), z


def tilted(rng, size):
    z = rng.normal(0.5, 1, size)
    return {"values": z, "controls": z, "log_weights": -z / 2}


def line(rng, size):
    x = rng.standard_normal(size)
    return {"y": 1 + 2 * x + np.sin(1e3 * rng.random(size) * np.pi), "x": x}, x


@pytest.mark.parametrize("pilot", [None, 300])
@pytest.mark.parametrize(
    ("simulator", "statistic", "atol", "truth"),
    [
        (loss, StandardDeviation(), 0.006, 1),
        (loss, Quantile(0.9), 0.015, Z90),
        (tilted, Quantile(0.9), 0.008, Z90),
        (loss, Shortfall(0.9), 0.02, stats.norm.pdf(Z90) / 0.1),
        (line, Regression(["x"]), 0.008, np.array([1, 2])),
    ],
)
def test_to_a_tolerance_interrupted_and_on_threads(
    simulator, statistic, atol, truth, pilot, tmp_path
):
    options = {"statistic": statistic, "atol": atol, "pilot": pilot, "rng": 1}
    whole = cvmc.simulate(simulator, 0, **options)
    assert whole.converged
    assert np.all(whole.standard_error < atol / 1.9)
    assert_near(whole, truth)
    options["checkpoint"] = tmp_path / "run"
    for after in (200, whole.n / 2):
        with pytest.raises(RuntimeError):
            cvmc.simulate(Counted(simulator, after), 0, **options)
    with ThreadPoolExecutor(2) as pool:
        assert answer(cvmc.simulate(simulator, 0, executor=pool, **options)) == answer(whole)
    with pytest.raises(cvmc.InputError, match="statistic="):
        cvmc.simulate(simulator, 0, **options | {"statistic": None})


def test_memory_does_not_grow_with_the_draws(rng):
    tracemalloc.start()
    result = cvmc.simulate(loss, 0, statistic=Quantile(0.9), n=5_000_000, rng=rng)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_near(result, Z90)
    assert peak < 8 * result.n


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistic": "median"}, "cvmc.statistics"),
        ({"statistic": Quantile(0.5), "coefficients": 1}, "pilot"),
        ({"controls": np.ones(3)}, '"auto" or None'),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.simulate(loss, 0, n=100, **options)
