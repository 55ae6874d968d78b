"""The average of several families' adjustments, as an `Estimate`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.result import Estimate
from cvmc.core.uncertainty import Uncertainty
from cvmc.mcmc.crossfit import Family, cross_fit, weighted_variance
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.targets import Targets

_TARGETS_AT_ONCE = 2048
_LEAST_REPORTED_WEIGHT = 0.005
# At this many degrees of freedom, the candidates' dissent counts in full towards the variance.
_DISSENT_DEGREES = 6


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

    def estimate(self) -> Estimate:
        """The estimate, whose details give each target's weight on each family."""
        merits, means, dissents = np.array(list(self.records.values())).swapaxes(0, 1)
        total = merits.sum(axis=0)[:, None]
        shares = merits / total.T
        shifts, residuals = self.folds.centred(self.targets.table - self.held_out / total)
        dissent = weighted_variance(means, shares) + (shares * dissents).sum(axis=0)
        error = self._error(residuals, self.feedback / total, dissent)
        result = self.targets.estimate(shifts, error, residuals**2 @ self.folds.shares)
        chosen = {
            name: {f: round(w, 2) for f, w in zip(self.records, own) if w > _LEAST_REPORTED_WEIGHT}
            for name, own in zip(result.names, shares.T.tolist())
        }
        fitted_on = "each fold from the others"
        return replace(result, fit="ridge", fitted_on=fitted_on, details={"chosen": chosen})

    def _error(self, residuals: Array, feedback: Array, dissent: Array) -> Uncertainty:
        folds = self.folds
        # The folds share their training rows, which their spread alone does not show.
        alone = folds.deviations(residuals)
        coupled = alone + feedback
        is_larger = folds.error(coupled).standard_error > folds.error(alone).standard_error
        deviations = np.where(is_larger[:, None], coupled, alone)
        # When a few draws make the error, the winning candidates were partly lucky on them, and
        # the tails beyond them are unseen. How far the candidates disagree measures both.
        error = folds.error(deviations)
        unseen = _DISSENT_DEGREES / error.tail_degrees * dissent
        stretch = np.sqrt(1 + unseen / np.maximum(error.standard_error**2, TINY**0.5))
        return folds.error(deviations * (stretch * self.targets.scale)[:, None])
