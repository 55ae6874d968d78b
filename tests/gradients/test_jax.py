"""JAX agrees with PyTorch on the same noise, and its transformations apply."""

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests.assertions import assert_mean
from tests.gradients.models import PARAMS, curved, distribution, exact, flat, tensors, torch

jax = pytest.importorskip("jax")
jnp = jax.numpy


def arrays(family):
    return {name: jnp.array(x) for name, x in PARAMS[family].items()}


def key_from(rng):
    return jax.random.key(int(rng.integers(2**31)))


def in_order(family, grads):
    return [grads[name] for name in PARAMS[family]]


@pytest.mark.parametrize(
    ("objective", "family", "method"),
    [
        *[("Elbo", family, "auto") for family in PARAMS],
        *[("Elbo", "normal", x) for x in ("black-box", "score-delta", "stl", "delta")],
        ("Expectation", "full-normal", "quadratic"),
        ("Expectation", "categorical", "moving-average"),
        ("ImportanceWeighted", "normal", "dreg"),
        ("ImportanceWeighted", "bernoulli", "leave-one-out"),
    ],
)
def test_the_frameworks_agree_on_the_same_noise(objective, family, method, rng):
    theirs = getattr(cvmc.gradients.torch, objective)(method=method, n_draws=6)
    ours = getattr(cvmc.gradients.jax, objective)(curved, family=family, method=method, n_draws=6)
    draw = {"normal": rng.standard_normal, "gamma": lambda shape: rng.gamma(3.0, size=shape)}
    # PyTorch's derivative of a gamma draw is an approximation.
    tolerance = 5e-3 if family == "gamma" else 1e-7
    with jax.enable_x64():
        step = jax.jit(jax.value_and_grad(ours.loss, argnums=(1, 3), has_aux=True))
        state = ours.init(arrays(family))
        for _ in range(4):
            noise = draw.get(family.removeprefix("full-"), rng.random)((6, 2))
            (loss, state), (grads, own) = step(None, arrays(family), state, 1.0, noise=noise)
            params, weight = tensors(family), torch.ones((), dtype=torch.float64).requires_grad_()
            other = theirs(curved, distribution(family, params), weight, noise=noise)
            expected = flat(
                [other.detach(), *torch.autograd.grad(other, [*params.values(), weight])]
            )
            found = flat([loss, *in_order(family, grads), own])
            np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("family", ["normal", "gamma", "categorical"])
def test_its_own_noise_is_unbiased_under_scan_and_vmap(family, rng):
    elbo, params = cvmc.gradients.jax.Elbo(curved, family=family, n_draws=4), arrays(family)

    def step(state, key):
        loss, grads, state = elbo.loss_and_grad(key, params, state)
        return state, [loss, *in_order(family, grads)]

    run = jax.jit(jax.vmap(lambda keys: jax.lax.scan(step, elbo.init(params), keys)[1]))
    found = flat(run(jax.random.split(key_from(rng), (2000, 5))), (2000, 5))
    loss, gradient = exact(family, "Elbo")
    assert found.dtype == np.float32
    assert_mean(found.mean(axis=1), [loss, *gradient[:-1]])


def test_gradients_reach_an_encoder_and_a_closed_over_decoder_through_pytrees(rng):
    x = jnp.array([[1.0], [-2.0], [0.5]])

    def parts(theta):
        loc = {"a": theta[0] * x, "b": (x[:, 0] + theta[1],)}
        return {"loc": loc, "log_scale": jax.tree.map(lambda leaf: 0 * leaf + theta[2], loc)}

    def loss(theta, key):
        def log_joint(z):
            return -0.5 * (x[:, 0] - theta[3] * z["a"][:, 0]) ** 2 - 0.5 * z["b"][0] ** 2

        elbo = cvmc.gradients.jax.Elbo(log_joint, batched=True, n_draws=4)
        return elbo.loss(key, parts(theta), elbo.init(parts(theta)))[0]

    def closed_form(theta):
        squares = (x - theta[3] * theta[0] * x) ** 2 + (x + theta[1]) ** 2
        return jnp.sum(0.5 * (squares + (1 + theta[3] ** 2) * jnp.exp(2 * theta[2])) - 2 * theta[2])

    theta, keys = jnp.array([0.5, -0.3, -0.4, 1.5]), jax.random.split(key_from(rng), 4000)
    grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(theta, keys)
    expected = jax.jit(jax.grad(closed_form))(theta)
    # Centred noise leaves only rounding in the locations' gradients.
    np.testing.assert_allclose(grads[:, :2].mean(axis=0), expected[:2], rtol=1e-4)
    assert_mean(grads[:, 2:], expected[2:])


@pytest.mark.parametrize("slope", [None, 2.0])
def test_auto_differentiates_a_jump(slope, rng):
    def f(z):
        return jnp.where(z > 0, 1.0, 0.0) + (slope * z if slope else 0)

    mean = cvmc.gradients.jax.Expectation(f, n_draws=4)
    params = {"loc": 0.3, "log_scale": 0.0}
    step = jax.vmap(lambda key: mean.loss_and_grad(key, params, mean.init(params))[1]["loc"])
    assert_mean(
        jax.jit(step)(jax.random.split(key_from(rng), 4000)), stats.norm.pdf(0.3) + (slope or 0)
    )


def test_a_step_that_is_not_finite_leaves_the_state_as_it_was(rng):
    elbo, params = cvmc.gradients.jax.Elbo(curved), arrays("normal")
    step = jax.jit(elbo.loss_and_grad)
    _, _, before = step(key_from(rng), params, elbo.init(params), 1.0)
    _, grads, after = step(key_from(rng), params, before, np.nan)
    assert np.isnan(grads["loc"]).all()
    for name in before.keys() - {"calls"}:
        np.testing.assert_array_equal(after[name], before[name])


def test_samples_have_the_tree_and_the_distribution_of_the_family(rng):
    elbo = cvmc.gradients.jax.Elbo(curved)
    params = {"loc": {"w": jnp.array([1.0, 2.0])}, "log_scale": {"w": jnp.zeros(2)}}
    assert_mean(elbo.sample(key_from(rng), params, 1000)["w"], [1, 2])


@pytest.mark.parametrize(
    ("options", "params", "message"),
    [
        ({"family": "cauchy"}, None, "family"),
        ({"method": "reinforce"}, None, "leave-one-out"),
        ({"n_draws": 0}, None, "n_draws is 0"),
        ({"rank": 5000}, None, "rank is 5,000"),
        ({"n_draws": 1, "method": "black-box"}, None, "by the others"),
        ({}, {"loc": np.zeros(2)}, "log_scale"),
        ({}, {"loc": np.zeros(2), "log_scale": np.zeros(3)}, r"\(3,\)"),
        ({}, {"loc": np.zeros(2, int), "log_scale": np.zeros(2)}, "Give floats"),
        ({}, {"loc": {"a": 0.0}, "log_scale": {"b": 0.0}}, "alike"),
        ({}, {"loc": np.zeros((3, 2)), "log_scale": np.zeros((3, 2))}, r"returned shape \(3,\)"),
        ({"family": "full-normal"}, {"loc": np.zeros(2), "scale_tril": np.ones(2)}, r"\(2, 2\)"),
        ({"family": "bernoulli", "method": "stl"}, {"logits": np.zeros(2)}, "differentiable"),
        ({"method": "delta"}, {"loc": np.zeros(10**4), "log_scale": np.zeros(10**4)}, "10,000"),
    ],
)
def test_bad_input_names_its_cause(options, params, message):
    def run():
        elbo = cvmc.gradients.jax.Elbo(curved, **options)
        jax.eval_shape(elbo.loss_and_grad, jax.random.key(0), params, elbo.init(params))

    with pytest.raises(cvmc.InputError, match=message):
        run()


def test_a_state_from_another_method_is_refused():
    params = arrays("normal")
    state = cvmc.gradients.jax.Elbo(curved, method="quadratic").init(params)
    with pytest.raises(cvmc.InputError, match="state does not fit"):
        cvmc.gradients.jax.Elbo(curved).loss(jax.random.key(0), params, state)
