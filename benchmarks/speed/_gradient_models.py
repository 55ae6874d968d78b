"""Variational problems for the gradient benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Model:
    name: str
    log_joint: Callable
    start: dict
    options: dict = field(default_factory=dict)


def at_origin(shape):
    """Where BlackJAX starts."""
    return {"loc": jnp.zeros(shape), "log_scale": jnp.full(shape, -2.0, jnp.float32)}


def breast_cancer_data():
    from sklearn.datasets import load_breast_cancer

    x, y = load_breast_cancer(return_X_y=True)
    return np.c_[(x - x.mean(0)) / x.std(0), np.ones(len(x))].astype("f4"), y.astype("f4")


def logistic(name, x, y):
    signed = jnp.asarray(x * (2 * y[:, None] - 1), jnp.float32)

    def log_joint(w):
        return jnp.sum(jax.nn.log_sigmoid(signed @ w)) - 0.5 * jnp.sum(w * w)

    return Model(name, log_joint, at_origin(x.shape[1]))


def breast_cancer():
    return logistic("breast cancer, 31 dimensions", *breast_cancer_data())


def wide_logistic(size=1000, rows=2000):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 5)) @ rng.normal(size=(5, size)) + 2 * rng.normal(size=(rows, size))
    x /= 3 * np.sqrt(size / 10)
    y = rng.random(rows) < 1 / (1 + np.exp(-x @ rng.normal(size=size)))
    return logistic(f"logistic regression, {size:,} dimensions", x, y)


def random_effects(size=1000):
    """Poisson counts with a normal effect each: so cheap that the estimator's own work shows."""
    rng = np.random.default_rng(2)
    counts = jnp.asarray(rng.poisson(np.exp(1 + 0.7 * rng.normal(size=size - 2))), jnp.float32)

    def log_joint(z):
        mean, log_spread, effects = z[0], z[1], z[2:]
        log_rates = mean + jnp.exp(log_spread) * effects
        return jnp.sum(counts * log_rates - jnp.exp(log_rates)) - 0.5 * jnp.sum(z * z)

    return Model(f"Poisson random effects, {size:,} dimensions", log_joint, at_origin(size))


def funnel():
    """Eight schools, not centred."""
    y = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    error = jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_joint(z):
        mu, tau, effects = z[0], jnp.exp(z[1]), z[2:]
        prior = -0.5 * (mu / 5) ** 2 - jnp.log1p((tau / 5) ** 2) + z[1] - 0.5 * effects @ effects
        return prior - 0.5 * jnp.sum(((y - mu - tau * effects) / error) ** 2)

    return Model("eight schools, 10 dimensions", log_joint, at_origin(10))


def amortised(rows=64, latent=8):
    """Each row's posterior under a fixed neural decoder of 64 binary pixels."""
    rng = np.random.default_rng(3)
    first, second = rng.normal(size=(latent, 64)) / latent**0.5, rng.normal(size=(64, 64)) / 4
    first, second = jnp.asarray(first, jnp.float32), jnp.asarray(second, jnp.float32)

    def decode(z):
        return jnp.tanh(z @ first) @ second

    chances = jax.nn.sigmoid(decode(rng.normal(size=(rows, latent)).astype("f4")))
    signs = jnp.where(rng.random(chances.shape) < chances, 1.0, -1.0)

    def log_joint(z):
        return jnp.sum(jax.nn.log_sigmoid(signs * decode(z))) - 0.5 * jnp.sum(z * z)

    name = f"amortised, {rows} rows of {latent} dimensions"
    return Model(name, log_joint, at_origin((rows, latent)), {"batched": True})


def variable_selection(size=100, rows=200):
    """Which of a regression's known effects are switched on."""
    rng = np.random.default_rng(4)
    x = jnp.asarray(rng.normal(size=(rows, size)) / 8, jnp.float32)
    y = x @ (rng.random(size) < 0.3).astype("f4") + rng.normal(size=rows).astype("f4")

    def log_joint(on):
        return -0.5 * jnp.sum((y - x @ on) ** 2) - 0.85 * jnp.sum(on)

    name = f"variable selection, {size} Bernoulli variables"
    return Model(name, log_joint, {"logits": jnp.zeros(size)}, {"family": "bernoulli"})


def belief_network(rows=32, units=20):
    """Each row's binary causes of 100 binary pixels."""
    rng = np.random.default_rng(5)
    weights = jnp.asarray(rng.normal(size=(units, 100)) / 2, jnp.float32)
    chances = jax.nn.sigmoid((rng.random((rows, units)) < 0.5) @ weights)
    signs = jnp.where(rng.random(chances.shape) < chances, 1.0, -1.0)

    def log_joint(on):
        return jnp.sum(jax.nn.log_sigmoid(signs * (on @ weights)), axis=1)

    name = f"belief network, {rows} rows of {units} Bernoulli variables"
    start = {"logits": jnp.zeros((rows, units))}
    return Model(name, log_joint, start, {"family": "bernoulli", "batched": True})


def rough(size=60):
    """Interactions of every order, which no control here can learn."""
    weights = jnp.asarray(np.random.default_rng(6).normal(size=size), jnp.float32)

    def log_joint(on):
        return 3 * jnp.cos(on @ weights) - 2 * jnp.sum(on)

    name = f"cosine of a sum of {size} Bernoulli variables"
    return Model(name, log_joint, {"logits": jnp.zeros(size)}, {"family": "bernoulli"})
