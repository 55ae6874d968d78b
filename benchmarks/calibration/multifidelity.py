"""Coverage when the covariance of the models is estimated from the same draws."""

from functools import partial

import numpy as np
from scipy import special

import cvmc
from benchmarks.calibration import Case

POLYNOMIAL = [partial(lambda power, x: x**power, power) for power in (5, 4, 3, 2, 1)]
POLYNOMIAL_COSTS = [1, 0.1, 0.01, 0.001, 0.0001]
# Each level adds the next term of the exponential's series.
SERIES = [np.exp, lambda z: 1 + z + z**2 / 2 + z**3 / 6, lambda z: 1 + z]
THRESHOLDS = [partial(lambda level, z: z > level, level) for level in (2.0, 1.97, 1.8)]
HEAVY = [
    lambda t: t[:, 0] + 0.2 * t[:, 1],
    lambda t: t[:, 0] + 0.2 * t[:, 2],
    lambda t: np.tanh(t[:, 0] / 3),
]
USELESS = [lambda x: x[:, 0] + 0.3 * x[:, 9], *(partial(lambda j, x: x[:, j], j) for j in range(9))]
LEVELS = [
    partial(lambda j, x: np.sin(x[:, 0]) + x[:, 1 : j + 2] @ 0.6 ** np.arange(11, 10 - j, -1), j)
    for j in range(12)
]


def uniform(rng, size):
    return rng.random(size)


def normal(width=None):
    return lambda rng, size: rng.normal(size=size if width is None else (size, width))


def simulated(problem, models, sampler, costs, budget, truth):
    def run(rng):
        return cvmc.multifidelity.simulate(models, sampler, costs=costs, budget=budget, rng=rng)

    return Case("multifidelity.simulate", f"{problem}, budget {budget:,}", run, truth, repeats=400)


def tabled(problem, models, sampler, counts, truth):
    """`counts` maps each set of models to its rows."""

    def run(rng):
        parts = []
        for members, count in counts.items():
            inputs = sampler(rng, count)
            parts.append(
                [
                    f(inputs) if j in members else np.full(count, np.nan)
                    for j, f in enumerate(models)
                ]
            )
        table = np.concatenate(parts, axis=1).T
        return cvmc.multifidelity.estimate(table[np.argsort(table[:, -1])])

    return Case("multifidelity.estimate", problem, run, truth, repeats=400)


CASES = [
    simulated("five polynomials", POLYNOMIAL, uniform, POLYNOMIAL_COSTS, 100, 1 / 6),
    simulated("five polynomials", POLYNOMIAL, uniform, POLYNOMIAL_COSTS, 25, 1 / 6),
    simulated("exp(Z) and its series", SERIES, normal(), [1, 0.05, 0.01], 100, np.exp(0.5)),
    simulated("exp(Z) and its series", SERIES, normal(), [1, 0.05, 0.01], 2000, np.exp(0.5)),
    simulated(
        "a 2% event at three thresholds",
        THRESHOLDS,
        normal(),
        [1, 0.1, 0.01],
        1000,
        special.ndtr(-2),
    ),
    simulated(
        "t(3) inputs", HEAVY, lambda rng, size: rng.standard_t(3, (size, 3)), [1, 0.1, 0.01], 100, 0
    ),
    simulated("eight useless models of ten", USELESS, normal(10), [1] + [0.01] * 9, 100, 0),
    simulated("twelve levels", LEVELS, normal(13), 0.5 ** np.arange(12), 200, 0),
    tabled(
        "12 nested runs, sorted",
        POLYNOMIAL[::2],
        uniform,
        {(0, 1, 2): 12, (1, 2): 100, (2,): 2000},
        1 / 6,
    ),
    tabled(
        "pairs of levels, no complete row",
        POLYNOMIAL[:3],
        uniform,
        {(0, 1): 30, (1, 2): 300, (2,): 3000},
        1 / 6,
    ),
    tabled("exp(Z), 200 runs", SERIES, normal(), {(0, 1, 2): 200, (1, 2): 5000}, np.exp(0.5)),
]
