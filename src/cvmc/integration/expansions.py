"""Taylor controls: the function's own derivatives at the mean."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from cvmc.backends import Backend
from cvmc.controls import taylor
from cvmc.controls.family import ControlSet, Points
from cvmc.controls.requests import Taylor
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.extras import require
from cvmc.core.inputs.options import MOST_CONTROLS
from cvmc.distributions.laws import Law
from cvmc.integration.function import NotFiniteError
from cvmc.integration.integrand import Integrand

# A Hessian takes d(d + 1)/2 lines of d numbers each: 500 MB at this limit.
MOST_HESSIAN_DIMENSIONS = 500


def taylor_set(integrand: Integrand, request: Taylor, original: Any = None) -> ControlSet:
    """`original` is the user's function of a framework's arrays, if that gives the derivatives."""
    law, m, order = integrand.law, len(integrand.names), request.order
    _require_possible(integrand, request)
    centre, spread = law.standardisers
    gradients, hessians, draws = derivatives(integrand, request, original)

    def rows(points: Points) -> Array:
        t = (points.z - centre[:, None]) / spread[:, None]
        if hessians is None:
            return np.asarray(gradients @ t)
        squares = [np.einsum("ij,ij->j", hessian @ t, t) - hessian.trace() for hessian in hessians]
        return np.vstack([gradients @ t, np.divide(squares, 2)])

    suffixes = [""] if m == 1 else [f" of {name}" for name in integrand.names]
    return ControlSet(
        "taylor",
        tuple(term + each for term in ("linear", "quadratic")[:order] for each in suffixes),
        "a centred term of the Taylor expansion",
        rows,
        law.dimension * (1 + m * (order - 0.7) * (1 + law.dimension / 25)),
        np.tile(np.eye(m), (order, 1)) if request.coefficients == "taylor" else None,
        "Taylor's",
        draws=draws,
    )


def taylor_draws(law: Law, request: Taylor) -> int:
    """The evaluations that the derivatives take."""
    d, lacks_hessian = law.dimension, request.order == 2 and request.hessian is None
    lines = d * (d + 1) // 2 if lacks_hessian else d * (request.gradient is None)
    return 2 * lines + 1 if lines and request.derivatives == "differences" else lines


def derivatives(
    integrand: Integrand, request: Taylor, original: Any = None
) -> tuple[Array, Array | None, int]:
    """Gradients (m, d) and Hessians (m, d, d) in standardised coordinates, and the draws used."""
    law, d = integrand.law, integrand.law.dimension
    centre, spread = law.standardisers
    at = law.place(centre[:, None].copy())[0]
    gradients = _given(request.gradient, "gradient", at, integrand, 1)
    hessians = _given(request.hessian, "hessian", at, integrand, 2) if request.order == 2 else None
    if gradients is not None:
        gradients = law.pull_back(gradients) * spread
    if hessians is not None:
        hessians = law.pull_back(law.pull_back(hessians).mT) * spread * spread[:, None]
    lacks_hessian, draws = request.order == 2 and hessians is None, 0
    if gradients is None or lacks_hessian:
        lines = taylor.lines(d, 1 + lacks_hessian).T * spread[:, None]
        slopes, curvatures, draws = _along(integrand, centre, lines, request.derivatives, original)
        gradients = slopes[:d].T if gradients is None else gradients
        if lacks_hessian:
            hessians = np.moveaxis(taylor.hessian_from(curvatures, d), 2, 0).copy()
    if not (np.isfinite(gradients).all() and (hessians is None or np.isfinite(hessians).all())):
        raise NotFiniteError(
            f"The function has no finite derivatives at the mean, {at}. Use polynomial controls, "
            "which need none."
        )
    return gradients, hessians, draws


def framework(name: str) -> tuple[Backend, Any]:
    """A backend, and an array of the widest floats that it is set to use."""
    require(name, name)
    backend: Backend = import_module(f"cvmc.backends.{name}")
    return backend, backend.xp.asarray(np.zeros(1))


def on_framework(function: Callable[[Any], Any], name: str) -> Callable[[Array], Any]:
    def call(x: Array) -> Any:
        backend, like = framework(name)
        with backend.no_grad():
            return function(backend.from_numpy(x, like))

    return call


def _along(
    integrand: Integrand, centre: Array, lines: Array, method: str, original: Any
) -> tuple[Array, Array, int]:
    law, count = integrand.law, lines.shape[1]
    if method == "differences":
        step = taylor.difference_step(integrand.precision)
        table = integrand.table(
            centre[:, None] + step * np.hstack([0 * lines[:, :1], lines, -lines])
        )
        with np.errstate(invalid="ignore"):
            found = taylor.by_differences(table[0], table[1 : count + 1], table[count + 1 :], step)
        return *found, len(table)
    backend, like = framework(method)
    points = law.place(np.tile(centre[:, None], count))
    directions = law.stretch(lines).T.reshape(points.shape)
    slopes, curvatures = taylor.by_autodiff(
        backend, original, backend.from_numpy(points, like), backend.from_numpy(directions, like)
    )
    return (
        slopes.reshape(count, -1).astype(float),
        curvatures.reshape(count, -1).astype(float),
        count,
    )


def _given(given: Any, role: str, at: Any, integrand: Integrand, axes: int) -> Array | None:
    if given is None:
        return None
    shape = (len(integrand.names), *[len(integrand.law.loc)] * axes)
    found = np.asarray(given(at) if callable(given) else given)
    if found.dtype.kind not in "fiu" or found.squeeze().shape != tuple(n for n in shape if n > 1):
        raise InputError(
            f"{role} is {found!r:.60}, of shape {found.shape}. Give numbers of shape "
            f"{shape[integrand.is_scalar :]}."
        )
    return found.reshape(shape).astype(float)


def _require_possible(integrand: Integrand, request: Taylor) -> None:
    law, order = integrand.law, request.order
    if order * len(integrand.names) > MOST_CONTROLS:
        raise InputError(
            f"Taylor controls for {len(integrand.names):,} outputs are past the limit of "
            f"{MOST_CONTROLS:,} controls. Use cvmc.controls.Polynomials, which all outputs share."
        )
    if order == 2 and request.hessian is None and law.dimension > MOST_HESSIAN_DIMENSIONS:
        raise InputError(
            f"A Hessian in {law.dimension:,} dimensions is past the limit of "
            f"{MOST_HESSIAN_DIMENSIONS}. Give the Hessian, or use order 1."
        )
    for j, own in enumerate(law.own_orders):
        if own < order:
            raise InputError(
                f"Taylor controls of order {order} need moments up to {2 * order}, and "
                f"coordinate {j} ({law.marginals[j].name}) has none that can be computed "
                "precisely. Use cvmc.controls.Polynomials, which keeps to the moments that exist."
            )
