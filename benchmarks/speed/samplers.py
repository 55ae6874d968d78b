"""`cvmc.mcmc.summary` on real samplers' output. No other tool adds controls to it, so the peers are
the usual ways to do each step, and sampling for longer."""

import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import cvmc
from benchmarks.harness import Row, best_times, race
from cvmc.mcmc.adapters import read_posterior


def write_stan_run(folder: Path, draws: int, parameters: int, quantities: int) -> list[Path]:
    """Four chains of logistic draws and random generated quantities, laid out as CmdStan does."""
    rng, paths = np.random.default_rng(1), []
    names = [f"x.{j + 1}" for j in range(parameters)]
    for chain in range(4):
        x = rng.logistic(size=(draws, parameters))
        lp = -(x + 2 * np.logaddexp(0, -x)).sum(axis=1)
        y = x[:, np.arange(quantities) % parameters] + rng.normal(size=(draws, quantities))
        files = {
            "sample": ([*names, *(f"y.{j + 1}" for j in range(quantities))], [x, y]),
            "diagnostic": (
                [m + n for m in ("", "p_", "g_") for n in names],
                [x, x, np.tanh(x / 2)],
            ),
        }
        for kind, (columns, blocks) in files.items():
            paths.append(folder / f"{kind}_{chain}.csv")
            header = f"# method = sample\n# num_samples = {draws}\nlp__,{','.join(columns)}"
            table = np.column_stack([lp, *blocks])
            np.savetxt(paths[-1], table, "%.8g", ",", header=header, comments="")
    return paths


def read_with_pandas(paths: list[Path]) -> None:
    import pandas

    for path in paths:
        pandas.read_csv(path, comment="#").to_numpy()


def stan_rows() -> Iterator[Row]:
    for draws, parameters, quantities in ((100, 3, 0), (1000, 30, 30), (1000, 100, 1500)):
        with tempfile.TemporaryDirectory() as folder:
            paths = write_stan_run(Path(folder), draws, parameters, quantities)
            yield race(
                f"read and pair Stan files, 4 x {draws:,} x {parameters + quantities:,}",
                partial(read_posterior, paths),
                "pandas.read_csv, reading only",
                partial(read_with_pandas, paths) if find_spec("pandas") else None,
                target=1.5,
            )


def numpyro_rows() -> Iterator[Row]:
    import jax
    import numpyro
    from numpyro import distributions, infer

    def model(features, labels):
        scale = numpyro.sample("scale", distributions.HalfNormal(1.0))
        slopes = numpyro.sample("slopes", distributions.Normal(0, scale).expand(features.shape[1:]))
        numpyro.sample("labels", distributions.Bernoulli(logits=features @ slopes), obs=labels)

    def by_hand(mcmc, *data):
        info = infer.util.initialize_model(jax.random.key(1), model, model_args=data)
        unconstrain = partial(infer.util.unconstrain_fn, model, data, {})
        draws = jax.jit(jax.vmap(unconstrain))(mcmc.get_samples())
        jax.block_until_ready(jax.jit(jax.vmap(jax.grad(info.potential_fn)))(draws))

    rng = np.random.default_rng(1)
    for rows, width in ((100, 3), (3000, 30)):
        features = rng.normal(size=(rows, width))
        labels = rng.logistic(size=rows) < features @ rng.normal(size=width)

        mcmc = infer.MCMC(infer.NUTS(model), num_warmup=500, num_samples=4000, progress_bar=False)

        def sample(mcmc=mcmc, features=features, labels=labels):
            mcmc.run(jax.random.key(1), features, labels)
            jax.block_until_ready(mcmc.get_samples())

        sample()
        work = f"NumPyro logistic regression, {rows:,} x {width}, 4,000 draws"
        yield race(
            f"{work}: unconstrain and score",
            partial(read_posterior, mcmc),
            "NumPyro's utilities under jit and vmap",
            partial(by_hand, mcmc, features, labels),
            rounds=2,
        )
        mcmc.post_warmup_state = mcmc.last_state  # further draws need no warm-up
        ours, theirs = best_times(partial(cvmc.mcmc.summary, mcmc), sample, rounds=1, seconds=0)
        yield Row(f"{work}: summary", ours, "4,000 more draws, a gain of 2x", theirs, target=None)


def rows() -> Iterator[Row]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cvmc.EstimateWarning)
        yield from stan_rows()
        if find_spec("numpyro"):
            yield from numpyro_rows()
