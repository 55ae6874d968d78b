"""A vectorised function must give each row an output that depends on that row alone.

One that sums, sorts or normalises along the wrong axis, or that draws random numbers, returns an
array of the right shape whose mean is not the one that was meant.
"""

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError

# An adaptive solver that shares its steps between rows moves each by about its own tolerance, which
# in SciPy is 1e-3 by default. A sum along the wrong axis moves them by their whole range.
_SOLVER_SHARE = 3e-3


def require_unmixed(
    first: Array,
    again: Array,
    precision: float,
    subject: str,
    remedy: str,
    spread: Array | float = 0.0,
) -> None:
    """Refuse a function whose outputs at the same inputs differ between two calls.

    The calls should differ in their size and in their other rows. `precision` is the relative
    spacing of the function's floats, and `spread` is the range of each output, if it is known.
    """
    size = np.abs(first).max(initial=0, where=np.isfinite(first))
    if np.ndim(spread):
        size = np.abs(first).max(axis=0, initial=0, where=np.isfinite(first))
    tolerance = np.maximum(precision**0.5 * size, _SOLVER_SHARE * spread)
    if not np.isclose(first, again, 0, tolerance, equal_nan=True).all():
        raise InputError(
            f"{subject} gave two answers for one input, so it is random or mixes its rows. {remedy}"
        )
