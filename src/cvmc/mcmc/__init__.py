"""Stein controls for the output of any sampler."""

from cvmc.mcmc.estimation import estimate
from cvmc.mcmc.polynomial import Polynomial
from cvmc.mcmc.summary_estimation import summary
from cvmc.mcmc.summary_table import Summary

__all__ = ["Polynomial", "Summary", "estimate", "summary"]
