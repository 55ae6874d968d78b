"""A few controls for each target, aimed at the coordinates that it depends on.

Regressing a coordinate on the scores gives u_j ≈ b_j·s. The field b_j·φ(u) then moves that
coordinate alone, however the others are correlated with it, and its control is (b_j·s)·φ + b_j·∇φ.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import Array
from cvmc.mcmc.crossfit import Family, cross_fit
from cvmc.mcmc.fields import Hermite, count_fields, polynomials_to
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.frames import Frame
from cvmc.mcmc.screening import group_by_coordinates

# For one, two and three coordinates: the fields' degree, and that of those times the radius.
_DEGREES = ((4, 1), (3, 1), (2, 1))
_PENALTIES = (1e-12, 1e-2)
MOST_SCORES = 1500


@dataclass(frozen=True)
class _Aim:
    """The directions e_j and then b_j, for a few coordinates `u`. Each fold has its own b_j.

    Attributes
    ----------
    scores, radial : (directions, n) arrays
        The derivatives along each direction of the log density, and of `radius`.
    mixing : (coordinates, directions, folds) array
        Each direction's component along each coordinate.
    radius : (n,) array
        The squared distance from the centre, on which a posterior's spread often depends.
    outward : (2, n) array
        The controls of the fields u and u·radius, which every aim shares.
    """

    u: Array
    scores: Array
    radial: Array
    mixing: Array
    radius: Array
    outward: Array
    fold_of_row: Array

    def family(self) -> Family:
        degree, radial_degree = _DEGREES[len(self.u) - 1]
        widths = [2 * count_fields(len(self.u), g) for g in (0, degree - 1, degree)]
        widths.append(widths[-1] + 2 * count_fields(len(self.u), radial_degree) + len(self.outward))
        return Family("aimed fields", self.columns, widths, _PENALTIES)

    def columns(self, rows: slice | Array) -> Array:
        hermite, scores = Hermite(self.u[:, rows]), self.scores[:, rows]
        mixing = self.mixing[:, :, self.fold_of_row[rows]]
        plain, radial = (polynomials_to(len(self.u), g) for g in _DEGREES[len(self.u) - 1])
        blocks = [
            scores * hermite.value(p) + sum(mixing[j] * hermite.derivative(p, j) for j in set(p))
            for p in plain
        ]
        radius, slopes = self.radius[rows], self.radial[:, rows]
        blocks += [radius * block + slopes * hermite.value(p) for p, block in zip(radial, blocks)]
        return np.concatenate([*blocks, self.outward[:, rows]])


def score_family(frame: Frame, first: list[int]) -> tuple[Family, list[int]]:
    """The scores themselves, as many as are affordable, and their coordinates."""
    chosen = list(dict.fromkeys([*first, *range(len(frame.u))]))[:MOST_SCORES]
    scores = frame.scores[chosen]
    return Family("scores", lambda rows: scores[:, rows], [len(chosen)]), chosen


def aimed_families(frame: Frame, targets: Array, folds: Folds) -> Iterator[tuple[Array, Family]]:
    """Groups of targets that depend on the same few coordinates, and the controls of each."""
    u = frame.u
    groups = group_by_coordinates(u[:, frame.sample], targets[:, frame.sample], len(_DEGREES))
    aims = sorted({j for coordinates in groups for j in coordinates})
    if not aims:
        return
    family, regressors = score_family(frame, aims)
    fit = cross_fit(family, u[aims], folds)
    # Coordinates past the limit were not regressed on, so they read a last entry of zero.
    directions = np.pad(fit.coefficients, ((0, 0), (0, 0), (0, 1)))
    along = np.hstack([b @ u[regressors, rows] for b, rows in zip(fit.coefficients, folds.slices)])
    square, swell = np.einsum("ji,ji->i", u, u), len(u) + np.einsum("ji,ji->i", u, frame.scores)
    radius = (square - np.median(square)) / 2
    outward = np.array([swell, radius * swell + square])
    for coordinates, members in groups.items():
        own, places = list(coordinates), np.searchsorted(aims, coordinates)
        fitted = directions[:, places[:, None], np.minimum(places, len(regressors))].T
        axes = np.broadcast_to(np.eye(len(own))[..., None], fitted.shape)
        aim = _Aim(
            u[own],
            np.concatenate([frame.scores[own], fit.held_out[places]]),
            np.concatenate([u[own], along[places]]),
            np.concatenate([axes, fitted], axis=1),
            radius,
            outward,
            folds.fold_of_row,
        )
        yield np.array(members), aim.family()
