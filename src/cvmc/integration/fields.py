"""A user's Stein field as a function of the draws."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvmc.controls.requests import SteinField
from cvmc.controls.stein_fields import stein
from cvmc.core.arrays import EPS, Array
from cvmc.core.errors import InputError
from cvmc.distributions.laws import Law

# In units of the interquartile range; it balances a fourth-order difference's two errors.
_STEP = EPS**0.2


def stein_function(law: Law, field: SteinField) -> Callable[[Array], Array]:
    """From the draws to ``div h + h·s``."""
    if not law.is_continuous or law.dimension < len(law.loc) or not law.scale.any(axis=-1).all():
        raise InputError(
            "Stein controls need a density, and this distribution is discrete or singular. Use "
            "cvmc.controls.Polynomials."
        )
    factor = law.scale if law.scale.ndim == 2 else np.diag(law.scale)
    inverse = np.linalg.inv(factor)

    def control(x: Array) -> Array:
        z = inverse @ (x.reshape(len(x), -1) - law.loc).T
        steps = difference_steps(law, z)
        h = np.asarray(field.h(x))
        if field.score is not None:
            scores = field.score(x)
        else:
            scores = (standard_scores(law, z, steps).T @ inverse).reshape(x.shape)
        if field.divergence is not None:
            return stein(h, field.divergence(x), scores)
        stein(h, 0.0, scores)  # refuses a field of the wrong shape
        return stein(h, _divergence(field.h, x, steps, factor, inverse), scores)

    return control


def difference_steps(law: Law, z: Array) -> Array:
    """A step for each entry of `z`. A density may be singular at a bound, so they shrink there."""
    ends = np.array([marginal.support for marginal in law.marginals]).T[..., None]
    ranges = np.array([np.ptp(f.quantile(np.array([0.25, 0.75]))) for f in law.marginals])[:, None]
    steps: Array = _STEP * np.minimum(ranges, np.abs(z - ends).min(axis=0))
    return steps


def standard_scores(law: Law, z: Array, steps: Array) -> Array:
    """The gradient of the log density of z."""
    if law.is_normal:
        return -z
    return np.array(
        [
            _slope(lambda t: marginal.log_density(row + t), step)  # noqa: B023
            for marginal, row, step in zip(law.marginals, z, steps)
        ]
    )


def _divergence(
    h: Callable[[Any], Any], x: Array, steps: Array, factor: Array, inverse: Array
) -> Any:
    """The trace of h's Jacobian, taken along the axes of z."""

    def component(j: int, t: Array) -> Array:
        moved = np.asarray(h(x + np.outer(t, factor[:, j]).reshape(x.shape)), float)
        if x.ndim == 1:
            return np.asarray(np.broadcast_to(moved, moved.shape or x.shape) * inverse[0, 0])
        return np.asarray(
            (np.broadcast_to(moved, x.shape) if moved.ndim == 1 else moved) @ inverse[j]
        )

    return sum(_slope(lambda t: component(j, t), step) for j, step in enumerate(steps))  # noqa: B023


def _slope(function: Callable[[Array], Array], step: Array) -> Array:
    near, far = (function(k * step) - function(-k * step) for k in (1, 2))
    return np.asarray(((8 * near - far).T / (12 * step)).T)
