"""A frozen single-cell decoder, as mean squared error × time, against a loop of plain draws.

The counts are simulated. `examples/single_cell.py` makes the same comparison on real ones.
"""

import itertools
from importlib.util import find_spec

import numpy as np

import cvmc
from benchmarks.harness import Row, best_times, peak_megabytes

SEEDS = itertools.count(1)


def simulated_counts(cells=700, genes=765, types=8):
    rng = np.random.default_rng(0)
    states = rng.normal(size=(types, 6))[rng.integers(types, size=cells)]
    states += rng.normal(0, 0.4, states.shape)
    shares = np.exp(rng.normal(0, 1.2, genes) + states @ rng.normal(0, 0.35, (6, genes)))
    means = shares / shares.sum(axis=1, keepdims=True) * rng.lognormal(6.5, 0.4, (cells, 1))
    return rng.poisson(means * rng.gamma(4, 1 / 4, means.shape))


def plain_draws(decoder, loc, scale, sizes, n):
    import torch

    total = 0
    for _ in range(n):
        total = total + decoder(loc + scale * torch.randn_like(loc), sizes)
    return (total / n).numpy()


def race(work, arguments, reference, n):
    def ours():
        return cvmc.latent.expect(*arguments, n=n, rng=next(SEEDS)).value

    calls = ours, lambda: plain_draws(*arguments, n)
    errors = [np.mean([(call() - reference) ** 2 for _ in range(3)]) for call in calls]
    own, theirs = np.multiply(errors, best_times(*calls)).tolist()
    return Row(work, own, "plain draws", theirs, 50, "MSE × s", peak_megabytes(ours))


def rows():
    if not find_spec("torch"):
        return
    import torch

    from examples import single_cell

    counts = torch.tensor(simulated_counts(), dtype=torch.float32)
    for activation in single_cell.ACTIVATIONS:
        model = single_cell.trained(counts, activation, epochs=60)
        arguments = single_cell.arguments_for(model, counts[:200])
        reference = cvmc.latent.expect(*arguments, n=8192, rng=0).value
        for n in (41, 261):
            yield race(f"{activation} decoder, 200 cells, {n} draws", arguments, reference, n)
