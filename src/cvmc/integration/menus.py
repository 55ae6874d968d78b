"""From the `points` and `controls` arguments to rules, control sets and a function to call."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import numpy as np

from cvmc.controls.family import NO_CONTROLS, ControlSet, Family
from cvmc.controls.requests import Polynomials, SteinField, Taylor
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice
from cvmc.core.means import Mean
from cvmc.distributions.laws import Law
from cvmc.integration.control_sets import polynomial_set
from cvmc.integration.expansions import on_framework, taylor_set
from cvmc.integration.families import family_set
from cvmc.integration.fields import stein_function
from cvmc.integration.integrand import Integrand
from cvmc.integration.rules import Independent, Rule, Sobol, Spherical
from cvmc.points.arguments import MOST_SOBOL_DIMENSIONS, MOST_SPHERICAL_DIMENSIONS

PointsName = Literal[
    "auto",
    "random",
    "antithetic",
    "sobol",
    "sobol-antithetic",
    "sobol-tails",
    "sobol-antithetic-tails",
    "spherical-radial",
]
# Each stretched coordinate multiplies the weights' mean square by 1.2.
MOST_STRETCHED = 4
_NAMED_CONTROLS = {"none": None, "polynomial": Polynomials(), "taylor": Taylor()}


def rules_for(points: str, law: Law, stretches: bool = True) -> list[Rule]:
    """The point sets to choose from, with the default first."""
    require_choice("points", points, get_args(PointsName))
    d, everywhere = law.dimension, tuple(range(law.dimension))
    if points == "spherical-radial" and not (law.is_normal and d <= MOST_SPHERICAL_DIMENSIONS):
        raise InputError(
            "Spherical-radial points are for normal distributions in at most "
            f"{MOST_SPHERICAL_DIMENSIONS:,} dimensions, and this one is "
            f"{f'in {d:,}' if law.is_normal else 'not normal'}. Use points='sobol'."
        )
    if points.endswith("tails") and d > 2 * MOST_STRETCHED:
        raise InputError(
            f"points={points!r} has weights that are too uneven past {2 * MOST_STRETCHED} "
            f"dimensions, and there are {d:,}. Use points='sobol'."
        )
    if points != "auto":
        is_mirrored = "antithetic" in points
        if points.startswith("sobol"):
            return [Sobol(is_mirrored, everywhere if points.endswith("tails") else ())]
        return [Spherical() if points == "spherical-radial" else Independent(is_mirrored)]
    if not law.has_quick_quantiles or d > MOST_SOBOL_DIMENSIONS:
        return [Independent()]
    # Mirror images would cancel the very tails that show a mean not to exist.
    mirrors = (False, True)[: 1 + all(f.is_bounded or f.polynomials.order for f in law.rows_of)]
    tails = _tails(law) if stretches else ()
    rules: list[Rule] = [Sobol(mirror, tails) for mirror in mirrors]
    if all(law.marginals[row].is_bounded for row in tails):
        other = () if tails or d > MOST_STRETCHED or not stretches else everywhere
        rules += [Sobol(False, other)] * (other != tails)
    if law.is_normal and not tails and d <= 100:
        rules.append(Spherical())
    return rules


def _tails(law: Law) -> tuple[int, ...]:
    """The coordinates to stretch by default: those where a function is apt to be unbounded."""
    if law.dimension == 1 and law.is_continuous:
        return (0,)
    unbounded = [row for row, marginal in enumerate(law.marginals) if not marginal.is_bounded]
    if len(unbounded) > 2:
        unbounded = [row for row in unbounded if not law.marginals[row].classical]
    return tuple(unbounded) if len(unbounded) <= MOST_STRETCHED else ()


def read_controls(controls: Any, means: Any) -> Any:
    """The argument as ``"auto"``, None, a request or a function."""
    if isinstance(controls, str):
        require_choice("controls", controls, ["auto", *_NAMED_CONTROLS])
        controls = _NAMED_CONTROLS.get(controls, "auto" if means is None else None)
    is_request = isinstance(controls, Polynomials | Taylor | SteinField | Family | str)
    if not (is_request or controls is None or callable(controls)) or isinstance(controls, type):
        raise InputError(
            f"controls is {controls!r:.60}. Give 'auto', None, cvmc.controls.Polynomials(), "
            "Taylor() or SteinField(h), or your own function of the draws with its means."
        )
    if is_request and means is not None:
        raise InputError(f"means was given, but {controls!r:.60} has its own. Leave means out.")
    if callable(controls) and means is None:
        raise InputError("controls is a function, so give its true mean: means=...")
    return controls


def function_for(
    f: Callable[[Any], Any], law: Law, controls: Any, means: Any
) -> tuple[Callable[[Array], Any], Any]:
    """One function for the values and any controls that are the user's own, and their means."""
    if isinstance(controls, Taylor) and controls.derivatives != "differences":
        return on_framework(f, controls.derivatives), None
    if isinstance(controls, SteinField):
        controls, means = stein_function(law, controls), Mean(0.0, reason="Stein's identity")
    if not callable(controls):
        return f, means

    def both(x: Array) -> tuple[Any, Any]:
        own = controls(x.copy("K"))
        return f(x), own

    return both, means


def control_set_for(
    controls: Any, integrand: Integrand, f: Callable[[Any], Any], rng: np.random.Generator
) -> ControlSet:
    if isinstance(controls, Family):
        return family_set(controls, integrand, rng)
    if isinstance(controls, Polynomials):
        return polynomial_set(integrand.law, controls.order, controls.interactions)
    return taylor_set(integrand, controls, f) if isinstance(controls, Taylor) else NO_CONTROLS
