"""Every statistic in the estimators that draw for themselves, or take a chain."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import cvmc
from cvmc.statistics import Quantile, Regression, Shortfall
from tests.assertions import assert_near, codes

POINT = stats.norm.ppf(0.95)
# Each statistic of `outputs`, with its exact value.
CASES = [
    (Quantile(0.95), [special.expit(POINT - 0.5), POINT]),
    (
        Shortfall(0.95),
        [
            stats.norm.expect(lambda x: special.expit(x - 0.5), lb=POINT) / 0.05,
            stats.norm.pdf(POINT) / 0.05,
        ],
    ),
    (
        Regression("x"),
        [stats.norm.expect(lambda x, k=k: x**k * special.expit(x - 0.5)) for k in (0, 1)],
    ),
]


def outputs(x):
    return {"y": special.expit(x - 0.5), "x": x}


def simulator(rng, size):
    x = rng.standard_normal(size)
    return outputs(x), {"x": x}


def coin(rng, size):
    x = rng.standard_normal(size)
    return {"y": rng.random(size) < special.expit(x - 0.5), "x": x}, {"x": x}


RUNS = [(simulator, *case) for case in CASES] + [(coin, Regression("x", "binomial"), [-0.5, 1])]


@pytest.fixture(params=RUNS, ids=lambda run: repr(run[1]))
def run(request):
    return request.param


def test_a_simulation_meets_its_tolerance(run, rng):
    function, statistic, truth = run
    result = cvmc.simulate(function, means=0, statistic=statistic, atol=0.01, rng=rng)
    assert result.converged
    assert np.all(np.abs(np.subtract(result.confidence_interval(), result.value)) <= 0.01)
    assert_near(result, truth)


def test_executors_and_checkpoints_give_the_same_result(run, tmp_path):
    function, statistic, _ = run
    options = {"means": 0, "statistic": statistic, "n": 60_000, "rng": 1}
    expected = cvmc.simulate(function, **options)
    with ThreadPoolExecutor(2) as pool:
        assert_allclose(cvmc.simulate(function, executor=pool, **options).value, expected.value)
    budget = [30_000]

    def interrupted(rng, size):
        budget[0] -= size
        if budget[0] < 0:
            raise KeyboardInterrupt
        return function(rng, size)

    with pytest.raises(KeyboardInterrupt):
        cvmc.simulate(interrupted, checkpoint=tmp_path / "run", **options)
    budget[0] = np.inf
    resumed = cvmc.simulate(interrupted, checkpoint=tmp_path / "run", **options)
    assert_allclose(resumed.confidence_interval(), expected.confidence_interval())


def test_a_quantile_of_counts_is_found_exactly(rng):
    result = cvmc.simulate(
        lambda rng, size: rng.poisson(40, size), statistic=Quantile(0.9), atol=0.01, rng=rng
    )
    assert (result.converged, result.value) == (True, stats.poisson(40).ppf(0.9))


def test_a_tolerance_finer_than_the_knots_ends_the_run_early(rng):
    result = cvmc.simulate(
        lambda rng, size: rng.poisson(1e4, size),
        statistic=Quantile(0.5),
        atol=1e-3,
        rng=rng,
        controls=None,
    )
    assert result.n < 10**7
    assert result.converged or "unreachable-tolerance" in codes(result)
    assert_near(result, 10_000)


@pytest.mark.parametrize(("statistic", "truth"), CASES)
def test_a_chain_gives_each_statistic(statistic, truth, rng):
    x = rng.standard_normal((4, 1000))
    result = cvmc.mcmc.estimate(
        outputs(x), x[..., None], -x[..., None], support="real", statistic=statistic
    )
    assert_near(result, truth)
    assert (result.variance_reduction_factor > 2).all()


@pytest.mark.parametrize(("statistic", "truth"), CASES)
def test_an_integral_meets_its_tolerance_and_resumes(statistic, truth, tmp_path):
    options = {"statistic": statistic, "atol": 1e-3, "rng": 1}
    result = cvmc.expect(outputs, stats.norm(), checkpoint=tmp_path / "run", **options)
    assert result.converged
    assert_near(result, truth)
    with ThreadPoolExecutor(2) as pool:
        again = cvmc.expect(
            outputs, stats.norm(), checkpoint=tmp_path / "run", executor=pool, **options
        )
    assert_allclose(again.confidence_interval(), result.confidence_interval())


def test_listed_atoms_give_an_exact_quantile():
    result = cvmc.expect(lambda k: k, stats.poisson(7), statistic=Quantile(0.9), atol=0.01)
    assert result.confidence_interval() == (stats.poisson(7).ppf(0.9),) * 2
    assert not any(finding.doubt for finding in result.findings)


def test_a_study_fits_its_own_delta_gamma_control(rng):
    inputs = rng.exponential(size=(10_000, 4))
    laws = [stats.expon()] * 4
    result = cvmc.estimate(inputs.sum(axis=1), inputs, distribution=laws, statistic=Quantile(0.95))
    assert_near(result, stats.gamma(4).ppf(0.95))
    assert result.variance_reduction_factor > 5
