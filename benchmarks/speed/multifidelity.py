"""Allocation beside PyApprox's, and what the driver and the table cost."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import cvmc
from benchmarks.calibration.multifidelity import POLYNOMIAL, POLYNOMIAL_COSTS, uniform
from benchmarks.calibration.multilevel import MILSTEIN_CALL
from benchmarks.harness import Row, best_times, race

ENSEMBLES = json.loads(
    (Path(__file__).parents[2] / "tests/multifidelity/ensembles.json").read_text()
)


def pyapprox_plan(covariance, costs, budget):
    """Of the settings tried, this one comes nearest the optimum; the quicker ones miss by 2x."""
    from pyapprox.optimization.minimize.scipy.slsqp import ScipySLSQPOptimizer
    from pyapprox.statest import groupacv
    from pyapprox.statest.statistics import MultiOutputMean
    from pyapprox.util.backends.numpy import NumpyBkd

    statistic = MultiOutputMean(1, NumpyBkd())
    statistic.set_pilot_quantities(np.array(covariance))
    optimizer = groupacv.GroupACVAllocationOptimizer(
        groupacv.MLBLUEEstimator(statistic, np.array(costs)),
        ScipySLSQPOptimizer(maxiter=1000),
        problem_config=groupacv.AllocationProblemConfig(variable_scaling="log"),
    )
    return optimizer.optimize(budget, min_nhf_samples=5)


def levels(models):
    """A hierarchy in which each level doubles the step and thirds the cost."""
    errors = 0.002 * 1.7 ** np.arange(models)
    return 1 + np.diag(errors**2) + np.outer(errors, errors), 3.0 ** -np.arange(models), 1000.0


def allocation(name, *problem):
    theirs = partial(pyapprox_plan, *problem) if find_spec("pyapprox") else None
    ours = partial(cvmc.multifidelity.allocate, *problem)
    return race(
        f"allocate, {name}", ours, "PyApprox MLBLUE, SLSQP in logs", theirs, target=10, rounds=2
    )


def squared_error_at_budget(budget, repeats=200):
    run = partial(cvmc.multifidelity.simulate, POLYNOMIAL, uniform, costs=POLYNOMIAL_COSTS)
    errors = [run(budget=budget, rng=seed).value - 1 / 6 for seed in range(repeats)]
    work = f"multifidelity.simulate, five polynomials, budget {budget}"
    plain = (1 / 11 - 1 / 36) / budget
    return Row(work, np.mean(np.square(errors)), "plain Monte Carlo", plain, 100, "MSE")


def nested_by_hand(table):
    """Multifidelity Monte Carlo on nested runs, with no error bar."""
    ran = ~np.isnan(table)
    covariance = np.cov(table[ran[:, 0]], rowvar=False)
    steps = [
        table[ran[:, j], j].mean() - table[ran[:, j - 1], j].mean()
        for j in range(1, table.shape[1])
    ]
    return table[ran[:, 0], 0].mean() + (covariance[0] / covariance.diagonal())[1:] @ steps


def multilevel_by_hand(level, rms_error, rng):
    """The usual adaptive loop. A quarter of the squared error goes to the bias."""
    sums, more = np.zeros((3, 3)), np.full(3, 1000)
    while more.any():
        for number, count in enumerate(more):
            for start in range(0, count, 16_384):
                fine, coarse = level(rng, number, min(count - start, 16_384))
                gaps = fine - coarse if number else fine
                sums[number] += len(gaps), gaps.sum(), gaps @ gaps
        means = sums[:, 1] / sums[:, 0]
        variances = sums[:, 2] / sums[:, 0] - means**2
        for attempt in range(2):
            costs = 2.0 ** np.arange(len(variances))
            wanted = np.sqrt(variances / costs) * np.sqrt(variances * costs).sum()
            more = np.maximum(wanted / (0.75 * rms_error**2) - sums[:, 0], 0).astype(int)
            more *= more > 0.01 * sums[:, 0]
            bias = np.abs(means[-3:] / [4, 2, 1]).max()
            if attempt or more.any() or bias <= rms_error / 2:
                break
            sums, variances = np.vstack([sums, [0, 0, 0]]), np.append(variances, variances[-1] / 4)
    return means.sum(), len(means)


def multilevel(atol):
    """At atol/1.96, the loop's root mean square error is that of an unbiased run to `atol`."""
    ours = partial(cvmc.multifidelity.multilevel, MILSTEIN_CALL, atol=atol, rng=1)
    work = f"multilevel, Milstein call to {atol}: {len(ours().details['levels'])} levels"

    def theirs():
        return multilevel_by_hand(MILSTEIN_CALL, atol / 1.96, np.random.default_rng(1))

    return race(work, ours, "an adaptive loop by hand", theirs, target=1)


def rows():
    yield from map(multilevel, (0.05, 0.012, 0.007))
    five = ENSEMBLES["polynomial"]
    yield allocation("five polynomials", five["covariance"], five["costs"], five["budget"])
    for models in (3, 6):
        yield allocation(f"{models} levels", *levels(models))
    (seconds,) = best_times(partial(cvmc.multifidelity.allocate, *levels(12)))
    yield Row("allocate, 12 levels", seconds, "one second", 1.0, target=1)
    yield squared_error_at_budget(100)
    table = np.random.default_rng(1).random((2_000_000, 1)) ** np.array([5, 3, 1])
    table[2_000:, 0] = table[100_000:, 1] = np.nan
    ours, theirs = (partial(f, table) for f in (cvmc.multifidelity.estimate, nested_by_hand))
    yield race("multifidelity.estimate, 2,000,000 x 3", ours, "MFMC by hand, no error", theirs)
