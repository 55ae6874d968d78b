"""The price given all but the main direction of the path, which is integrated in closed form.

Write each log price as exposure·Z + Y, with Z standard normal and independent of Y. Given Y, the
average rises with Z, so the price is a sum of Black's terms at the Z where it meets the strike. At
a fixed Z instead, that sum is linear in exp(Y), and its mean is a lower bound in closed form. Only
the difference is simulated, and that is nearly the square of the average's gap from the strike.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.pricing.contract import Contract, as_price

# The squared gap is a quartic in Y, whose mean comes from far out. Drawing Y's first component
# this much wider, and the others in proportion to their variance, makes the errors nearly normal.
_STRETCH = 2.0
# Past this variance of any Y, the squared gap has tails too heavy to serve as a control.
_MOST_CONTROL_VARIANCE = 1.0


@dataclass(frozen=True)
class Conditional:
    """A function of standard normals, most important first, with mean price − `lower_bound`.

    `boundary` is the Z at which the average meets the strike if every exp(Y) is at its mean, and
    `weights` are the fixings' parts of the average there.
    """

    contract: Contract
    exposures: Array
    boundary: float
    weights: Array

    @classmethod
    def of(cls, contract: Contract) -> "Conditional":
        weights = np.ones(len(contract.times))
        # Starting from the geometric average, turn Z to the direction in which the arithmetic one
        # moves at the strike. Y then has no first-order effect on the boundary.
        for _ in range(3):
            exposures = contract.exposures(weights)
            boundary = float(contract.boundary(exposures)[0])
            weights = contract.shares * np.exp(exposures * (boundary - exposures / 2))
            weights /= weights.sum()
        return cls(contract, exposures, boundary, weights)

    @cached_property
    def means(self) -> dict[str, float] | None:
        if self._covariance.diagonal().max() > _MOST_CONTROL_VARIANCE:
            return None
        return {"squared gap": float(self.weights @ np.expm1(self._covariance) @ self.weights)}

    @property
    def lower_bound(self) -> float:
        contract = self.contract
        parity = contract.sign * (contract.shares.sum() - contract.hurdle)
        return float(self._terms.sum() + parity * (self._sign != contract.sign))

    @property
    def rounding(self) -> float:
        """Of the price, in which large terms may cancel."""
        contract = self.contract
        parity = (contract.shares.sum() + contract.hurdle) * (self._sign != contract.sign)
        return float(4 * EPS * (np.abs(self._terms).sum() + parity))

    @property
    def is_tight(self) -> bool:
        """Whether Y is so small that the excess over the bound is lost in rounding."""
        return bool(self._covariance.diagonal().max() ** 2 < EPS * self.exposures[-1] ** 2 / 1e4)

    def __call__(self, normals: Array) -> Any:
        from scipy.special import ndtr

        contract, sign, z = self.contract, self._sign, normals.T
        loadings, widening = self._components
        ratio = np.exp((np.log1p(widening).sum() - widening @ (z * z)) / 2)
        factors = loadings @ z
        factors -= self._covariance.diagonal()[:, None] / 2
        np.exp(factors, out=factors)
        boundary = contract.boundary(self.exposures, factors, self.boundary)
        chances = np.subtract.outer(sign * self.exposures, sign * boundary)
        chances = ndtr(chances, out=chances)
        chances *= factors
        price = sign * (contract.shares @ chances - contract.hurdle * ndtr(-sign * boundary))
        values = as_price(ratio * (price - self._terms[:-1] @ factors - self._terms[-1]))
        if self.means is None:
            return values
        return values, {"squared gap": ratio * (self.weights @ factors - 1) ** 2}

    @property
    def _sign(self) -> int:
        """A call and a put have the same excess, and the one out of the money cancels least."""
        return 1 if self.boundary > 0 else -1

    @cached_property
    def _terms(self) -> Array:
        """Black's terms at `boundary`: one for each fixing, then the strike's."""
        from scipy.special import ndtr

        contract, exposures = self.contract, np.append(self.exposures, 0)
        amounts = self._sign * np.append(contract.shares, -contract.hurdle)
        terms: Array = amounts * ndtr(self._sign * (exposures - self.boundary))
        return terms

    @cached_property
    def _covariance(self) -> Array:
        """Of Y."""
        variances = self.contract.step_variances.cumsum()
        covariance: Array = np.minimum.outer(variances, variances)
        covariance -= np.outer(self.exposures, self.exposures)
        return covariance

    @cached_property
    def _components(self) -> tuple[Array, Array]:
        """Y's stretched principal components, and by what fraction each one's variance grew."""
        variances, axes = np.linalg.eigh(self._covariance)
        variances, axes = np.maximum(variances[:0:-1], 0), axes[:, :0:-1]
        widening = (_STRETCH**2 - 1) * variances / variances[0]
        return axes * np.sqrt(variances * (1 + widening)), widening
