"""Simulated price paths, with the option on their geometric average as the control."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.inputs.columns import Columns
from cvmc.pricing.contract import Contract, as_price, black_formula

# Paths are built in tiles of about this many prices, which stay in the processor's cache.
_TILE = 1 << 15
# With fewer paths in a tile, the loop over the fixings would cost more than their arithmetic.
_LEAST_TILE_PATHS = 256
# An option that is this many standard deviations from the money has its paths moved there.
_IMPORTANCE_SAMPLING_FROM = 2.0


@dataclass(frozen=True)
class Paths:
    """A simulator of (payoff, geometric payoff), or without `has_control` of the payoff alone.

    Under the geometric control, far from the money, the paths are drawn around the strike and both
    payoffs are multiplied by the likelihood ratio, which leaves their means as they are.
    """

    contract: Contract
    has_control: bool

    @property
    def means(self) -> dict[str, float] | None:
        """The control's exact price. It averages the later fixings alone, which tracks best."""
        if not self.has_control:
            return None
        contract, count = self.contract, len(self.contract.times)
        log_mean, deviation = log_average(contract, count)
        forward = math.exp(log_mean + deviation**2 / 2) * contract.discount * count
        price = black_formula(
            forward / contract.fixings, contract.adjusted_strike, deviation, contract.sign
        )
        return {"geometric": price}

    @cached_property
    def shift(self) -> float:
        """The importance sampler's shift of the geometric average, in standard deviations."""
        if not self.has_control:
            return 0.0
        distance = float(self.contract.boundary(self._loadings)[0])
        return distance if self.contract.sign * distance > _IMPORTANCE_SAMPLING_FROM else 0.0

    def __call__(
        self, rng: np.random.Generator, size: int
    ) -> tuple[Columns, dict[str, Array] | None]:
        """The discounted payoffs of `size` paths, and their controls."""
        contract, count = self.contract, len(self.contract.times)
        steps, variances = np.sqrt(contract.step_variances), contract.volatility**2 * contract.times
        weights = contract.discounted_forwards * np.exp(self.shift * self._loadings - variances / 2)
        sums, tile = np.empty((2, size)), max(_TILE // count, _LEAST_TILE_PATHS)
        # Normals are most of the cost, and this generator makes them a fifth quicker.
        rng = np.random.Generator(np.random.SFC64(rng.integers(1 << 63, size=3)))
        for start in range(0, size, tile):
            walks = rng.standard_normal((count, min(tile, size - start)))
            walks *= steps[:, None]
            for before, after in pairwise(walks):  # several times quicker than cumsum
                after += before
            walks.sum(axis=0, out=sums[1, start : start + tile])
            np.matmul(weights, np.exp(walks, out=walks), out=sums[0, start : start + tile])
        if not self.has_control:
            return as_price(self._payoff(sums[0])), None
        noise = sums[1] / count
        payoff = self._payoff(sums[0])
        control = self._payoff(count * np.exp(noise + np.log(weights).mean()))
        if self.shift:
            ratio = np.exp(-self.shift * (noise / self._loadings.mean() + self.shift / 2))
            payoff, control = payoff * ratio, control * ratio
        return as_price(payoff), {"geometric": control}

    @cached_property
    def _loadings(self) -> Array:
        """Each log price's covariance with the standardised log of the geometric average."""
        return self.contract.loadings(np.ones(len(self.contract.times)))

    def _payoff(self, average: Array) -> Array:
        """The discounted payoff, given the later fixings' discounted part of the average."""
        payoff: Array = np.maximum(
            self.contract.sign * (average - self.contract.adjusted_strike), 0
        )
        return payoff


def log_average(contract: Contract, fixings: int) -> tuple[float, float]:
    """The mean and standard deviation of the later log prices' sum, divided by `fixings`."""
    total = np.log(contract.forwards).sum() - contract.volatility**2 * contract.times.sum() / 2
    later = np.arange(len(contract.times), 0, -1.0)
    return float(total / fixings), float(contract.step_variances @ later**2) ** 0.5 / fixings
