"""Findings about the order of the rows."""

from collections.abc import Sequence

import numpy as np

from cvmc.core.findings import Finding, listing
from cvmc.core.moments.summary import Summary

# Independent blocks fall in order this many times running with a chance of 1 in 10 million.
_SORTED_STEPS = 10
# Independent rows almost never give blocks that vary this many times as much as they should.
_DEPENDENT = 3.0
_LEAST_EFFECTIVE_ROWS = 100


def check_order(summary: Summary, names: Sequence[str]) -> list[Finding]:
    """Rows that were sorted by one of the columns, which `names` lists with the controls first."""
    if not summary.mean_error.lag_correlation.max() > 0.1:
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


def check_effective_rows(summary: Summary, names: Sequence[str]) -> list[Finding]:
    """Correlated rows that amount to too few independent ones, for the targets `names`."""
    targets = slice(-len(names), None)
    by_rows = summary.row_variance[targets]
    by_blocks = (summary.mean_error.standard_error * summary.geometry.basis.scale)[targets] ** 2
    least = max(_DEPENDENT, summary.effective_rows / _LEAST_EFFECTIVE_ROWS)
    is_short = summary.geometry.varies[targets] & (by_blocks > least * by_rows)
    if not (summary.serial and is_short.any()):
        return []
    worth = summary.effective_rows * (by_rows[is_short] / by_blocks[is_short]).min()
    message = (
        f"The rows of {listing(names, is_short.nonzero()[0])} are so correlated that they are "
        f"worth about {worth:.0f} independent ones. The interval allows for that, but so short a "
        "run may not have seen the tails. Run at least ten times as long."
    )
    return [Finding("correlated-rows", message, doubt=True)]
