"""Stein controls for the output of any sampler."""

from cvmc.mcmc.estimation import estimate
from cvmc.mcmc.polynomial import Polynomial

__all__ = ["Polynomial", "estimate"]
