"""Families of vector fields, each a Hermite polynomial along one axis."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, TypeAlias

import numpy as np

from cvmc.core.arrays import Array
from cvmc.mcmc.crossfit import Family
from cvmc.mcmc.frames import Frame

# A polynomial as its coordinates in order, with repeats: (0, 0, 2) is He₂(u₀)·He₁(u₂).
Factors: TypeAlias = tuple[int, ...]
Field: TypeAlias = tuple[int, Factors]

_MOST_HUBS = 2
_MOST_PARTIAL_DEGREE = 3


class Hermite:
    """Products of Hermite polynomials in the rows of `u`, each computed once."""

    def __init__(self, u: Array) -> None:
        self.u = u
        self.known: dict[Factors, Any] = {(): 1.0}

    def value(self, factors: Factors) -> Any:
        if factors not in self.known:
            *rest, last = factors
            product = self.u[last] * self.value(tuple(rest))
            self.known[factors] = product - self.derivative(tuple(rest), last)
        return self.known[factors]

    def derivative(self, factors: Factors, axis: int) -> Any:
        if axis not in factors:
            return 0.0
        place = factors.index(axis)
        return factors.count(axis) * self.value(factors[:place] + factors[place + 1 :])


def field_family(name: str, frame: Frame, budget: int) -> Family:
    """As many fields as `budget` allows, degree by degree.

    Where all the fields of a degree are too many, it takes those that pair each coordinate with
    the one or two least normal, such as the scale of a hierarchy, or else each coordinate alone.
    """
    d = len(frame.u)
    fields = dict.fromkeys(_fields(range(d), 0))
    widths, ranking = [d], frame.least_normal_first()
    hubs = min(_MOST_HUBS, d)
    for degree in range(1, max(9 - d, 4) + 1):
        added: dict[Field, None] = {}
        if count_fields(d, degree) <= budget:
            added = dict.fromkeys(_fields(range(d), degree))
        while not added and hubs >= 0 and degree <= _MOST_PARTIAL_DEGREE:
            groups = ({j, *ranking[:hubs]} for j in range(d))
            added = dict.fromkeys(field for group in groups for field in _fields(group, degree))
            if len(fields) + len(added) > budget:
                added, hubs = {}, hubs - 1
        if not added:
            break
        fields |= added
        widths.append(len(fields))
    return Family(name, partial(_columns, frame, list(fields)), widths)


def count_fields(dimension: int, degree: int) -> int:
    """How many fields there are up to `degree`."""
    return dimension * math.comb(dimension + degree, degree)


def polynomials_to(dimension: int, degree: int) -> list[Factors]:
    """The polynomials up to `degree`, lowest first."""
    axes = range(dimension)
    return [f for g in range(degree + 1) for f in combinations_with_replacement(axes, g)]


def _fields(axes: Iterable[int], degree: int) -> list[Field]:
    ordered = sorted(axes)
    return [(i, f) for f in combinations_with_replacement(ordered, degree) for i in ordered]


def _columns(frame: Frame, fields: Sequence[Field], rows: slice | Array) -> Array:
    hermite, scores = Hermite(frame.u[:, rows]), np.ascontiguousarray(frame.scores[:, rows])
    slopes = None if frame.slopes is None else frame.slopes[:, rows]
    columns = np.empty((len(fields), scores.shape[1]))
    for column, (axis, factors) in zip(columns, fields):
        np.multiply(scores[axis], hermite.value(factors), out=column)
        if axis in factors:
            column += hermite.derivative(factors, axis) * (1.0 if slopes is None else slopes[axis])
    return columns
