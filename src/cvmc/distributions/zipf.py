"""Zipf's distribution with so heavy a tail that it reaches past the 64-bit integers.

SciPy's sampler discards such draws, which at an exponent of 1.1 are 1.3% of the distribution.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import zeta

from cvmc.core.arrays import Array
from cvmc.distributions.marginals import Marginal

# SciPy's sampler is kept where it loses less than this mass.
_NEGLIGIBLE_MASS = 1e-9
# Past this many atoms, the midpoint rule gives each atom's mass to ten digits.
_TABULATED = 1 << 16


def heavy_zipf(support: tuple[float, float], log_mass: Callable[[Array], Array]) -> Marginal | None:
    """The distribution in floats, if these masses are a power law on 1, 2, ... with such a tail."""
    if tuple(support) != (1, np.inf):
        return None
    logs = log_mass(2.0 ** np.arange(8))
    exponent = float((logs[0] - logs[-1]) / np.log(2**7))
    is_power_law = np.isfinite(logs).all() and np.ptp(np.diff(logs)) < 1e-12 and exponent > 1
    if not (is_power_law and zeta(exponent, 2.0**63) > _NEGLIGIBLE_MASS * zeta(exponent)):
        return None
    total = float(zeta(exponent))

    def survival(k: Array) -> Array:
        return np.asarray(zeta(exponent, np.floor(np.maximum(k, 0)) + 1) / total)

    tails = survival(np.arange(_TABULATED, 0, -1.0))

    def upper_quantile(tail: Array) -> Array:
        with np.errstate(over="ignore", divide="ignore"):
            far = np.ceil((tail * total * (exponent - 1)) ** (1 / (1 - exponent)) - 0.5)
        return np.where(tail < tails[0], far, _TABULATED + 1 - tails.searchsorted(tail, "right"))

    return Marginal(
        "zipf",
        support,
        lambda u: upper_quantile(1 - u),
        upper_quantile,
        lambda k: 1 - survival(k),
        log_mass,
        lambda rng, shape: upper_quantile(1 - rng.random(shape)),
        is_discrete=True,
    )
