"""Zero-mean columns that a law gives for free."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cvmc.controls.orthogonal import Recurrence, Term, count_terms, list_terms, products
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import MOST_CONTROLS
from cvmc.core.means import Mean
from cvmc.distributions.laws import Law
from cvmc.distributions.marginals import Marginal, uniform
from cvmc.integration.rules import Points

# Heavier controls leave heavier residuals, whose intervals cover badly. Hermite's fourth has 639.
MOST_KURTOSIS = 1000


@dataclass(frozen=True, eq=False)
class ControlSet:
    """`rows(points)` gives (controls, points), each with mean zero, for `cost` operations a point.

    `coefficients` is (controls, outputs) once they are settled, as `fitted_on` describes.
    `draws` counts the evaluations of the function that went into the set. `jumps` is, for each
    output, the size of any step that the controls cancel everywhere but on a thin sliver, and
    `tails` is what they leave in the tails; see `exposure`.
    """

    kind: str
    names: tuple[str, ...]
    reason: str
    rows: Callable[[Points], Array]
    cost: float
    coefficients: Array | None = None
    fitted_on: str = "given"
    needs_uniforms: bool = False
    draws: int = 0
    jumps: Array | float = 0.0
    tails: Array | None = None

    @property
    def means(self) -> Mean:
        return Mean(0.0, reason=self.reason)


NO_CONTROLS = ControlSet("none", (), "", lambda points: np.empty((0, points.z.shape[1])), 0)


def polynomial_set(
    law: Law, order: int, interactions: bool, most_kurtosis: float = np.inf
) -> ControlSet:
    """Products of orthonormal polynomials. Past the first degree, heavy ones can be left out."""
    count = count_terms(law.dimension, order, interactions)
    if count > MOST_CONTROLS:
        raise InputError(
            f"Polynomials of order {order} in {law.dimension:,} dimensions are {count:,} controls, "
            f"past the limit of {MOST_CONTROLS:,}. Lower the order, set interactions=False, or use "
            "cvmc.controls.Taylor, which needs two columns in any dimension."
        )
    orders = {
        marginal: min(order, _recurrence(marginal).light_order(most_kurtosis))
        for marginal in law.rows_of
    }
    terms = list_terms([orders[marginal] for marginal in law.marginals], order, interactions)

    def rows(points: Points) -> Array:
        factors: list[list[Array]] = [[] for _ in law.marginals]
        for marginal, own in law.rows_of.items():
            z = points.z[own]
            powers = _recurrence(marginal).at(
                marginal.cdf(z) if _is_ranked(marginal) else z, orders[marginal]
            )
            for place, row in enumerate(own):
                factors[row] = [power[place] for power in powers]
        return products(factors, terms, points.z.shape[1])

    return ControlSet(
        "polynomial",
        tuple(_name(law, term) for term in terms),
        "orthogonal to constants under the distribution",
        rows,
        1.5 * len(terms) + law.total(lambda f: 2 * orders[f] + 50 * _is_ranked(f)),
    )


def richest_polynomials(law: Law, most_columns: int) -> ControlSet:
    """The highest order that has at most this many columns; perhaps there is none."""
    shapes = [(order, True) for order in range(8, 1, -1)] + [(2, False), (1, False)]
    for order, interactions in shapes:
        if count_terms(law.dimension, order, interactions) <= most_columns:
            found = polynomial_set(law, order, interactions, MOST_KURTOSIS)
            return found if found.names else NO_CONTROLS
    return NO_CONTROLS


def _is_ranked(marginal: Marginal) -> bool:
    """Whether to use the distribution function, which is uniform, in place of the variable."""
    return (
        not marginal.polynomials.order and not marginal.is_discrete and marginal.has_quick_quantile
    )


def _recurrence(marginal: Marginal) -> Recurrence:
    return (uniform() if _is_ranked(marginal) else marginal).polynomials


def _name(law: Law, term: Term) -> str:
    def variable(j: int) -> str:
        name = "x" if law.is_univariate else f"axis[{j}]" if law.scale.ndim == 2 else f"x[{j}]"
        return f"cdf({name})" if _is_ranked(law.marginals[j]) else name

    return "*".join(f"P{degree}({variable(j)})" for j, degree in term)
