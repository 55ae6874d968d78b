import os
import signal
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_info

import cvmc
from tests.simulation.simulators import Counted, answer, square

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")
GOALS = [{"n": 100_001}, {"atol": 5e-4, "pilot": 300}, {"rtol": 0.01, "batch_size": 1}]


def power(exponent):
    def closure(rng, size):
        u = rng.random(size)
        return {"y": 1e6 + u**exponent}, {"u": u, "u2": u**2}

    return closure


def run(goal, executor=None, simulator=None):
    means = {"u": 0.5, "u2": 1 / 3}
    return answer(cvmc.simulate(simulator or power(3), means, rng=7, executor=executor, **goal))


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, mp_context=get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("goal", GOALS)
def test_one_seed_gives_one_answer_on_any_executor(goal, processes):
    with ThreadPoolExecutor(3) as threads:
        assert run(goal) == run(goal, threads) == run(goal, processes)


def test_what_cannot_be_pickled_runs_on_threads_and_is_named_for_processes(processes):
    lock = threading.Lock()

    def locked(rng, size):
        with lock:
            return square(rng, size)

    with ThreadPoolExecutor(2) as threads:
        assert cvmc.simulate(locked, 0.5, n=100, executor=threads).n == 100
    with pytest.raises(cvmc.InputError, match="ThreadPoolExecutor"):
        cvmc.simulate(locked, 0.5, n=100, executor=processes)


def test_a_failure_cancels_the_batches_that_have_not_started():
    failing, go_on = Counted(most=16), threading.Event()

    def simulator(rng, size):
        if sum(failing.sizes) > 16:
            go_on.wait()
        return failing(rng, size)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="interrupted"):
            cvmc.simulate(simulator, 0.5, n=10**6, batch_size=8, executor=pool)
        go_on.set()
    assert len(failing.sizes) <= 4


def test_calls_from_several_threads_give_the_serial_answers():
    expected, blas = [run(goal) for goal in GOALS], threadpool_info()
    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(run, GOALS)) == expected
    assert threadpool_info() == blas


def test_dask_gives_the_serial_answer_when_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    marker, simulator = tmp_path / "killed", power(3)

    def fatal_once(rng, size):
        if size > 1000:
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return simulator(rng, size)
            os.kill(os.getpid(), signal.SIGKILL)
        return simulator(rng, size)

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert run(GOALS[0], client.get_executor(), fatal_once) == run(GOALS[0])
        assert marker.exists()
        assert run(GOALS[1], client.get_executor()) == run(GOALS[1])
        here, there = (
            cvmc.expect(np.cos, stats.norm(), atol=1e-7, rng=1, executor=executor)
            for executor in (None, client.get_executor())
        )
        assert answer(there) == answer(here)
