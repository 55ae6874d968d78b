"""Means and standard errors of the replicates, computed from their running sums."""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.integration.rules import Sobol
from cvmc.integration.tally import Design, Tally

# Quantiles, moments and long sums are good to this share of a standard deviation.
ROUNDING = 2e-13


@dataclass(frozen=True)
class PartMeans:
    """Each part's means, as (parts, replicates, columns), and the points' standard deviations.

    `values` are less their origins, and `controls` less their true means.
    """

    values: Array
    controls: Array
    spread: Array
    control_spread: Array

    @classmethod
    def of(cls, design: Design, tally: Tally) -> "PartMeans":
        integrand, m = design.integrand, len(design.integrand.names)
        own, points = len(integrand.origin), tally.size * design.unit // len(tally.sums)
        total = tally.sums.sum(axis=(0, 1))
        total /= total[-1]
        # Weights whose mean is not quite 1 must not turn a column's level into noise.
        spare = points - tally.sums[..., -1:]
        columns = (tally.sums[..., : -own - 1] + spare * total[: -own - 1]) / points
        columns[..., :own] *= integrand.unit
        if own > m:
            columns[..., m:own] += integrand.origin[m:] - integrand.declared.values
        with np.errstate(over="ignore", invalid="ignore"):
            spread = np.sqrt(np.abs(total[-own - 1 : -1] - total[:own] ** 2)) * integrand.unit
        is_lost = ~((spread > 0) & (spread < np.inf))
        if is_lost.any():  # squares left the range of floats, or the column is constant
            rough = part_errors(columns[..., :own])[0] * points**0.5
            spread = np.where(is_lost, rough, spread)
        return cls(columns[..., :m], columns[..., m:], spread[:m], spread[m:])

    def residuals(self, coefficients: Array | None) -> Array:
        if coefficients is None or not len(coefficients):
            return self.values
        return np.asarray(self.values - self.controls @ coefficients)


def part_errors(parts: Array) -> Array:
    """The standard deviations of the means of quarters, halves and replicates: (levels, m)."""
    centred = parts - parts.sum(axis=(0, 1)) / (parts.shape[0] * parts.shape[1])
    largest = np.abs(centred).max(axis=(0, 1), initial=TINY)
    levels = [centred / largest]
    while len(levels[-1]) > 1:
        levels.append((levels[-1][::2] + levels[-1][1::2]) / 2)
    squares = [np.einsum("prm,prm->m", each, each) / len(each) for each in levels]
    return np.asarray(np.sqrt(np.array(squares) / (parts.shape[1] - 1)) * largest)


def hidden_step(errors: Array, replicates: int) -> Array:
    """The standard error that a jump could hide from every replicate, given `part_errors`.

    A jump along one axis cuts one stratum, and may leave nearly all of it on one side. It rarely
    does so in the halves and the quarters too, where its error is only 2 and 4 times as large.
    This is the rule of three for such a jump, as a standard error.
    """
    shrunk = errors[:-1] / 2.0 ** np.arange(len(errors) - 1, 0, -1)[:, None]
    return np.asarray(shrunk.max(axis=0, initial=0.0) * (3 / replicates))


def square_degrees(design: Design, tally: Tally) -> float:
    """The degrees of freedom with which the replicates fix the worst target's mean square.

    Controls have their own allowance for the tails, so with any of them this is infinite.
    """
    if len(design.control_means):
        return np.inf
    squares = tally.sums[..., -len(design.integrand.origin) - 1 : -1].sum(axis=0)
    with np.errstate(all="ignore"):
        noise = np.nan_to_num((squares / squares.mean(axis=0)).var(axis=0, ddof=1))
    return float(2 * tally.replicates / max(noise.max(), EPS))


def decay_rate(design: Design, errors: Array) -> float:
    """The power of the size by which the variance falls, pulled towards the dimension's own."""
    if not isinstance(design.rule, Sobol):
        return 1.0
    halvings = np.log2(errors[0] + TINY) - np.log2(errors[-1] + TINY)
    seen = 2 * float(halvings.sum()) / len(halvings) / max(len(errors) - 1, 1)
    usual = 1.5 + 1.5 / design.integrand.law.dimension
    return (min(max(seen, 1), 4) + usual) / 2
