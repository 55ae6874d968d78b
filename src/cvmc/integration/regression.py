"""The controls' adjustment of the replicates' means: settled coefficients, or a regression."""

from dataclasses import replace

import numpy as np

from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import EPS, Array, column_norms
from cvmc.core.draft import Adjustment, Context, Draft
from cvmc.core.errors import ControlMeanError
from cvmc.core.findings import Finding
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import Rows
from cvmc.core.records import ControlTable
from cvmc.core.uncertainty import error_of_mean
from cvmc.integration.replicate_errors import ROUNDING, PartMeans
from cvmc.integration.tally import Design

# A declared mean is wrong if it is this many standard errors from the points' own.
_REFUSED = 8
# The regression takes replicates for draws, so its findings about their spread do not apply.
_KEPT_FINDINGS = ("doubtful-mean", "wrong-sign", "redundant-control", "many-controls")


def adjusted(design: Design, means: PartMeans, n: int, options: Options) -> Draft:
    """The outputs less their origins, with the jackknife's own error and no guard on it."""
    if design.is_frozen:
        return _frozen(design, means)
    return _regressed(design, means, n, options)


def _frozen(design: Design, means: PartMeans) -> Draft:
    built, (parts, count, k) = design.controls, means.controls.shape
    residuals = means.residuals(built.coefficients).sum(axis=0) / parts
    mean = residuals.sum(axis=0) / count
    error = error_of_mean(residuals, mean)
    if built.coefficients is None:
        return Draft(mean, error, design.integrand.names, count)
    zeros, untested = np.zeros(k), np.full(k, np.nan)
    is_used = np.asarray(built.coefficients.any(axis=1))
    reasons, seen = [built.reason] * k, means.controls.mean(axis=(0, 1))
    controls = ControlTable(built.names, zeros, zeros, reasons, seen, untested, untested, is_used)
    adjustment = Adjustment(controls, built.coefficients, "fixed", built.fitted_on)
    return Draft(mean, error, design.integrand.names, count, adjustment=adjustment)


def _regressed(design: Design, means: PartMeans, n: int, options: Options) -> Draft:
    """Regress between replicates, which finds the coefficients that suit the point set."""
    integrand, declared, built = design.integrand, design.integrand.declared, design.controls
    names, given, spread = declared.names, integrand.means, means.control_spread
    if built.names:
        names, given = tuple(built.names), built.means
        spread = np.ptp(built.columns(integrand.first), axis=1)
    known, gaps = design.control_means, means.controls.mean(axis=0)
    # The points may integrate a control exactly, and what is left of it is then rounding.
    rounding, gap = ROUNDING * spread + 4 * EPS * np.abs(known), gaps.mean(axis=0)
    is_flat = np.ptp(gaps, axis=0) <= rounding
    rows = Rows(
        Columns("values", means.values.mean(axis=0), integrand.names),
        Columns("controls", known + np.where(is_flat, gap * (np.abs(gap) > rounding), gaps), names),
    )
    is_checked = options.check_means and not built.names
    options = replace(options, row_order="arbitrary", check_means=is_checked)
    noise = 0.0 if declared.noise is None else column_norms(declared.noise)
    distance = np.abs(gap) / (
        rounding + EPS**20 + np.hypot(noise, gaps.std(axis=0) / len(gaps) ** 0.5)
    )
    # The regression cannot test a column that does not vary, unless the points themselves did.
    if not (is_checked and (is_flat & (spread > 0) & (distance > _REFUSED)).any()):
        try:
            result = estimate_rows(rows, given, options, context=Context("replicate"))
            kept = tuple(each for each in result.findings if each.code in _KEPT_FINDINGS)
            return replace(result, findings=kept)
        except ControlMeanError:
            pass
    j = int(np.argmax(distance * (spread > 0)))
    finding = _disagreement(names[j], known[j], gap[j], spread[j], n)
    unused = Options(coefficients=0.0, row_order="arbitrary", check_means=False)
    return replace(
        estimate_rows(rows, given, unused, context=Context("replicate")), findings=(finding,)
    )


def _disagreement(name: str, mean: float, gap: Array, spread: float, n: int) -> Finding:
    """Refuse a mean that plain draws would refute. One that only these points can is set aside."""
    text = (
        f"The mean of {name!r} is declared as {mean:.12g}, but {n:,} points give {mean + gap:.12g}."
    )
    if abs(gap) > _REFUSED * spread / n**0.5:
        raise ControlMeanError(f"{text} A wrong mean would shift the answer: check its formula.")
    advice = "So the controls were not used. Check that mean, and give it to more digits."
    return Finding("doubtful-mean", f"{text} {advice}", doubt=True)
