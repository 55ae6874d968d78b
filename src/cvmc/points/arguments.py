"""The arguments that every point set takes."""

from numbers import Integral

import numpy as np

from cvmc.core.errors import InputError
from cvmc.core.rng import Seed, seed_of

MOST_SOBOL_DIMENSIONS = 21_201
MOST_SPHERICAL_DIMENSIONS = 1000
# 8 GB of float64.
MOST_NUMBERS = 1 << 30


def require_sizes(numbers: int | None = None, **counts: int) -> None:
    """Each count is a positive integer, and `numbers`, by default their product, fits in memory."""
    product = 1
    for name, count in counts.items():
        if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
            raise InputError(f"{name} is {count!r}. Give a positive whole number.")
        product *= int(count)
    if (numbers or product) > MOST_NUMBERS:
        raise InputError(
            f"These points would hold {numbers or product:,} numbers, past the limit of "
            f"{MOST_NUMBERS:,}. Ask for fewer replicates at a time, or use cvmc.expect, which "
            "streams them."
        )


def generator_of(rng: Seed) -> np.random.Generator:
    return rng if isinstance(rng, np.random.Generator) else np.random.default_rng(seed_of(rng))
