"""Columns whose mean is zero, to pass to `cvmc.estimate` beside your own controls."""

from cvmc.controls.stein_fields import stein
from cvmc.controls.stein_gradients import stein_polynomials

__all__ = ["stein", "stein_polynomials"]
