"""Sobol points under one random linear scramble, with a random digital shift for each replicate.

A shift alone makes every point uniform. So, given the scramble, replicates are independent and
unbiased, and their spread measures the error of that very scramble. A scramble for each replicate
would hide most of its variance in rare bad matrices, which a few dozen replicates do not see.

A point is held as a word of 52 binary digits a coordinate, and points combine by XOR.
"""

import math
from functools import lru_cache

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.points.arguments import MOST_SOBOL_DIMENSIONS, read_sizes

# SciPy's Sobol sequence has 2³⁰ points.
MOST_LEVELS = 30
_DIGITS = 52
_ONE = np.float64(1).view(np.uint64)
_LEADING = np.uint64(1) << np.arange(_DIGITS - 1, _DIGITS - 1 - MOST_LEVELS, -1, dtype=np.uint64)


class ScrambledSobol:
    """A scrambled Sobol sequence, any aligned block of which can be made on its own."""

    def __init__(self, rng: np.random.Generator, dimension: int) -> None:
        _require_dimension(dimension)
        # Each digit of a coordinate keeps its own place, and flips a random set of later ones.
        self.matrix = _LEADING | random_shifts(rng, dimension, MOST_LEVELS) & (_LEADING - 1)

    def directions(self, levels: int) -> Array:
        """The (dimension, levels) words whose XORs are the first 2^levels points."""
        digits = _digits(len(self.matrix), levels)
        directions: Array = np.bitwise_xor.reduce(digits * self.matrix[:, None, :levels], axis=2)
        return directions


def span(directions: Array) -> Array:
    """For each row, the XOR of every subset of its directions: (dimension, 2^levels)."""
    dimension, levels = directions.shape
    words = np.zeros((dimension, 1 << levels), directions.dtype)
    for level in range(levels):
        half = 1 << level
        np.bitwise_xor(words[:, :half], directions[:, level, None], out=words[:, half : 2 * half])
    return words


def words_at(directions: Array, indices: Array) -> Array:
    """The columns `indices` of ``span(directions)``."""
    chosen = indices[:, None] >> np.arange(directions.shape[1]) & 1
    words: Array = np.bitwise_xor.reduce(directions[:, None] * chosen.astype(np.uint64), axis=2)
    return words


def random_shifts(rng: np.random.Generator, *shape: int) -> Array:
    """Random digital shifts: words of 52 independent binary digits."""
    return (
        rng.integers(1 << 64, size=math.prod(shape), dtype=np.uint64).reshape(shape) >> 64 - _DIGITS
    )


def shifted(words: Array, shifts: Array) -> Array:
    """``words ^ shifts`` as the middle of its cell in (0, 1), so no quantile is infinite."""
    # Under the exponent of 1.0, the digits are already those of a float in [1, 2).
    points: Array = np.bitwise_xor(words, shifts | _ONE, order="C").view(np.float64)
    points -= 1 - 2.0 ** -(_DIGITS + 1)
    return points


def sobol_strata(size: int, dimension: int) -> Array:
    """Unscrambled Sobol points, as the index of the stratum that holds each coordinate.

    This is for code that must randomise with its own generator, as under `jax.jit`. With `size` a
    power of two, an integer shift below `size` for each coordinate, and uniform `jitter` for each
    entry, ``((strata ^ shift) + jitter) / size`` is an unbiased replicate.

    Returns
    -------
    (size, dimension) integer array
        Entries are below `size`, rounded up to a power of two.

    Examples
    --------
    >>> import cvmc
    >>> np.sort(cvmc.points.sobol_strata(4, 2), axis=0).T
    array([[0, 1, 2, 3],
           [0, 1, 2, 3]])
    """
    size, dimension = read_sizes(size=size, dimension=dimension)
    _require_dimension(dimension)
    levels = (size - 1).bit_length()
    return span(_digits(dimension, levels) @ (1 << np.arange(levels)[::-1]))[:, :size].T


def _require_dimension(dimension: int) -> None:
    if dimension > MOST_SOBOL_DIMENSIONS:
        raise InputError(
            f"Sobol points have at most {MOST_SOBOL_DIMENSIONS:,} dimensions, and there are "
            f"{dimension:,}. Use random or antithetic points."
        )


def _digits(dimension: int, levels: int) -> Array:
    """The binary digits of Sobol's points 1, 2, 4, ...: (dimension, point, digit)."""
    return _digits_up_to(dimension, max(levels + levels % 2, 10))[:, :levels, :levels]


@lru_cache(maxsize=64)
def _digits_up_to(dimension: int, levels: int) -> Array:
    from scipy.stats import qmc

    engine, points = qmc.Sobol(dimension, scramble=False), []
    for level in range(levels):
        engine.fast_forward((1 << level) - engine.num_generated)
        points.append(engine.random(1)[0])
    digits: Array = np.ldexp(np.transpose(points)[..., None], np.arange(1, levels + 1)) % 2 >= 1
    return digits
