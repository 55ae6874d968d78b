"""Stein kernels: a radial kernel with a Stein operator applied to each of its two arguments."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.threads import map_over_cores

KernelName = Literal["gaussian", "rq"]

_TILE = 160


@dataclass(frozen=True)
class SteinKernel:
    """The kernel φ(|x − y|²) under the operator of `order`, on (n, d) draws and their scores.

    Both are in units of the length scale, and φ(z) is exp(−z) or 1/(1 + z).
    """

    name: KernelName
    order: int
    draws: Array
    scores: Array

    def between(self, rows: slice | Array, columns: slice | Array) -> Array:
        """The kernel's values, each column of which has mean zero over the posterior."""
        x, y = self.draws[rows], self.draws[columns]
        sx, sy = self.scores[rows], self.scores[columns]
        d = x.shape[1]
        z, drift = (left[rows] @ right[columns].T for left, right in self._factors)
        np.maximum(z, 0, out=z)
        drift += d
        # φ's p-th derivative is the one before it times −1, or times −p·φ for the rational kernel.
        phi = np.exp(-z) if self.name == "gaussian" else 1 / (1 + z)
        r1, r2, r3, r4 = (1.0,) * 4 if self.name == "gaussian" else (phi, 2 * phi, 3 * phi, 4 * phi)
        if self.order == 1:
            return np.asarray(phi * (sx @ sy.T + r1 * (2 * drift - 4 * r2 * z)))
        own_x, own_y = (x * sx).sum(axis=1)[:, None], (y * sy).sum(axis=1)
        pulls = (own_x - sx @ y.T) * (x @ sy.T - own_y)
        z3 = r3 * z
        curvature = drift * (d + 2 - 2 * z3) + z3 * (4 * r4 * z - 2 * d - 8) - pulls
        return np.asarray(2 * r1 * phi * (sx @ sy.T + 2 * r2 * curvature))

    @cached_property
    def _factors(self) -> tuple[tuple[Array, Array], ...]:
        """Pairs whose products give |x − y|² and (x − y)·(s(x) − s(y)) for all x and y."""
        return _difference_factors(self.draws, self.draws), _difference_factors(
            self.draws, self.scores
        )

    def upper_triangle(self) -> Array:
        """The matrix between all the draws, in Fortran order. Below its diagonal is not all set."""
        n = len(self.draws)
        matrix = np.zeros((n, n))

        def fill(top: int) -> None:
            rows = slice(top, top + _TILE)
            for left in range(0, top + 1, _TILE):
                matrix[rows, left : left + _TILE] = self.between(rows, slice(left, left + _TILE))

        map_over_cores(fill, range(0, n, _TILE)[::-1])
        return matrix.T


def _difference_factors(a: Array, b: Array) -> tuple[Array, Array]:
    """Left and right, for which ``left[i] @ right[j]`` is (a_i − a_j)·(b_i − b_j)."""
    own, ones = np.vecdot(a, b), np.ones(len(a))
    return np.column_stack([a, b, own, ones]), np.column_stack([-b, -a, ones, own])
