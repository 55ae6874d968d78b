"""Findings about an error bar, for any estimator that has one."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.findings import Finding, listing
from cvmc.core.uncertainty import Uncertainty

# The chance that independent rows are called too correlated, over all the targets together.
_FALSE_ALARM = 1e-3


def check_replicates(
    error: Uncertainty, names: Sequence[str], is_checked: Array | bool = True
) -> list[Finding]:
    """Whether the jackknife rests on a few rows, or on blocks that are too short."""
    if error.replicates is None:
        return []
    blocks, targets = error.replicates.deviations.shape
    findings = []
    is_thin = is_checked & (error.tail_degrees < least_tail_degrees(blocks, targets))
    if is_thin.any():
        findings.append(
            Finding(
                "few-rows",
                f"The error of {listing(names, is_thin.nonzero()[0])} comes mostly from a few rows "
                f"(about {error.tail_degrees[is_thin].min():.0f} degrees of freedom from {blocks} "
                "blocks), as with heavy tails or rare events. The interval is widened for that, "
                "but may still be too narrow. Draw several times as many rows.",
                doubt=True,
            )
        )
    most = max(-NormalDist().inv_cdf(_FALSE_ALARM / targets) / blocks**0.5, 0.25)
    is_correlated = is_checked & (error.lag_correlation > most)
    if is_correlated.any():
        findings.append(
            Finding(
                "correlated-rows",
                f"The rows of {listing(names, is_correlated.nonzero()[0])} are too correlated for "
                f"their number: neighbouring blocks have correlation "
                f"{error.lag_correlation[is_correlated].max():.2f}. The interval is widened for "
                "that, but is rough. Run at least ten times as long. If the rows are independent "
                "and were only sorted, set row_order='arbitrary'.",
                doubt=True,
            )
        )
    return findings


def least_tail_degrees(blocks: int, targets: int) -> float:
    """B/4 for one target, and less for many, so that false alarms stay as rare."""
    # A Gaussian block takes a share s of the squares with chance about B·(1 − s)^(B/2 − 1).
    share = min((7.5 / blocks) ** 0.5, 1.0)
    share_among_many = 1 - (1 - share) * targets ** (-2 / max(blocks - 2, 1))
    return float(2 / (8 / blocks + share_among_many**2 - share**2))


def guard_vanishing_error(
    error: Uncertainty,
    names: Sequence[str],
    *,
    is_exact: Array,
    is_constant: Array,
    spread: Array,
    units: float,
    means: Array | None = None,
) -> tuple[Uncertainty, list[Finding]]:
    """Replace an error of zero, which proves little, and say so.

    `is_exact` marks targets whose residuals vanish, and `is_constant` those among them that do not
    vary at all. `spread` is each target's standard deviation over `units` independent units.
    With the plain `means`, targets of zeros and ones are recognised.
    """
    if not is_exact.any():
        return error, []
    findings = []
    if is_constant.any():
        findings.append(
            Finding(
                "constant-values",
                f"{listing(names, is_constant.nonzero()[0])} is the same on every row, so its "
                "standard error is withheld. If it can differ, as a rare payoff does, that may "
                f"still happen on up to {min(3 / units, 1):.2g} of draws: draw more, or use "
                "importance sampling.",
                doubt=True,
            )
        )
    is_fitted = is_exact & ~is_constant
    if is_fitted.any():
        findings.append(
            Finding(
                "exact-fit",
                f"The controls fit {listing(names, is_fitted.nonzero()[0])} exactly on these rows. "
                "If that is an identity, the value is exact. Otherwise a rare row may differ, so "
                "the interval allows for three such rows; draw more to narrow it.",
                doubt=True,
            )
        )
    if means is not None:
        # A row on which an indicator differs does so by 1, which is at least twice its spread.
        share = np.clip(means, 0, 1)
        spread = np.where(np.isclose(spread, np.sqrt(share * (1 - share)), 1e-9, 0), 1.0, spread)
    guarded = replace(
        error,
        standard_error=np.where(is_constant, np.nan, error.standard_error),
        unseen=np.where(is_fitted, spread / units, error.unseen),
    )
    return guarded, findings
