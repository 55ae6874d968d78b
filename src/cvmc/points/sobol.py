"""Sobol points under Owen's nested uniform scramble.

A linear scramble has the same variance, but for smooth integrands most of it comes from rare bad
matrices, which a few dozen replicates do not see. Nested scrambles give nearly normal errors.
"""

from functools import lru_cache

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.points.arguments import MOST_SOBOL_DIMENSIONS, require_sizes

_FIRST_DIGIT = np.uint32(1 << 31)
# Coordinates are scrambled in slabs of this many entries, which stay in the processor's cache.
_SLAB = 1 << 17


def scrambled_words(rng: np.random.Generator, size: int, dimension: int, replicates: int) -> Array:
    """The first 32 binary digits of each coordinate, as uint32 (dimension, size, replicates).

    Every Sobol coordinate is a reordering of van der Corput's sequence, so it is enough to
    scramble that sequence and look the points up in it.
    """
    levels = (size - 1).bit_length()
    directions = _directions(dimension, levels)
    words = np.empty((dimension, size, replicates), np.uint32)
    step = max(_SLAB // (replicates << levels), 1)
    for first in range(0, dimension, step):
        slab = directions[first : first + step]
        table = _scrambled_van_der_corput(rng, len(slab), levels, replicates)
        rows = _span(slab, np.arange(len(slab)) << levels)[:, :size]
        table.reshape(-1, replicates).take(rows, 0, words[first : first + step], mode="wrap")
    return words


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
    require_sizes(size=size, dimension=dimension)
    levels = (int(size) - 1).bit_length()
    directions = _reversed(_directions(int(dimension), levels), levels)
    return _span(directions, np.zeros(dimension, np.intp))[:, :size].T


def _scrambled_van_der_corput(
    rng: np.random.Generator, count: int, levels: int, replicates: int
) -> Array:
    """Point i + 2^k shares k digits with point i, differs in the next, and is free after that."""
    entries = count * replicates << levels
    table = rng.integers(1 << 64, size=(entries + 1) // 2, dtype=np.uint64).view(np.uint32)
    table = table[:entries].reshape(count, -1)
    table[:, replicates:] |= _FIRST_DIGIT
    for level in range(levels):
        half = replicates << level
        later = table[:, half : 2 * half]
        later >>= level
        later ^= table[:, :half]
    return table


def _span(directions: Array, origins: Array) -> Array:
    """For each row, its origin XOR every subset of its directions."""
    count, levels = directions.shape
    span = np.empty((count, 1 << levels), np.intp)
    span[:, 0] = origins
    for level in range(levels):
        half = 1 << level
        np.bitwise_xor(span[:, :half], directions[:, level, None], out=span[:, half : 2 * half])
    return span


def _directions(dimension: int, levels: int) -> Array:
    """Where Sobol's points 1, 2, 4, ... lie in van der Corput's sequence: (dimension, levels)."""
    if dimension > MOST_SOBOL_DIMENSIONS:
        raise InputError(
            f"Sobol points have at most {MOST_SOBOL_DIMENSIONS:,} dimensions, and there are "
            f"{dimension:,}. Use random or antithetic points."
        )
    return _directions_up_to(dimension, max(levels, 10))[:, :levels]


@lru_cache(maxsize=64)
def _directions_up_to(dimension: int, levels: int) -> Array:
    from scipy.stats import qmc

    engine, points = qmc.Sobol(dimension, scramble=False), []
    for level in range(levels):
        engine.fast_forward((1 << level) - engine.num_generated)
        points.append(engine.random(1)[0])
    return _reversed(np.ldexp(np.transpose(points), levels).astype(np.intp), levels)


def _reversed(integers: Array, digits: int) -> Array:
    places = np.arange(digits)
    mirrored: Array = (integers[..., None] >> places & 1) @ (1 << places[::-1])
    return mirrored
