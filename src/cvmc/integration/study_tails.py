"""A tail of a finished study, with a fitted delta-gamma approximation as its control.

An indicator is too rough to learn from the inputs, but the values themselves may be smooth. A
quadratic in the inputs' normal scores has a law that can be computed, so it serves as the control
whose whole distribution is known.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from cvmc.core.arrays import EPS, Array
from cvmc.core.draft import Draft
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import Rows
from cvmc.distributions.delta_gamma import delta_gamma
from cvmc.distributions.laws import Law
from cvmc.distributions.ramps import estimate_tail
from cvmc.statistics import Quantile, Shortfall

# With this many rows for each term, no row has enough say in the fit to bias its own indicator.
_ROWS_PER_TERM = 20
# The fit takes at most this many terms and rows, which is a fraction of a second.
_MOST_TERMS, _MOST_ROWS = 500, 20_000


def tail_of_study(
    values: Columns, z: Array, law: Law, options: Options, statistic: Quantile | Shortfall
) -> Draft | None:
    """The draft for one target and its shuffled standard inputs; None if no quadratic suits."""
    dimension, n = z.shape
    affordable = min(n // _ROWS_PER_TERM, _MOST_TERMS)
    y = np.asarray(values.vector(0), float)
    if values.width != 1 or not law.is_continuous or dimension >= affordable or not np.ptp(y):
        return None
    if not law.is_normal:
        shares = np.array([marginal.cdf(row) for marginal, row in zip(law.marginals, z)])
        z = ndtri(shares.clip(EPS, 1 - EPS))
    first, second = np.triu_indices(dimension)
    if 1 + dimension + len(first) > affordable:  # then only the squares, or no curvature at all
        first = second = np.arange(dimension if 2 * dimension < affordable else 0)
    fitted = z[:, :_MOST_ROWS]
    design = np.vstack([np.ones(fitted.shape[1]), fitted, fitted[first] * fitted[second]])
    standardised = (y[:_MOST_ROWS] - y[0]) / np.ptp(y)
    _, delta, products = np.split(
        np.linalg.solve(design @ design.T, design @ standardised), [1, 1 + dimension]
    )
    gamma = np.zeros((dimension, dimension))
    gamma[first, second] = products
    gamma += gamma.T
    control = delta @ z + np.einsum("in,in->n", z, gamma @ z) / 2
    rows = Rows(values, Columns("controls", control[:, None], ("fitted quadratic",)))
    # The inputs' own law has been tested already.
    options = replace(options, row_order="arbitrary", check_means=False)
    return estimate_tail(rows, delta_gamma(delta, gamma, np.ones(dimension)), options, statistic)
