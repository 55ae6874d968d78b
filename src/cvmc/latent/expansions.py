"""Each row's decoder as a polynomial in the noise, whose Hermite terms all have mean zero.

The coefficients never come from the draws that they adjust, so the result is unbiased however poor
they are: for a discontinuous decoder too.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvmc import points
from cvmc.controls import orthogonal, taylor
from cvmc.controls.requests import Polynomials, Taylor
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import MOST_CONTROLS
from cvmc.latent.model import Model
from cvmc.latent.plans import Plan

_NAMED = {"none": None, "polynomial": Polynomials(), "taylor": Taylor()}
# Differences over a whole standard deviation follow a kinked decoder better than its tangent does.
_STEP = 1.0


@dataclass(frozen=True)
class Expansion:
    """`nodes` is the noise at which every row is evaluated, or the lines for autodiff."""

    request: Polynomials | Taylor
    terms: list[orthogonal.Term]
    nodes: Array

    @classmethod
    def of(
        cls, controls: Any, model: Model, plan: Plan, rng: np.random.Generator
    ) -> "Expansion | None":
        request, d = _request(controls, model, plan), model.dimension
        if request is None:
            return None
        interactions = isinstance(request, Taylor) or request.interactions
        if (count := orthogonal.count_terms(d, request.order, interactions)) > MOST_CONTROLS:
            raise InputError(
                f"Controls of order {request.order} in {d:,} dimensions have {count:,} terms, past "
                f"the limit of {MOST_CONTROLS:,}. Lower the order, or use spherical-radial points, "
                "which are exact for cubics without any."
            )
        terms = orthogonal.list_terms([request.order] * d, request.order, interactions)
        if isinstance(request, Polynomials):
            size = min(max(plan.draws // 4, 2 * count + 4), 8 * count + 64)
            return cls(request, terms, points.normal(size, d, rng=rng)[0])
        lines = taylor.lines(d, request.order)
        if request.derivatives != "differences":
            return cls(request, terms, lines)
        return cls(request, terms, _STEP * np.concatenate([np.zeros((1, d)), lines, -lines]))

    def basis(self, noise: Array) -> Array:
        """Each term at each point: (..., terms) for noise of shape (..., d)."""
        columns = noise.reshape(-1, noise.shape[-1]).T
        powers = self._hermite.at(columns, self.request.order)
        rows = orthogonal.products(list(zip(*powers)), self.terms, columns.shape[1])
        return rows.T.reshape(*noise.shape[:-1], -1)

    def coefficients(self, model: Model, rows: Array) -> Array:
        """(rows, terms, outputs). Where the decoder has no derivative, they are zero."""
        with np.errstate(invalid="ignore", over="ignore"):
            found = self._coefficients(model, rows)
        return np.nan_to_num(found, copy=False, posinf=0, neginf=0)

    def _coefficients(self, model: Model, rows: Array) -> Array:
        if isinstance(self.request, Taylor) and self.request.derivatives != "differences":
            slopes, curvatures = model.by_autodiff(rows, self.nodes)
        else:
            values = model(rows, np.broadcast_to(self.nodes, (len(rows), *self.nodes.shape)))
            if isinstance(self.request, Polynomials):
                return np.asarray(
                    self._least_squares.astype(values.dtype) @ (values - values[:, :1])
                )
            above, below = np.split(values[:, 1:], 2, axis=1)
            slopes, curvatures = taylor.by_differences(values[:, :1], above, below, _STEP)
        d = model.dimension
        if self.request.order == 1:
            return slopes
        hessians = taylor.hessian_from(curvatures.swapaxes(0, 1), d)
        # The orthonormal square is (z² − 1)/√2, and Taylor's is H·z²/2.
        hessians[np.diag_indices(d)] /= 2**0.5
        return np.concatenate([slopes[:, :d], hessians[np.triu_indices(d)].swapaxes(0, 1)], axis=1)

    @cached_property
    def _hermite(self) -> orthogonal.Recurrence:
        return orthogonal.hermite()

    @cached_property
    def _least_squares(self) -> Array:
        """All rows share their nodes, and so one map from values to coefficients."""
        basis = self.basis(self.nodes)
        return np.linalg.pinv(basis - basis.mean(axis=0))


def _request(controls: Any, model: Model, plan: Plan) -> Polynomials | Taylor | None:
    if isinstance(controls, str) and controls == "auto":
        # The sphere is exact for cubics by itself. Elsewhere a fit must cost less than the run.
        d = model.dimension
        is_cheap = 2 * orthogonal.count_terms(d, 2, True) + 4 <= min(plan.draws / 2, MOST_CONTROLS)
        return Polynomials(2) if is_cheap and not plan.is_spherical else None
    request = _NAMED.get(controls, controls) if isinstance(controls, str) else controls
    if not isinstance(request, Polynomials | Taylor | None):
        raise InputError(
            f"controls is {controls!r:.60}. Give 'auto', 'polynomial', 'taylor', None, "
            "cvmc.controls.Polynomials() or cvmc.controls.Taylor()."
        )
    if isinstance(request, Taylor):
        if request.gradient is not None or request.hessian is not None:
            raise InputError("Each row has its own derivatives, so leave gradient and hessian out.")
        name = getattr(model.backend, "__name__", "numpy").rpartition(".")[2]
        if request.derivatives not in ("differences", name):
            raise InputError(
                f"derivatives is {request.derivatives!r}, but loc is a {name} array. Give loc in "
                "the decoder's own framework, or use derivatives='differences'."
            )
    return request
