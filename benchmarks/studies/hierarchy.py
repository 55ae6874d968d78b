"""A hierarchical regression shaped like the radon study, with exact quantiles by quadrature.

There are 919 observations in 85 groups of very unequal size: y = a[group] + beta·x + noise, with
a ~ N(mu, tau²). The coordinates are a, beta, mu, log tau and log sigma. The priors are N(0, 10²)
for beta and mu, and half-normal(1) for tau and sigma.
"""

from functools import cached_property

import numpy as np

from benchmarks.studies.densities import grid_quantiles, mixture_quantiles


class Hierarchy:
    def __init__(self, groups=85, observations=919, spread=0.33, seed=1):
        rng = np.random.default_rng(seed)
        sizes = rng.lognormal(0, 1.1, groups)
        extra = rng.choice(groups, observations - groups, p=sizes / sizes.sum())
        self.group, self.groups = np.sort(np.r_[np.arange(groups), extra]), groups
        self.x = (rng.random(observations) < 0.17).astype(float)
        effects = rng.normal(1.5, spread, groups)
        self.y = effects[self.group] - 0.7 * self.x + 0.76 * rng.normal(size=observations)
        design = np.c_[np.eye(groups)[self.group], self.x, np.zeros(observations)]
        contrast = np.c_[np.eye(groups), np.zeros(groups), -np.ones(groups)]
        self.gram, self.pull, self.link = (
            design.T @ design,
            design.T @ self.y,
            contrast.T @ contrast,
        )
        self.prior = np.diag(np.r_[np.zeros(groups), 0.01, 0.01])

    def variables(self, u):
        """The parameters by name, on their own scales."""
        tau, sigma = np.exp(u[..., -2]), np.exp(u[..., -1])
        return {"a": u[..., :-4], "beta": u[..., -4], "mu": u[..., -3], "tau": tau, "sigma": sigma}

    def parameters(self, u):
        return np.concatenate([u[..., :-2], np.exp(u[..., -2:])], axis=-1)

    def log_likelihood(self, u):
        residuals = self.y - u[..., self.group] - u[..., -4:-3] * self.x
        return -((residuals * np.exp(-u[..., -1:])) ** 2) / 2 - u[..., -1:]

    def log_density_and_score(self, u):
        b, logs = u[..., :-2], u[..., -2:]
        linked, fitted, variances = b @ self.link, b @ self.gram, np.exp(2 * logs)
        squares = np.stack(
            [np.vecdot(b, linked), np.vecdot(b, fitted - 2 * self.pull) + self.y @ self.y], axis=-1
        )
        counts = np.array([self.groups, len(self.y)]) - 1
        height = -(counts * logs + (squares / variances + variances) / 2).sum(axis=-1)
        slopes = (self.pull - fitted) / variances[..., 1:] - linked / variances[..., :1]
        scores = [slopes - b @ self.prior, squares / variances - variances - counts]
        return height - np.vecdot(b, b @ self.prior) / 2, np.concatenate(scores, axis=-1)

    def given_scales(self, logs):
        """The log evidence of (log tau, log sigma), and the others' mean and covariance."""
        tau2, sigma2 = np.exp(2 * np.asarray(logs))
        precision = self.gram / sigma2 + self.link / tau2 + self.prior
        covariance = np.linalg.inv(precision)
        mean = covariance @ self.pull / sigma2
        height = self.log_density_and_score(np.r_[mean, logs])[0]
        return height - np.linalg.slogdet(precision)[1] / 2, mean, covariance

    @cached_property
    def grid(self):
        axes = np.linspace(-2.4, -0.2, 45), np.log(0.76) + np.linspace(-0.2, 0.2, 25)
        cells = [self.given_scales((t, s)) for t in axes[0] for s in axes[1]]
        logs, means, covariances = map(np.array, zip(*cells))
        weights = np.exp(logs - logs.max())
        return axes, weights / weights.sum(), means, covariances

    def quantiles(self, levels):
        """Exact, of shape (parameter, level)."""
        axes, weights, means, covariances = self.grid
        sds, joint = (
            np.sqrt(covariances.diagonal(axis1=1, axis2=2)),
            weights.reshape(len(axes[0]), -1),
        )
        logs = [grid_quantiles(axes[k], np.log(joint.sum(axis=1 - k)), levels) for k in (0, 1)]
        return np.vstack([mixture_quantiles(weights, means, sds, levels), np.exp(logs)])

    def sample(self, rng, chains, draws):
        """Hamiltonian Monte Carlo with a diagonal metric, tuned as NUTS would be."""
        axes, weights, means, covariances = self.grid
        cell = weights.argmax()
        logs = [axes[0][cell // len(axes[1])], axes[1][cell % len(axes[1])]]
        scale = np.r_[np.sqrt(covariances[cell].diagonal()), 0.14, 0.025]
        u = np.r_[means[cell], logs] + scale * rng.normal(size=(chains, len(scale)))
        height, score = self.log_density_and_score(u)
        path = np.empty((chains, draws, len(scale)))
        for t in range(-100, draws):
            momentum = rng.normal(size=u.shape)
            energy = np.vecdot(momentum, momentum) / 2 - height
            step, x, slope = rng.uniform(0.2, 0.35, (chains, 1)) * scale, u, score
            for _ in range(rng.integers(3, 12)):
                momentum = momentum + step / 2 * slope
                x = x + step * momentum
                new_height, slope = self.log_density_and_score(x)
                momentum = momentum + step / 2 * slope
            change = np.vecdot(momentum, momentum) / 2 - new_height - energy
            is_kept = change < rng.exponential(size=chains)
            u, score = np.where(is_kept[:, None], x, u), np.where(is_kept[:, None], slope, score)
            height, path[:, max(t, 0)] = np.where(is_kept, new_height, height), u
        return path
