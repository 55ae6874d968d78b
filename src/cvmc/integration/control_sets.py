"""Zero-mean columns that a law gives for free."""

import numpy as np

from cvmc.controls.family import NO_CONTROLS, ControlSet, Points
from cvmc.controls.orthogonal import Recurrence, Term, count_terms, list_terms, products
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import MOST_CONTROLS
from cvmc.distributions.laws import Law
from cvmc.distributions.marginals import Marginal, uniform

# Heavier controls leave heavier residuals, whose intervals cover badly. Hermite's fourth has 639.
MOST_KURTOSIS = 1000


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
        name = law.coordinate_name(j)
        return f"cdf({name})" if _is_ranked(law.marginals[j]) else name

    return "*".join(f"P{degree}({variable(j)})" for j, degree in term)
