"""Training problems, each written once for NumPyro and Pyro. All the data are simulated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

BATCH = 256


@dataclass(frozen=True)
class Task:
    """`build(ppl, xp, batch)` gives the model and its guide, or None for `AutoNormal`.

    With `batch=None` they use all the rows. `gap` is in nats, and `most_steps` ends a run.
    """

    name: str
    build: Callable
    gap: float
    batch: int | None = BATCH
    most_steps: int = 20_000


def arrays(xp, *columns):
    return [xp.asarray(x.astype("f4") if x.dtype.kind == "f" else x) for x in columns]


def standard(ppl, xp, name, *shape):
    return ppl.sample(name, ppl.distributions.Normal(xp.zeros(shape), 1.0).to_event(len(shape)))


def regression_data(kind, size, width):
    rng = np.random.default_rng(size + width)
    x = rng.normal(size=(size, width)) + 0.3 * rng.normal(size=(size, 1))
    index = x @ rng.normal(size=width) / width**0.5
    if kind == "logistic":
        return x, 1.0 * (rng.random(size) < 1 / (1 + np.exp(-1.5 * index)))
    return x / 2, 1.0 * rng.poisson(np.exp(index / 2))


def regression(kind, size, width, ppl, xp, batch):
    (x, y), dist = arrays(xp, *regression_data(kind, size, width)), ppl.distributions

    def model():
        w = standard(ppl, xp, "w", width)
        with ppl.plate("rows", size, subsample_size=batch) as rows:
            index = (x[rows] if batch else x) @ w
            law = (
                dist.Bernoulli(logits=index) if kind == "logistic" else dist.Poisson(xp.exp(index))
            )
            ppl.sample("y", law, obs=y[rows])

    return model, None


def hierarchy(size, groups, ppl, xp, batch):
    """Varying intercepts in groups of unequal size, as in studies of radon in houses."""
    rng, dist = np.random.default_rng(size), ppl.distributions
    group = rng.choice(groups, size, p=rng.dirichlet(np.full(groups, 0.7)))
    floor = 1.0 * (rng.random(size) < 0.3)
    y = 1.3 + 0.5 * rng.normal(size=groups)[group] - 0.7 * floor + 0.8 * rng.normal(size=size)
    group, floor, y = arrays(xp, group, floor, y)

    def model():
        mean, slope = standard(ppl, xp, "mean"), standard(ppl, xp, "slope")
        spread, noise = (ppl.sample(x, dist.HalfNormal(1.0)) for x in ("spread", "noise"))
        with ppl.plate("groups", groups):
            level = ppl.sample("level", dist.Normal(mean, spread))
        with ppl.plate("rows", size, subsample_size=batch) as rows:
            ppl.sample(
                "y", dist.Normal(level[group[rows]] + slope * floor[rows], noise), obs=y[rows]
            )

    return model, None


def factorisation(ppl, xp, batch, size=30_000, users=300, items=200, rank=4):
    rng = np.random.default_rng(5)
    user, item = rng.integers(users, size=size), rng.integers(items, size=size)
    left, right = rng.normal(size=(users, rank)), rng.normal(size=(items, rank))
    y = (left[user] * right[item]).sum(1) + rng.normal(size=size)
    user, item, y = arrays(xp, user, item, y)

    def model():
        left, right = (
            standard(ppl, xp, "left", users, rank),
            standard(ppl, xp, "right", items, rank),
        )
        with ppl.plate("rows", size, subsample_size=batch) as rows:
            mean = (left[user[rows]] * right[item[rows]]).sum(-1)
            ppl.sample("y", ppl.distributions.Normal(mean, 1.0), obs=y[rows])

    return model, None


def autoencoder(kind, size, width, hidden, latent, ppl, xp, batch):
    """Binary pixels; or counts of genes, as in examples/single_cell.py."""
    rng, dist = np.random.default_rng(width), ppl.distributions
    signal = np.tanh(rng.normal(size=(size, 5)) @ rng.normal(size=(5, 20)) / 2)
    signal = signal @ rng.normal(size=(20, width)) / 2
    if kind == "pixels":
        x = 1.0 * (rng.random(signal.shape) < 1 / (1 + np.exp(-signal)))
    else:
        x = 1.0 * rng.negative_binomial(3, 1 / (1 + np.exp(signal / 2) / 3))
    x, logs = arrays(xp, x, np.log1p(x))
    shapes = {"encoder": (width, hidden, 2 * latent), "decoder": (latent, hidden, width)}
    starts = {
        f"{name}{i}": arrays(
            xp, rng.normal(size=s[i : i + 2]) / s[i] ** 0.5 / 2, np.zeros(s[i + 1])
        )
        for name, s in shapes.items()
        for i in (0, 1)
    }

    def network(name, inputs):
        for i in (0, 1):
            weights, bias = starts[f"{name}{i}"]
            inputs = inputs @ ppl.param(f"{name}{i}w", lambda *_, x=weights: x + 0)
            inputs = inputs + ppl.param(f"{name}{i}b", lambda *_, x=bias: x + 0)
            inputs = inputs if i else xp.tanh(inputs)
        return inputs

    def model():
        with ppl.plate("rows", size, subsample_size=batch) as rows:
            outputs = network("decoder", standard(ppl, xp, "z", latent))
            if kind == "pixels":
                law = dist.Bernoulli(logits=outputs)
            else:
                logs = ppl.param("dispersion", lambda *_: xp.zeros(width))
                law = dist.NegativeBinomial(xp.exp(logs), logits=outputs - logs)
            ppl.sample("x", law.to_event(1), obs=x[rows])

    def guide():
        with ppl.plate("rows", size, subsample_size=batch) as rows:
            outputs = network("encoder", logs[rows])
            law = dist.Normal(outputs[:, :latent], xp.exp(outputs[:, latent:]))
            ppl.sample("z", law.to_event(1))

    return model, guide


# A gap is 0.05 nat for each latent number. For a network it is 0.01 nat for each observed number.
_PIXELS, _CELLS = ("pixels", 2000, 64, 64, 8), ("counts", 700, 200, 64, 10)
REGRESSIONS = {"logistic": ("logistic", 50_000, 40), "poisson": ("Poisson", 100_000, 20)}
TASKS = {
    "logistic": Task("logistic regression", partial(regression, *REGRESSIONS["logistic"]), 2),
    "poisson": Task("Poisson regression", partial(regression, *REGRESSIONS["poisson"]), 1),
    "hierarchy": Task("hierarchy", partial(hierarchy, 12_000, 386), 19.5),
    "whole": Task("hierarchy, all rows", partial(hierarchy, 12_000, 386), 19.5, None),
    "small": Task("small hierarchy, all rows", partial(hierarchy, 900, 85), 4.45, None),
    "factors": Task("matrix factorisation", factorisation, 100),
    "pixels": Task("autoencoder", partial(autoencoder, *_PIXELS), 1280, 128, 3000),
    "cells": Task("single cells", partial(autoencoder, *_CELLS), 1400, 128, 1000),
}
