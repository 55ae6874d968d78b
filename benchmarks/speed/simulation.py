"""What the driver adds to a simulator's own time, and what it gains from a second core."""

import math
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import cvmc
from benchmarks.harness import Row, best_times, race
from benchmarks.studies.replication_models import call_centre, tandem_line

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
        return cvmc.simulate(simulator, 1.0, controls=None, rng=1, **options)

    n = run().n
    work, peer = f"simulate {name}, {n:,} draws", "the simulator alone"
    return race(work, run, peer, lambda: alone(simulator, n), target=0.8)


STEPS, STRIKE, BARRIER, RATE, VOLATILITY = 50, 100, 90, 0.05, 0.2


def barrier_paths(rng, size):
    """The shocks, the log distance from the barrier, and the payoff of a down-and-out call."""
    shocks = rng.standard_normal((size, STEPS))
    moves = (RATE - VOLATILITY**2 / 2) / STEPS + VOLATILITY / STEPS**0.5 * shocks
    logs = np.log(100 / BARRIER) + moves.cumsum(axis=1)
    return shocks, logs, np.maximum(BARRIER * np.exp(logs[:, -1]) - STRIKE, 0) * (logs.min(1) > 0)


def hedged_barrier(rng, size):
    """The payoff, with states shaped like the call's delta, its reflection, and its gamma."""
    shocks, logs, payoff = barrier_paths(rng, size)
    shocks, before = shocks.astype(np.float32), np.empty((size, STEPS), np.float32)
    before[:, 0], before[:, 1:] = np.log(100 / BARRIER), logs[:, :-1]
    spread = VOLATILITY * np.sqrt(np.arange(STEPS, 0, -1, dtype=np.float32) / STEPS)
    is_alive, strike = np.logical_and.accumulate(before > 0, axis=1), math.log(STRIKE / BARRIER)
    price = np.exp(before) * is_alive
    delta = np.tanh(0.85 * (before - strike) / spread + 1.5 * spread)
    reflected = (1 - np.tanh(0.85 * (before + strike) / spread)) * is_alive
    states = np.array([price, price * spread, price * delta, reflected, reflected * spread])
    first = cvmc.controls.martingale(shocks, states.transpose(1, 2, 0))
    second = cvmc.controls.martingale(shocks**2 - 1, price * (1 - delta**2) / spread)
    return payoff, np.c_[first, second]


def barrier(n=200_000):
    def ours():
        return cvmc.simulate(hedged_barrier, 0, n=n, controls=None, batch_size=1000, rng=1)

    def plain():
        rng = np.random.default_rng(1)
        return np.concatenate([barrier_paths(rng, 1000)[2] for _ in range(n // 1000)]).mean()

    seconds, theirs = best_times(ours, plain)
    seconds /= ours().variance_reduction_factor
    return Row(
        "a discrete barrier with martingale controls, equal error", seconds, "NumPy", theirs, 50
    )


def recording(name, simulator, target, *, at_equal_error=True, **options):
    """`controls="auto"` against `controls=None`."""
    ours, without = (
        partial(cvmc.simulate, simulator, controls=controls, rng=1, **options)
        for controls in ("auto", None)
    )
    seconds, theirs = best_times(ours, without)
    seconds /= ours().variance_reduction_factor if at_equal_error else 1
    work = f"{name}, {options['n']:,} draws, equal {'error' if at_equal_error else 'draws'}"
    return Row(f"controls from the generator: {work}", seconds, "controls=None", theirs, target)


def unpredictable(rng, size=None):
    return np.sin(1e4 * sum(rng.random(size) for _ in range(20)))


def rows():
    yield barrier()
    yield recording("SimPy", call_centre, 1 / 1.3, at_equal_error=False, vectorized=False, n=200)
    yield recording("SimPy", call_centre, 1, vectorized=False, n=200)
    yield recording("a bare loop", tandem_line, 1, vectorized=False, n=2000)
    yield recording("a walk", lambda rng, size: walk(12)(rng, size)[0], 1, n=1_000_000)
    for options in (
        {"n": 200, "vectorized": False},
        {"n": 2000, "vectorized": False},
        {"n": 10**6},
    ):
        yield recording("nothing to gain", unpredictable, 1 / 1.15, **options)
    for n in (10_000, 1_000_000, 5_000_000):
        yield overhead("a 12-step walk", walk(12), n=n)
    yield overhead("a 12-step walk to a tolerance", walk(12), atol=4e-5)
    yield overhead("a 252-step walk", walk(252), n=100_000)
    yield overhead("100 targets and 10 controls", many_targets, n=500_000)
    yield overhead("the square of a uniform", square, n=30_000_000)

    def run(simulator, n, **options):
        return lambda: cvmc.simulate(simulator, 1.0, n=n, controls=None, rng=1, **options)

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
