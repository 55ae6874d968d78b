"""The first two derivatives of a row-wise function, from its derivatives along a few lines."""

from collections.abc import Callable

import numpy as np

from cvmc.backends import Backend, Tensor
from cvmc.core.arrays import Array


def lines(dimension: int, order: int) -> Array:
    """The axes and, at order 2, the sum of each pair of them: (lines, dimension)."""
    axes = np.eye(dimension)
    if order == 1:
        return axes
    first, second = np.triu_indices(dimension, 1)
    return np.concatenate([axes, axes[first] + axes[second]])


def difference_step(precision: float) -> float:
    """The step, in standard deviations, that balances a second difference's two errors."""
    return float(precision**0.25)


def by_differences(centre: Array, above: Array, below: Array, step: float) -> tuple[Array, Array]:
    """The slopes and curvatures along lines, from values at `step` either side of the centre."""
    return (above - below) / (2 * step), ((above - centre) + (below - centre)) / step**2


def by_autodiff(
    backend: Backend, function: Callable[[Tensor], Tensor], points: Tensor, directions: Tensor
) -> tuple[Array, Array]:
    """The slope and curvature of each row of `function(points)` along its row of `directions`."""
    slopes, curvatures = backend.jvp(
        lambda at: backend.jvp(function, at, directions)[1], points, directions
    )
    return backend.to_numpy(slopes), backend.to_numpy(curvatures)


def hessian_from(curvatures: Array, dimension: int) -> Array:
    """(dimension, dimension, ...) from the curvatures along ``lines(dimension, 2)``."""
    first, second = np.triu_indices(dimension, 1)
    hessian = np.empty((dimension, dimension, *curvatures.shape[1:]), curvatures.dtype)
    hessian[np.diag_indices(dimension)] = curvatures[:dimension]
    mixed = (curvatures[dimension:] - curvatures[first] - curvatures[second]) / 2
    hessian[first, second] = hessian[second, first] = mixed
    return hessian
