"""Means and standard deviations, from one estimate of the quantities and their squares."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cvmc.core.arrays import Array, power_of_two_below
from cvmc.core.checks.interval import SHARED_CODES
from cvmc.core.draft import Draft
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, listing
from cvmc.core.result import finish
from cvmc.mcmc.adapters import Posterior
from cvmc.mcmc.estimation import Method, estimate_quietly
from cvmc.mcmc.summary_quantities import coordinates, evidence
from cvmc.mcmc.summary_table import Summary


def summarise(
    posterior: Posterior, names: Sequence[str], values: Array, support: Any, method: Method
) -> Summary:
    """The table for `values`, of shape (chain, draw, quantity). Nothing is warned of here."""
    axes, draws, scores, support = coordinates(posterior, support)
    precision = float(np.finfo(np.result_type(scores, np.float32)).eps)
    with np.errstate(invalid="ignore", over="ignore"):
        centre, reach = values.mean(axis=(0, 1)), np.ptp(values, axis=(0, 1))
    is_finite = np.isfinite(centre) & np.isfinite(reach)
    is_constant = is_finite & (reach <= 4 * precision * np.abs(centre))
    kept = np.flatnonzero(is_finite & ~is_constant)
    if not kept.size:
        raise InputError(
            f"Each of {listing(names)} is constant or not finite, so there is nothing to estimate. "
            "Choose other quantities or, if these are parameters, find why the chains are stuck."
        )
    count, labels, unit = (
        len(kept),
        [names[j] for j in kept.tolist()],
        power_of_two_below(reach[kept]),
    )
    targets = np.empty((*values.shape[:2], 2 * count))
    targets[..., :count] = values[..., kept]
    np.square((targets[..., :count] - centre[kept]) / unit, out=targets[..., count:])
    joint = estimate_quietly(
        targets,
        draws,
        scores,
        evidence(posterior),
        support=support,
        method=method,
        names=[*labels, *(f"sd of {label}" for label in labels)],
        coordinate_names=axes,
    )
    plain_sd, plain_mcse_sd = _deviations(joint.plain or joint, centre[kept], unit)
    sd, mcse_sd = _deviations(joint, centre[kept], unit)
    is_negative = np.isnan(sd)
    # A model in single precision rounds its own constants, which no number of draws averages out.
    floor = precision / 2 * (np.abs(centre[kept]) + plain_sd)
    means, plain = joint.select(range(count)), joint.plain or joint
    gains = np.fmin(means.gains, (plain.standard_error[:count] / floor) ** 2)
    means = replace(means, error=means.error.plus_unshared(floor), known_gains=gains)
    findings = (
        *_divergences(posterior.diverging),
        *posterior.findings,
        *_set_aside(names, ~is_finite, is_constant, kept[is_negative]),
        *finish(joint).findings,
    )

    def spread_out(numbers: Array, constant: Array | float = np.nan) -> Array:
        column = np.where(is_constant, constant, np.nan)
        column[kept] = numbers
        return column

    level = values[0, 0]
    return Summary(
        tuple(names),
        mean=spread_out(means.values, level),
        sd=spread_out(np.where(is_negative, plain_sd, sd), 0.0),
        mcse_mean=spread_out(means.standard_error),
        mcse_sd=spread_out(np.where(is_negative, plain_mcse_sd, np.hypot(mcse_sd, floor))),
        gain=spread_out(means.gains),
        gain_sd=spread_out(np.where(is_negative, 1.0, joint.gains[count:])),
        plain_mean=spread_out(plain.values[:count], level),
        plain_sd=spread_out(plain_sd, 0.0),
        plain_mcse=spread_out(plain.standard_error[:count]),
        plain_mcse_sd=spread_out(plain_mcse_sd),
        estimate=finish(
            replace(means, findings=findings, context=means.context._replace(skipped=SHARED_CODES))
        ),
        estimated=kept,
        sampler=posterior.sampler,
        chains=len(values),
        divergences=None if posterior.diverging is None else int(posterior.diverging.sum()),
        findings=findings,
    )


def _deviations(joint: Draft, centre: Array, unit: Array) -> tuple[Array, Array]:
    """Standard deviations and their errors, by Var x = E(x − c)² − (E x − c)². NaN if not positive.

    The centre c is the plain mean, so the second term and its share of the error are small.
    """
    means, squares = joint.values.reshape(2, -1)
    mean_errors, square_errors = joint.standard_error.reshape(2, -1)
    offset = (means - centre) / unit
    variance = squares - offset**2
    root = np.sqrt(np.where(variance > 0, variance, np.nan))
    error = np.hypot(square_errors, 2 * offset * mean_errors / unit) / (2 * root)
    return root * unit, error * unit


def _divergences(diverging: Array | None) -> list[Finding]:
    if diverging is None or not diverging.any():
        return []
    message = (
        f"{diverging.sum():,} of {diverging.size:,} transitions diverged, so the chains may miss "
        "part of the posterior. Controls do not repair that, and the errors leave that bias out. "
        "Raise the target acceptance rate, or reparameterise the model."
    )
    return [Finding("divergences", message, doubt=True)]


def _set_aside(
    names: Sequence[str], is_not_finite: Array, is_constant: Array, negative: Array
) -> list[Finding]:
    """Findings for the quantities that controls were not used on."""
    findings = []
    if is_not_finite.any():
        message = (
            f"{listing(names, is_not_finite.nonzero()[0])} is NaN or infinite in some draws, so it "
            "has no mean. Correct its definition, or leave it out with var_names."
        )
        findings.append(Finding("non-finite-quantities", message, doubt=True))
    if is_constant.any():
        message = (
            f"{listing(names, is_constant.nonzero()[0])} is the same in every draw, so it has no "
            "Monte Carlo error to show. If it marks a rare event, the chains have yet to meet one."
        )
        findings.append(Finding("constant-quantities", message))
    if negative.size:
        message = (
            f"With controls, the variance of {listing(names, negative)} is not positive, as "
            "happens with heavy tails or few draws, so its plain sd is shown. Run longer."
        )
        findings.append(Finding("plain-sd", message))
    return findings
