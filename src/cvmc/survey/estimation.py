"""From a statistic and a weighted design to an `Estimate`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.draft import Adjustment, Context, Draft
from cvmc.core.findings import Finding, listing
from cvmc.core.floors import Scatter
from cvmc.core.uncertainty import Uncertainty
from cvmc.survey.calibration import Calibration
from cvmc.survey.intervals import concentration, design_error
from cvmc.survey.linearised import Residuals
from cvmc.survey.stages import Stage
from cvmc.survey.statistics import Statistic

# An error with fewer degrees of freedom than this, and far fewer than the design's, is in doubt.
_FEW_DEGREES = 4
# The effective size that stands for a domain with no sampling error.
_ENUMERATED = 1 / EPS
_SURVEYS = Context(skipped=("few-rows", "no-gain"))


def estimate_statistic(
    statistic: Statistic,
    stages: Sequence[Stage],
    design_weights: Array,
    calibration: Calibration | None = None,
) -> Draft:
    """The estimate with its findings. Nothing is warned of here."""
    weights = design_weights if calibration is None else calibration.weights
    first, linearisation = stages[0], statistic.linearise(weights)
    values, scores = linearisation.values, linearisation.scores
    residuals = Residuals(scores)
    if calibration is not None:
        coefficients = calibration.regress(scores)
        residuals = Residuals.of(scores, calibration.auxiliaries.matrix, coefficients)
    concentrations = concentration(first, linearisation, weights)
    error = design_error(stages, linearisation, residuals, weights, calibration, concentrations)
    if calibration is not None:
        error = error.plus_unshared(EPS * np.abs(values))
    error, findings = _checked(error, statistic, first, concentrations)
    units = 1 / np.maximum(concentrations, 1 / _ENUMERATED)
    if linearisation.shares is None and first.scales.any():
        units = np.full(len(values), float(first.count))
    scatter = _scatter(statistic, values, error, units)
    if first.units is None:
        independent = np.ones(len(values), bool)
        interval = error.interval and error.interval._replace(is_independent=independent)
        error = error._replace(is_independent=independent, interval=interval)
    result = Draft(
        values,
        error,
        statistic.names,
        len(weights),
        is_scalar=statistic.is_scalar,
        n_groups=None if first.units is None else first.count,
        scatter=scatter,
        findings=tuple(findings),
        context=_SURVEYS,
        details={"statistic": statistic.kind, "strata": first.parents.count},
    )
    if calibration is None:
        return result
    auxiliaries = calibration.auxiliaries
    size = float(design_weights.sum())
    per_mean = linearisation.units * (auxiliaries.size or size)
    plain = estimate_statistic(statistic, stages, design_weights)
    return replace(
        result,
        plain=plain,
        scatter=_after_calibration(plain, error),
        adjustment=Adjustment(
            auxiliaries.controls(size, np.count_nonzero(calibration.whitener, axis=1) > 0),
            auxiliaries.on_controls(coefficients) * per_mean,
            f"{calibration.method} calibration",
        ),
        findings=(*calibration.findings, *findings),
        details={
            **result.details,
            "totals": dict(zip(auxiliaries.names, auxiliaries.totals.tolist())),
            "weight_ratios": calibration.ratio_range,
        },
    )


def _checked(
    error: Uncertainty, statistic: Statistic, stage: Stage, concentrations: Array
) -> tuple[Uncertainty, list[Finding]]:
    """Withhold the errors that the sample cannot measure, and name those that it barely can."""
    is_alone = np.abs(concentrations - 1) < EPS**0.5
    few = min(_FEW_DEGREES, float(error.factor_degrees) / 3)
    is_thin = ((error.interval or error).degrees_of_freedom < few) & ~is_alone
    unit = "row" if stage.units is None else "cluster"
    messages = {
        "one-cluster": (
            is_alone,
            f"rests on a single {unit}, so its standard error is withheld. Merge the domain with "
            "another.",
        ),
        "few-clusters": (
            is_thin & ~statistic.is_proportion,
            f"has an error that comes mostly from a few {unit}s, as with a small domain, outliers "
            "or very unequal weights. The interval is widened for that, but may still be too "
            "narrow. Merge small domains, and look at the largest weighted values.",
        ),
    }
    findings = [
        Finding(code, f"The estimate {listing(statistic.names, chosen.nonzero()[0])} {text}", True)
        for code, (chosen, text) in messages.items()
        if chosen.any()
    ]
    return error.floored(error.unseen, is_alone) if is_alone.any() else error, findings


def _scatter(statistic: Statistic, values: Array, error: Uncertainty, units: Array) -> Scatter:
    """How the independent units vary, from which the core sets its floors."""
    is_constant = statistic.is_constant(values, error.standard_error) & (units < _ENUMERATED)
    least = np.maximum(EPS * np.abs(values), TINY)
    deviation = np.fmax(error.standard_error * np.sqrt(units), least) * ~is_constant
    # The core would take any constant of 1 for a full count, but here the whole column is known.
    mean = np.where(statistic.is_proportion, values, np.nan)
    return Scatter(mean, deviation, deviation, 0 * deviation, units, statistic.is_proportion)


def _after_calibration(plain: Draft, error: Uncertainty) -> Scatter | None:
    """The plain scatter with the residuals' spread. An auxiliary's own total has no exceptions."""
    if (scatter := plain.scatter) is None:
        return None
    left = np.nan_to_num(error.standard_error / np.maximum(plain.error.standard_error, TINY**0.6), nan=1)
    is_identity = (left < EPS**0.5) & (scatter.deviation > 0)
    units = np.where(is_identity, _ENUMERATED, scatter.units)
    return replace(scatter, residual=scatter.deviation * left, units=units)
