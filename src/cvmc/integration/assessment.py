"""From replicates' means to a `Draft`, with an error that allows for what they cannot see."""

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, column_norms
from cvmc.core.draft import Context, Draft
from cvmc.core.floors import Scatter
from cvmc.core.inputs.options import Options
from cvmc.core.records import RowTable
from cvmc.core.uncertainty import Uncertainty, from_errors
from cvmc.integration.regression import adjusted
from cvmc.integration.replicate_errors import ROUNDING, PartMeans, hidden_step, part_errors
from cvmc.integration.rules import Sobol
from cvmc.integration.tally import Design
from cvmc.simulation.stopping import LEAST_EXACT_DRAWS

# A regression between replicates can magnify their rounding this many times.
_FIT_ROUNDING = 20


def assess(
    design: Design, means: PartMeans, errors: Array | None, n: int, options: Options
) -> Draft:
    """`errors` is the residuals' `part_errors`, if the coefficients are frozen."""
    integrand, (parts, count, m) = design.integrand, means.values.shape
    fitted, origin = adjusted(design, means, n, options), integrand.origin[:m]
    if errors is None:
        errors = part_errors(means.residuals(fitted.coefficients))
    error, residual, rounding = _guarded(design, fitted, errors, means.spread, n)
    values = origin + means.values.sum(axis=0) / parts
    controls = design.control_means + means.controls.sum(axis=0) / parts
    plain_error = _plain_error(integrand.first_table[:, :m] - origin, means.spread / n**0.5)
    names, is_scalar, ends = integrand.names, integrand.is_scalar, np.arange(1, count + 1)
    mean, spread = values.sum(axis=0) / count, means.spread
    return Draft(
        origin + fitted.values,
        error,
        names,
        n,
        is_scalar=is_scalar,
        n_groups=count,
        plain=Draft(mean, plain_error, names, n, is_scalar=is_scalar),
        adjustment=fitted.adjustment,
        scatter=Scatter(mean, spread, residual, rounding, n, near_identity=0.0),
        findings=fitted.findings,
        mean_noise=fitted.mean_noise,
        sample=RowTable(ends - 1, controls, values, None),
        trace=RowTable(ends * (n // count), controls, values, np.full(count, 1 / count)),
        context=Context(knows_tails=True, skipped=("no-gain",)),
    )


def _guarded(
    design: Design, fitted: Draft, errors: Array, spread: Array, n: int
) -> tuple[Uncertainty, Array, Array]:
    """The error with its floors, and one draw's worth of the error measured and of rounding."""
    error, names, rule, count = fitted.error, fitted.names, design.rule, fitted.n
    own = errors[-1] / count**0.5
    values = design.integrand.origin[: len(names)] + fitted.values
    floor = ROUNDING * spread + 2 * EPS * np.abs(values)
    step = hidden_step(errors, count) if isinstance(rule, Sobol) else 0 * own
    residual, rounding = np.maximum(own, step) * n**0.5, _FIT_ROUNDING * floor * n**0.5
    is_plain_sobol = isinstance(rule, Sobol) and not rule.is_mirrored
    is_long = n >= LEAST_EXACT_DRAWS or not fitted.coefficients.size
    if is_plain_sobol and is_long and (residual < EPS**0.25 * spread).any():
        # Sobol points do reach rounding on smooth functions, but then no two residuals tie.
        rounding *= (spread == 0) | _has_ties(design, fitted.coefficients)
        residual = np.maximum(residual, ROUNDING * spread)
    unseen = design.unseen_error(n)
    if (is_covered := own <= 2 * np.maximum(step, unseen)).any():
        # Such an error may rest on a few replicates, since its floor does not.
        error = error._replace(tail_degrees=np.where(is_covered, np.inf, error.tail_degrees))
        floor += step * np.sqrt(1 - (own / np.maximum(step, own + TINY)) ** 2)
    floor = np.hypot(floor, unseen)
    return error.plus_unshared(floor * (floor > error.standard_error / 100)), residual, rounding


def _has_ties(design: Design, coefficients: Array) -> Array:
    integrand, m = design.integrand, len(design.integrand.names)
    controls = np.hstack([integrand.first_table[:, m:], design.controls.columns(integrand.first).T])
    residuals = integrand.first_table[:, :m] - controls @ coefficients.reshape(-1, m)
    gaps = np.diff(np.sort(residuals, axis=0), axis=0)
    return np.asarray(gaps.min(axis=0) <= 1e-10 * integrand.unit[:m])


def _plain_error(first: Array, errors: Array) -> Uncertainty:
    """What as many independent draws would give, with the first few draws' correlations."""
    factor = errors[None]
    if len(errors) > 1:
        centred = first - first.mean(axis=0)
        factor = centred / np.maximum(column_norms(centred), TINY) * errors
    withheld, own = np.where(errors > 0, errors, np.nan), errors * ~factor.any(axis=0)
    return from_errors(withheld, np.inf)._replace(unshared=own, factor=factor)
