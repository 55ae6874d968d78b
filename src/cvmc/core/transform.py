"""A user's function of the estimates, as a map between vectors with a Jacobian."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.errors import InputError


def vector_function(
    function: Callable[[Any], Any], at: Array, takes_scalar: bool
) -> tuple[Callable[[Array], Array], bool]:
    """`function` from vectors to vectors, NaN outside its domain; and if it gives one number."""

    def call(point: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(function(_Value(point[0]) if takes_scalar else point.copy()), float)

    first = call(at)
    if first.ndim > 1:
        raise InputError(f"The function returns shape {first.shape}. Return a number or a vector.")

    def mapped(point: Array) -> Array:
        try:
            return call(point).reshape(-1)
        except (ValueError, ArithmeticError):  # as math.sqrt and math.log leave their domain
            return np.full(first.size, np.nan)

    return mapped, first.ndim == 0


def jacobian(function: Callable[[Array], Array], at: Array, errors: Array) -> Array:
    """Central differences of shape (inputs, outputs), over steps well inside the errors."""
    steps = np.fmax(np.fmax(1e-3 * errors, EPS**0.5 * np.abs(at)), TINY**0.5)
    steps = np.where(errors > 0, np.minimum(steps, np.fmax(errors, 64 * EPS * np.abs(at))), steps)
    slopes = []
    for j, step in enumerate(steps):
        above, below = at.copy(), at.copy()
        above[j] += step
        below[j] -= step
        slopes.append((function(above) - function(below)) / (above[j] - below[j]))
    return np.array(slopes)


class _Value(np.float64):
    """A single estimate. It also answers to ``[0]``, so one function suits one target or many."""

    def __getitem__(self, index: Any) -> Any:
        return np.array([float(self)])[index]
