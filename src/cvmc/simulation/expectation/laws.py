"""A distribution, as an affine image of independent standard coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvmc.core.arrays import Array
from cvmc.simulation.expectation.families import Family, normal
from cvmc.simulation.expectation.quantiles import TABLE_COST


@dataclass(frozen=True, eq=False)
class Law:
    """x = loc + scale·z, where the coordinates of z are independent, each from its family.

    `scale` is a vector, or a matrix of (x's coordinates, z's). Here z always has one row a
    coordinate and one column a point, so that each coordinate is contiguous.
    """

    families: tuple[Family, ...]
    loc: Array
    scale: Array
    is_univariate: bool = False

    @property
    def dimension(self) -> int:
        return len(self.families)

    @cached_property
    def rows_of(self) -> dict[Family, list[int]]:
        rows: dict[Family, list[int]] = {}
        for row, family in enumerate(self.families):
            rows.setdefault(family, []).append(row)
        return rows

    @cached_property
    def is_normal(self) -> bool:
        return all(family.name == "norm" and family.classical for family in self.rows_of)

    @property
    def is_continuous(self) -> bool:
        return not any(family.is_discrete for family in self.rows_of)

    @property
    def has_quick_quantiles(self) -> bool:
        return all(family.has_quick_quantile for family in self.rows_of)

    @property
    def own_orders(self) -> list[int]:
        """For each coordinate, the highest power whose variance is known to exist."""
        return [family.polynomials.order for family in self.families]

    @property
    def standardisers(self) -> tuple[Array, Array]:
        """The mean and standard deviation of each coordinate of z, which must have them."""
        pairs = np.array([(f.polynomials.a[0], f.polynomials.b[0]) for f in self.families])
        return pairs[:, 0], pairs[:, 1]

    def total(self, amount: Callable[[Family], float]) -> float:
        return sum(amount(family) * len(rows) for family, rows in self.rows_of.items())

    def place(self, z: Array) -> Array:
        """The draws as the user's function takes them. They may share memory with `z`."""
        x = z
        if not self._is_standard:
            x = self.stretch(z)
            x += self.loc[:, None]
        return x[0] if self.is_univariate else x.T

    def stretch(self, steps: Array) -> Array:
        """The steps in x that these steps in z make."""
        moved: Array = self.scale @ steps if self.scale.ndim == 2 else self.scale[:, None] * steps
        return moved

    def pull_back(self, gradients: Array) -> Array:
        """Gradients in x, along the last axis, as gradients in z."""
        pulled: Array = gradients @ self.scale if self.scale.ndim == 2 else gradients * self.scale
        return pulled

    def sample(self, rng: np.random.Generator, size: int) -> Array:
        return self._by_family(lambda family, rows, count: family.sample(rng, (count, size)))

    def quantiles(self, points: int) -> Callable[[Array], Array]:
        """The map from uniforms to z, in the form that is quickest for this many points."""
        chosen = {
            family: family.bulk_quantile
            if family.is_discrete or points * len(rows) > 2 * TABLE_COST
            else family.quantile
            for family, rows in self.rows_of.items()
        }
        return lambda u: self._by_family(lambda family, rows, count: chosen[family](u[rows]))

    @cached_property
    def _is_standard(self) -> bool:
        return bool(self.scale.ndim == 1 and (self.scale == 1).all() and not self.loc.any())

    def _by_family(self, make: Callable[[Family, slice | list[int], int], Array]) -> Array:
        if len(self.rows_of) == 1:
            return np.asarray(make(self.families[0], slice(None), self.dimension), float)
        parts = [make(family, rows, len(rows)) for family, rows in self.rows_of.items()]
        z = np.empty((self.dimension, parts[0].shape[1]))
        for rows, part in zip(self.rows_of.values(), parts):
            z[rows] = part
        return z


def standard_normal(dimension: int) -> Law:
    return Law((normal(),) * dimension, np.zeros(dimension), np.ones(dimension))
