"""Coefficients that these rows did not choose."""

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.fits.regression import Fit, Problem


def fit_fixed(problem: Problem, coefficients: Array, name: str = "fixed") -> Fit:
    deviations = problem.residual_deviations(coefficients)
    return Fit(name, coefficients, deviations, np.zeros(coefficients.shape[1]))
