"""What the driver adds to a simulator's own time, and what it gains from a second core."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import cvmc
from benchmarks.harness import race

# Adding under 10% is a ratio above this.
WITHIN_A_TENTH = 0.91


def walk(steps):
    """A call on the average of a lognormal walk, with the average itself as the control."""

    def simulator(rng, size):
        logs = rng.normal(-0.02 / steps, 0.2 / steps**0.5, (size, steps)).cumsum(axis=1)
        average = np.exp(logs).mean(axis=1)
        return np.maximum(average - 1, 0), average

    return simulator


def square(rng, size):
    u = rng.random(size)
    return u**2, 2 * u


def many_targets(rng, size):
    x = rng.standard_normal((size, 10))
    return np.tanh(x @ np.linspace(-1, 1, 1000).reshape(10, 100)), 1 + x


def interpreted(rng, size):
    """A Python loop, which holds the interpreter's lock."""
    u = rng.random(size)
    return [sum(x / term for term in range(1, 400)) ** 2 for x in u.tolist()], 2 * u


def alone(simulator, n):
    """The same draws at the driver's size of call, which is quicker than one large call."""
    rng = np.random.default_rng(1)
    for start in range(0, n, 1 << 14):
        simulator(rng, min(1 << 14, n - start))


def overhead(name, simulator, **options):
    def run():
        return cvmc.simulate(simulator, 1.0, rng=1, **options)

    n = run().n
    work, peer = f"simulate {name}, {n:,} draws", "the simulator alone"
    return race(work, run, peer, lambda: alone(simulator, n), target=WITHIN_A_TENTH)


def rows():
    for n in (10_000, 1_000_000, 5_000_000):
        yield overhead("a 12-step walk", walk(12), n=n)
    yield overhead("a 12-step walk to a tolerance", walk(12), atol=4e-5)
    yield overhead("a 252-step walk", walk(252), n=100_000)
    yield overhead("100 targets and 10 controls", many_targets, n=500_000)
    yield overhead("the square of a uniform", square, n=30_000_000)

    def run(simulator, n, **options):
        return lambda: cvmc.simulate(simulator, 1.0, n=n, rng=1, **options)

    def saved():
        with tempfile.TemporaryDirectory() as folder:
            run(walk(12), 2_000_000, checkpoint=Path(folder) / "run")()

    work = "simulate a 12-step walk with a checkpoint"
    yield race(work, saved, "without one", run(walk(12), 2_000_000), target=WITHIN_A_TENTH)
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
        for name, simulator, n in (
            ("a Python loop", interpreted, 50_000),
            ("a 52-step walk", walk(52), 1_000_000),
        ):
            work, parallel = f"simulate {name} on two processes", run(simulator, n, executor=pool)
            yield race(work, parallel, "one process", run(simulator, n), target=1.7)
