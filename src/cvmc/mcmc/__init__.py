"""Stein controls for the output of any sampler."""

from cvmc.mcmc.estimation import estimate
from cvmc.mcmc.functional import ControlFunctional
from cvmc.mcmc.polynomial import Polynomial
from cvmc.mcmc.summary_estimation import summary
from cvmc.mcmc.summary_table import Summary

__all__ = ["ControlFunctional", "Polynomial", "Summary", "estimate", "summary"]
