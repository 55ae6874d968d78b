"""One set of weights, with all that the errors of its estimates depend on."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import Array, lazy
from cvmc.survey.calibration import Calibration
from cvmc.survey.matrix import Matrix
from cvmc.survey.replicates import ReplicateWeights
from cvmc.survey.stages import Stage, design_degrees


@dataclass(frozen=True)
class Weighting:
    """The design weights of a sample, or its calibrated ones.

    Attributes
    ----------
    stages : tuple of Stage
        With `replicates`, which then give the errors, this is one stage of single rows.
    has_population_sizes : bool
        Whether the errors have a finite-population correction.
    calibration, uncalibrated
        How these weights were calibrated, and the weighting that they were made from.
    """

    weights: Array
    stages: tuple[Stage, ...]
    replicates: ReplicateWeights | None
    has_population_sizes: bool
    calibration: Calibration | None = None
    uncalibrated: "Weighting | None" = None

    @property
    def degrees_of_freedom(self) -> float:
        if self.replicates is not None:
            return self.replicates.degrees_of_freedom
        return design_degrees(self.stages)

    @lazy
    def spread(self) -> dict[str, float]:
        """The range of the weights, their mean, and their coefficient of variation."""
        weights, mean = self.weights, float(self.weights.mean())
        relative = weights / mean
        variance = max(float(relative @ relative) / len(weights) - 1, 0.0)
        least, greatest = float(weights.min()), float(weights.max())
        return {"least": least, "mean": mean, "greatest": greatest, "variation": variance**0.5}

    def deviations(self, scores: Array) -> list[Array]:
        """Tables whose columns' squares add up to the variance of the scores' weighted totals."""
        if self.replicates is None:
            return [stage.deviations(stage.totals(scores, self.weights)) for stage in self.stages]
        shifts = self.replicates.sums(Matrix((scores,))) - self.weights @ scores
        return [shifts * np.sqrt(self.replicates.scales)[:, None]]
