"""`python -m benchmarks.studies.stein [posteriors] [densities]`: the accuracy of "auto".

The targets are each parameter and its square. A gain is the plain mean's squared error over the
method's, each averaged over the repeats and taken against exact truth.
"""

import sys
import warnings

import numpy as np

import cvmc
from benchmarks.harness import heading
from benchmarks.studies import densities, posteriors
from benchmarks.studies.densities import independent, metropolis

# The errors of the quadrature, relative to each moment.
TRUTH_ERROR = 1e-13
DENSITIES = [
    ("log-gamma", densities.log_gamma(200), independent, 4, 1000, 10),
    ("t(10)", densities.student(200, 10), independent, 4, 1000, 10),
    ("log-gamma", densities.log_gamma(30), independent, 4, 1000, 20),
    ("sinh-normal", densities.sinh_normal(3), independent, 4, 250, 200),
    ("sinh-normal", densities.sinh_normal(3), metropolis, 4, 250, 200),
    ("funnel", densities.funnel(5), metropolis, 4, 250, 200),
    ("two modes", densities.two_modes(3), metropolis, 4, 250, 200),
    ("half-normal", densities.half_normal(3), metropolis, 4, 250, 200),
    ("log-gamma", densities.log_gamma(10), independent, 1, 30, 400),
    ("sinh-normal", densities.sinh_normal(3), independent, 1, 30, 400),
    ("log-gamma", densities.log_gamma(10), metropolis, 1, 100, 400),
    ("sinh-normal", densities.sinh_normal(3), metropolis, 1, 100, 400),
]


def score(runs, truth, method="auto", support="real"):
    """Each moment's gain, and the share covered, over runs of (parameters, draws, scores)."""
    errors, covered, floor = [], [], TRUTH_ERROR * np.abs(truth)
    for parameters, draws, scores in runs:
        values = np.concatenate([parameters, parameters**2], axis=-1)
        result = cvmc.mcmc.estimate(values, draws, scores, support=support, method=method)
        low, high = result.confidence_interval()
        errors.append(np.hypot([result.plain.value - truth, result.value - truth], floor))
        covered.append((low - floor <= truth) & (truth <= high + floor))
    plain, adjusted = np.mean(np.square(errors), axis=0)
    return plain / adjusted, np.mean(covered)


def typical(gains):
    return np.exp(np.log(gains).mean())


def show(*cells):
    texts = (f"{c:.1e}" if c >= 1e5 else f"{c:,.{0 if c >= 10 else 1}f}" for c in cells[1:])
    print("|", " | ".join([cells[0], *texts]), "|", flush=True)


def on_posteriors():
    heading("Posterior", "Order 2", "Order 3", "auto", "Lead", "Lead, means only",
            "Least gain", "Covered, %")  # fmt: skip
    for sampler, load in (("NUTS", posteriors.nuts_draws), ("walk", posteriors.walk_draws)):
        for name in posteriors.MODELS:
            runs, truth = list(zip(*load(name))), np.concatenate(posteriors.true_moments(name))
            peers = [score(runs, truth, cvmc.mcmc.Polynomial(order))[0] for order in (2, 3)]
            gains, covered = score(runs, truth)
            leads = [
                typical(gains[part]) / max(typical(peer[part]) for peer in peers)
                for part in (slice(None), slice(len(truth) // 2))
            ]
            cells = *map(typical, [*peers, gains]), *leads, gains.min(), 100 * covered
            show(f"{name}, {sampler}", *cells)


def on_densities():
    heading("Density", "Gain, means", "Gain, squares", "Least gain", "Covered, %")
    for name, density, sampler, chains, length, repeats in DENSITIES:
        rng, d = np.random.default_rng(1), len(density.mean)
        paths = (sampler(density, rng, chains, length) for _ in range(repeats))
        runs = ((x, x, density.score(x)) for x in paths)
        gains, covered = score(runs, density.moments, support=density.support)
        label = f"{name}, d = {d}, {sampler.__name__}, {chains} x {length:,}"
        show(label, typical(gains[:d]), typical(gains[-d:]), gains.min(), 100 * covered)


if __name__ == "__main__":
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    for part in sys.argv[1:] or ["posteriors", "densities"]:
        {"posteriors": on_posteriors, "densities": on_densities}[part]()
