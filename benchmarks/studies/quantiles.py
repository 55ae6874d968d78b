"""`python -m benchmarks.studies.quantiles [PART...]`: the posterior table against exact quantiles.

The parts are densities, hierarchy, posteriors and emcee. See docs/benchmarks/posterior.md.
"""

import sys
import warnings

import numpy as np
from scipy import stats

import cvmc
from benchmarks.harness import heading
from benchmarks.studies import densities, posteriors
from benchmarks.studies.densities import metropolis, mixture_quantiles
from benchmarks.studies.hierarchy import Hierarchy
from cvmc.mcmc.adapters import Posterior
from cvmc.mcmc.summary_quantities import chosen_quantities
from cvmc.mcmc.summary_statistics import summarise

LEVELS = (0.05, 0.5, 0.95)


def table_of(variables, draws, scores, log_density=None, support="real"):
    """What `summary` gives once it has read a sampler's output."""
    output = Posterior("arrays", variables, {"u": draws}, {"u": scores}, log_density=log_density)
    return summarise(output, *chosen_quantities(output, None, None), LEVELS, support, "auto")


def _funnel_quantiles():
    v = np.linspace(-8, 8, 161)[:, None]
    others = mixture_quantiles(stats.norm.pdf(v[:, 0]) / 10, 0 * v, np.exp(v / 2), LEVELS)
    return np.vstack([stats.norm.ppf(LEVELS), others, others])


# Each density in three coordinates, and their exact quantiles.
DENSITIES = {
    "log-gamma": (densities.log_gamma(3, 0.0), np.log(stats.gamma(4, scale=1 / 4).ppf(LEVELS))),
    "t(5)": (densities.student(3, 5), stats.t(5).ppf(LEVELS)),
    "sinh-normal": (densities.sinh_normal(3), np.sinh(stats.norm.ppf(LEVELS))),
    "funnel": (densities.funnel(3), _funnel_quantiles()),
    "two modes": (
        densities.two_modes(3),
        mixture_quantiles(np.full(2, 0.5), np.array([[-1.5], [1.5]]), np.ones((2, 1)), LEVELS),
    ),
    "half-normal": (densities.half_normal(3), stats.halfnorm.ppf(LEVELS)),
}


def report(problem, tables, truth, rows=slice(None)):
    ours, plain, errors = (
        np.array([getattr(table, key)[rows] for table in tables])
        for key in ("quantiles", "plain_quantiles", "mcse_quantiles")
    )
    gains = ((plain - truth) ** 2).mean(axis=0) / ((ours - truth) ** 2).mean(axis=0)
    by_level = " | ".join(f"{gain:,.1f}" for gain in np.exp(np.log(gains).mean(axis=0)))
    covered = 100 * np.mean(np.abs(ours - truth) <= 1.96 * errors)
    print(f"| {problem} | {len(tables)} | {by_level} | {gains.min():,.1f} | {covered:.0f} |")


def study_densities():
    for name, (density, truth) in DENSITIES.items():
        runs = (metropolis(density, np.random.default_rng(seed), 4, 1000) for seed in range(20))
        tables = [table_of({"x": x}, x, density.score(x), None, density.support) for x in runs]
        report(f"{name}, random walk", tables, truth)


def study_hierarchy():
    model, tables = Hierarchy(), []
    for u in np.split(model.sample(np.random.default_rng(2), 4 * 20, 1000), 20):
        heights, scores = model.log_density_and_score(u)
        tables.append(table_of(model.variables(u), u, scores, heights))
    truth = model.quantiles(LEVELS)
    report("hierarchy, all 89 parameters", tables, truth)
    report("hierarchy, the group sd", tables, truth[-2:-1], slice(-2, -1))


def study_posteriors():
    for name in ("kidiq", "arK", "eight schools"):
        tables = [table_of({"x": x}, u, s) for x, u, s in zip(*posteriors.nuts_draws(name))]
        truth = posteriors.true_quantiles(name, LEVELS)
        if name == "eight schools":
            report(f"{name}, mu and tau", tables, truth[8:], slice(8, None))
            report(f"{name}, theta = mu + tau·z", tables, truth[:8], slice(8))
        else:
            report(name, tables, truth)


def emcee_table(rng, steps):
    import emcee

    density = DENSITIES["log-gamma"][0]
    sampler = emcee.EnsembleSampler(16, 3, density.log_density, vectorize=True)
    sampler.random_state = np.random.RandomState(rng.integers(2**32)).get_state()
    sampler.run_mcmc(density.sample(rng, 16), steps)
    return cvmc.mcmc.summary(sampler, model=density.score, support="real", discard=0)


def study_emcee():
    tables = [emcee_table(np.random.default_rng(seed), 1000) for seed in range(20)]
    report("log-gamma, emcee, 16 x 1,000", tables, DENSITIES["log-gamma"][1])


if __name__ == "__main__":
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    heading("Posterior", "Runs", "Gain, q5", "Gain, q50", "Gain, q95", "Least gain", "Covered, %")
    for part in sys.argv[1:] or ("posteriors", "hierarchy", "densities", "emcee"):
        globals()[f"study_{part}"]()
