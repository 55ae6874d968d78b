"""Randomness enters through `rng` alone."""

from typing import TypeAlias

import numpy as np

from cvmc.core.errors import InputError

Seed: TypeAlias = "int | np.random.SeedSequence | np.random.Generator | None"


def seed_of(rng: Seed) -> int:
    """A whole number that reproduces the run when passed as `rng`. A generator is advanced."""
    if isinstance(rng, int | np.integer) and not isinstance(rng, bool) and rng >= 0:
        return int(rng)
    try:
        # 53 bits survive a trip through JSON.
        return int(np.random.default_rng(rng).integers(1 << 53))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"rng is {rng!r}. Give a non-negative integer, a numpy.random.Generator or None."
        ) from error


def stream(seed: int, *index: int) -> "np.random.Generator":
    """The generator for one part of a run; parts with different indices are independent."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=index))
