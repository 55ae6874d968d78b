"""The average of several families' adjustments, as an `Estimate`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.result import Estimate
from cvmc.core.threads import serial_blas
from cvmc.mcmc.crossfit import Family, cross_fit, merit
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.targets import Targets

_TARGETS_AT_ONCE = 2048
_LEAST_REPORTED_WEIGHT = 0.005


class Average:
    """A running average, with weights by held-out variance. It starts from the plain mean."""

    def __init__(self, targets: Targets, folds: Folds) -> None:
        self.targets, self.folds, m = targets, folds, targets.table.shape[1]
        self.held_out = np.zeros((m, folds.n))
        self.feedback = np.zeros((len(folds.edges) - 1, m))
        self.weights: dict[str, Array] = defaultdict(lambda: np.zeros(m), {"none": np.ones(m)})

    def batches(self) -> Iterator[Array]:
        """The targets that vary, in groups small enough to fit together."""
        varying = self.targets.varies.nonzero()[0]
        return (varying[j : j + _TARGETS_AT_ONCE] for j in range(0, len(varying), _TARGETS_AT_ONCE))

    def add(self, family: Family, chosen: Array | None = None) -> None:
        """Fit `family` to the chosen targets, or to all."""
        for batch in self.batches() if chosen is None else [chosen]:
            with serial_blas(), np.errstate(all="ignore"):  # a fit that overflows gets no weight
                adjustment = cross_fit(family, self.targets.table[:, batch], self.folds)
            weights = merit(adjustment.variance)
            is_used = weights > 0
            used, weights = batch[is_used], weights[is_used]
            self.held_out[used] += weights[:, None] * adjustment.held_out.T[is_used]
            self.feedback[:, used] += weights * adjustment.feedback[:, is_used]
            self.weights[family.name][used] += weights

    def estimate(self) -> Estimate:
        """The estimate, whose details give each target's weight on each family."""
        targets, folds = self.targets, self.folds
        total = np.sum(list(self.weights.values()), axis=0)
        residuals = targets.table - self.held_out.T / total
        shifts = folds.shares @ residuals
        residuals -= shifts
        # The folds share their training rows, which their spread alone does not show.
        alone = folds.deviations(residuals)
        coupled = alone + self.feedback / total
        is_larger = folds.error(coupled).standard_error > folds.error(alone).standard_error
        error = folds.error(np.where(is_larger, coupled, alone) * targets.scale)
        result = targets.estimate(shifts, error, folds.shares @ residuals**2)
        chosen = {
            name: {
                family: round(float(weights[j] / total[j]), 2)
                for family, weights in self.weights.items()
                if weights[j] > _LEAST_REPORTED_WEIGHT * total[j]
            }
            for j, name in enumerate(result.names)
        }
        fitted_on = "each fold from the others"
        return replace(result, fit="ridge", fitted_on=fitted_on, details={"chosen": chosen})
