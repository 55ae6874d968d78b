"""The time to a given error on Genz's integrands, as a geometric mean over his six families.

Each problem's peer is the quickest of `qmc_quad` and three QMCPy rules, among those whose root mean
square error is within the tolerance. `qmc_quad` cannot stop by itself, so its points are doubled
from its default until its interval is narrow enough. The last row tells it the answer to that
search for free. The peers hold their points in memory, so they are cut off at a limit, and then
count as exact. Each call here returns its error.
"""

import itertools
import time
from importlib.util import find_spec

import numpy as np
from scipy import integrate, stats

import cvmc
from benchmarks import genz
from benchmarks.harness import Row, peak_megabytes
from benchmarks.integrands import PAYOFFS, held_out
from benchmarks.studies.expect_peers import payoff_costs

# The tolerances, as shares of the integrand's standard deviation.
SHARES = {2: (1e-3, 1e-4, 1e-5), 10: (1e-2, 1e-3, 1e-4), 50: (1e-2, 2e-3, 4e-4)}
SEEDS = itertools.count(1)
REPEATS = 5
MOST_NUMBERS = 1 << 22
PEER = "best of qmc_quad and QMCPy" if find_spec("qmcpy") else "qmc_quad"


def ours(problem, atol):
    cube = [stats.uniform()] * problem.dimension

    def run():
        result = cvmc.expect(problem.f, cube, atol=atol, rng=next(SEEDS))
        assert result.converged
        return result.value - problem.truth

    return run


def qmc_quad(problem, atol):
    """One call that doubles the points, and one that has the least number that will do."""
    corner, quantile = np.ones(problem.dimension), stats.t.isf(0.025, 7)

    def run(points):
        return integrate.qmc_quad(
            lambda x: problem.f(x.reshape(len(x), -1).T),
            0 * corner,
            corner,
            n_points=points,
            qrng=stats.qmc.Sobol(problem.dimension, rng=next(SEEDS)),
        )

    def search(points):
        while quantile * (result := run(points)).standard_error > atol:
            if 2 * points * problem.dimension > MOST_NUMBERS:
                return points, 0
            points *= 2
        return points, result.integral - problem.truth

    least, error = search(32)
    return [lambda: search(1024)[1], lambda: run(least) and error]


def qmcpy_rules(problem, atol):
    import qmcpy

    # Its lattice has 2²⁰ points.
    limit = 1 << min((4 * MOST_NUMBERS // problem.dimension).bit_length() - 1, 20)

    def rule(criterion, points, replications=None, **options):
        def run():
            sampler = points(problem.dimension, replications=replications, seed=next(SEEDS))
            integrand = qmcpy.CustomFun(
                qmcpy.Uniform(sampler),
                lambda x: problem.f(x.reshape(-1, problem.dimension)).reshape(x.shape[:-1]),
            )
            value, data = criterion(integrand, abs_tol=atol, n_limit=limit, **options).integrate()
            return (float(value) - problem.truth) * (data.n_total < limit)

        return run

    return [
        rule(qmcpy.CubQMCNetG, qmcpy.DigitalNetB2),
        rule(qmcpy.CubQMCLatticeG, qmcpy.Lattice),
        rule(qmcpy.CubQMCRepStudentT, qmcpy.DigitalNetB2, replications=16, alpha=0.05),
    ]


def median_times(problem, atol):
    """Ours, the best peer's, and the best if `qmc_quad` need not search. Long calls run once."""
    calls = [ours(problem, atol), *qmc_quad(problem, atol)]
    calls += qmcpy_rules(problem, atol) if find_spec("qmcpy") else []
    times, errors = [[] for _ in calls], [[] for _ in calls]
    for _ in range(REPEATS):
        for call, own_times, own_errors in zip(calls, times, errors):
            if sum(own_times) < 0.2 or call is calls[0]:
                began = time.perf_counter()
                own_errors.append(call() / atol)
                own_times.append(time.perf_counter() - began)
    seconds = np.array([np.median(each) for each in times])
    is_off = np.array([np.mean(np.square(each)) > 1 for each in errors])
    # Whoever misses the tolerance, cvmc included, is charged the slowest time.
    own, searching, told, *others = np.where(is_off, seconds.max(), seconds)
    return own, min([searching, *others]), min([told, *others])


def payoff_rows():
    """Variance times seconds on the payoffs that were set aside, as a geometric mean."""
    for n, repeats in (1 << 15, 12), (1 << 18, 4):
        costs = [payoff_costs(each, n, repeats)[:2] for each in held_out(PAYOFFS)]
        own, theirs = stats.gmean(costs)
        peer = "SciPy's Sobol on the principal components"
        yield Row(f"four payoffs, {n:,} points", own, peer, theirs, unit="variance x s")


def rows():
    yield from payoff_rows()
    everything = []
    for dimension, shares in SHARES.items():
        problems = [genz.problem(family, dimension) for family in genz.DIFFICULTY]
        for share in shares:
            times = [median_times(each, share * each.spread) for each in problems]
            everything += times
            own, theirs, _ = stats.gmean(times)
            peak = peak_megabytes(ours(problems[0], share * problems[0].spread))
            work = f"Genz, d={dimension}, error {share:g} sd"
            yield Row(work, own, PEER, theirs, target=None, peak_megabytes=peak)
    own, theirs, told = stats.gmean(everything)
    yield Row("Genz, all of these", own, PEER, theirs)
    yield Row("Genz, all of these", own, f"{PEER}, told its size", told, target=None)
