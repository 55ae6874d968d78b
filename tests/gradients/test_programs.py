"""The NumPyro and Pyro losses, on one program whose ELBO has a closed form.

It has a normal root, a subsampled normal plate, a normal site that depends on the root, and a
Bernoulli plate.
"""

import numpy as np
import pytest
from scipy import optimize, stats

import cvmc
from benchmarks.studies import guide_distributions
from tests.assertions import assert_mean
from tests.gradients.models import torch

DATA, START = [1.0, -0.5, 2.0], [0.3, -0.4, 0.5, 0.2, -0.7]


def program(ppl, xp, dist, param):
    def model():
        mean = ppl.sample("mean", dist.Normal(0.0, 1.0))
        ppl.sample("child", dist.Normal(mean, 1.0))
        with ppl.plate("rows", 3, subsample_size=2) as rows:
            effect = ppl.sample("effect", dist.Normal(mean, 1.0))
            on = ppl.sample("on", dist.Bernoulli(0.5))
            ppl.sample("y", dist.Normal(effect + on, 1.0), obs=xp.asarray(DATA)[rows])

    def guide():
        loc, log_scale, slope, effect, logit = param()
        mean = ppl.sample("mean", dist.Normal(loc, xp.exp(log_scale)))
        ppl.sample("child", dist.Normal(slope * mean, 1.0))
        with ppl.plate("rows", 3, subsample_size=2):
            ppl.sample("effect", dist.Normal(effect, xp.exp(log_scale)))
            ppl.sample("on", dist.Bernoulli(logits=logit))

    return model, guide


def exact():
    theta = torch.tensor(START, dtype=torch.float64, requires_grad=True)
    loc, log_scale, slope, effect, logit = theta
    variance, p = torch.exp(2 * log_scale), logit.sigmoid()
    squares = (1 + (slope - 1) ** 2) * (loc**2 + variance) + 3 * (
        (effect - loc) ** 2 + 2 * variance
    )
    squares = squares + ((torch.tensor(DATA) - effect - p) ** 2 + variance + p * (1 - p)).sum()
    switches = 3 * (p * torch.log(2 * p) + (1 - p) * torch.log(2 * (1 - p)))
    loss = squares / 2 - 4 * (log_scale + 0.5) + switches + 1.5 * np.log(2 * np.pi)
    return [loss.item(), *torch.autograd.grad(loss, theta)[0].tolist()]


@pytest.mark.parametrize("learns", [False, True])
def test_numpyro(learns, rng):
    numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
    theta = jax.numpy.array(START)
    model, guide = program(
        numpyro, jax.numpy, numpyro.distributions, lambda: numpyro.param("theta", theta)
    )
    kind = cvmc.gradients.numpyro.SVI if learns else numpyro.infer.SVI
    svi = kind(model, guide, numpyro.optim.SGD(1.0), cvmc.gradients.numpyro.Elbo(n_draws=4))
    first = svi.init(jax.random.key(int(rng.integers(2**31))))

    def step(state, _):
        state, loss = svi.update(state._replace(optim_state=first.optim_state))
        return state, jax.numpy.append(loss, theta - svi.get_params(state)["theta"])

    last, found = jax.lax.scan(step, first, length=20_000)
    assert_mean(found, exact())
    assert (last.mutable_state is not None) == learns


@pytest.mark.parametrize("vectorize", [False, True])
def test_pyro(vectorize):
    pyro = pytest.importorskip("pyro")
    theta = torch.tensor(START, requires_grad=True)
    model, guide = program(pyro, torch, pyro.distributions, lambda: theta)
    elbo = cvmc.gradients.pyro.Elbo(n_draws=16 if vectorize else 4, vectorize_particles=vectorize)
    found = []
    for _ in range(300):
        theta.grad = None
        found.append([elbo.loss_and_grads(model, guide), *theta.grad.tolist()])
    assert_mean(found, exact())
    assert elbo.vectorize_particles == vectorize
    assert elbo.estimator.state["second"].shape == (3,)  # the mean and two effects; not the child


@pytest.mark.parametrize("name", ["AutoNormal", "AutoDiagonalNormal", "AutoMultivariateNormal"])
def test_pyros_automatic_guides_get_the_learned_control(name):
    pyro = pytest.importorskip("pyro")
    dist = pyro.distributions

    def model():
        pyro.sample("rate", dist.LogNormal(1.0, 0.5))
        pyro.sample("pair", dist.Normal(torch.tensor([2.0, -1.0]), 0.3).to_event(1))

    with pyro.get_param_store().scope():
        guide, elbo = (
            getattr(pyro.infer.autoguide, name)(model),
            cvmc.gradients.pyro.Elbo(n_draws=4),
        )
        losses = [elbo.loss_and_grads(model, guide) for _ in range(40)]
        plain = [pyro.infer.Trace_ELBO(num_particles=4).loss(model, guide) for _ in range(20)]
    assert np.var(losses[20:]) < np.var(plain) / 10
    assert_mean(np.subtract(losses[20:], plain), 0)


def test_a_pyro_program_that_branches_on_a_draw():
    pyro = pytest.importorskip("pyro")
    logit, Bernoulli = torch.zeros((), requires_grad=True), pyro.distributions.Bernoulli

    def model():
        if pyro.sample("on", Bernoulli(0.5)):
            pyro.factor("reward", torch.tensor(2.0))

    elbo, found = cvmc.gradients.pyro.Elbo(n_draws=4), []
    for _ in range(100):
        loss = elbo.differentiable_loss(model, lambda: pyro.sample("on", Bernoulli(logits=logit)))
        found.append(torch.autograd.grad(loss, logit)[0])
    assert_mean(found, -0.5)


class NumPyroRuns:
    """Gradients of a NumPyro program `build(ppl, xp, dist, theta)` at a fixed `theta`."""

    def __init__(self, rng, learns):
        self.numpyro, self.jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
        self.key = self.jax.random.key(int(rng.integers(2**31)))
        self.kind = cvmc.gradients.numpyro.SVI if learns else self.numpyro.infer.SVI

    def __call__(self, build, start):
        numpyro, jnp = self.numpyro, self.jax.numpy
        theta = jnp.array(start)
        programs = build(numpyro, jnp, numpyro.distributions, lambda: numpyro.param("theta", theta))
        svi = self.kind(*programs, numpyro.optim.SGD(1.0), cvmc.gradients.numpyro.Elbo())
        first = svi.init(self.key)

        def step(state, _):
            state, _ = svi.update(state._replace(optim_state=first.optim_state))
            return state, theta - svi.get_params(state)["theta"]

        return self.jax.lax.scan(step, first, length=1000)[1]


def pyro_runs(build, start, steps=120):
    pyro = pytest.importorskip("pyro")
    theta, elbo = torch.tensor(start, requires_grad=True), cvmc.gradients.pyro.Elbo()
    programs = build(pyro, torch, pyro.distributions, lambda: theta)
    losses = (elbo.differentiable_loss(*programs) for _ in range(steps))
    return torch.stack([torch.autograd.grad(loss, theta)[0] for loss in losses])


@pytest.fixture(params=["numpyro", "pyro"])
def gradients(request, rng):
    return pyro_runs if request.param == "pyro" else NumPyroRuns(rng, "state" in request.param)


def test_a_mixture_guide_is_at_rest_at_its_best_scale(gradients):
    def build(ppl, xp, dist, param):
        def guide():
            parts = dist.Normal(xp.asarray([-0.5, 0.5]), param()[0])
            ppl.sample("z", dist.MixtureSameFamily(dist.Categorical(xp.ones(2) / 2), parts))

        return lambda: ppl.sample("z", dist.Normal(0.0, 1.0)), guide

    def divergence(scale):
        z = np.linspace(-10, 10, 4001)
        q = (stats.norm.pdf(z, -0.5, scale) + stats.norm.pdf(z, 0.5, scale)) / 2
        return np.trapezoid(q * (np.log(q) - stats.norm.logpdf(z)), z)

    best = optimize.minimize_scalar(divergence, bounds=(0.5, 1.5)).x
    assert best == pytest.approx(0.86, abs=0.01)
    assert_mean(gradients(build, [float(best)]), 0)


@pytest.mark.parametrize(
    ("gradients", "kind"),
    [("numpyro", "Laplace"), ("numpyro-with-state", "Normal"), ("pyro", "Normal")],
    indirect=["gradients"],
)
def test_a_jump_in_the_log_joint_is_felt_and_other_sites_keep_their_path(gradients, kind):
    def build(ppl, xp, dist, param):
        def model():
            x = ppl.sample("x", dist.Normal(0.0, 1.0))
            ppl.sample("other", dist.Normal(0.0, 100.0))
            ppl.factor("bonus", xp.where(x > 0, 3.0, 0.0))

        def guide():
            ppl.sample("x", getattr(dist, kind)(param()[0], 1.0))
            ppl.sample("other", dist.Normal(param()[1], 1.0))

        return model, guide

    found = np.asarray(gradients(build, [0.3, 0.0]))
    density = {"Normal": stats.norm, "Laplace": stats.laplace}[kind].pdf(0.3)
    assert_mean(found[:, 0], 0.3 - 3 * density)
    assert found[:, 1].std() < 0.5


def test_a_change_point_is_learned_through_an_automatic_guide():
    pyro = pytest.importorskip("pyro")
    dist, times = pyro.distributions, torch.arange(60.0)

    def model():
        means = 2.0 * (times < pyro.sample("change", dist.Uniform(0, 60)))
        pyro.sample("y", dist.Normal(means, 1.0).to_event(1), obs=2.0 * (times < 17.5))

    with pyro.get_param_store().scope():
        guide, adam = pyro.infer.autoguide.AutoNormal(model), pyro.optim.Adam({"lr": 0.03})
        svi = pyro.infer.SVI(model, guide, adam, cvmc.gradients.pyro.Elbo())
        for _ in range(150):
            svi.step()
    # The posterior's mode is the interval from 17 to 18, and each further unit costs 2 nats.
    assert 16 < guide.median()["change"] < 19


def test_the_score_function_allows_for_a_support_that_moves(gradients):
    def build(ppl, xp, dist, param):
        class Opaque(dist.Uniform):
            has_rsample = False

        def guide():
            ppl.sample("z", Opaque(param()[0], param()[1]))

        return lambda: ppl.sample("z", dist.Normal(0.0, 1.0)), guide

    # The loss is (a² + ab + b²) / 6 − log(b − a).
    assert_mean(gradients(build, [0.0, 2.0]), [2 / 6 + 1 / 2, 4 / 6 - 1 / 2])


def test_a_trained_edge_that_leaves_no_unbiased_gradient_is_refused(gradients):
    def build(ppl, xp, dist, param):
        def model():
            ppl.factor("bonus", xp.where(ppl.sample("z", dist.Normal(0.0, 1.0)) > 1, 3.0, 0.0))

        return model, lambda: ppl.sample("z", dist.Uniform(0.0, param()[0]))

    with pytest.raises(cvmc.InputError, match="support is fixed"):
        gradients(build, [2.0])


def test_without_a_state_a_jump_that_comes_into_reach_later_is_still_felt(rng):
    numpyro, jax = pytest.importorskip("numpyro"), pytest.importorskip("jax")
    Normal, elbo = numpyro.distributions.Normal, cvmc.gradients.numpyro.Elbo(n_draws=3)

    def model():
        numpyro.factor("bonus", 30.0 * (numpyro.sample("x", Normal(0.0, 1.0)) > 0))

    def guide():
        numpyro.sample("x", Normal(numpyro.param("loc", -50.0), 1.0))

    slope = jax.grad(lambda loc, key: elbo.loss(key, {"loc": loc}, model, guide))
    keys = jax.random.split(jax.random.key(int(rng.integers(2**31))), 40_000)
    assert_mean(jax.lax.map(lambda key: slope(0.0, key), keys), -30 * stats.norm.pdf(0))


def test_a_masked_site_keeps_its_score(gradients):
    def build(ppl, xp, dist, param):
        def model():
            ppl.factor("reward", 2.0 * ppl.sample("on", dist.Bernoulli(0.5).mask(False)))

        return model, lambda: ppl.sample("on", dist.Bernoulli(logits=param()[0]).mask(False))

    assert_mean(gradients(build, [0.0]), -0.5)


@pytest.mark.parametrize("infer", [{"enumerate": "parallel"}, {}])
def test_a_discrete_site_that_the_guide_lacks_is_refused(gradients, infer):
    def build(ppl, xp, dist, param):
        def model():
            ppl.sample(
                "z", dist.Normal(1.0 * ppl.sample("on", dist.Bernoulli(0.5), infer=infer), 1)
            )

        return model, lambda: ppl.sample("z", dist.Normal(param()[0], 1.0))

    with pytest.raises(cvmc.InputError, match=r"'on'.*TraceEnum_ELBO"):
        gradients(build, [0.0])


def doubled_and_halved(x: torch.Tensor):
    return (x + x) / 2


IDENTITIES = {
    "script": lambda: torch.jit.script(doubled_and_halved),
    "as_tensor": lambda: lambda x: torch.as_tensor(x, dtype=torch.float64).float(),
    "compile": lambda: torch.compile(doubled_and_halved, backend="aot_eager"),
    "numpy": lambda: lambda x: torch.tensor(x.detach().numpy()),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_pyro_guide_that_equals_its_model_has_no_loss_however_it_uses_a_draw(name):
    pyro, net = pytest.importorskip("pyro"), IDENTITIES[name]()

    def both():
        a = pyro.sample("a", pyro.distributions.Normal(0.0, 1.0))
        pyro.sample("z", pyro.distributions.Normal(net(a), 0.3))

    elbo = cvmc.gradients.pyro.Elbo(n_draws=4)
    losses = [elbo.loss_and_grads(both, both) for _ in range(4)]
    np.testing.assert_allclose(losses, 0, atol=1e-4)


def test_a_dependence_that_changes_no_value_yet_still_gets_its_gradient():
    pyro = pytest.importorskip("pyro")
    Normal, weight = pyro.distributions.Normal, torch.zeros((), requires_grad=True)

    def program(weight):
        pyro.sample("z", Normal(weight * pyro.sample("a", Normal(0.0, 1.0)), 1.0))

    elbo = cvmc.gradients.pyro.Elbo(n_draws=4, vectorize_particles=False)
    programs = lambda: program(1.0), lambda: program(weight)
    losses = (elbo.differentiable_loss(*programs) for _ in range(100))
    assert_mean([torch.autograd.grad(loss, weight)[0] for loss in losses], -1)


@pytest.mark.parametrize(
    ("library", "name"), [("numpyro", "WishartCholesky"), ("numpyro", "Levy"), ("pyro", "Rejector")]
)
def test_a_sample_of_distributions_agrees_with_the_stock_loss(library, name):
    pytest.importorskip(library)
    ours, stock, _ = getattr(guide_distributions, f"{library}_gradients")(name)
    assert guide_distributions.distance(ours(), stock()) < guide_distributions.LIMIT
