"""Randomised point sets, many independent replicates at a time.

The points within a replicate balance one another, so they are not independent draws. Each
replicate's mean is unbiased, and the error is measured between replicates.
"""

from cvmc.points.sets import normal, uniform
from cvmc.points.sobol import sobol_strata
from cvmc.points.spherical import spherical_radial

__all__ = ["normal", "sobol_strata", "spherical_radial", "uniform"]
