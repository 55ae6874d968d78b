"""Any `Family` of controls, built for a known distribution."""

from dataclasses import replace

import numpy as np

from cvmc.controls.family import (
    CHECKED_POINTS,
    ControlSet,
    Family,
    Inputs,
    Points,
    Training,
    build,
    require_zero_means,
)
from cvmc.controls.stein_support import Support
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.distributions.laws import Law
from cvmc.integration.fields import difference_steps, standard_scores
from cvmc.integration.function import require_finite
from cvmc.integration.integrand import Integrand
from cvmc.integration.rules import independent_points


def family_set(family: Family, integrand: Integrand, rng: np.random.Generator) -> ControlSet:
    """The family's controls, trained on draws of their own if it needs any."""
    law, size, training = integrand.law, family.training_draws, None
    if size:
        points = independent_points(law, rng, size)
        table = integrand.table(points.z.copy())
        require_finite(table, law, points.z)
        training = Training(points, table.T.copy())
    controls = build(family, inputs_of(law), training, integrand.first)
    if law.has_quick_quantiles:
        points = independent_points(law, np.random.default_rng(0), CHECKED_POINTS)
        require_zero_means(family, controls, controls.columns(points).T)
    return replace(controls, draws=controls.draws + size)


def inputs_of(law: Law) -> Inputs:
    """The law's standard coordinates, as a family sees them."""

    def scored(points: Points) -> tuple[Array, Array]:
        if law.is_normal:
            return points.z, -points.z
        if not law.is_continuous:
            raise InputError(
                "These controls need a density, and this distribution is discrete. Use "
                "cvmc.controls.Polynomials."
            )
        scores = standard_scores(law, points.z, difference_steps(law, points.z))
        support = Support(*np.array([marginal.support for marginal in law.marginals]).T)
        # About one standard deviation either side of the median.
        quantiles = np.array([f.quantile(np.array([0.16, 0.5, 0.84])) for f in law.marginals]).T
        low, centre, high = quantiles
        x, scores = support.unconstrained(points.z.T, scores.T, centre)
        origin, scale = 0 if support.is_bounded.any() else centre, (high - low) / 2
        return ((x - origin) / scale).T, (scores * scale).T

    return Inputs(law.dimension, scored, [marginal.polynomials for marginal in law.marginals])
