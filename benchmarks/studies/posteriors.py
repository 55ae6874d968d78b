"""Five posteriordb models, with NUTS draws and with true moments by quadrature.

Each model maps one unconstrained point to its log density and its constrained parameters. The data
come from the folder that CVMC_POSTERIORDB names. Draws and truths are cached in benchmarks/results.
"""

import json
import os
from functools import wraps
from pathlib import Path

import numpy as np

from benchmarks.studies.densities import grid_quantiles, mixture_quantiles, walk

CACHE = Path(__file__).parents[1] / "results" / "posteriors"
REPEATS, CHAINS, DRAWS = 20, 4, 1000


def _data(name):
    record = json.loads((Path(os.environ["CVMC_POSTERIORDB"]) / f"{name}.json").read_text())
    return {key: np.array(entry, float) for key, entry in record.items()}


def _jax():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax, jax.numpy


def _half_cauchy(log_scale, width):
    return log_scale - _jax()[1].logaddexp(0, 2 * (log_scale - np.log(width)))


def _given_scale(design, y, noise, prior_precision):
    """For a normal linear model: the log evidence, and the coefficients' mean and covariance."""
    weighted = design.T / noise
    precision = weighted @ design + np.diag(prior_precision)
    mean = np.linalg.solve(precision, weighted @ y)
    misfit = ((y - design @ mean) ** 2 / noise).sum() + prior_precision @ mean**2
    volume = np.log(noise).sum() + np.linalg.slogdet(precision)[1]
    return -(misfit + volume) / 2, mean, np.linalg.inv(precision)


def _averaged(logs, moments):
    weights = np.exp(np.array(logs) - np.max(logs))
    return weights @ np.array(moments) / weights.sum()


def _mixture_moments(model):
    grid, logs, means, variances = map(np.array, zip(*model.given_scales()))
    return _averaged(logs, np.c_[means, np.exp(grid), means**2 + variances, np.exp(2 * grid)])


def true_quantiles(name, levels):
    """Of shape (parameter, level), for a model that is normal given its one scale."""
    grid, logs, means, variances = map(np.array, zip(*MODELS[name]().given_scales()))
    weights = np.exp(logs - logs.max())
    located = mixture_quantiles(weights / weights.sum(), means, np.sqrt(variances), levels)
    return np.vstack([located, np.exp(grid_quantiles(grid, logs, levels))])


class Schools:
    """Eight schools, non-centred. The parameters are theta, mu and tau."""

    dimension = 10

    def __init__(self):
        data = _data("eight_schools")
        self.y, self.sigma = data["y"], data["sigma"]

    def parameters(self, u):
        jnp = _jax()[1]
        return jnp.r_[u[8] + jnp.exp(u[9]) * u[:8], u[8], jnp.exp(u[9])]

    def log_density(self, u):
        misfit = (((self.y - self.parameters(u)[:8]) / self.sigma) ** 2).sum()
        return _half_cauchy(u[9], 5) - (misfit + u[:8] @ u[:8] + u[8] ** 2 / 25) / 2

    def given_scales(self):
        """On a grid of the scale: its log, its log density, and the others' means and variances."""
        for log_tau in np.arange(-35, 9, 0.1):
            to_theta = np.c_[np.exp(log_tau) * np.eye(8), np.ones(8)]
            prior = np.r_[np.ones(8), 1 / 25]
            evidence, mean, covariance = _given_scale(to_theta, self.y, self.sigma**2, prior)
            linear = np.r_[to_theta, np.eye(9)[8:]]
            height = evidence + float(_half_cauchy(log_tau, 5))
            yield log_tau, height, linear @ mean, np.diag(linear @ covariance @ linear.T)

    def moments(self):
        return _mixture_moments(self)


class Regression:
    """Normal linear regression with a half-Cauchy(2.5) prior on the noise's scale."""

    def __init__(self, design, y, prior_precision):
        self.design, self.y, self.dimension = design, y, design.shape[1] + 1
        self.prior = np.full(design.shape[1], prior_precision)

    def parameters(self, u):
        return u.at[-1].set(_jax()[1].exp(u[-1]))

    def log_density(self, u):
        misfit = ((self.y - self.design @ u[:-1]) ** 2).sum() * _jax()[1].exp(-2 * u[-1])
        prior = _half_cauchy(u[-1], 2.5) - self.prior @ u[:-1] ** 2 / 2
        return prior - misfit / 2 - len(self.y) * u[-1]

    def given_scales(self):
        typical = np.sqrt(np.linalg.lstsq(self.design, self.y)[1][0] / len(self.y))
        for log_sigma in np.log(typical) + np.arange(-0.7, 0.7, 0.01):
            noise = np.full(len(self.y), np.exp(2 * log_sigma))
            evidence, mean, covariance = _given_scale(self.design, self.y, noise, self.prior)
            height = evidence + float(_half_cauchy(log_sigma, 2.5))
            yield log_sigma, height, mean, np.diag(covariance)

    def moments(self):
        return _mixture_moments(self)


def kidiq():
    data = _data("kidiq")
    return Regression(np.c_[np.ones(434), data["mom_hs"], data["mom_iq"]], data["kid_score"], 0.0)


def autoregression():
    lags = np.lib.stride_tricks.sliding_window_view(_data("arK")["y"], 6)
    return Regression(np.c_[np.ones(len(lags)), lags[:, -2::-1]], lags[:, -1], 0.01)


def _product_rule(model, centre, root, nodes, log_weights):
    """Moments by one rule in each coordinate of ``centre + root @ z``."""
    jax, _ = _jax()
    index = np.indices([len(nodes)] * len(centre), np.int8).reshape(len(centre), -1).T
    points = centre + nodes[index] @ root.T
    logs = np.array(jax.lax.map(model.log_density, points, batch_size=256))
    parameters = np.array(jax.vmap(model.parameters)(points))
    logs = np.nan_to_num(logs, nan=-np.inf) + log_weights[index].sum(axis=1)
    return _averaged(logs, np.c_[parameters, parameters**2])


class Wells:
    """Logistic regression on distance, arsenic and education, with flat priors."""

    dimension = 4

    def __init__(self):
        data = _data("wells_data")
        self.design = np.c_[np.ones(3020), data["dist"] / 100, data["arsenic"], data["educ"] / 4]
        self.y = data["switched"]

    def parameters(self, u):
        return u

    def log_density(self, u):
        return self.y @ self.design @ u - _jax()[1].logaddexp(0, self.design @ u).sum()

    def moments(self):
        jax, mode = _jax()[0], np.zeros(self.dimension)
        for _ in range(8):
            covariance = np.linalg.inv(-jax.hessian(self.log_density)(mode))
            mode = mode + covariance @ jax.grad(self.log_density)(mode)
        nodes, weights = np.polynomial.hermite_e.hermegauss(12)
        root = np.linalg.cholesky(covariance)
        return _product_rule(self, np.array(mode), root, nodes, np.log(weights) + nodes**2 / 2)


class Garch:
    """GARCH(1, 1) with flat priors on mu, alpha0 > 0, and alpha1 + beta1 < 1."""

    dimension = 4

    def __init__(self):
        data = _data("garch")
        self.y, self.first_variance = data["y"], data["sigma1"] ** 2

    def parameters(self, u):
        jax, jnp = _jax()
        alpha, share = jax.nn.sigmoid(u[2:])
        return jnp.array([u[0], jnp.exp(u[1]), alpha, (1 - alpha) * share])

    def log_density(self, u):
        jax, jnp = _jax()
        mu, floor, alpha, beta = self.parameters(u)
        squares = (self.y - mu) ** 2
        _, variance = jax.lax.scan(
            lambda v, square: (floor + alpha * square + beta * v, v), self.first_variance, squares
        )
        up, down = jax.nn.log_sigmoid(u[2:]), jax.nn.log_sigmoid(-u[2:])
        jacobian = u[1] + up.sum() + down.sum() + down[0]
        return jacobian - (jnp.log(variance) + squares / variance).sum() / 2

    def moments(self):
        # The trapezoid rule after a sinh map, which suits the logits' exponential tails.
        t = np.linspace(-2.9, 2.9, 39)
        centre, root = np.array([5.05, 0.3, 0.3, 1.0]), np.diag([0.15, 0.55, 1.1, 2.0])
        return _product_rule(self, centre, root, np.sinh(t), np.log(np.cosh(t)))


MODELS = {"eight schools": Schools, "kidiq": kidiq, "arK": autoregression, "wells": Wells,
          "garch": Garch}  # fmt: skip


def _cached(compute):
    @wraps(compute)
    def load(name):
        path = CACHE / f"{compute.__name__}-{name}.npz"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            np.savez(path, *compute(name))
        return tuple(np.load(path).values())

    return load


@_cached
def true_moments(name):
    """The parameters' means, and the means of their squares."""
    return np.split(MODELS[name]().moments(), 2)


@_cached
def nuts_draws(name):
    """Parameters, unconstrained draws and scores, each of shape (repeat, chain, draw, ·)."""
    jax, model = _jax()[0], MODELS[name]()
    from numpyro.infer import MCMC, NUTS

    kernel = NUTS(potential_fn=lambda u: -model.log_density(u))
    run = MCMC(kernel, num_warmup=1000, num_samples=REPEATS * CHAINS * DRAWS, progress_bar=False)
    run.run(jax.random.key(1), init_params=np.full(model.dimension, 0.1), extra_fields=["z_grad"])
    draws, scores = run.get_samples(), -run.get_extra_fields()["z_grad"]
    tables = jax.vmap(model.parameters)(draws), draws, scores
    return [np.reshape(table, (REPEATS, CHAINS, DRAWS, -1)) for table in tables]


@_cached
def walk_draws(name):
    """As `nuts_draws`, by random-walk Metropolis from some of those draws."""
    jax, model, known = _jax()[0], MODELS[name](), nuts_draws(name)[1]
    points = known.reshape(-1, model.dimension)
    log_density = jax.jit(jax.vmap(model.log_density))
    root, rng = np.linalg.cholesky(np.cov(points.T)), np.random.default_rng(1)
    draws = walk(lambda u: np.asarray(log_density(u)), points[::DRAWS], root, rng, DRAWS)
    scores = jax.lax.map(jax.vmap(jax.grad(model.log_density)), draws)
    tables = jax.vmap(jax.vmap(model.parameters))(draws), draws, scores
    return [np.reshape(table, (*known.shape[:3], -1)) for table in tables]
