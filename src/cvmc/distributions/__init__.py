"""Probability distributions, read from SciPy into the one form that the rest of cvmc uses.

A `Marginal` is a univariate distribution before its location and scale, and a `Law` is the joint
distribution of an affine image of independent marginals.
"""

from cvmc.distributions.from_scipy import law_of
from cvmc.distributions.laws import Law, standard_normal
from cvmc.distributions.marginals import Marginal

__all__ = ["Law", "Marginal", "law_of", "standard_normal"]
