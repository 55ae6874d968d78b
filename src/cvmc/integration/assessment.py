"""From replicates' means to an `Estimate`, with an error that allows for what they cannot see."""

from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, column_norms
from cvmc.core.checks.interval import check_replicates, guard_vanishing_error
from cvmc.core.findings import Finding
from cvmc.core.inputs.options import Options
from cvmc.core.records import RowTable
from cvmc.core.result import Estimate
from cvmc.core.uncertainty import Uncertainty
from cvmc.integration.readings import ROUNDING, Means, hidden_step, part_errors
from cvmc.integration.regression import adjusted
from cvmc.integration.rules import Sobol
from cvmc.integration.tally import Design
from cvmc.simulation.stopping import LEAST_EXACT_DRAWS


def assess(
    design: Design, means: Means, errors: Array | None, n: int, options: Options
) -> Estimate:
    """`errors` is the residuals' `part_errors`, if the coefficients are frozen."""
    integrand, (parts, count, m) = design.integrand, means.values.shape
    fitted, origin = adjusted(design, means, n, options), integrand.origin[:m]
    if errors is None:
        errors = part_errors(means.residuals(fitted.coefficient_matrix))
    error, findings = _guarded(design, fitted, errors, means.spread, n)
    values = origin + means.values.sum(axis=0) / parts
    controls = design.control_means + means.controls.sum(axis=0) / parts
    plain_error = _plain_error(integrand.first_table[:, :m] - origin, means.spread / n**0.5)
    names, is_scalar, ends = integrand.names, integrand.is_scalar, np.arange(1, count + 1)
    return Estimate(
        origin + fitted.values,
        error,
        names,
        n,
        is_scalar=is_scalar,
        n_groups=count,
        unadjusted=Estimate(values.sum(axis=0) / count, plain_error, names, n, is_scalar=is_scalar),
        controls=fitted.controls,
        coefficient_matrix=fitted.coefficient_matrix,
        fit=fitted.fit,
        fitted_on=fitted.fitted_on,
        findings=(*fitted.findings, *findings),
        mean_noise=fitted.mean_noise,
        sample=RowTable(ends - 1, controls, values, None),
        trace=RowTable(ends * (n // count), controls, values, np.full(count, 1 / count)),
    )


def _guarded(
    design: Design, fitted: Estimate, errors: Array, spread: Array, n: int
) -> tuple[Uncertainty, list[Finding]]:
    error, names, rule, count = fitted.uncertainty, fitted.names, design.rule, fitted.n
    own = errors[-1] / count**0.5
    values = design.integrand.origin[: len(names)] + fitted.values
    floor = ROUNDING * spread + 2 * EPS * np.abs(values)
    step = hidden_step(errors, count) if isinstance(rule, Sobol) else 0 * own
    is_exact = np.maximum(own, step) <= floor
    is_plain_sobol = isinstance(rule, Sobol) and not rule.is_mirrored
    if is_plain_sobol and n >= LEAST_EXACT_DRAWS and is_exact.any():
        # Sobol points do reach rounding on smooth functions, but then no two residuals tie.
        is_exact &= (spread == 0) | _has_ties(design, fitted.coefficient_matrix)
    unseen = design.unseen_error(n)
    if (is_covered := own <= 2 * np.maximum(step, unseen)).any():
        # Such an error may rest on a few replicates, since its floor does not.
        error = replace(error, tail_degrees=np.where(is_covered, np.inf, error.tail_degrees))
        floor += step * np.sqrt(1 - (own / np.maximum(step, own + TINY)) ** 2)
    floor = np.hypot(floor, unseen)
    findings = check_replicates(error, names, ~is_exact)
    error, vanished = guard_vanishing_error(
        error.plus_independent(floor * (floor > error.standard_error / 100)),
        names,
        is_exact=is_exact,
        is_constant=spread == 0,
        spread=spread,
        units=n,
    )
    return error, vanished + findings


def _has_ties(design: Design, coefficients: Array) -> Array:
    integrand, m = design.integrand, len(design.integrand.names)
    controls = np.hstack([integrand.first_table[:, m:], design.controls.rows(integrand.first).T])
    residuals = integrand.first_table[:, :m] - controls @ coefficients.reshape(-1, m)
    gaps = np.diff(np.sort(residuals, axis=0), axis=0)
    return np.asarray(gaps.min(axis=0) <= 1e-10 * integrand.unit[:m])


def _plain_error(first: Array, errors: Array) -> Uncertainty:
    """What as many independent draws would give, with the first few draws' correlations."""
    factor, zeros = errors[None], np.zeros(len(errors))
    if len(errors) > 1:
        centred = first - first.mean(axis=0)
        factor = centred / np.maximum(column_norms(centred), TINY) * errors
    withheld, own = np.where(errors > 0, errors, np.nan), errors * ~factor.any(axis=0)
    return Uncertainty(
        withheld, zeros + np.inf, zeros, zeros, zeros + np.inf, own, zeros, None, factor
    )
