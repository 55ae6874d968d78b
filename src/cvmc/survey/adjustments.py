"""The calibration functions: how a row's weight is scaled, given its linear predictor."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice

Method = Literal["linear", "ratio", "raking", "logit"]
Bounds = tuple[float | None, float | None]


@dataclass(frozen=True)
class CalibrationFunction:
    """The function F that turns a row's x·λ into its calibrated weight over its design weight.

    It rises, has value and slope 1 at zero, and is held between `low` and `high`.
    """

    method: Method
    low: float
    high: float

    @classmethod
    def of(cls, method: Method, bounds: Bounds | None) -> "CalibrationFunction":
        """Check a method and its bounds, of which None means no bound."""
        require_choice("method", method, get_args(Method))
        try:
            low, high = (None, None) if bounds is None else bounds
            low = -math.inf if low is None else float(low)
            high = math.inf if high is None else float(high)
        except (TypeError, ValueError):
            low = high = math.nan
        if not low < high:
            raise InputError(
                f"weight_ratio_bounds is {bounds!r}. Give the least and the greatest ratio of a "
                "calibrated weight to its design weight, such as (0.5, 2)."
            )
        if method == "logit" and not -math.inf < low < 1 < high < math.inf:
            raise InputError(
                f"weight_ratio_bounds is {bounds!r}. Logit calibration needs a finite bound on "
                "each side of 1, such as (0.5, 2)."
            )
        return cls(method, low, high)

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def ratios(self, predictor: Array) -> Array:
        """Each calibrated weight over its design weight."""
        low, high = self.low, self.high
        if self.method == "logit":
            rate = (high - low) / ((1 - low) * (high - 1))
            logits = rate * predictor + math.log((1 - low) / (high - 1))
            ratios: Array = (high + low) / 2 + (high - low) / 2 * np.tanh(logits / 2)
        else:
            # The cap keeps a trial step finite; it is far beyond any solution.
            ratios = (
                np.exp(np.minimum(predictor, 200)) if self.method == "raking" else 1 + predictor
            )
        return ratios.clip(low, high, out=ratios) if self.is_bounded else ratios

    def slopes(self, ratios: Array) -> Array:
        """The derivative of `ratios`, from their values."""
        low, high = self.low, self.high
        if self.method == "logit":
            slopes: Array = (ratios - low) * (high - ratios) / ((1 - low) * (high - 1))
            return slopes
        slopes = ratios if self.method == "raking" else np.ones(len(ratios))
        return slopes * ((low < ratios) & (ratios < high)) if self.is_bounded else slopes
