"""The time to a given error on Genz's integrands, as a geometric mean over his six families.

Each problem's peer is the quickest of four that meet the error. `qmc_quad` cannot stop by itself,
so it is told in advance the least number of points that will do, and is not charged for the search.
"""

import itertools
import time
from importlib.util import find_spec

import numpy as np
from scipy import integrate, stats

import cvmc
from benchmarks import genz
from benchmarks.harness import Row, peak_megabytes

# The tolerances, as shares of the integrand's standard deviation.
SHARES = {2: (1e-3, 1e-4), 10: (1e-2, 1e-3), 50: (1e-2, 2e-3)}
SEEDS = itertools.count(1)
REPEATS = 3
PEER = "the best of qmc_quad and 3 QMCPy rules" if find_spec("qmcpy") else "qmc_quad"


def ours(problem, atol):
    cube = [stats.uniform()] * problem.dimension
    return lambda: cvmc.expect(problem.f, cube, atol=atol, rng=next(SEEDS)).value


def qmc_quad(problem, atol):
    corner, quantile = np.ones(problem.dimension), stats.t.isf(0.025, 7)

    def run(points):
        engine = stats.qmc.Sobol(problem.dimension, rng=next(SEEDS))
        return integrate.qmc_quad(
            lambda x: problem.f(x.reshape(len(x), -1).T),
            0 * corner,
            corner,
            n_points=points,
            qrng=engine,
        )

    points = 32
    while quantile * np.median([run(points).standard_error for _ in range(3)]) > atol:
        points *= 2
    return lambda: run(points).integral


def qmcpy_rules(problem, atol):
    import qmcpy

    def rule(criterion, points, replications=None, **options):
        def run():
            sampler = points(problem.dimension, replications=replications, seed=next(SEEDS))
            integrand = qmcpy.CustomFun(
                qmcpy.Uniform(sampler),
                lambda x: problem.f(x.reshape(-1, problem.dimension)).reshape(x.shape[:-1]),
            )
            return criterion(integrand, abs_tol=atol, **options).integrate()[0]

        return run

    return [
        rule(qmcpy.CubQMCNetG, qmcpy.DigitalNetB2),
        rule(qmcpy.CubQMCLatticeG, qmcpy.Lattice),
        rule(qmcpy.CubQMCRepStudentT, qmcpy.DigitalNetB2, replications=16, alpha=0.05),
    ]


def timed(call):
    began = time.perf_counter()
    value = call()
    return time.perf_counter() - began, value


def median_times(problem, atol):
    """Ours, and the best peer's. One that is far behind on its first run is not run again."""
    calls = [ours(problem, atol), qmc_quad(problem, atol)]
    calls += qmcpy_rules(problem, atol) if find_spec("qmcpy") else []
    runs = [[timed(call)] for call in calls]
    quickest = min(own[0][0] for own in runs[1:])
    for _ in range(REPEATS - 1):
        for call, own in zip(calls, runs):
            if own is runs[0] or own[0][0] < 3 * quickest + 0.05:
                own.append(timed(call))
    seconds, values = np.array([np.median(own, axis=0) for own in runs]).T
    seconds[np.abs(values - problem.truth) > 2 * atol] = np.inf
    return seconds[0], seconds[1:].min()


def rows():
    everything = []
    for dimension, shares in SHARES.items():
        problems = [genz.problem(family, dimension) for family in genz.DIFFICULTY]
        for share in shares:
            times = [median_times(each, share * each.spread) for each in problems]
            everything += times
            own, theirs = stats.gmean(times)
            peak = peak_megabytes(ours(problems[0], share * problems[0].spread))
            work = f"Genz, d={dimension}, error {share:g} sd"
            yield Row(work, own, PEER, theirs, target=None, peak_megabytes=peak)
    own, theirs = stats.gmean(everything)
    yield Row("Genz, all of these", own, PEER, theirs)
