"""The whole posterior table: its time against its targets, and its gain per total second.

The rival is to sample for longer. A gain of g in a figure's variance is worth g times the sampling
time, without the warm-up, and costs the sampling time and the summary's together.
"""

import time
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

import cvmc
from benchmarks.harness import Row, best_times
from benchmarks.studies.hierarchy import Hierarchy
from benchmarks.studies.quantiles import table_of


def nuts(model):
    """Four chains of 1,000 draws, and the seconds that they take once compiled and warmed up."""
    import jax
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    exp = jax.numpy.exp

    def potential(u):
        a, (beta, mu, log_tau, log_sigma) = u[:-4], u[-4:]
        within = ((model.y - a[model.group] - beta * model.x) ** 2).sum() * exp(-2 * log_sigma)
        between = ((a - mu) ** 2).sum() * exp(-2 * log_tau)
        priors = (beta**2 + mu**2) / 100 + exp(2 * log_tau) + exp(2 * log_sigma)
        volume = (model.groups - 1) * log_tau + (len(model.y) - 1) * log_sigma
        return (within + between + priors) / 2 + volume

    run = MCMC(NUTS(potential_fn=potential), num_warmup=1000, num_samples=4000, progress_bar=False)
    start = np.r_[np.random.default_rng(1).normal(1.5, 0.3, model.groups), -0.7, 1.5, -1, -0.3]
    run.run(jax.random.key(1), init_params=start)
    for _ in range(2):
        run.post_warmup_state, began = run.last_state, time.perf_counter()
        run.run(jax.random.key(2))
        draws = np.array(run.get_samples())
    return draws.reshape(4, 1000, -1), time.perf_counter() - began


def timed_table(model, u, **more):
    heights, scores = model.log_density_and_score(u)
    call, tables = partial(table_of, model.variables(u) | more, u, scores, heights), []
    (seconds,) = best_times(lambda: tables.append(call()), rounds=2, seconds=0)
    return tables[-1], seconds


def rows() -> Iterator[Row]:
    if not find_spec("numpyro"):
        return
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    model = Hierarchy(groups=96, observations=1000)
    u, sampling = nuts(model)
    table, seconds = timed_table(model, u)
    yield Row("posterior table, 100 parameters, 4 x 1,000", seconds, "the target", 1.5, 1)
    for figure, gains in {
        "means": table.gain,
        "sds": table.gain_sd,
        "quantiles": table.gain_quantiles,
        "mean of the group sd": table.gain[-2],
        "quantiles of the group sd": table.gain_quantiles[-2],
    }.items():
        longer = float(np.exp(np.log(gains).mean())) * sampling
        work = f"the same, sampling and table: {figure}"
        yield Row(work, sampling + seconds, "NUTS for as long as matches it", longer)
    further = timed_table(model, u, log_lik=model.log_likelihood(u))[1] - seconds
    yield Row("the same, 1,000 further log_lik columns", further, "the target", 2.0, 1)
    model = Hierarchy(groups=396, observations=4000)
    seconds = timed_table(model, nuts(model)[0])[1]
    yield Row("posterior table, 400 parameters, 4 x 1,000", seconds, "the target", 6.0, 1)
