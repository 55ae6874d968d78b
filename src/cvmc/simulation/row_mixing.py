"""A vectorised function must give each row an output that depends on that row alone.

One that sums, sorts or normalises along the wrong axis, or that draws random numbers, returns an
array of the right shape whose mean is not the one that was meant.
"""

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError

# An adaptive solver that shares its steps between rows moves a typical row by less than its own
# tolerance, in SciPy 1e-3 by default, and its stiffest row by some ten times that. These are the
# shares of an output's range by which most rows, and any one row, may move.
_TYPICAL_SHARE, _LARGEST_SHARE = 1e-3, 3e-2
# That tolerance is relative to the values, whose range may be far smaller. So any row may also move
# by this share of its size, as long as that is below this share of the range.
_SOLVER_SHARE, _SOLVER_RANGE = 3e-3, 0.25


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

    def moved_beyond(share: float) -> Array:
        solver = np.minimum(_SOLVER_SHARE * size, _SOLVER_RANGE * spread)
        tolerance = np.maximum(np.maximum(precision**0.5 * size, solver), share * spread)
        return np.atleast_1d(~np.isclose(first, again, 0, tolerance, equal_nan=True))

    if moved_beyond(_LARGEST_SHARE).any() or moved_beyond(_TYPICAL_SHARE).mean(axis=0).max() > 0.5:
        raise InputError(
            f"{subject} gave two answers for one input, so it is random or mixes its rows. {remedy}"
        )
