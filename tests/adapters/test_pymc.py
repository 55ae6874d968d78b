"""PyMC's own samplers, nutpie, and the ArviZ containers that they return."""

import os

import numpy as np
import pytest

import cvmc
from cvmc.mcmc import Polynomial, summary
from tests.adapters.truth import MIXTURE, NESTED, assert_moments, assert_same_table
from tests.assertions import codes

pm = pytest.importorskip("pymc")
az = pytest.importorskip("arviz")
pytestmark = [
    pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning:(pymc|pytensor|arviz).*"),
]

SEED = int(os.environ.get("CVMC_TEST_SEED", "1"))
TRUTH = {
    **NESTED,
    "load": (4 / 3, 2 / 3),
    "twice": (3.0, 3**0.5),
    "x[2002, a]": (2.0, np.pi / 3**0.5),
}


def sample(model, **options):
    settings = {"chains": 2, "cores": 1, "tune": 400, "progressbar": False, "random_seed": SEED}
    return pm.sample(model=model, compute_convergence_checks=False, **settings, **options)


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"year": [2001, 2002], "site": ["a", "b"]}) as model:
        pm.Dirichlet("p", [2, 3, 5])
        s = pm.Gamma("s", 3, 2)
        pm.Uniform("u", 0, s)
        pm.Logistic("x", np.arange(4).reshape(2, 2), 1, dims=("year", "site"))
        load = pm.Gamma("load", 1, 1)  # Gamma(4, 3) after the two counts
        pm.Poisson("counts", load, observed=pm.Data("data", np.array([1, 2])))
        pm.Deterministic("twice", 2 * s)
    return model


@pytest.fixture(scope="module")
def trace(model):
    return sample(model, nuts_sampler="pymc")


@pytest.fixture(scope="module")
def nutpie_trace(model):
    nutpie = pytest.importorskip("nutpie")
    stored = {"store_gradient": True, "store_unconstrained": True}
    compiled = nutpie.compile_pymc_model(model)
    return nutpie.sample(compiled, chains=2, cores=1, seed=SEED, progress_bar=False, **stored)


def test_pymc_s_own_nuts_has_arviz_s_labels_and_plain_figures(model, trace):
    with model:
        table = summary(trace)
    assert_moments(table, TRUTH, least_gain=3)
    theirs = az.summary(trace, round_to="none")
    ours = table.to_pandas()
    assert list(ours.index) == list(theirs.index)
    np.testing.assert_allclose(ours["plain_mean"], theirs["mean"])
    np.testing.assert_allclose(ours["plain_sd"], theirs["sd"], rtol=1 / table.n)  # n or n − 1
    assert table.divergences == trace.sample_stats["diverging"].sum()


def test_nutpie_s_stored_gradients_need_no_model(model, nutpie_trace):
    table = summary(nutpie_trace)
    assert_moments(table, TRUTH, least_gain=3)
    recomputed = summary(nutpie_trace.posterior, model=model, method=Polynomial())
    assert_same_table(summary(nutpie_trace, method=Polynomial()), recomputed)


def test_a_posterior_thinned_alone_keeps_its_own_gradients(nutpie_trace):
    thinned = nutpie_trace.copy()
    thinned["posterior"] = nutpie_trace.posterior.isel(draw=slice(101, None, 2))
    assert_moments(summary(thinned), TRUTH, least_gain=2)


def test_pymc_through_nutpie(model):
    pytest.importorskip("nutpie")
    trace = sample(model, nuts_sampler="nutpie")
    with pytest.raises(cvmc.InputError, match="store_gradient=True"):
        summary(trace)
    assert_moments(summary(trace, model=model), TRUTH, least_gain=3)


def test_data_replaced_after_sampling_are_refused(model, trace):
    pm.set_data({"data": np.array([2, 2])}, model=model)
    try:
        with pytest.raises(cvmc.InputError, match="data changed after sampling"):
            summary(trace, model=model)
    finally:
        pm.set_data({"data": np.array([1, 2])}, model=model)


def test_part_of_a_parameter_is_refused(model, trace):
    with pytest.raises(cvmc.InputError, match=r"draws of 'x' have shape \(2, 1\)"):
        summary(trace.posterior.isel(site=[0]), model=model)


def test_discrete_parameters_angles_and_untransformed_bounds_are_conditioned_on():
    with pm.Model() as model:
        pm.Normal("x", pm.Bernoulli("k", 0.3), 1)
        pm.VonMises("angle", mu=np.pi, kappa=0.01)
        pm.HalfNormal("h", 1, default_transform=None)
        steps = [pm.Metropolis([model[name]]) for name in ("x", "angle", "h")]
    table = summary(sample(model, step=steps, draws=3000), model=model)
    half_normal = ((2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5)
    assert_moments(table, {**MIXTURE, "h": half_normal})
    angle = table.names.index("angle")
    assert abs(table.mean[angle]) < 6 * table.mcse_mean[angle]


def test_sequential_monte_carlo():
    with pm.Model() as model:
        pm.Poisson("counts", pm.Gamma("load", 1, 1), observed=[1, 2])
        trace = pm.sample_smc(500, chains=2, cores=1, random_seed=SEED, progressbar=False)
    table = summary(trace, model=model)
    assert_moments(table, {"load": TRUTH["load"]}, least_gain=3)
    assert "untested-scores" in codes(table)


@pytest.mark.parametrize("kind", ["truncated", "custom"])
def test_a_bound_that_no_transform_removes(kind):
    nutpie = pytest.importorskip("nutpie")

    def log_density(x):
        return pm.math.switch(x > 0, -((x - 2.5) ** 2) / 2, -np.inf)

    with pm.Model() as model:
        pm.Normal("other")
        if kind == "truncated":
            pm.TruncatedNormal("x", 2.5, 1, lower=0, default_transform=None)
        else:
            pm.CustomDist("x", logp=log_density, initval=2.5)
    stored = {"store_gradient": True, "store_unconstrained": True, "progress_bar": False}
    compiled = nutpie.compile_pymc_model(model)
    trace = nutpie.sample(compiled, chains=4, draws=2000, cores=1, seed=SEED, **stored)
    for table in (summary(trace), summary(trace, model=model)):
        assert_moments(table, {"x": (2.517638, 0.977545)})
        assert table.mcse_mean[table.names.index("x")] > 1e-3


@pytest.mark.filterwarnings("ignore:::bambi.*")
@pytest.mark.parametrize("formula", ["y ~ x", "y ~ x + (x|g)"])
def test_bambi_s_changes_after_sampling_are_undone(formula, rng):
    bambi, pandas = pytest.importorskip("bambi"), pytest.importorskip("pandas")
    x, g = rng.normal(0.02, size=96), np.arange(96) % 8
    y = 6 + x + rng.normal(size=8)[g] + rng.normal(size=96)
    model = bambi.Model(formula, pandas.DataFrame({"x": x, "y": y, "g": g.astype(str)}))
    trace = model.fit(500, 400, chains=2, cores=1, random_seed=SEED, progressbar=False)
    table = summary(trace, model=model)
    assert not any("scores" in code for code in codes(table))
    assert list(table.names) == list(az.summary(trace).index)
    assert np.median(table.gain) > 2
    assert np.all(np.abs(table.mean - table.plain_mean) < 6 * table.plain_mcse)
    assert_same_table(table, summary(trace.posterior, model=model))
    for posterior in (trace, trace.posterior):
        with pytest.raises(cvmc.InputError, match=r"Bambi model|_offset"):
            summary(posterior, model=model.backend.model)
