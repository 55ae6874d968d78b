"""Controls for a quantile or a shortfall, from one control whose whole law is known.

A ramp rises in a straight line from 0 to 1 between two of the control's quantiles. Together the
ramps span the linear splines on those knots, so the fit can follow both the step of an indicator
and the hinge of an excess. The knots are closest where the control should be when the values pass
their own quantile. A ramp's mean is the average of the survival function between its knots.

References
----------
Glasserman, Heidelberger and Shahabuddin (2000), Variance reduction techniques for estimating
value-at-risk.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit, logit

from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import Array
from cvmc.core.draft import Context, Draft
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import Rows
from cvmc.core.means import Mean
from cvmc.distributions.from_scipy import law_of
from cvmc.distributions.marginals import Marginal
from cvmc.statistics import Quantile, Shortfall

# The knots' distances from the centre, in standard errors of the sample quantile. Doubling serves
# any closeness of the control to the values.
_STEPS = np.array([1.0, 2, 4, 8, 16, 32, 64, 128])
_DEVIATES = np.concatenate([[0], np.column_stack([_STEPS, -_STEPS]).ravel()])
# The rows expected between two knots, and beyond the last. Fewer make the fit noisy.
_LEAST_BETWEEN, _LEAST_BEYOND = 8, 12
# A shortfall's outermost ramps end where any row passes them in one sample of this many. Those of
# a quantile end where one row should.
_RARITY = 1e4
# The values' tail counts as one-sided if this share of it lies on one side of the control's median.
_ONE_SIDED = 0.75
# A ramp's mean is integrated in panels this wide in log odds, each with Gauss and Legendre's rule.
_PANEL, _NODES = 1.0, 16


def estimate_tail(
    rows: Rows, distribution: object, options: Options, statistic: Quantile | Shortfall
) -> Draft:
    """The draft of a quantile or a shortfall, with ramps of the one control as the controls."""
    name = rows.controls.names[0]
    law = law_of(distribution)
    if law.names and rows.controls.given_names and name not in law.names:
        raise InputError(f"distribution names {listing(law.names)}, but the control is {name!r}.")
    if law.dimension != 1 or len(law.loc) != 1:
        raise InputError(
            f"distribution has {len(law.loc)} coordinates, but there is one control, {name!r}."
        )
    rows.require_finite()
    marginal, loc, scale = law.marginals[0], law.loc[0], abs(law.scale.item())
    control = (np.asarray(rows.controls.vector(0), float) - loc) / scale
    odds = _knot_odds(np.array(list(_centres(rows, control, statistic))), rows.n)
    if marginal.is_discrete:
        knots = np.unique(_quantiles(marginal, odds))
        knots = knots[knots < marginal.support[1]] if len(knots) > 1 else knots
        # Half a gap above each atom, so that rounding in the standardised control cannot matter.
        gap = np.diff(knots if marginal.listed is None else marginal.listed).min(initial=1.0)
        table, means = control > knots[:, None] + gap / 2, 1 - marginal.cdf(knots)
        names = [f"{name} > {loc + scale * knot:.12g}" for knot in knots]
    else:
        rarity = _RARITY if isinstance(statistic, Shortfall) else 1
        knots, means = _ramp_means(marginal, odds, np.log(rarity * rows.n))
        table = ((control - knots[:-1, None]) / np.diff(knots)[:, None]).clip(0, 1)
        ends = [f"{end:.4g}" for end in loc + scale * knots]
        names = [f"{name}, ramp {j} ({ends[j]} to {ends[j + 1]})" for j in range(len(means))]
    controls = Columns("controls", table.T, tuple(names))
    declared = Mean(means, reason="from the control's distribution")
    # An indicator is bounded, but a shortfall's fit extrapolates beyond the rows.
    context = Context(can_reorder=True, knows_tails=isinstance(statistic, Quantile))
    return estimate_rows(replace(rows, controls=controls), declared, options, statistic, context)


def _centres(rows: Rows, control: Array, statistic: Quantile | Shortfall) -> Iterator[float]:
    """The control's levels at which the values should pass their quantiles.

    That is the same level if they rise together and its mirror if one falls. Where both of the
    control's tails feed the values' tail, as for a straddle, each has its own.
    """
    weights = rows.weights if rows.weights is not None and rows.weights.any() else None
    is_high = control > np.quantile(control, 0.5, weights=weights, method="inverted_cdf")
    levels = np.atleast_1d(np.asarray(statistic.q, float))
    for column in range(rows.values.width):
        values = np.asarray(rows.values.vector(column), float)
        points = np.quantile(values, levels, weights=weights, method="inverted_cdf")
        for level, point in zip(levels, points):
            tail, is_beyond = (
                (1 - level, values >= point) if level > 0.5 else (level, values <= point)
            )
            high = np.average(
                is_high[is_beyond], weights=None if weights is None else weights[is_beyond]
            )
            if max(high, 1 - high) >= _ONE_SIDED:
                yield 1 - tail if high > 0.5 else tail
            else:
                yield from (1 - tail * high, tail * (1 - high))


def _knot_odds(centres: Array, n: int) -> Array:
    """The log odds of the knots, in rising order. Those nearest a centre are placed first."""
    errors = (n * centres * (1 - centres)) ** -0.5
    kept = [0.5] if n < 4 * _LEAST_BEYOND else []
    for level in expit(logit(centres) + _DEVIATES[:, None] * errors).ravel():
        is_inside = n * min(level, 1 - level) >= _LEAST_BEYOND
        if is_inside and all(n * abs(level - other) >= _LEAST_BETWEEN for other in kept):
            kept.append(level)
    return np.asarray(logit(np.sort(kept or [0.5])))


def _quantiles(marginal: Marginal, odds: Array) -> Array:
    lower, upper = expit(odds[odds <= 0]), expit(-odds[odds > 0])
    return np.concatenate([marginal.quantile(lower), marginal.upper_quantile(upper)])


def _ramp_means(marginal: Marginal, odds: Array, reach: float) -> tuple[Array, Array]:
    """The knots, with one more at ±`reach` in log odds, and the mean of each ramp between them."""
    odds = np.concatenate([[-reach], odds, [reach]])
    panel_odds = np.union1d(odds, np.arange(-reach, reach, _PANEL))
    edges = _quantiles(marginal, panel_odds)
    is_found = np.isfinite(edges)  # a numerical inverse can fail far out
    edges, is_knot = np.maximum.accumulate(edges[is_found]), np.isin(panel_odds, odds)[is_found]
    is_knot[[0, -1]] = True
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    halves = np.diff(edges) / 2
    points = edges[:-1, None] + halves[:, None] * (1 + nodes)
    areas = (1 - marginal.cdf(points.ravel()).reshape(points.shape)) @ weights * halves
    knots, first = np.unique(edges[is_knot], return_index=True)
    starts = np.flatnonzero(is_knot)[first]
    return knots, np.add.reduceat(areas, starts[:-1]) / np.diff(knots)
