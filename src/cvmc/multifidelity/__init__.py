"""Estimate an expensive model's mean with the help of cheaper models whose means are unknown."""

from cvmc.multifidelity.allocation import Allocation, allocate
from cvmc.multifidelity.refinement import multilevel
from cvmc.multifidelity.simulation import simulate
from cvmc.multifidelity.table import estimate

__all__ = ["Allocation", "allocate", "estimate", "multilevel", "simulate"]
