"""Coverage of posterior quantiles and probabilities, and of the table's figures ± 1.96 mcse."""

from types import SimpleNamespace

import numpy as np

from benchmarks.calibration import Case
from benchmarks.studies.densities import independent, metropolis
from benchmarks.studies.hierarchy import Hierarchy
from benchmarks.studies.quantiles import DENSITIES, LEVELS, table_of
from cvmc import mcmc
from cvmc.statistics import Quantile


def as_result(table, values, errors):
    """Some of a table's figures, with the intervals that a reader would make from their errors."""
    return SimpleNamespace(
        value=values,
        confidence_interval=lambda: (values - 1.96 * errors, values + 1.96 * errors),
        findings=table.findings,
    )


def case(estimator, name, sampler, estimate, truth, repeats):
    density = DENSITIES[name][0]

    def run(rng):
        x = sampler(density, rng, 4, 500)
        return estimate(x, density.score(x), density.support)

    return Case(estimator, f"{name}, d = 3, {sampler.__name__}, 4 x 500", run, truth, repeats)


def exact_quantiles(name):
    return np.broadcast_to(DENSITIES[name][1], (3, len(LEVELS)))


def quantiles(name, sampler, repeats=40):
    def estimate(x, scores, support):
        return mcmc.estimate(x, x, scores, support=support, statistic=Quantile(LEVELS))

    truth = exact_quantiles(name).ravel()
    return case("mcmc.estimate, Quantile", name, sampler, estimate, truth, repeats)


def probabilities(name, sampler, repeats=40):
    def estimate(x, scores, support):
        return mcmc.estimate(x[..., None] < exact_quantiles(name), x, scores, support=support)

    truth = np.tile(LEVELS, 3)
    return case("mcmc.estimate, probabilities", name, sampler, estimate, truth, repeats)


def table(name, sampler, repeats=40):
    def estimate(x, scores, support):
        found = table_of({"x": x}, x, scores, None, support)
        values, errors = (
            np.c_[found.sd, found.quantiles],
            np.c_[found.mcse_sd, found.mcse_quantiles],
        )
        return as_result(found, values, errors)

    density = DENSITIES[name][0]
    truth = np.c_[np.sqrt(density.second_moment - density.mean**2), exact_quantiles(name)]
    return case("mcmc.summary, sd and quantiles", name, sampler, estimate, truth, repeats)


def hierarchy(repeats=12):
    model = Hierarchy(groups=40, observations=430)

    def run(rng):
        u = model.sample(rng, 4, 500)
        found = table_of(model.variables(u), u, model.log_density_and_score(u)[1])
        return as_result(found, found.quantiles, found.mcse_quantiles)

    problem = "hierarchy, 44 parameters, Hamiltonian, 4 x 500"
    return Case("mcmc.summary, quantiles", problem, run, model.quantiles(LEVELS), repeats)


CASES = [
    quantiles("funnel", metropolis),
    quantiles("t(5)", independent),
    probabilities("log-gamma", metropolis),
    probabilities("sinh-normal", independent),
    table("log-gamma", metropolis),
    table("two modes", independent),
    hierarchy(),
]
