"""The NumPyro and Pyro losses, on one program whose ELBO has a closed form.

It has a normal root, a subsampled normal plate, a normal site that depends on the root, and a
Bernoulli plate.
"""

import numpy as np
import pytest

import cvmc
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
