"""Simulators with exact answers."""

from functools import partial

import numpy as np

import cvmc

RARE = 1 / 5000
# With only the simulator's own controls, whose gain is known.
simulate_unaided = partial(cvmc.simulate, controls=None)


def square(rng, size):
    """E U² = 1/3, with the control U of mean 1/2 and a gain of 16."""
    u = rng.random(size)
    return u**2, u


def rare_payoff(rng, size):
    """Mean `RARE`, with a control of mean 1/2 that cannot help."""
    u = rng.random(size)
    return (u < RARE) * 1.0, u


def rare_residual(rng, size):
    """Mean 1/2 + 100·`RARE`. On all other draws, the control of mean 1/2 fits exactly."""
    u = rng.random(size)
    return u + 100 * (rng.random(size) < RARE), u


class Counted:
    """A simulator that records the size of each call, and raises `error` past `most` draws."""

    def __init__(self, simulator=square, most=np.inf, error=RuntimeError):
        self.simulator, self.most, self.error, self.sizes = simulator, most, error, []

    def __call__(self, rng, size):
        self.sizes.append(size)
        if sum(self.sizes) > self.most:
            raise self.error("interrupted")
        return self.simulator(rng, size)


def answer(result):
    """Everything in a result but its timing."""
    record = result.to_dict()
    record["details"].pop("seconds")
    return record
