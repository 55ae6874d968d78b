"""Each sampler's own output, read into unconstrained draws and their scores."""

from cvmc.mcmc.adapters.dispatch import read_posterior
from cvmc.mcmc.adapters.posterior import Posterior

__all__ = ["Posterior", "read_posterior"]
