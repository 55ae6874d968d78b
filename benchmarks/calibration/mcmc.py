"""Coverage of the Stein methods, pooled over targets. NUTS is in `benchmarks.studies.stein`."""

import numpy as np

from benchmarks.calibration import Case
from benchmarks.studies import densities
from benchmarks.studies.densities import independent, metropolis
from cvmc import mcmc

METHODS = {
    "auto": "auto",
    "Polynomial": mcmc.Polynomial(),
    "ControlFunctional": mcmc.ControlFunctional(),
}


def moments(method, name, density, sampler, chains, draws, repeats):
    """The means and mean squares of the first three coordinates."""

    def run(rng):
        x = sampler(density, rng, chains, draws)
        values = np.concatenate([x[..., :3], x[..., :3] ** 2], axis=-1)
        return mcmc.estimate(
            values, x, density.score(x), support=density.support, method=METHODS[method]
        )

    problem = f"{name}, d = {len(density.mean)}, {sampler.__name__}, {chains} x {draws:,}"
    truth = np.r_[density.mean[:3], density.second_moment[:3]]
    return Case(f"mcmc.estimate, {method}", problem, run, truth, repeats)


CASES = [
    moments("auto", "log-gamma", densities.log_gamma(3), metropolis, 4, 500, 150),
    moments("auto", "funnel", densities.funnel(3), metropolis, 4, 500, 150),
    moments("auto", "two modes", densities.two_modes(3), metropolis, 4, 500, 150),
    moments("auto", "half-normal", densities.half_normal(3), metropolis, 4, 250, 100),
    moments("auto", "log-gamma", densities.log_gamma(3), independent, 1, 100, 400),
    moments("auto", "sinh-normal", densities.sinh_normal(1), independent, 4, 500, 150),
    moments("auto", "t(10)", densities.student(100, 10), independent, 4, 500, 150),
    moments("Polynomial", "log-gamma", densities.log_gamma(3), metropolis, 4, 1000, 300),
    moments("Polynomial", "t(10)", densities.student(10, 10), independent, 4, 250, 400),
    moments("ControlFunctional", "log-gamma", densities.log_gamma(3), metropolis, 4, 250, 150),
    moments("ControlFunctional", "t(10)", densities.student(3, 10), independent, 1, 200, 200),
]
