"""Sobol points on axes that are turned to where a function of normals changes most.

Any rotation leaves independent normals as they are, so one that is chosen on other draws adds no
bias. Sobol's first coordinates are its most even, and they go to the directions that matter.

References
----------
Constantine, Dow and Wang (2014), Active subspace methods. Xiao and Wang (2019), Enhancing
quasi-Monte Carlo simulation by minimizing effective dimension for derivative pricing.
"""

from dataclasses import dataclass, field

import numpy as np

from cvmc.controls.family import Points
from cvmc.core.arrays import TINY, Array
from cvmc.distributions.laws import Law
from cvmc.integration.integrand import Integrand
from cvmc.integration.rules import Extent, Sampler, Sobol

# Turning a point takes d² operations, which past this outweigh most functions.
MOST_DIMENSIONS = 512
# A wide difference sees a kink or a step from a distance.
_STEP = 0.5
# The first axis is stretched into the tails if it has this share of the squared gradients.
_DOMINANT = 0.5


@dataclass(frozen=True)
class Rotated(Sobol):
    """Sobol points, perhaps mirrored or stretched, times the orthogonal matrix `axes`."""

    axes: Array = field(kw_only=True, compare=False)

    @property
    def name(self) -> str:
        return super().name + "-rotated"

    def cost(self, law: Law) -> float:
        return super().cost(law) + law.dimension**2 / 16

    def sampler(self, law: Law, key: tuple[int, ...], extent: Extent) -> Sampler:
        straight = Sobol(False, self.stretched).sampler(law, key, extent)

        def draw(replicates: Array, blocks: Array) -> Points:
            z, _, weights, _ = straight(replicates, blocks)
            z = self.axes @ z
            if self.is_mirrored:
                return Points(
                    np.hstack([z, -z]), None, None if weights is None else np.tile(weights, 2)
                )
            return Points(z, None, weights)

        return draw


def principal_rotation(
    integrand: Integrand, rng: np.random.Generator, count: int, call_size: int, stretches: bool
) -> Rotated:
    """The principal axes of forward differences at `count` points: count·(d + 1) evaluations."""
    d, m = integrand.law.dimension, len(integrand.names)
    steps = _STEP * np.eye(d, d + 1, 1)[:, None] * rng.choice([-1, 1], (count, 1))
    z = rng.standard_normal((d, count, 1)) + steps
    table = integrand.finite_table(z.reshape(d, -1), call_size)[:, :m].reshape(count, d + 1, m)
    slopes = (table[:, 1:] - table[:, :1]).transpose(2, 0, 1)
    slopes = slopes / np.abs(slopes).max(axis=(1, 2), keepdims=True, initial=TINY)
    # The few differences that cross a step would otherwise decide everything.
    slopes /= np.sqrt(np.linalg.norm(slopes, axis=2, keepdims=True)) + TINY
    stacked = slopes.reshape(-1, d)
    variances, axes = np.linalg.eigh(stacked.T @ stacked)
    is_stretched = stretches and variances[-1] > _DOMINANT * variances.sum()
    return Rotated(False, (0,) * bool(is_stretched), axes=axes[:, ::-1].copy())
