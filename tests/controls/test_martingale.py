import numpy as np
import pytest

import cvmc
from cvmc.controls import martingale
from tests.assertions import assert_near


def test_a_stopped_walk_is_explained_by_the_steps_before_it_stopped(rng):
    """For steps of ±1 until the walk reaches ±4, position² − steps is Σ 2·position·shock."""
    shocks = rng.choice([-1, 1], (500, 30))
    before = shocks.cumsum(axis=1) - shocks
    is_running = np.logical_and.accumulate(np.abs(before) < 4, axis=1)
    sums = martingale(shocks, np.stack([is_running, 2 * before * is_running], axis=2))
    np.testing.assert_array_equal(sums[:, 1], sums[:, 0] ** 2 - is_running.sum(axis=1))


def test_states_may_be_shared_or_single(rng):
    shocks, states = rng.standard_normal((50, 7)), rng.random((1, 7, 3))
    np.testing.assert_allclose(martingale(shocks, states), shocks @ states[0])
    np.testing.assert_allclose(martingale(shocks, states[..., 0]), shocks @ states[0, :, :1])


def test_a_state_that_has_seen_its_shock_is_caught(rng):
    shocks = rng.standard_normal((2000, 20))
    walk = shocks.cumsum(axis=1)
    assert_near(cvmc.estimate(walk[:, -1] ** 2, martingale(shocks, walk - shocks), 0), 20)
    with pytest.raises(cvmc.ControlMeanError):
        cvmc.estimate(walk[:, -1] ** 2, martingale(shocks, walk), 0)


@pytest.mark.parametrize(
    ("shocks", "states", "message"),
    [
        (np.ones(5), np.ones((5, 1)), "paths, steps"),
        (np.ones((5, 3)), np.ones((5, 4, 2)), "without the one after the last"),
        (np.ones((5, 3)), np.full((5, 3), np.nan), "path 0"),
        ([["a"]], [[1]], "real numbers"),
    ],
)
def test_bad_input_is_named(shocks, states, message):
    with pytest.raises(cvmc.InputError, match=message):
        martingale(shocks, states)
