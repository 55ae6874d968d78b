"""The module's state, dtypes and devices, and its errors."""

import copy
import io
import subprocess
import sys

import numpy as np
import pytest

import cvmc
from tests.assertions import assert_mean
from tests.gradients.models import (
    cases,
    curved,
    dist,
    distribution,
    replicates,
    taught,
    tensors,
    torch,
)


def test_neither_framework_is_imported_until_it_is_asked_for():
    code = "import sys, cvmc.gradients; assert not {'jax', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("family", ["normal", "gamma", "bernoulli"])
def test_a_step_that_is_not_finite_does_not_poison_the_state(family, bad):
    elbo = taught(cvmc.gradients.torch.Elbo(), family, steps=3).train()
    before = copy.deepcopy(elbo.state)
    replicates(elbo, family, 8, lambda z, weight: curved(z, bad * weight))
    torch.testing.assert_close(elbo.state, before | {"calls": before["calls"] + 1})


@pytest.mark.parametrize("n_draws", [1, 8])
@pytest.mark.parametrize(
    ("kind", "entropy"), [("Normal", np.log(2 * np.pi * np.e) / 2), ("Laplace", 1 + np.log(2))]
)
def test_the_loss_is_unbiased_in_inference_mode(kind, entropy, n_draws):
    elbo = cvmc.gradients.torch.Elbo(n_draws=n_draws)
    with torch.inference_mode():
        q, x = getattr(dist, kind)(torch.tensor(1.0), 1.0), torch.tensor(2.0)
        losses = [elbo(torch.mul, q, x).item() for _ in range(200)]
    assert_mean(losses, -2 - entropy)


def test_straight_through_draws_get_an_unbiased_gradient():
    expectation, gradients = cvmc.gradients.torch.Expectation(), []
    for _ in range(100):
        logits = torch.zeros(2, requires_grad=True)
        q = dist.OneHotCategoricalStraightThrough(logits=logits)
        expectation(lambda z: z[0] ** 8, q).backward()
        gradients.append(logits.grad[0].item())
    assert_mean(gradients, 0.25)


def test_the_state_is_saved_and_is_left_alone_in_evaluation():
    elbo, saved = taught(cvmc.gradients.torch.Elbo(), "normal", steps=5), io.BytesIO()
    torch.save(elbo.state_dict(), saved)
    replicates(elbo, "normal", 3)
    with torch.no_grad():
        elbo.train()(curved, distribution("normal", tensors("normal")))
    restored = cvmc.gradients.torch.Elbo()
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert restored.state["calls"] == 5
    torch.testing.assert_close(restored.state, elbo.state)


@pytest.mark.parametrize(("family", "method"), cases(["normal", "categorical"]))
def test_the_state_holds_no_graph(family, method):
    elbo = taught(cvmc.gradients.torch.Elbo(method=method, n_draws=2), family, steps=2)
    assert not any(array.requires_grad for array in elbo.state.values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_dtype_and_the_device_are_the_parameters_own(dtype, device):
    loc = torch.zeros(2, dtype=dtype, device=device, requires_grad=True)
    q, elbo = dist.Normal(loc, 1.0, validate_args=False), cvmc.gradients.torch.Elbo()
    for _ in range(2):
        loss = elbo(curved, q)
        loss.backward()
    assert (loss.dtype, loss.device.type, loc.grad.device.type) == (dtype, device, device)


def test_a_dict_of_unlike_distributions_with_named_factors():
    loc, logit = (torch.zeros(4000, dtype=torch.float64, requires_grad=True) for _ in range(2))
    q = {"x": dist.Normal(loc, 1.0), "on": dist.Bernoulli(logits=logit)}
    mean = cvmc.gradients.torch.Expectation(batched=True, factors=[["x"], ["x", "on"]])
    mean(lambda z: torch.stack([z["x"], z["on"] * (z["x"] + 2)], -1), q).backward()
    assert_mean(torch.stack([loc.grad, logit.grad], 1), [1.5, 0.5])


@pytest.mark.parametrize(
    ("options", "function", "q", "message"),
    [
        ({}, curved, torch.zeros(2), "q is a Tensor"),
        ({}, torch.sin, dist.Normal(torch.zeros(2), 1), r"returned shape \(2,\)"),
        ({}, dist.Normal(0.0, 1), curved, "first argument is a Normal"),
        ({}, lambda z: 1.0, dist.Normal(0.0, 1), "returned a float"),
        ({"method": "delta"}, torch.sin, dist.Laplace(0.0, 1), "needs a normal family"),
        ({"method": "pathwise"}, torch.sin, dist.Poisson(1.0), "differentiable"),
        ({"method": "pathwise"}, torch.round, dist.Normal(0.0, 1), "zero gradient"),
        ({"method": "score"}, torch.sin, dist.Uniform(0, torch.ones(()).requires_grad_()), "move"),
        ({"batched": True}, torch.sin, dist.Normal(0.0, 1), "first batch axis"),
        ({"factors": [[0], [2]]}, torch.sin, dist.Bernoulli(torch.ones(2) / 2), "holds 2"),
        ({"factors": [[1, 1], [0]]}, torch.sin, dist.Bernoulli(torch.ones(2) / 2), "twice"),
    ],
)
def test_bad_input_names_its_cause(options, function, q, message):
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.gradients.torch.Elbo(**options)(function, q)


def test_a_function_that_cannot_be_batched_runs_draw_by_draw():
    loc, noise = torch.zeros((), requires_grad=True), torch.randn(16, 1)
    elbo, q = cvmc.gradients.torch.Elbo().eval(), dist.Normal(loc, 1.0)
    losses = [elbo(f, q, noise=noise) for f in (torch.abs, lambda z: z if z > 0 else -z)]
    torch.testing.assert_close(*[(x, torch.autograd.grad(x, loc)) for x in losses])
