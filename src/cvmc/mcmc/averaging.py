"""The average of several families' adjustments, as an `Estimate`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.draft import Adjustment, Draft
from cvmc.mcmc.crossfit import Family, cross_fit, weighted_variance
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.targets import Outcome, Targets

_TARGETS_AT_ONCE = 2048
_LEAST_REPORTED_WEIGHT = 0.005
# At this many degrees of freedom, the candidates' dissent counts in full towards the variance.
_DISSENT_DEGREES = 6
_CLEAR_GAIN = 2


class Average:
    """A running average, with weights by held-out variance. It starts from the plain mean."""

    def __init__(self, targets: Targets, folds: Folds) -> None:
        self.targets, self.folds, m = targets, folds, len(targets.table)
        self.held_out, self.feedback = np.zeros((m, folds.n)), np.zeros((m, folds.blocks))
        # For each family and target: its merit, its mean adjustment and its dissent.
        self.records: dict[str, Array] = defaultdict(lambda: np.zeros((3, m)))
        self.records["none"][0] = 1

    def batches(self) -> Iterator[Array]:
        """The targets that vary, in groups small enough to fit together."""
        varying = self.targets.varies.nonzero()[0]
        return (varying[j : j + _TARGETS_AT_ONCE] for j in range(0, len(varying), _TARGETS_AT_ONCE))

    def add(self, family: Family, chosen: Array | None = None) -> None:
        """Fit `family` to the chosen targets, or to all."""
        for batch in self.batches() if chosen is None else [chosen]:
            fit = cross_fit(family, self.targets.table[batch], self.folds)
            is_used = fit.merit > 0
            used, merit, held_out = batch[is_used], fit.merit[is_used], fit.held_out[is_used]
            self.held_out[used] += merit[:, None] * held_out
            self.feedback[used] += merit[:, None] * fit.feedback[is_used]
            record = merit, held_out @ self.folds.shares, fit.dissent[is_used]
            self.records[family.name][:, used] = record

    def outcome(self) -> tuple[Outcome, Array]:
        """The average, and the (families, targets) weights that make it."""
        table, folds = self.targets.table, self.folds
        merits, means, dissents = np.array(list(self.records.values())).swapaxes(0, 1)
        total = merits.sum(axis=0)[:, None]
        shares = merits / total.T
        dissent = weighted_variance(means, shares) + (shares * dissents).sum(axis=0)
        shifts, residuals = folds.centred(table - self.held_out / total)
        # The folds share their training rows, which their spread alone does not show.
        plain, alone = folds.deviations(table), folds.deviations(residuals)
        coupled = alone + self.feedback / total
        is_larger = folds.error(coupled).standard_error > folds.error(alone).standard_error
        deviations = np.where(is_larger[:, None], coupled, alone)
        dropped = 1 - _share_worth_keeping(plain, deviations)
        residuals += dropped[:, None] * (table - residuals)
        deviations += dropped[:, None] * (plain - deviations)
        shares *= 1 - dropped
        shares[0] += dropped
        # When a few draws make the error, the winning candidates were partly lucky on them, and
        # the tails beyond them are unseen. How far the candidates disagree measures both.
        error = folds.error(deviations)
        unseen = _DISSENT_DEGREES / error.tail_degrees * dissent
        deviations *= np.sqrt(1 + unseen / np.maximum(error.standard_error**2, TINY**0.5))[:, None]
        unexplained = residuals**2 @ folds.shares
        return Outcome(shifts * (1 - dropped), deviations, 0 * shifts, unexplained), shares

    def estimate(self) -> Draft:
        """The estimate, whose details give each target's weight on each family."""
        outcome, shares = self.outcome()
        result = self.targets.estimate(outcome, self.folds)
        chosen = {
            name: {f: round(w, 2) for f, w in zip(self.records, own) if w > _LEAST_REPORTED_WEIGHT}
            for name, own in zip(result.names, shares.T.tolist())
        }
        fitted_on = "each fold from the others"
        return replace(
            result,
            adjustment=Adjustment(fit="ridge", fitted_on=fitted_on),
            details={"chosen": chosen},
        )


def _share_worth_keeping(plain: Array, adjusted: Array) -> Array:
    """How much of each adjustment minimises the jackknife's variance, unless it clearly helps.

    Held-out variance misses what the coefficients' noise costs, which can outweigh a small gain.
    """
    change = plain - adjusted
    best = np.vecdot(plain, change) / np.maximum(np.vecdot(change, change), TINY)
    is_clear = _CLEAR_GAIN * np.vecdot(adjusted, adjusted) < np.vecdot(plain, plain)
    return np.where(is_clear, 1.0, np.clip(best, 0, 1))
