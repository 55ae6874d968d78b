"""emcee's sampler, on a half-normal and a normal."""

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests.assertions import codes

emcee = pytest.importorskip("emcee")
pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")

TRUTH = np.array([stats.halfnorm.ppf([0.05, 0.5, 0.95]), stats.norm.ppf([0.05, 0.5, 0.95])])
BOUNDS = {"x": ([0, None], None)}


def log_prob(point):
    return -(point @ point) / 2 if point[0] > 0 else -np.inf


def sample(rng, function=log_prob, **options):
    sampler = emcee.EnsembleSampler(12, 2, function, **options)
    sampler.random_state = np.random.RandomState(1).get_state()
    sampler.run_mcmc(3 + rng.random((12, 2)), 800)
    return sampler


def test_walkers_are_chains_and_warm_up_is_dropped(rng):
    sampler = sample(rng)
    for source in (sampler, sampler.backend):
        table = cvmc.mcmc.summary(source, model=np.negative, support=BOUNDS, discard=200)
        assert (table.names, table.chains, table.n) == (("x[0]", "x[1]"), 12, 7200)
        assert not any("scores" in code for code in codes(table))
        assert np.all(np.abs(table.quantiles - TRUTH) < 5 * table.mcse_quantiles)
        assert table.gain_quantiles.min() > 10
    with pytest.raises(cvmc.InputError, match="warm-up"):
        cvmc.mcmc.summary(sampler, model=np.negative, support=BOUNDS)
    with pytest.raises(cvmc.InputError, match="gradient"):
        cvmc.mcmc.summary(sampler, discard=200)


def test_named_parameters_and_blobs(rng):
    def named(point):
        return log_prob(np.array([point["scale"], point["shift"]])), 1.0

    def score(point):
        return {name: -value for name, value in point.items()}

    sampler = sample(rng, named, parameter_names=["scale", "shift"])
    table = cvmc.mcmc.summary(sampler, model=score, support={"scale": (0, None)}, discard=200)
    assert table.names == ("scale", "shift")
    assert np.all(np.abs(table.quantiles - TRUTH) < 5 * table.mcse_quantiles)
    assert table.gain.min() > 100


def test_an_undeclared_bound_is_found_in_the_sampler_s_own_function(rng):
    sampler = sample(rng, lambda points: list(map(log_prob, points)), vectorize=True)
    table = cvmc.mcmc.summary(sampler, model=np.negative, support="real", discard=200)
    assert "The log density ends near x[0]" in " ".join(f.message for f in table.findings)
    assert np.array_equal(table.quantiles, table.plain_quantiles)
