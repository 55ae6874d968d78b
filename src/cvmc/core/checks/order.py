"""Findings about the order of the rows."""

from collections.abc import Sequence

import numpy as np

from cvmc.core.findings import Finding, listing
from cvmc.core.jackknife import CORRELATED
from cvmc.core.sums.summary import Summary
from cvmc.core.uncertainty import Uncertainty

# Independent blocks fall in order this many times running with a chance of 1 in 10 million.
_SORTED_STEPS = 10
_LEAST_CORRELATION = 0.1


def check_order(summary: Summary, error: Uncertainty, names: Sequence[str]) -> list[Finding]:
    """Rows that were sorted by one of the columns, which `names` lists with the controls first.

    `error` is that of the columns' plain means.
    """
    # A few sorted rows can pass for independent, and one extreme block can hide a correlation.
    least = np.where(error.is_independent, CORRELATED, _LEAST_CORRELATION)
    if not np.count_nonzero(error.lag_correlation > least):
        return []
    steps = summary.block_offsets[1:] - summary.block_offsets[:-1]
    rounding = 1e-9 * np.abs(steps).max(axis=0)
    rises, falls = (steps > rounding).sum(axis=0), (steps < -rounding).sum(axis=0)
    is_sorted = (rises + falls >= _SORTED_STEPS) & (rises * falls == 0)
    if not is_sorted.any():
        return []
    message = (
        f"The rows are sorted by {listing(names, is_sorted.nonzero()[0])}. That makes the interval "
        "too wide, and can hide a wrong mean. If the rows are independent draws, set "
        "row_order='arbitrary'."
    )
    return [Finding("sorted-rows", message, doubt=True)]
