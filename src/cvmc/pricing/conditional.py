"""The price given all but the main direction of the path, which is integrated in closed form.

Write each log price as loading·Z + Y, with Z standard normal and independent of Y. Given Y, the
average rises with Z, so the price is a sum of Black's terms at the Z where it meets the strike. At
a fixed Z instead, that sum is linear in exp(Y), and its mean is a lower bound in closed form. Only
the difference is simulated, and that is nearly the square of the average's gap from the strike.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.core.inputs.columns import Columns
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
    loadings: Array
    boundary: float
    weights: Array

    @classmethod
    def of(cls, contract: Contract) -> "Conditional":
        """Choose the conditioning variable Z for a contract."""
        weights = np.ones(len(contract.times))
        # Starting from the geometric average, turn Z to the direction in which the arithmetic one
        # moves at the strike. Y then has no first-order effect on the boundary.
        for _ in range(3):
            loadings = contract.loadings(weights)
            boundary = float(contract.boundary(loadings)[0])
            weights = contract.discounted_forwards * np.exp(loadings * (boundary - loadings / 2))
            weights /= weights.sum()
        return cls(contract, loadings, boundary, weights)

    @cached_property
    def means(self) -> dict[str, float] | None:
        """The control's exact mean, or None where its tails are too heavy to use it."""
        if self._covariance.diagonal().max() > _MOST_CONTROL_VARIANCE:
            return None
        return {"squared gap": float(self.weights @ np.expm1(self._covariance) @ self.weights)}

    @property
    def lower_bound(self) -> float:
        """The price of the option that is exercised according to Z alone."""
        contract = self.contract
        parity = contract.sign * (contract.discounted_forwards.sum() - contract.adjusted_strike)
        return float(self._terms.sum() + parity * (self._sign != contract.sign))

    @property
    def rounding(self) -> float:
        """The rounding error of the price, in which large terms may cancel."""
        contract = self.contract
        parity = (contract.discounted_forwards.sum() + contract.adjusted_strike) * (
            self._sign != contract.sign
        )
        return float(4 * EPS * (np.abs(self._terms).sum() + parity))

    @property
    def is_tight(self) -> bool:
        """Whether Y is so small that the excess over the bound is lost in rounding."""
        return bool(self._covariance.diagonal().max() ** 2 < EPS * self.loadings[-1] ** 2 / 1e4)

    def __call__(self, normals: Array) -> Columns | tuple[Columns, dict[str, Array]]:
        """The excess over the lower bound for each row of `normals`, and its control if any."""
        from scipy.special import ndtr

        contract, sign, z = self.contract, self._sign, normals.T
        components, widening = self._components
        ratio = np.exp((np.log1p(widening).sum() - widening @ (z * z)) / 2)
        factors = components @ z
        factors -= self._covariance.diagonal()[:, None] / 2
        np.exp(factors, out=factors)
        boundary = contract.boundary(self.loadings, factors, self.boundary)
        chances = np.subtract.outer(sign * self.loadings, sign * boundary)
        chances = ndtr(chances, out=chances)
        chances *= factors
        price = sign * (
            contract.discounted_forwards @ chances
            - contract.adjusted_strike * ndtr(-sign * boundary)
        )
        values = as_price(ratio * (price - self._terms[:-1] @ factors - self._terms[-1]))
        if self.means is None:
            return values
        return values, {"squared gap": ratio * (self.weights @ factors - 1) ** 2}

    @property
    def _sign(self) -> int:
        """The side out of the money. A call and a put have one excess, and this cancels least."""
        return 1 if self.boundary > 0 else -1

    @cached_property
    def _terms(self) -> Array:
        """Black's terms at `boundary`: one for each fixing, then the strike's."""
        from scipy.special import ndtr

        contract, loadings = self.contract, np.append(self.loadings, 0)
        amounts = self._sign * np.append(contract.discounted_forwards, -contract.adjusted_strike)
        terms: Array = amounts * ndtr(self._sign * (loadings - self.boundary))
        return terms

    @cached_property
    def _covariance(self) -> Array:
        """The covariance of Y: that of the log prices, less what Z explains."""
        variances = self.contract.step_variances.cumsum()
        covariance: Array = np.minimum.outer(variances, variances)
        covariance -= np.outer(self.loadings, self.loadings)
        return covariance

    @cached_property
    def _components(self) -> tuple[Array, Array]:
        """Y's stretched principal components, and by what fraction each one's variance grew."""
        variances, axes = np.linalg.eigh(self._covariance)
        variances, axes = np.maximum(variances[:0:-1], 0), axes[:, :0:-1]
        widening = (_STRETCH**2 - 1) * variances / variances[0]
        return axes * np.sqrt(variances * (1 + widening)), widening
