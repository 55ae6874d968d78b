"""A few controls for each target, aimed at the coordinates that it depends on.

Regressing a coordinate on the scores gives u_j ≈ b_j·s. The field b_j·φ(u) then moves that
coordinate alone, however the others are correlated with it, and its control is (b_j·s)·φ + b_j·∇φ.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.mcmc.crossfit import Family, cross_fit
from cvmc.mcmc.fields import Factors, Hermite, count_fields
from cvmc.mcmc.folds import Folds
from cvmc.mcmc.frames import Frame

# The fields' degree for one, two and three coordinates.
_DEGREES = (4, 3, 2)
_EXPLAINED = 1e-3
MOST_SCORES = 1500


def aimed_families(frame: Frame, targets: Array, folds: Folds) -> Iterator[tuple[Array, Family]]:
    """Groups of targets that depend on the same few coordinates, and the controls of each."""
    groups = _group_targets(frame.u[:, frame.sample], targets[frame.sample])
    aims = sorted({j for coordinates in groups for j in coordinates})
    if not aims:
        return
    regressors = list(dict.fromkeys([*aims, *range(len(frame.u))]))[:MOST_SCORES]
    scores = frame.scores[regressors].T
    first = cross_fit(
        Family("scores", scores.__getitem__, [len(regressors)]), frame.u[aims].T, folds
    )
    # Coordinates past the limit were not regressed on, so they read a last row of zeros.
    directions = np.pad(first.coefficients, ((0, 0), (0, 1), (0, 0)))
    along = np.ascontiguousarray(first.held_out.T)
    for coordinates, members in groups.items():
        own, places = list(coordinates), np.searchsorted(aims, coordinates)
        local = Frame(frame.u[own], frame.scores[own])
        mixing = directions[:, np.minimum(places, len(regressors))[:, None], places]
        degrees = range(_DEGREES[len(own) - 1] + 1)
        widths = [2 * count_fields(len(own), degree) for degree in degrees]
        columns = partial(_columns, local, along[places], mixing, folds)
        yield np.array(members), Family("aimed fields", columns, widths)


def _columns(frame: Frame, along: Array, mixing: Array, folds: Folds, rows: slice | Array) -> Array:
    """For each polynomial φ, the controls of the fields e_j·φ and b_j·φ. Each fold has its own b."""
    hermite, size = Hermite(frame.u[:, rows]), len(frame.u)
    scores = np.concatenate([frame.scores[:, rows], along[:, rows]])
    directions = mixing.transpose(1, 2, 0)[:, :, folds.fold_of_row[rows]]
    polynomials = _polynomials(size, _DEGREES[size - 1])
    columns = np.empty((len(polynomials), *scores.shape))
    for block, factors in zip(columns, polynomials):
        np.multiply(scores, hermite.value(factors), out=block)
        for axis in set(factors):
            derivative = hermite.derivative(factors, axis)
            block[axis] += derivative
            block[size:] += directions[axis] * derivative
    return columns.reshape(-1, scores.shape[1]).T


def _polynomials(size: int, degree: int) -> list[Factors]:
    return [f for g in range(degree + 1) for f in combinations_with_replacement(range(size), g)]


def _group_targets(u: Array, targets: Array) -> dict[tuple[int, ...], list[int]]:
    """Add to each target's coordinates, one at a time, the one that best explains what is left."""
    (d, n), m = u.shape, targets.shape[1]
    features = _levels_and_sizes(u)
    # Chance alone takes n times the score to about 2·log(d), or further along a chain.
    least_score = (16 + 4 * np.log(d)) / n
    residuals, active = targets.T.copy(), np.arange(m)
    chosen: list[list[int]] = [[] for _ in range(m)]
    for _ in _DEGREES:
        squares = (_levels_and_sizes(residuals[active]) @ features.T) ** 2
        unexplained = []
        for target, scores in zip(active, squares.reshape(2, len(active), 2, d).sum(axis=(0, 2))):
            scores[chosen[target]] = 0
            if not scores.max() > least_score:
                continue
            chosen[target].append(int(scores.argmax()))
            hermite, values = Hermite(u[chosen[target]]), targets[:, target]
            basis = np.array(
                [*map(hermite.value, _polynomials(len(chosen[target]), 3)[1:]), np.ones(n)]
            )
            residuals[target] = values - np.linalg.lstsq(basis @ basis.T, basis @ values)[0] @ basis
            if residuals[target].var() > _EXPLAINED * values.var():
                unexplained.append(target)
        active = np.array(unexplained, int)
    groups = defaultdict(list)
    for target, coordinates in enumerate(chosen):
        if coordinates:
            groups[tuple(sorted(coordinates))].append(target)
    return groups


def _levels_and_sizes(rows: Array) -> Array:
    """The rows, then their distances from the mean; centred, of unit norm and in single precision."""
    centred = rows - rows.mean(axis=1, keepdims=True)
    both = np.concatenate([centred, np.abs(centred)])
    both -= both.mean(axis=1, keepdims=True)
    both /= np.sqrt(np.maximum(np.einsum("ij,ij->i", both, both), TINY))[:, None]
    return both.astype(np.float32)
