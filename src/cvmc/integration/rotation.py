"""Sobol points on axes that are turned to where a function of normals changes most.

Any rotation leaves independent normals as they are, so one that is chosen on other draws adds no
bias. Sobol's first coordinates are its most even, and they go to the directions that matter.

Where one direction dominates, the first coordinate is drawn from a logistic distribution and
weighted back. That puts the points where the other directions matter, as they do for an option in
the money, and the weights fade so fast in both tails that even a growing function is bounded.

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
# The first axis is dominant if it has this share of the squared gradients.
_DOMINANT = 0.5
# With a smaller scale, or a centre further out, the logistic's weights would be steep in one tail.
_SCALE, _FARTHEST_CENTRE = 0.65, 0.6
# Beyond this score a weight is lost in rounding.
_FARTHEST_SCORE = 9


@dataclass(frozen=True)
class Rotated(Sobol):
    """Sobol points times the orthogonal matrix `axes`.

    If the first coordinate is `stretched`, it is logistic with this `centre`.
    """

    axes: Array = field(kw_only=True, compare=False)
    centre: float = 0.0

    @property
    def name(self) -> str:
        return super().name + "-rotated"

    def cost(self, law: Law) -> float:
        return super().cost(law) + law.dimension**2 / 16

    def sampler(self, law: Law, key: tuple[int, ...], extent: Extent) -> Sampler:
        straight = Sobol().sampler(law, key, extent)

        def draw(replicates: Array, blocks: Array) -> Points:
            z, u, weights, _ = straight(replicates, blocks)
            if self.stretched and u is not None:
                scores = self.centre + _SCALE * np.log(u[0] / (1 - u[0]))
                weights = np.exp(-(scores**2) / 2) / (u[0] * (1 - u[0]))
                weights *= _SCALE / (2 * np.pi) ** 0.5
                np.clip(scores, -_FARTHEST_SCORE, _FARTHEST_SCORE, out=z[0])
            # With each draw contiguous, a cumulative sum along it is twice as fast.
            z = (z.T @ self.axes.T).T
            if self.is_mirrored:
                z, weights = np.hstack([z, -z]), None if weights is None else np.tile(weights, 2)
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
    evened = (slopes / (np.sqrt(np.linalg.norm(slopes, axis=2, keepdims=True)) + TINY)).reshape(
        -1, d
    )
    variances, axes = np.linalg.eigh(evened.T @ evened)
    axes = axes[:, ::-1].copy()
    if not (stretches and variances[-1] > _DOMINANT * variances.sum()):
        return Rotated(axes=axes)
    across = np.linalg.norm(evened @ axes[:, 1:], axis=1).reshape(m, count).sum(axis=0)
    scores = axes[:, 0] @ z[..., 0]
    centre = across @ (scores - scores.mean()) / (across.sum() + TINY)
    return Rotated(
        False, (0,), float(np.clip(centre, -_FARTHEST_CENTRE, _FARTHEST_CENTRE)), axes=axes
    )
