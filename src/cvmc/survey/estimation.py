"""From a statistic and a weighted design to an `Estimate`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.core.draft import Adjustment, Context, Draft
from cvmc.core.findings import Finding, listing
from cvmc.core.uncertainty import Uncertainty
from cvmc.survey.calibration import Calibration
from cvmc.survey.intervals import concentration, design_error
from cvmc.survey.linearised import Residuals
from cvmc.survey.stages import Stage
from cvmc.survey.statistics import Statistic

# An error with fewer degrees of freedom than this, and far fewer than the design's, is in doubt.
_FEW_DEGREES = 4
_SURVEYS = Context(skipped=("constant-values", "exact-fit", "few-rows", "no-gain"))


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
    error, findings = _checked(error, statistic, stages, weights, concentrations)
    result = Draft(
        values,
        error,
        statistic.names,
        len(weights),
        is_scalar=statistic.is_scalar,
        n_groups=None if first.units is None else first.count,
        findings=tuple(findings),
        context=_SURVEYS,
        details={"statistic": statistic.kind, "strata": first.parents.count},
    )
    if calibration is None:
        return result
    auxiliaries = calibration.auxiliaries
    size = float(design_weights.sum())
    per_mean = linearisation.units * (auxiliaries.size or size)
    return replace(
        result,
        plain=estimate_statistic(statistic, stages, design_weights),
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
    error: Uncertainty,
    statistic: Statistic,
    stages: Sequence[Stage],
    weights: Array,
    concentrations: Array,
) -> tuple[Uncertainty, list[Finding]]:
    """Withhold or widen the errors that the sample cannot measure, and say so."""
    is_alone = np.abs(concentrations - 1) < EPS**0.5
    is_constant, unseen = _unvarying(statistic, stages, weights)
    is_constant &= ~is_alone
    interval = error.interval or error
    few = min(_FEW_DEGREES, float(error.factor_degrees) / 3)
    is_thin = (interval.degrees_of_freedom < few) & ~is_alone & ~is_constant
    unit = "row" if stages[0].units is None else "cluster"
    messages = {
        "one-cluster": (
            is_alone,
            f"rests on a single {unit}, so its standard error is withheld. Merge the domain with "
            "another.",
        ),
        "constant-values": (
            is_constant,
            "has the same value on every row, which does not show that the population has. Its "
            f"interval allows for three unseen {unit}s as far off as the sample's range, or is "
            "withheld if the whole sample is alike.",
        ),
        "few-clusters": (
            is_thin,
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
    if not (is_alone | is_constant).any():
        return error, findings
    is_withheld = is_alone | (is_constant & (unseen == 0))
    return error.floored(np.where(is_constant, unseen, 0.0), is_withheld), findings


def _unvarying(
    statistic: Statistic, stages: Sequence[Stage], weights: Array
) -> tuple[Array, Array]:
    """Which estimates have no scores at all, and what one unit unlike the others could add."""
    domains, is_mean = statistic.domains, statistic.kind in ("mean", "proportion")
    is_constant = np.array(
        [
            domains.sums(column != (domains.expand(column[domains.examples]) if is_mean else 0))
            == 0
            for column in statistic.variables.values()
        ]
    )
    if not is_constant.any():
        return is_constant.ravel(), np.zeros(is_constant.size)
    # A domain that was enumerated in full has no error, whatever its values.
    chance = sum(stage.scales[stage.parents.codes][stage.unit_of_rows().codes] for stage in stages)
    is_constant &= domains.sums(np.asarray(chance)) > 0
    totals = stages[0].totals(statistic.by_domain(np.ones(len(weights))), weights)
    unit_weight = (totals * totals).sum(axis=0) / np.maximum(np.abs(totals.sum(axis=0)), EPS)
    if statistic.denominator is not None:
        unit_weight /= np.abs(domains.sums(weights * statistic.denominator))
    ranges = [np.ptp(column) for column in statistic.variables.values()]
    return is_constant.ravel(), np.outer(ranges, unit_weight).ravel()
