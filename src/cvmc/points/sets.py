"""Equally weighted point sets on the unit cube and under the standard normal."""

from typing import Literal, get_args

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice
from cvmc.core.rng import Seed
from cvmc.points.arguments import generator_of, require_sizes
from cvmc.points.sobol import scrambled_words

Kind = Literal["random", "antithetic", "sobol", "sobol-antithetic"]


def uniform(
    size: int, dimension: int, *, kind: Kind = "sobol", replicates: int = 1, rng: Seed = None
) -> Array:
    """Independent replicates of a point set, with every point uniform on the open unit cube.

    Parameters
    ----------
    size : int
        The points in each replicate. Sobol points are best balanced at a power of two.
    dimension : int
    kind : {"sobol", "sobol-antithetic", "antithetic", "random"}
        In the antithetic kinds `size` is even, and the second half is one minus the first.
    replicates : int
    rng : int, Generator or None

    Returns
    -------
    (replicates, size, dimension) array
        Replicates are adjacent in memory: ``points.swapaxes(0, 1).reshape(-1, dimension)`` lists
        all the points without a copy.

    Examples
    --------
    >>> import cvmc
    >>> u = cvmc.points.uniform(1024, 2, replicates=32, rng=1)
    >>> result = cvmc.estimate((u[..., 0] * u[..., 1]).mean(axis=1))
    >>> round(result.value, 4), result.standard_error < 1e-5
    (0.25, True)
    """
    free = _free_points(size, dimension, kind, replicates)
    points = np.empty((dimension, size, replicates))
    to_uniform(draw_words(generator_of(rng), kind, free, dimension, replicates), points[:, :free])
    if free < size:
        np.subtract(1, points[:, :free], out=points[:, free:])
    return points.T


def normal(
    size: int, dimension: int, *, kind: Kind = "sobol", replicates: int = 1, rng: Seed = None
) -> Array:
    """As `uniform`, with every point a standard normal vector.

    Examples
    --------
    >>> import cvmc
    >>> z = cvmc.points.normal(4, 3, kind="antithetic", replicates=5, rng=1)
    >>> z.shape, np.array_equal(z[:, :2], -z[:, 2:])
    ((5, 4, 3), True)
    """
    from scipy.special import ndtri

    free, generator = _free_points(size, dimension, kind, replicates), generator_of(rng)
    points = np.empty((dimension, size, replicates))
    half = points[:, :free]
    if kind.startswith("sobol"):
        ndtri(to_uniform(scrambled_words(generator, free, dimension, replicates), half), out=half)
    else:
        half[:] = generator.standard_normal(half.shape)
    if free < size:
        np.negative(half, out=points[:, free:])
    return points.T


def draw_words(
    rng: np.random.Generator, kind: str, size: int, dimension: int, replicates: int
) -> Array:
    """Unmirrored points as 32 binary digits a coordinate: uint32 (dimension, size, replicates)."""
    if kind.startswith("sobol"):
        return scrambled_words(rng, size, dimension, replicates)
    return rng.integers(1 << 32, size=(dimension, size, replicates), dtype=np.uint32)


def to_uniform(words: Array, out: Array | None = None) -> Array:
    """The middle of each word's cell, so never 0 or 1, where quantiles are infinite."""
    points: Array = np.add(words, 0.5, out=out)
    points *= 2.0**-32
    return points


def _free_points(size: int, dimension: int, kind: str, replicates: int) -> int:
    require_choice("kind", kind, get_args(Kind))
    require_sizes(size=size, dimension=dimension, replicates=replicates)
    if not kind.endswith("antithetic"):
        return int(size)
    if size % 2:
        raise InputError(f"size is {size}, but antithetic points come in pairs. Make it even.")
    return int(size) // 2
