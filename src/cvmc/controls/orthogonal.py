"""Orthonormal polynomials of one variable, and their products over independent variables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, groupby
from math import comb

import numpy as np

from cvmc.core.arrays import Array

MOST_ORDER = 10
# Known recurrences go further, so that their Gauss rules integrate exponentials to rounding.
_CLASSICAL_DEGREES = np.arange(1, 25)
# A control's mean must hold to about the rounding of the sums that it enters.
_MEAN_ERROR = 1e-13
# A moment exists, for our purpose, if the far tail carries less than this share of it.
_TAIL_SHARE = 1e-4

# Coordinates with their degrees, as in ((0, 2), (3, 1)) for P₂(x₀)·P₁(x₃).
Term = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Recurrence:
    """Polynomials with mean 0 and variance 1: b[k]·P[k+1] = (x − a[k])·P[k] − b[k−1]·P[k−1].

    It reaches only as far as the moments do. So a[0] and b[0], if they are there, are the mean and
    the standard deviation. `kurtoses` has the first polynomials' fourth moments, perhaps infinite.
    """

    a: Array
    b: Array
    kurtoses: Array

    @property
    def order(self) -> int:
        return len(self.a)

    def light_order(self, most_kurtosis: float) -> int:
        """The degrees before the first with heavier tails than this, and at least the first."""
        return min(max(int(np.count_nonzero(self.kurtoses <= most_kurtosis)), 1), self.order)

    def at(self, x: Array, order: int) -> list[Array]:
        """P[1] to P[order] at each entry of `x`."""
        terms: list[Array] = []
        for k in range(order):
            term = x - self.a[k]
            if k:
                term *= terms[-1]
                term -= self.b[k - 1] * terms[-2] if k > 1 else self.b[0]
            term /= self.b[k]
            terms.append(term)
        return terms

    @cached_property
    def gauss_rule(self) -> tuple[Array, Array]:
        """Nodes and weights for P[1], exact to degree 2·order − 1 (Golub and Welsch)."""
        jacobi = np.diag(self.a - self.a[0]) + np.diag(self.b[:-1], 1) + np.diag(self.b[:-1], -1)
        nodes, vectors = np.linalg.eigh(jacobi / self.b[0])
        return nodes, vectors[0] ** 2

    @classmethod
    def of_measure(cls, nodes: Array, weights: Array, rough: Array, edges: Array) -> "Recurrence":
        """Stieltjes' procedure on a quadrature rule, for as long as its moments can be trusted.

        `rough` holds the weights of a coarser rule on the same nodes. `edges` indexes the nodes
        past which the distribution was cut off.
        """
        found: list[tuple[float, float, float]] = []
        previous, current, b = np.zeros(len(nodes)), np.ones(len(nodes)), 0.0
        with np.errstate(all="ignore"):
            for _ in range(min(MOST_ORDER, len(nodes) - 1)):
                a = float(weights @ (nodes * current**2))
                following = (nodes - a) * current - b * previous
                b = float(np.sqrt(weights @ following**2))
                previous, current = current, following / b
                tail = np.abs(current[edges]) ** np.c_[[1, 2, 4]] @ weights[edges]
                drift = abs(weights @ current) + abs(rough @ current) + tail[0]
                if not (drift < _MEAN_ERROR and tail[1] < _TAIL_SHARE and b < np.inf):
                    break
                fourth = float(weights @ current**4)
                found.append((a, b, fourth if tail[2] < _TAIL_SHARE * fourth else np.inf))
        return cls(*np.reshape(found, (-1, 3)).T)


def hermite() -> Recurrence:
    """For the standard normal."""
    return _classical(0.0, np.sqrt(_CLASSICAL_DEGREES))


def legendre() -> Recurrence:
    """For the uniform on (0, 1)."""
    return _classical(0.5, _CLASSICAL_DEGREES / np.sqrt(4 * _CLASSICAL_DEGREES**2 - 1) / 2)


def _classical(centre: float, b: Array) -> Recurrence:
    bare = Recurrence(np.full(len(b), centre), b, np.empty(0))
    nodes, weights = bare.gauss_rule
    fourths = np.array(bare.at(centre + b[0] * nodes, MOST_ORDER)) ** 4
    return Recurrence(bare.a, b, fourths @ weights)


def count_terms(dimension: int, order: int, interactions: bool) -> int:
    """The length of `list_terms` when no coordinate's own order is lower."""
    return comb(dimension + order, order) - 1 if interactions else dimension * order


def list_terms(own_orders: Sequence[int], order: int, interactions: bool) -> list[Term]:
    """The products of total degree up to `order`, with no coordinate past its own order."""
    usable = [j for j, own in enumerate(own_orders) if own]
    terms: list[Term] = []
    for degree in range(1, order + 1):
        if interactions:
            choices = combinations_with_replacement(usable, degree)
            terms += [tuple((j, len(list(run))) for j, run in groupby(each)) for each in choices]
        else:
            terms += [((j, degree),) for j in usable]
    return [term for term in terms if all(degree <= own_orders[j] for j, degree in term)]


def products(factors: Sequence[Sequence[Array]], terms: Sequence[Term], size: int) -> Array:
    """One row a term, where ``factors[j][k - 1]`` holds P[k] of coordinate j at `size` points."""
    rows = np.empty((len(terms), size))
    for row, ((first, degree), *others) in zip(rows, terms):
        product = factors[first][degree - 1]
        for j, own in others:
            product = np.multiply(product, factors[j][own - 1], out=row)
        if not others:
            row[:] = product
    return rows
