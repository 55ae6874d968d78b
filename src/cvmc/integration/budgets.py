"""When a pilot would repay its draws, and how many it gets."""

from collections.abc import Sequence

import numpy as np

from cvmc.integration.growth import Look
from cvmc.integration.pilot import Search
from cvmc.simulation.stopping import Stopping, is_shaky

LEAST_PILOTED = 2048
# A pilot takes about this share of the draws ahead, and this many operations of its own.
_SHARE, _COST = 1 / 12, 5e6
# Forecasts are rough, so pilots grow in steps: a small one often shortens the run enough.
_LEAST, _FIRST, _GROWTH, _MOST = 512, 2048, 16, 1 << 17


def at_start(draws: float, given: int | None) -> Search:
    """The one pilot of a run of about `draws`. `given` is the user's own size for it."""
    return Search(given or _share_of(draws, _MOST), draws, None, 0)


def due(
    look: Look, earlier: Sequence[Search], stopping: Stopping, given: int | None
) -> Search | None:
    """A pilot for now, if enough of the run is still ahead."""
    ahead = look.forecast - look.n
    if given is not None:
        budget, is_due = given, not earlier
    else:
        first = _FIRST * max(look.design.integrand.law.dimension // 16, 1)
        budget = _share_of(ahead, earlier[-1].budget * _GROWTH if earlier else first)
        is_due = (
            ahead > LEAST_PILOTED
            and ahead * look.design.cost > _COST * 4 ** len(earlier)
            and (not earlier or budget >= 4 * earlier[-1].budget)
        )
    # While events are still rare, a pilot would be blind to them.
    if not is_due or (is_shaky(look.result) | np.isnan(look.result.standard_error)).all():
        return None
    tolerance = stopping.tolerance(look.result.draft.values) if stopping.has_tolerance else None
    return Search(budget, look.forecast, tolerance, look.n)


def _share_of(draws: float, most: int) -> int:
    return int(min(max(draws * _SHARE, _LEAST), most, _MOST))
