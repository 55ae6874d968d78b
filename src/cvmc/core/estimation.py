"""From a summary of the rows to an `Estimate`: fit, jackknife, checks."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, column_norms, covariance_factor, diagonal
from cvmc.core.checks.controls import check_columns, check_gain
from cvmc.core.checks.interval import check_replicates, guard_vanishing_error
from cvmc.core.checks.means import check_means, untested
from cvmc.core.checks.rows import check_effective_rows, check_order
from cvmc.core.findings import Finding
from cvmc.core.fits.fixed import fit_fixed
from cvmc.core.fits.least_squares import fit_auto, fit_least_squares
from cvmc.core.fits.long_run import fit_groups, fit_long_run
from cvmc.core.fits.regression import Fit, Problem
from cvmc.core.fits.ridge import fit_ridge
from cvmc.core.fits.unbiased import fit_unbiased
from cvmc.core.gains import gains_of, spread_of
from cvmc.core.inputs.declared import DeclaredMeans, declare_coefficients
from cvmc.core.inputs.options import Options
from cvmc.core.mean_noise import effective_coefficients, overlap
from cvmc.core.moments.batches import Batches
from cvmc.core.moments.sample import RowSample
from cvmc.core.moments.shape import Shape
from cvmc.core.moments.summary import Summary
from cvmc.core.records import ControlTable, RowTable, Spread
from cvmc.core.result import Estimate
from cvmc.core.uncertainty import Uncertainty, from_factor

_FITS = {
    "auto": fit_auto,
    "ols": fit_least_squares,
    "ridge": fit_ridge,
    "unbiased": fit_unbiased,
}
# Residuals this far below the values' spread are rounding, as in a text file of eight digits.
_EXACT = 1e-14


@dataclass(frozen=True)
class Evidence:
    """All that was kept of the rows. `shape_of(columns)` gives those controls' higher moments."""

    summary: Summary
    names: tuple[str, ...]
    is_scalar: bool
    rows: int
    groups: int | None
    sample: RowSample
    shape_of: Callable[[Array], Shape]
    batches: Batches | None


def estimate_from(evidence: Evidence, declared: DeclaredMeans, options: Options) -> Estimate:
    """The estimate with its findings. Nothing is warned of here."""
    summary, names, k = evidence.summary, evidence.names, len(declared.names)
    geometry, basis = summary.geometry, summary.geometry.basis
    problem = Problem.of(summary, declared.values, declared.noise)
    if k and options.check_means:
        test = check_means(problem, declared.names, declared.values, evidence.shape_of)
    else:
        test = untested(k)
    plain = _plain_estimate(problem, evidence, options)
    order = check_order(summary, declared.names + names)
    if not k:
        return replace(plain, findings=(*order, *plain.findings))
    sample_means = geometry.raw_means[:k]
    is_shared, repeats = overlap(declared.sources, declared.names, evidence.sample, sample_means)
    # The noise of a mean that includes the sample calls for no shrinking: least squares is best.
    fitted = (
        problem if problem.noise is None else replace(problem, noise=problem.noise * ~is_shared)
    )
    fit = _fit(fitted, evidence, declared, options)
    unit = 1 / basis.scale[k:]
    products = geometry.residual_products(fit.coefficients)
    squares, total = np.maximum(diagonal(products), 0), geometry.squares[k:]
    values = plain.values + (fit.correction - problem.gap @ fit.coefficients) * unit
    coefficients = fit.coefficients * basis.scale[:k, None] * unit

    error = _error(problem, fit, products, evidence, options)
    spread = spread_of(problem, fit, products) if evidence.groups is None else None
    rounding = np.maximum(geometry.rounding_squares, _EXACT * total)
    is_exact = squares <= rounding
    shakiness = _shakiness(error, evidence, ~is_exact, spread)
    error = error.plus_independent(
        EPS * (np.abs(values) + np.abs(declared.values) @ np.abs(coefficients))
    )
    if problem.noise is not None and fit.name != "fixed" and summary.rows > problem.rank + 2:
        # Shrinking for the means' noise leaves residuals, but they show no row that differs.
        is_exact |= geometry.least_squares <= rounding
    error, vanished = _guarded(error, problem, evidence, is_exact)
    noise = None
    if problem.noise is not None:
        factor = (
            problem.noise @ effective_coefficients(geometry, fit.coefficients, is_shared) * unit
        )
        degrees = min((s.extra.degrees_of_freedom for s in declared.sources), default=np.inf)
        error, noise = error.plus(factor, degrees), column_norms(factor)
    gains = gains_of(spread, error, plain.uncertainty, noise)
    findings = [*test.findings, *repeats, *order, *vanished, *shakiness]
    if fit.name != "fixed":
        findings += check_columns(problem, declared.names, declared.values)
    findings += check_gain(problem, fit, gains, squares, names)
    mean_errors = np.zeros(k) if declared.noise is None else column_norms(declared.noise)
    return Estimate(
        values,
        error,
        names,
        evidence.rows,
        is_scalar=evidence.is_scalar,
        n_groups=evidence.groups,
        unadjusted=plain,
        gains=gains,
        explained=1 - squares / np.where(geometry.varies[k:], total, np.nan),
        controls=ControlTable(
            declared.names,
            declared.values,
            mean_errors,
            declared.reasons,
            sample_means,
            test.t_statistics,
            test.detectable_offsets,
            coefficients.any(axis=1),
        ),
        coefficient_matrix=coefficients,
        fit=fit.name,
        fitted_on=_fitted_on(fit, options),
        findings=tuple(findings),
        spread=spread,
        mean_noise=noise,
        sample=plain.sample,
        trace=plain.trace,
    )


def _plain_estimate(problem: Problem, evidence: Evidence, options: Options) -> Estimate:
    summary, k, sample = problem.summary, problem.controls, evidence.sample
    geometry, basis = summary.geometry, summary.geometry.basis
    means = geometry.raw_means
    error, spread = summary.mean_error.select(slice(k, None)), None
    if options.error == "textbook" or not k:
        fit = fit_fixed(problem, np.zeros((k, len(evidence.names))))
        products = geometry.value_products
        spread = spread_of(problem, fit, products) if evidence.groups is None else None
        error = _error(problem, fit, products, evidence, options)
    is_constant = ~geometry.varies[k:]
    shakiness = [] if k else _shakiness(error, evidence, ~is_constant, spread)
    error, vanished = _guarded(
        error.plus_independent(EPS * np.abs(means[k:])), problem, evidence, is_constant
    )
    block_means = means + summary.block_offsets / basis.scale
    positions = summary.blocks.counts.cumsum()
    return Estimate(
        means[k:],
        error,
        evidence.names,
        evidence.rows,
        is_scalar=evidence.is_scalar,
        n_groups=evidence.groups,
        findings=(*vanished, *shakiness),
        spread=spread,
        sample=RowTable(sample.positions, sample.table[:, :k], sample.table[:, k:], sample.weights),
        trace=RowTable(positions, block_means[:, :k], block_means[:, k:], summary.shares),
    )


def _fit(problem: Problem, evidence: Evidence, declared: DeclaredMeans, options: Options) -> Fit:
    if options.coefficients is not None:
        scale, k = problem.summary.geometry.basis.scale, problem.controls
        given = declare_coefficients(options.coefficients, declared.names, evidence.names)
        return fit_fixed(problem, given / scale[:k, None] * scale[k:])
    if options.fit == "auto" and evidence.groups is not None:
        return fit_groups(problem)
    if options.fit != "long-run":
        return _FITS[options.fit](problem)
    if evidence.batches is None and evidence.groups is None:
        return fit_auto(problem)  # independent rows have no long run
    return fit_long_run(problem, evidence.batches)


def _fitted_on(fit: Fit, options: Options) -> str:
    if isinstance(options.coefficients, Estimate):
        return f"from a pilot of {options.coefficients.n:,} rows"
    descriptions = {"none": "", "fixed": "given", "unbiased": "each block from the other blocks"}
    return descriptions.get(fit.name, "from these rows")


def _error(
    problem: Problem, fit: Fit, products: Array, evidence: Evidence, options: Options
) -> Uncertainty:
    summary = problem.summary
    unit = 1 / summary.geometry.basis.scale[problem.controls :]
    if options.error == "jackknife":
        blocks = fit.batches or summary
        return blocks.error_of(fit.deviations * unit, blocks.rows - 1 - fit.parameters.max())
    spare = np.maximum(summary.effective_rows - 1 - fit.parameters, 1)
    residuals = problem.residual_deviations(fit.coefficients) * np.sqrt(summary.factors)[:, None]
    if evidence.groups is not None:  # the textbook's cluster-robust error
        return from_factor(residuals * unit, len(residuals) - 1)
    if products.ndim == 2:
        factor = covariance_factor(products)
    else:  # with many targets, only the blocks know how they covary
        factor = (
            residuals / np.maximum(column_norms(residuals), TINY) * np.sqrt(np.maximum(products, 0))
        )
    return from_factor(factor / np.sqrt(summary.geometry.weight * spare) * unit, float(spare.min()))


def _shakiness(
    error: Uncertainty, evidence: Evidence, is_checked: Array, spread: Spread | None
) -> list[Finding]:
    findings = check_replicates(error, evidence.names, is_checked)
    if spread is None and is_checked.any() and all(f.code != "correlated-rows" for f in findings):
        findings += check_effective_rows(evidence.summary, evidence.names)
    return findings


def _guarded(
    error: Uncertainty, problem: Problem, evidence: Evidence, is_exact: Array
) -> tuple[Uncertainty, list[Finding]]:
    if not is_exact.any():
        return error, []
    geometry, k = problem.summary.geometry, problem.controls
    return guard_vanishing_error(
        error,
        evidence.names,
        is_exact=is_exact,
        is_constant=is_exact & ~geometry.varies[k:],
        spread=np.sqrt(geometry.squares[k:] / geometry.weight) / geometry.basis.scale[k:],
        units=min(problem.summary.effective_rows, evidence.groups or np.inf),
        means=geometry.raw_means[k:],
    )
