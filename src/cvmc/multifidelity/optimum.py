"""The best way to share a budget among sets of models, before draws are made whole.

With information A_S for each unit of budget spent on the set S, the variance is the first entry of
y = (Σ w_S·A_S)⁻¹·e₀, which is convex in the shares w. Its slope in w_S is −yᵀ·A_S·y, so at the
optimum that merit is equal on the sets in use, and no greater on any other.
"""

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.solver import solve_normal
from cvmc.multifidelity.ensemble import Ensemble, ModelSet, multipliers_of

# The search stops when no set could lower the variance by more than this share.
_GAP = 1e-4
_FINAL_BARRIER = 1e-10
_MOST_STEPS = 80
_MOST_ROUNDS = 40
_ALL_SETS_UP_TO = 6
# A set with a smaller share stays only if the variance needs it.
_SLIGHT = 1e-4


def best_counts(ensemble: Ensemble, budget: float, drawn: Array) -> tuple[list[ModelSet], Array]:
    """The sets to spend `budget` on, with their fractional draws. `drawn` is information in hand.

    Sets join the problem when they have more merit than those in it, so few are ever formed.
    """
    models = range(len(ensemble.costs))
    indices = set(range(1, 1 << len(models))) if len(models) <= _ALL_SETS_UP_TO else set()
    by_cost = np.argsort(ensemble.costs).tolist()
    indices |= {1 << j for j in models} | {sum(1 << j for j in by_cost[: n + 1]) for n in models}
    for _ in range(_MOST_ROUNDS):
        sets = [tuple(j for j in models if index >> j & 1) for index in sorted(indices)]
        most = budget / ensemble.costs_of(sets)
        rates = ensemble.information(sets) * most[:, None, None]
        shares, slacks, multipliers = _interior_point(rates, drawn)
        if len(models) <= _ALL_SETS_UP_TO:
            break
        merits = ensemble.merits(multipliers)
        better = np.flatnonzero(merits > (1 + _GAP) * merits[list(indices)].max())
        if not better.size:
            break
        indices.update(_varied(better[np.argsort(-merits[better])], len(models)))
    kept = _needed(rates, drawn, shares * (slacks < _SLIGHT**0.5))
    counts = most * shares / shares[kept].sum()
    return [sets[index] for index in kept], counts[kept]


def _varied(ranked: Array, models: int) -> list[int]:
    """The best few sets, and the best of each size: the very best are often nearly alike."""
    firsts = np.unique(np.bitwise_count(ranked), return_index=True)[1]
    return [*ranked[:models].tolist(), *ranked[firsts].tolist()]


def _interior_point(rates: Array, drawn: Array) -> tuple[Array, Array, Array]:
    """The shares, how far each set's merit falls short of the best (from 0 to 1), and y.

    This is the primal-dual Newton method for merit + slack = price and share·slack → 0. Its steps
    do not depend on the problem's scaling, which spans twenty orders of magnitude.
    """
    count, flat = len(rates), rates.reshape(len(rates), -1)
    shares, slacks, identity = np.full(count, 1 / count), None, np.eye(len(drawn))
    length = 0.0
    for _ in range(_MOST_STEPS):
        inverse = solve_normal(drawn + (shares @ flat).reshape(drawn.shape), identity)
        multipliers = inverse[0]
        gradients = rates @ multipliers
        merits = gradients @ multipliers
        unit = shares @ merits
        merits /= unit
        if slacks is None:
            slacks = 2 * merits.max() - merits
        barrier, shortfalls = shares @ slacks / count, 1 - merits / merits.max()
        if barrier < _FINAL_BARRIER and shares @ shortfalls < _GAP:
            break
        # Long steps earn a bolder aim; the barrier never runs far ahead of the true gap.
        aim = max(barrier * max(0.05, (1 - length) ** 2), 0.01 * (shares @ shortfalls) / count)
        aim = max(min(aim, barrier), _FINAL_BARRIER / 2)
        curvature = 2 * gradients @ inverse @ gradients.T / unit + np.diag(slacks / shares)
        pulls = solve_normal(curvature, np.c_[merits + aim / shares, np.ones(count)])
        step = pulls[:, 0] - pulls[:, 1] * pulls[:, 0].sum() / pulls[:, 1].sum()
        slack_step = aim / shares - slacks - slacks * step / shares
        length = 1 / max(1, (-step / shares).max() / 0.9)
        shares = shares + length * step
        slacks = slacks + slack_step / max(1, (-slack_step / slacks).max() / 0.99)
    return shares, shortfalls, multipliers


def _needed(rates: Array, drawn: Array, shares: Array) -> Array:
    """The sets that are left when each slight one that the variance does not need is dropped."""

    def variance() -> float:
        return float(multipliers_of(drawn + np.tensordot(shares, rates, 1))[0])

    allowed = variance() * (1 + _GAP / 10)
    for index in np.flatnonzero((shares > 0) & (shares < _SLIGHT)):
        share, shares[index] = shares[index], 0
        if variance() > allowed:
            shares[index] = share
    return np.flatnonzero(shares)
