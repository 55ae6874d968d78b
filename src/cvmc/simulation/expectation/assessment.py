"""From replicates' sums to an `Estimate`."""

from dataclasses import dataclass, replace

import numpy as np

from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import EPS, TINY, Array, column_norms
from cvmc.core.checks.interval import check_replicates, guard_vanishing_error
from cvmc.core.errors import ControlMeanError
from cvmc.core.findings import Finding, listing
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import Rows
from cvmc.core.records import ControlTable, RowTable
from cvmc.core.result import Estimate
from cvmc.core.uncertainty import Replicates, Uncertainty, from_factor, jackknife
from cvmc.simulation.expectation.rules import Sobol
from cvmc.simulation.expectation.tally import Design, Tally

# Quantiles, moments and long sums are good to this share of a standard deviation.
ROUNDING = 2e-13
# A declared mean this many plain standard errors from the points' own mean is refused.
_REFUSED = 8
# The regression sees only replicates' means, so its findings about their spread do not apply.
_KEPT_FINDINGS = ("doubtful-mean", "wrong-sign", "redundant-control", "many-controls")


@dataclass(frozen=True)
class Means:
    """Each part's means (parts, replicates, columns), and the points' own standard deviations.

    The columns are the outputs, less their origins, and then the controls, less their means.
    """

    values: Array
    controls: Array
    spread: Array
    control_spread: Array

    @classmethod
    def of(cls, design: Design, tally: Tally) -> "Means":
        integrand, m = design.integrand, len(design.integrand.names)
        own = len(integrand.origin)
        means = tally.sums / (tally.size * design.unit // len(tally.sums))
        total = means.sum(axis=(0, 1)) / means[..., -1].sum()
        # Weights whose mean is not quite 1 must not turn a column's level into noise.
        columns = means[..., : -own - 1] + (1 - means[..., -1:]) * total[: -own - 1]
        columns[..., :own] *= integrand.unit
        columns[..., m:own] += integrand.origin[m:] - integrand.declared.values
        spread = np.sqrt(np.abs(total[-own - 1 : -1] - total[:own] ** 2)) * integrand.unit
        return cls(columns[..., :m], columns[..., m:], spread[:m], spread[m:])


def assess(design: Design, tally: Tally, options: Options) -> Estimate:
    integrand, means = design.integrand, Means.of(design, tally)
    names, count, n = integrand.names, tally.replicates, tally.units * design.unit
    origin = integrand.origin[: len(names)]
    values, controls = means.values.mean(axis=0), means.controls.mean(axis=0)
    fitted = _frozen(design, values, controls) if _is_frozen(design) else None
    fitted = fitted or _regressed(design, means, n, options)
    residuals = means.values - means.controls @ fitted.coefficient_matrix
    error, findings = _guarded(design, fitted, residuals, means.spread, n)
    plain = Estimate(
        origin + values.mean(axis=0),
        _plain_error(integrand.first_table[:, : len(names)], means.spread / n**0.5),
        names,
        n,
        is_scalar=integrand.is_scalar,
    )
    rows = (controls + _declared_means(design), origin + values, None)
    return replace(
        fitted,
        values=origin + fitted.values,
        uncertainty=error,
        n=n,
        is_scalar=integrand.is_scalar,
        n_groups=count,
        unadjusted=plain,
        gains=None,
        explained=None,
        spread=None,
        findings=(*fitted.findings, *findings),
        sample=RowTable(np.arange(count), *rows),
        trace=RowTable(
            np.arange(1, count + 1) * (n // count), *rows[:2], np.full(count, 1 / count)
        ),
    )


def _is_frozen(design: Design) -> bool:
    has_own = bool(design.controls.names) and design.controls.coefficients is None
    return not (has_own or design.integrand.declared.names)


def _declared_means(design: Design) -> Array:
    return np.concatenate([design.integrand.declared.values, np.zeros(len(design.controls.names))])


def _frozen(design: Design, values: Array, controls: Array) -> Estimate:
    """Coefficients that are settled leave one number a replicate, and nothing to regress."""
    built, (count, k) = design.controls, controls.shape
    coefficients = (
        np.zeros((k, values.shape[1])) if built.coefficients is None else built.coefficients
    )
    adjusted = values - controls @ coefficients
    mean = adjusted.sum(axis=0) / count
    deviations = (adjusted - mean) / (count - 1)
    error = jackknife(Replicates(deviations, np.full(count, 1 - 1 / count), False, count - 1))
    result = Estimate(mean, error, design.integrand.names, count, coefficient_matrix=coefficients)
    if not k:
        return result
    zeros, untested, is_used = np.zeros(k), np.full(k, np.nan), coefficients.any(axis=1)
    reasons, seen = [built.reason] * k, controls.mean(axis=0)
    table = ControlTable(built.names, zeros, zeros, reasons, seen, untested, untested, is_used)
    return replace(result, controls=table, fit="fixed", fitted_on=built.fitted_on)


def _regressed(design: Design, means: Means, n: int, options: Options) -> Estimate:
    """Regress between replicates, which finds the coefficients that suit the point set."""
    integrand, declared = design.integrand, design.integrand.declared
    names, known = declared.names or design.controls.names, _declared_means(design)
    gaps = means.controls.mean(axis=0)
    spread = (
        means.control_spread
        if declared.names
        else np.abs(design.controls.rows(integrand.first)).max(axis=1)
    )
    # The points may integrate a control exactly. What is left of it is rounding.
    is_flat = np.ptp(gaps, axis=0) <= ROUNDING * spread
    gap = gaps.mean(axis=0)
    gaps = np.where(
        is_flat, gap * (np.abs(gap) > ROUNDING * spread + 4 * EPS * np.abs(known)), gaps
    )
    is_far = np.abs(gap) > _REFUSED * spread / n**0.5
    is_checked = options.check_means and bool(declared.names)
    given = integrand.means if declared.names else design.controls.means
    rows = Rows(
        Columns("values", means.values.mean(axis=0), integrand.names),
        Columns("controls", gaps + known, names),
    )
    settings = replace(options, row_order="arbitrary", check_means=is_checked)
    errors = np.zeros(len(names)) if declared.noise is None else column_norms(declared.noise)
    is_off = is_checked & is_flat & (spread > 0) & (np.abs(gaps[0]) > _REFUSED * errors)
    try:
        result = estimate_rows(rows, given, settings)
    except ControlMeanError:
        is_off = np.abs(gap) > _REFUSED * np.hypot(errors, gaps.std(axis=0) / len(gaps) ** 0.5)
        unused = replace(settings, fit="auto", coefficients=0.0, check_means=False)
        result = estimate_rows(rows, given, unused)
    findings = [finding for finding in result.findings if finding.code in _KEPT_FINDINGS]
    if is_off.any():
        j = int(np.argmax(is_off * (1 + is_far)))
        text = (
            f"The mean of {listing(names, [j])} is declared as {known[j]:.12g}, but {n:,} points "
            f"give {known[j] + gap[j]:.12g}."
        )
        if is_far[j]:
            raise ControlMeanError(
                f"{text} A wrong mean would shift the answer: check its formula."
            )
        message = (
            f"{text} It may have too few digits, so it was not used. Give a more precise mean."
        )
        findings.append(Finding("doubtful-mean", message, doubt=True))
    return replace(
        result, findings=tuple(findings), fitted_on=result.fitted_on.replace("rows", "replicates")
    )


def _guarded(
    design: Design, fitted: Estimate, residuals: Array, spread: Array, n: int
) -> tuple[Uncertainty, list[Finding]]:
    """The replicates' error, with what they cannot see."""
    error, names, rule = fitted.uncertainty, fitted.names, design.rule
    if not _is_frozen(design):  # the regression's own guards took replicates for points
        assert error.replicates is not None
        rebuilt = jackknife(error.replicates)
        error = (
            rebuilt if error.factor is None else rebuilt.plus(error.factor, error.factor_degrees)
        )
    own = (
        np.zeros(len(names))
        if error.replicates is None
        else column_norms(error.replicates.deviations)
    )
    floor = ROUNDING * spread + 2 * EPS * np.abs(
        design.integrand.origin[: len(names)] + fitted.values
    )
    if isinstance(rule, Sobol):
        step = _hidden_step(residuals)
        error = replace(error, tail_degrees=np.where(own <= 2 * step, np.inf, error.tail_degrees))
        is_exact = np.maximum(own, step) <= floor
        floor = np.maximum(
            floor, step * np.sqrt(np.maximum(1 - (own / np.maximum(step, own + TINY)) ** 2, 0))
        )
        if is_exact.any() and not rule.is_mirrored:
            # Sobol points do reach rounding on smooth functions, but then no two residuals tie.
            is_exact &= (spread == 0) | _has_ties(design, fitted.coefficient_matrix)
    else:
        is_exact = own <= floor
    findings = check_replicates(error, names, ~is_exact)
    error, vanished = guard_vanishing_error(
        error.plus_independent(floor),
        names,
        is_exact=is_exact,
        is_constant=spread == 0,
        spread=spread,
        units=n,
    )
    return error, vanished + findings


def _hidden_step(residuals: Array) -> Array:
    """The standard error that a jump could hide from every replicate.

    A jump along one axis cuts one stratum, and may leave nearly all of it on one side. It rarely
    does that in the halves and the quarters as well, where its error is only 2 or 4 times as large.
    """
    parts, count, width = residuals.shape
    centred = residuals - residuals.mean(axis=(0, 1))
    errors = [np.zeros(width)]
    while parts > 1:
        errors.append(column_norms(centred.reshape(-1, width)) / (parts * count) ** 0.5 / parts)
        centred, parts = (centred[::2] + centred[1::2]) / 2, parts // 2
    # The rule of three, as a standard error.
    return np.asarray(3 * np.max(errors, axis=0) / count)


def _has_ties(design: Design, coefficients: Array) -> Array:
    integrand, m = design.integrand, len(design.integrand.names)
    controls = np.hstack([integrand.first_table[:, m:], design.controls.rows(integrand.first).T])
    residuals = np.sort(integrand.first_table[:, :m] - controls @ coefficients, axis=0)
    return np.asarray(np.diff(residuals, axis=0).min(axis=0) <= 1e-10 * integrand.unit[:m])


def _plain_error(first: Array, errors: Array) -> Uncertainty:
    """What as many independent draws would give, with the first few draws' correlations."""
    shape = first - first.mean(axis=0)
    shape[0] += ~shape.any(axis=0)
    error = from_factor(shape / column_norms(shape) * errors, np.inf)
    return replace(error, standard_error=np.where(errors > 0, errors, np.nan))
