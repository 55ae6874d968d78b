"""Two shapes that many functions of many variables nearly have, each with an exact mean.

Both capture interactions of every order in a few columns, which is the part of a function that
Sobol points integrate worst.
"""

from math import factorial

import numpy as np

from cvmc.controls.requests import Taylor
from cvmc.core.arrays import TINY, Array
from cvmc.simulation.expectation.control_sets import MOST_KURTOSIS, ControlSet
from cvmc.simulation.expectation.expansions import derivatives
from cvmc.simulation.expectation.integrand import Integrand
from cvmc.simulation.expectation.laws import Law
from cvmc.simulation.expectation.rules import Points

_INDEX_ORDER = 6


def index_set(integrand: Integrand) -> ControlSet:
    """Powers of the linear Taylor term t, for functions that depend mostly on one direction."""
    law = integrand.law
    order = min(_INDEX_ORDER, *(f.polynomials.light_order(MOST_KURTOSIS) for f in law.rows_of))
    gradients, _, draws = derivatives(integrand, Taylor(1))
    gradients = gradients / np.abs(gradients).max(axis=1, initial=TINY, keepdims=True)
    directions = gradients / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1)
    means = np.transpose([_moments_of_sum(law, direction, order) for direction in directions])
    centre, spread = law.standardisers
    slopes = directions / spread
    offsets = slopes @ centre[:, None]

    def rows(points: Points) -> Array:
        powers = np.empty((order, len(slopes), points.z.shape[1]))
        np.subtract(slopes @ points.z, offsets, out=powers[0])
        for k in range(1, order):
            np.multiply(powers[k - 1], powers[0], out=powers[k])
        powers -= means[1:, :, None]
        return powers.reshape(-1, points.z.shape[1])

    return ControlSet(
        "index",
        tuple(f"index({name})^{k + 1}" for k in range(order) for name in integrand.names),
        "a power of a sum of independent terms, less its moment",
        rows,
        len(slopes) * (0.3 * law.dimension + 2 * order),
        draws=draws,
    )


def product_set(integrand: Integrand, cells: int) -> ControlSet:
    """The product of the function's slices along each axis, each as a table of `cells` steps.

    The steps are equally likely, so the mean needs no moment of the distribution.
    """
    law, d, m = integrand.law, integrand.law.dimension, len(integrand.names)
    sizes = np.abs(integrand.first_table)
    anchor = int(np.argmax((sizes / sizes.max(axis=0, initial=TINY)).min(axis=1)))
    steps = law.quantiles(cells)(np.tile((np.arange(cells) + 0.5) / cells, (d, 1)))
    z = np.tile(integrand.first.z[:, anchor, None, None], (d, cells))
    z[np.diag_indices(d)] = steps
    with np.errstate(all="ignore"):
        height = integrand.first_table[anchor]
        tables = (integrand.table(z.reshape(d, -1)) / height).T.copy()
        slices = tables.reshape(m, d, cells)
        means = slices.mean(axis=2).prod(axis=1)
        # High differences vanish on a smooth slice, but are as large as a step in it.
        jumps = np.abs(np.diff(slices, 3)).max(axis=2) / 2 / np.abs(slices).mean(axis=2)
        jumps = jumps.max(axis=1) * np.abs(height) * np.abs(slices).mean(axis=2).prod(axis=1)
    starts = cells * np.arange(d)[:, None]

    def rows(points: Points) -> Array:
        assert points.u is not None
        places = np.multiply(
            points.u, cells, out=np.empty(points.u.shape, np.intp), casting="unsafe"
        )
        places += starts
        with np.errstate(all="ignore"):
            found = [table.take(places, mode="clip").prod(axis=0) for table in tables]
            return np.asarray((found - means[:, None]) * height[:, None])

    return ControlSet(
        "product",
        tuple(f"product({name})" for name in integrand.names),
        "a product of independent step functions, less their means' product",
        rows,
        d * (1 + m),
        np.eye(m),
        "all 1",
        needs_uniforms=True,
        draws=d * cells,
        jumps=jumps,
    )


def _moments_of_sum(law: Law, weights: Array, order: int) -> Array:
    """E (Σ w·t)^k for standardised t, by multiplying the moment generating functions' series."""
    powers = np.arange(order + 1)
    factorials = np.array([factorial(k) for k in powers])
    series = (powers == 0).astype(float)
    for family, rows in law.rows_of.items():
        own = family.polynomials.standard_moments()[: order + 1] / factorials
        for terms in weights[rows, None] ** powers * own:
            series = np.convolve(series, terms)[: order + 1]
    moments: Array = series * factorials
    return moments
