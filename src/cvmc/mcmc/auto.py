"""The default: several families of vector fields, cross-fitted and averaged for each target."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cvmc.controls.stein_gradients import count_monomials, gradient_columns
from cvmc.core.draft import Draft
from cvmc.mcmc.aimed import MOST_SCORES, aimed_families, score_family
from cvmc.mcmc.averaging import Average
from cvmc.mcmc.chains import Chains
from cvmc.mcmc.crossfit import Family
from cvmc.mcmc.fields import count_fields, field_family
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.frames import Frame, tapered_frame, unbounded_frame
from cvmc.mcmc.targets import Targets

# Columns in the main family and in the others. Completing a low degree is worth going further.
_BUDGET, _SIDE_BUDGET, _STRETCHED_BUDGET = 850, 450, 1400


def estimate_auto(chains: Chains) -> Draft:
    """The estimate from chains that are already read and checked."""
    targets, folds = Targets.of(chains), Folds.of(chains.shares, chains.memory)
    average, room = Average(targets, folds), min(folds.fitted.n, chains.moves) * 3 // 4
    with np.errstate(all="ignore"):
        frame = unbounded_frame(chains)
        for family in _shared_families(chains, frame, room):
            average.add(family)
        if count_fields(len(frame.u), 2) > min(_STRETCHED_BUDGET, room // 2):
            for batch in average.batches():
                for members, family in aimed_families(frame, targets.table[batch], folds):
                    average.add(family, batch[members])
    result = average.estimate()
    return replace(result, details={"method": "auto", **result.details})


def _shared_families(chains: Chains, frame: Frame, room: int) -> Iterator[Family]:
    """The families that serve all targets, in at most `room` columns unless the scores are more."""
    white, d = frame.whitened(), len(frame.u)
    if d > MOST_SCORES:
        yield score_family(frame.scores)
        return
    stretched = min(_STRETCHED_BUDGET, room)
    complete = [count_fields(d, g) for g in (1, 2) if count_fields(d, g) <= stretched]
    yield field_family("polynomial fields", white, max([min(_BUDGET, room), *complete]))
    # Gradients of order p are among the fields of degree p − 1, but are far fewer.
    orders = [p for p in (2, 3) if count_monomials(d, p) <= stretched < count_fields(d, p - 1) * 2]
    if orders and count_fields(d, orders[-1] - 1) > min(stretched, room // 2):
        yield Family(
            "polynomial gradients",
            lambda rows: (
                gradient_columns(white.u.T[rows], white.scores.T[rows], None, orders[-1]).T
            ),
            [count_monomials(d, order) for order in orders],
        )
    side = min(_SIDE_BUDGET, room)
    if 2 * d <= side:
        yield field_family("bounded fields", white.squashed(), side)
    if chains.support.is_bounded.any():
        yield field_family("tapered fields", tapered_frame(chains), side)
