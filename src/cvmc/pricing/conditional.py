"""The price given all but the main direction of the path, which is integrated in closed form.

Write each log price as loading·Z + Y, with Z standard normal and independent of Y. Given Y, the
average rises with Z, so the price is a sum of Black's terms at the Z where it meets the strike. At
a fixed Z instead, that sum is linear in exp(Y), and its mean is a lower bound in closed form. Only
the difference is simulated, and that is nearly the square of the average's gap from the strike.

The price given Y is smooth, so its derivatives give delta, gamma and vega in the same two parts.
Neighbouring strikes of a ladder share one Z, and all of them share the normals behind Y.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.core.inputs.columns import Columns
from cvmc.pricing.contract import Contract, normal_density

# The squared gap is a quartic in Y, whose mean comes from far out. Drawing Y's first component
# this much wider, and the others in proportion to their variance, makes the errors nearly normal.
_STRETCH = 2.0
# Past this variance of any Y, the squared gap has tails too heavy to serve as a control.
_MOST_CONTROL_VARIANCE = 1.0
# Where Y is small enough for that control, it moves a boundary by less than this.
_BOUNDARY_REACH = 6.0
# Strikes share a Z while their boundaries span no more than this. Further from the strike that it
# was chosen for, Y moves a boundary so much that a small price rests on a few draws.
_BAND_WIDTH = 5.0
# More nodes than this are needed only where the terms differ so much in size that digits are lost.
_MOST_NODES = 24


@dataclass(frozen=True)
class Bound:
    """The option that is exercised according to Z alone, where Z passes `boundary`."""

    contract: Contract
    loadings: Array
    boundary: float

    @classmethod
    def of(cls, contract: Contract, loadings: Array) -> "Bound":
        """The best such option: at its boundary, the average meets the strike if exp(Y) is 1."""
        return cls(contract, loadings, float(contract.boundary(loadings)[0]))

    @property
    def sign(self) -> int:
        """The side out of the money. A call and a put have one excess, and this cancels least."""
        return 1 if self.boundary > 0 else -1

    @cached_property
    def weights(self) -> Array:
        """The fixings' parts of the average at the boundary."""
        parts = np.exp(self.loadings * (self.boundary - self.loadings / 2))
        parts *= self.contract.discounted_forwards
        return np.asarray(parts / parts.sum())

    @cached_property
    def slope(self) -> float:
        """How fast the logarithm of the average rises with Z there."""
        return float(self.weights @ self.loadings)

    @cached_property
    def values(self) -> Array:
        """Its price, which is a lower bound, and the parts of delta, gamma and vega without Y."""
        contract, terms, is_other = self.contract, self._terms, self.sign != self.contract.sign
        forward, strike = contract.discounted_forwards.sum(), contract.adjusted_strike
        price = terms.sum() + is_other * contract.sign * (forward - strike)
        delta = terms[:-1].sum() / contract.spot - terms[-1] / strike * contract.today_delta
        delta += is_other * contract.sign * (forward / contract.spot + contract.today_delta)
        return np.array([price, delta, *self.gamma_and_vega(np.array(self.boundary), self.slope)])

    @property
    def rounding(self) -> Array:
        """The rounding error of `values`. Large terms may cancel, in the boundary too."""
        contract = self.contract
        parity = contract.discounted_forwards.sum() + contract.adjusted_strike
        price = np.abs(self._terms).sum() + parity * (self.sign != contract.sign)
        greeks = np.abs(self.values[1:]) * (1 + (1 + abs(self.boundary)) / self.slope)
        return np.asarray(4 * EPS * np.append(price, greeks))

    @property
    def sensitivities(self) -> Array:
        """How delta, gamma and vega move with each fixing's amount, through the boundary."""
        contract, weights, slope = self.contract, self.weights, self.slope
        offsets, (_, _, gamma, vega) = self.loadings - slope, self.values
        fall = weights / slope  # of the boundary; the next two are the relative rises that follow
        density, steepness = (
            self.boundary * fall,
            (weights * offsets - weights @ offsets**2 * fall) / slope,
        )
        exposure = contract.adjusted_strike / contract.spot + contract.today_delta
        delta = normal_density(np.array(self.boundary)) * exposure * fall
        return np.array([delta, gamma * (density - steepness), vega * (density + steepness)])

    def gamma_and_vega(self, boundary: Array, slope: Array | float) -> tuple[Array, Array]:
        """What the movement of a `boundary` adds to each. For gamma, that is all of it."""
        contract, density = self.contract, normal_density(boundary)
        strike = contract.adjusted_strike
        gamma = density / slope * (strike / contract.spot + contract.today_delta) ** 2 / strike
        return gamma, density * slope * strike / contract.volatility

    @cached_property
    def _terms(self) -> Array:
        """Black's terms at the boundary: one for each fixing, then the strike's."""
        from scipy.special import ndtr

        contract, loadings = self.contract, np.append(self.loadings, 0)
        amounts = self.sign * np.append(contract.discounted_forwards, -contract.adjusted_strike)
        terms: Array = amounts * ndtr(self.sign * (loadings - self.boundary))
        return terms


@dataclass(frozen=True)
class Conditional:
    """A function of standard normals, most important first, whose mean the `bounds` lack.

    Its columns are `names`: each strike's price, and if there are more, each one's delta, and so
    on. The strikes are split into `bands`, and `places` has each band's places in the ladder.
    """

    bands: Sequence["Band"]
    places: Sequence[Array]
    names: tuple[str, ...]

    @classmethod
    def of(cls, contracts: Sequence[Contract], names: tuple[str, ...]) -> "Conditional":
        """Split a ladder into the fewest equal bands. The one nearest the money comes first."""
        places = [np.arange(len(contracts))]
        if len(contracts) > 1:
            loadings = contracts[0].loadings(contracts[0].discounted_forwards)
            z = np.concatenate([each.boundary(loadings) for each in contracts])
            # Far from the money a price is more sensitive to its boundary, so bands are narrower.
            spread = z * np.maximum(np.abs(z) / _BAND_WIDTH, 1)
            count = np.ptp(spread) // _BAND_WIDTH + 1
            bands = np.minimum((spread - spread.min()) * count // (np.ptp(spread) + EPS), count - 1)
            places = [np.flatnonzero(bands == band) for band in np.unique(bands)]
            places.sort(key=lambda own: np.abs(z[own]).min())
        return cls([Band.of([contracts[j] for j in own.tolist()]) for own in places], places, names)

    @cached_property
    def bounds(self) -> list[Bound]:
        """Each strike's closed-form part, in the ladder's order."""
        banded = [bound for band in self.bands for bound in band.bounds]
        return [banded[j] for j in np.concatenate(self.places).argsort()]

    @property
    def means(self) -> dict[str, float] | None:
        """The exact mean of the first band's control, or None if it has none."""
        return self.bands[0].means

    @property
    def is_tight(self) -> bool:
        """Whether the excess is lost in rounding."""
        return all(band.is_tight for band in self.bands)

    def __call__(self, normals: Array) -> Columns | tuple[Columns, dict[str, Array]]:
        """The excess over the bounds for each row of `normals`, and the control if any."""
        count = len(self.bounds)
        table, controls = np.empty((len(self.names) // count, count, len(normals))), []
        for band, own in zip(self.bands, self.places):
            table[:, own], control = band.excess(normals.T, len(table), is_alone=count == 1)
            controls.append(control)
        rows = table.reshape(len(self.names), -1).T
        values = Columns("values", rows, self.names, is_vector=len(self.names) == 1)
        return values if self.means is None else (values, {"squared gap": controls[0]})


@dataclass(frozen=True)
class Band:
    """Strikes that share a conditioning variable Z, which was chosen for the `central` one."""

    bounds: Sequence[Bound]
    central: Bound

    @classmethod
    def of(cls, contracts: Sequence[Contract]) -> "Band":
        """Choose Z for the middle one of `contracts`."""
        middle = sorted(contracts, key=lambda each: each.strike)[len(contracts) // 2]
        weights = np.ones(len(middle.times))
        # Starting from the geometric average, turn Z to the direction in which the arithmetic one
        # moves at the strike. Y then has no first-order effect on the boundary.
        for _ in range(3):
            central = Bound.of(middle, middle.loadings(weights))
            weights = central.weights
        return cls([Bound.of(each, central.loadings) for each in contracts], central)

    @cached_property
    def means(self) -> dict[str, float] | None:
        """The control's exact mean, or None where its tails are too heavy to use it."""
        if self._covariance.diagonal().max() > _MOST_CONTROL_VARIANCE:
            return None
        return {"squared gap": float(self._gap_variances(self.central.weights))}

    @property
    def is_tight(self) -> bool:
        """Whether Y is so small that the excess over the bound is lost in rounding."""
        spread = self._covariance.diagonal().max()
        return bool(spread**2 < EPS * self.central.loadings[-1] ** 2 / 1e4)

    def excess(self, z: Array, quantities: int, is_alone: bool) -> tuple[Array, Array]:
        """The (quantities, strikes, draws) excess for the columns of `z`, and the control.

        A strike that `is_alone` in its ladder is left to a regression on that control.
        """
        (components, widening), gather = self._components, self._nodes[1]
        ratio = np.exp((np.log1p(widening).sum() - widening @ (z * z)) / 2)
        half_variances, count = self._covariance.diagonal()[:, None] / 2, len(self.bounds)
        logs = components @ z
        logs -= half_variances
        has_greeks = quantities > 1
        factors = np.exp(logs, out=None if has_greeks else logs)
        amounts = gather(factors)
        # The derivative of exp(Y) with respect to the logarithm of the volatility.
        slopes = gather(factors * (logs - half_variances)) if has_greeks else None
        table = np.empty((quantities, count, len(ratio)))
        for place, bound in enumerate(self.bounds):
            table[:, place] = self._strike_excess(bound, amounts, slopes)
        if has_greeks and self.means is not None:
            table[1:] -= self._linear_terms @ (factors - 1)
        table *= ratio
        if self.means is not None and not is_alone:
            # One fitted control cannot suit every strike, so each first loses its own leading term.
            weights, variances, coefficients = self._leading_terms
            table[0] -= coefficients * (ratio * (weights @ factors - 1) ** 2 - variances)
        return table, ratio * (self.central.weights @ factors - 1) ** 2

    def _strike_excess(self, bound: Bound, amounts: Array, slopes: Array | None) -> list[Array]:
        """One strike's price given Y, less its value at the fixed boundary; then its Greeks'."""
        from scipy.special import ndtr

        contract, sign, loadings = bound.contract, bound.sign, self._nodes[0]
        boundary = contract.boundary(loadings, amounts, bound.boundary)
        if slopes is not None:
            # Unlike the price, the Greeks are not stationary in the boundary.
            parts = np.exp(np.multiply.outer(loadings, boundary) - loadings[:, None] ** 2 / 2)
            total, slope = np.array([np.ones(len(loadings)), loadings]) @ (parts * amounts)
            slope /= total
            boundary -= np.log(total / contract.adjusted_strike) / slope
        chances = np.subtract.outer(sign * loadings, sign * boundary)
        ndtr(chances, out=chances)
        chances -= ndtr(sign * (loadings - bound.boundary))[:, None]
        received = sign * np.einsum("ij,ij->j", chances, amounts)
        exercised = sign * (ndtr(-sign * boundary) - ndtr(-sign * bound.boundary))
        price = received - contract.adjusted_strike * exercised
        if slopes is None:
            return [price]
        gamma, vega = bound.gamma_and_vega(boundary, slope)
        vega += sign * np.einsum("ij,ij->j", chances, slopes) / contract.volatility
        delta = received / contract.spot + contract.today_delta * exercised
        return [price, delta, gamma - bound.values[2], vega - bound.values[3]]

    def _gap_variances(self, weights: Array) -> Array:
        """The mean squared gap, for each row of `weights`."""
        return np.asarray(np.vecdot(weights @ np.expm1(self._covariance), weights))

    @cached_property
    def _leading_terms(self) -> tuple[Array, Array, Array]:
        """Each strike's weights, mean squared gap, and price's coefficient on the squared gap."""
        weights = np.array([bound.weights for bound in self.bounds])
        coefficients = [
            normal_density(np.array(each.boundary)) * each.contract.adjusted_strike / each.slope / 2
            for each in self.bounds
        ]
        return weights, self._gap_variances(weights)[:, None], np.array(coefficients)[:, None]

    @cached_property
    def _linear_terms(self) -> Array:
        """The Greeks' (3, strikes, fixings) slopes in exp(Y) − 1, which has mean zero."""
        return np.stack([bound.sensitivities for bound in self.bounds], axis=1)

    @cached_property
    def _nodes(self) -> tuple[Array, Callable[[Array], Array]]:
        """A few loadings that can stand for all the fixings', and the amounts that each one takes.

        Every sum over the fixings is of a smooth function of the loading. So it equals, to
        rounding, a sum over Chebyshev nodes, and a strike costs the same for any number of fixings.
        """
        from numpy.polynomial.chebyshev import chebpts1, chebvander

        loadings, forwards = self.central.loadings, self.central.contract.discounted_forwards
        middle, half = (loadings[-1] + loadings[0]) / 2, (loadings[-1] - loadings[0]) / 2
        rate = half * (max(abs(bound.boundary) for bound in self.bounds) + _BOUNDARY_REACH) / 2
        for count in range(2, min(len(loadings), _MOST_NODES + 1)):
            # The first term is the error for exp(loading·z), and the second allows for Φ's bend.
            error = max(rate, half * count**0.5) ** count / math.factorial(count)
            if error < EPS and half > 0 and self.means is not None:
                nodes = chebpts1(count)
                basis = np.linalg.solve(
                    chebvander(nodes, count - 1).T,
                    chebvander((loadings - middle) / half, count - 1).T,
                )
                return middle + half * nodes, partial(np.matmul, basis * forwards)
        return loadings, partial(np.multiply, forwards[:, None])

    @cached_property
    def _covariance(self) -> Array:
        """The covariance of Y: that of the log prices, less what Z explains."""
        variances = self.central.contract.step_variances.cumsum()
        covariance: Array = np.minimum.outer(variances, variances)
        covariance -= np.outer(self.central.loadings, self.central.loadings)
        return covariance

    @cached_property
    def _components(self) -> tuple[Array, Array]:
        """Y's stretched principal components, and by what fraction each one's variance grew."""
        variances, axes = np.linalg.eigh(self._covariance)
        variances, axes = np.maximum(variances[:0:-1], 0), axes[:, :0:-1]
        widening = (_STRETCH**2 - 1) * variances / variances[0]
        return axes * np.sqrt(variances * (1 + widening)), widening
