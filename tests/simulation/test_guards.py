"""A run is never taken for another, and healthy simulators are left alone."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests.assertions import assert_near
from tests.simulation.simulators import Counted, answer

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")


def fixed(seed=0):
    return np.random.default_rng(seed)


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        yield processes


@pytest.mark.parametrize("goal", [{"n": 200}, {"n": 20_000}, {"atol": 0.01}])
@pytest.mark.parametrize(
    "simulator",
    [
        lambda rng, size: fixed().normal(size=size),
        lambda rng, size: fixed().integers(6, size=size),
        lambda rng, size: fixed().random(size) < 0.5,
    ],
)
def test_a_fixed_seed_is_refused(simulator, goal):
    with pytest.raises(cvmc.InputError, match="fixed seed"):
        cvmc.simulate(simulator, rng=1, **goal)


def test_a_fixed_seed_is_refused_for_a_rare_event_and_for_one_column():
    for simulator in (
        lambda rng, size: fixed().random(size) < 0.002,
        lambda rng, size: np.c_[rng.random(size), fixed().random(size)],
    ):
        with pytest.raises(cvmc.InputError, match="fixed seed"):
            cvmc.simulate(simulator, n=100_000, rng=1)


def test_other_generators_are_refused_on_processes(pool):
    frozen = stats.expon()
    for simulator in (
        lambda rng, size: frozen.rvs(size),
        lambda rng, size: frozen.rvs(size) > 6,
        lambda rng, size: frozen.rvs(size) + rng.random(size),
        lambda rng, size: np.random.rand(size),  # noqa: NPY002
    ):
        with pytest.raises(cvmc.InputError, match="random_state=rng"):
            cvmc.simulate(simulator, n=100_000, rng=1, executor=pool)


def test_generators_that_are_seeded_from_rng_are_accepted_on_processes(pool, rng):
    for simulator in (
        lambda rng, size: np.random.default_rng(rng.integers(2**32)).random(size),
        lambda rng, size: rng.spawn(1)[0].random(size),
    ):
        assert_near(cvmc.simulate(simulator, n=5000, rng=rng, executor=pool), 0.5)


@pytest.mark.parametrize("batch_size", [None, 2, 8])
@pytest.mark.parametrize("chance", [0.001, 0.05, 0.5])
def test_batches_that_agree_by_chance_are_accepted(chance, batch_size, rng):
    for simulator in (
        lambda own, size: own.random(size) < chance,
        lambda _, size: rng.random(size) < chance,
    ):
        assert cvmc.simulate(simulator, n=1000, batch_size=batch_size, rng=rng).n == 1000


def test_compare_refuses_a_fixed_seed():
    runs = {"fixed": lambda rng, n: cvmc.estimate(fixed().random(n))}
    with pytest.raises(cvmc.InputError, match="same estimate in every repeat"):
        cvmc.compare(runs, seconds=0.002, repeats=3, reference=0.5)


def paying(payoff):
    return lambda rng, size: payoff(100 * rng.lognormal(0, 0.2, size))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda s: np.maximum(s - 150, 0), lambda s: np.maximum(s - 160, 0)),
        (lambda s: s > 160, lambda s: s > 150),
        (lambda s: s, lambda s: np.minimum(s, 200)),
        (lambda s: s, lambda s: np.maximum(s, 50)),
    ],
)
def test_a_checkpoint_is_refused_for_a_change_in_the_tail(before, after, tmp_path, rng):
    options = {"n": 100_000, "rng": int(rng.integers(1000)), "checkpoint": tmp_path / "run"}
    first = cvmc.simulate(paying(before), **options)
    saved = options["checkpoint"].read_bytes()
    with pytest.raises(cvmc.InputError, match="another simulator"):
        cvmc.simulate(paying(after), **options)
    assert options["checkpoint"].read_bytes() == saved
    edited = Counted(paying(lambda s: before(s.copy())))
    assert answer(cvmc.simulate(edited, **options)) == answer(first)
    assert sum(edited.sizes) < first.n / 4


def test_later_calls_of_a_simulator_that_spawns_are_replayed(tmp_path):
    def simulator(rng, size):
        return rng.spawn(1)[0].normal(size=size) + rng.normal(size=size)

    options = {"n": 10**6, "rng": 1, "checkpoint": tmp_path / "run"}
    first = cvmc.simulate(simulator, **options)
    assert answer(cvmc.simulate(simulator, **options)) == answer(first)


def tilted(rng, size):
    """Standard normal draws, with log weights that move their mean to 1 and would overflow."""
    x = rng.standard_normal(size)
    return {"values": x, "log_weights": x + 5000}


@pytest.mark.parametrize("n", [4000, 10**6])
def test_log_weights_share_one_scale_and_resume(n, rng, tmp_path):
    options = {"n": n, "rng": int(rng.integers(1000))}
    whole = cvmc.simulate(tilted, **options)
    assert_near(whole, 1, most_error=3 * (2 * np.e / n) ** 0.5)
    with pytest.raises(RuntimeError):
        cvmc.simulate(Counted(tilted, n / 2), checkpoint=tmp_path / "run", **options)
    assert answer(cvmc.simulate(tilted, checkpoint=tmp_path / "run", **options)) == answer(whole)


@pytest.mark.parametrize("n", [4000, 10**6])
@pytest.mark.parametrize("scale", [np.max, np.sum, np.mean])
def test_weights_that_are_rescaled_in_each_call_are_refused(scale, n):
    def simulator(rng, size):
        x = rng.standard_normal(size)
        return x, None, np.exp(x) / scale(np.exp(x))

    with pytest.raises(cvmc.InputError, match="log_weights"):
        cvmc.simulate(simulator, n=n, rng=1)


@pytest.mark.parametrize("goal", [{"n": 5000}, {"atol": 0.005}, {"n": 5000, "batch_size": 500}])
def test_a_fixed_seed_for_part_of_the_noise_is_refused(goal):
    def simulator(rng, size):
        return np.exp(fixed().normal(size=size)) + 0.1 * rng.normal(size=size)

    with pytest.raises(cvmc.InputError, match="part of its randomness"):
        cvmc.simulate(simulator, rng=1, **goal)


@pytest.mark.parametrize(
    "simulator",
    [
        lambda rng, size: (np.arange(size) + rng.random(size)) / size,
        lambda rng, size: (np.arange(size) % 4 + rng.random(size)) / 4,
        lambda rng, size: (np.arange(size) * 0.618034 + rng.random()) % 1,
        lambda rng, size: np.sort(rng.random(size)),
        lambda rng, size: stats.qmc.Sobol(1, rng=rng).random_base2(size.bit_length())[:size, 0],
    ],
)
def test_batches_that_agree_by_design_are_accepted(simulator, rng):
    assert cvmc.simulate(simulator, n=20_000, rng=rng).value == pytest.approx(0.5, abs=0.01)
