"""Read the known totals, and refuse those that cannot belong to this sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.survey.frame import Frame
from cvmc.survey.levels import Levels

# Newton's method factors a matrix of totals by totals at every step.
MOST_TOTALS = 3_000
# Margins may differ by the rounding of counts that were worked out from shares, and by no more.
_AGREEMENT = 1e-8
# No sample misjudges the total of a column that keeps one sign by this factor.
_IMPLAUSIBLE = 30


@dataclass(frozen=True)
class Margin:
    """The population's count of each level of a column."""

    name: str
    levels: Levels
    counts: Array


@dataclass(frozen=True)
class Totals:
    """What is known of the population. `size` is its number of members, given or implied."""

    numeric: dict[str, float]
    margins: tuple[Margin, ...]
    size: float | None


def read_totals(frame: Frame, weights: Array, totals: Any, size: float | None) -> Totals:
    if totals is None or hasattr(totals, "keys"):
        totals = dict({} if totals is None else totals)
    if not isinstance(totals, Mapping) or (not totals and size is None):
        raise InputError(
            f"totals is {totals!r}. Map each column's name to its population total, or to the "
            "count of each of its categories: {'income': 6.3e4, 'age': {'young': 850, 'old': 620}}."
        )
    counted = {name: dict(known) for name, known in totals.items() if hasattr(known, "keys")}
    width = len(totals) - len(counted) + sum(map(len, counted.values()))
    if width > MOST_TOTALS:
        raise InputError(
            f"{width:,} totals and counts are past the limit of {MOST_TOTALS:,}. Merge small "
            "categories, or calibrate each region as a design of its own."
        )
    numeric = {
        name: _number(known, f"The total of {name!r}")
        for name, known in totals.items()
        if name not in counted
    }
    source = "size"
    if size is not None:
        size = _number(size, source, least=0)
    margins = [_margin(frame, weights, name, counts, size) for name, counts in counted.items()]
    for margin in margins:
        total = margin.counts.sum()
        if size is None:
            size, source = float(total), f"the sum of the counts of {margin.name!r}"
        if abs(total - size) > _AGREEMENT * size:
            raise InputError(
                f"The margins disagree: the counts of {margin.name!r} add up to {total:,.12g}, but "
                f"{source} is {size:,.12g}. Each must count the same population once; if they "
                "come from different sources, scale them to one size."
            )
    if size is not None and size < min(np.count_nonzero(weights), weights.sum()) / 2:
        raise InputError(
            f"The population would have {size:.6g} members ({source}), but the sample alone has "
            f"{frame.n:,}. If these are shares or percentages, multiply them up to counts."
        )
    return Totals(numeric, tuple(margins), size)


def require_plausible(
    name: str, total: float, size: float | None, column: Array, mean: float, weights_sum: float
) -> tuple[float, float]:
    """Refuse a total that is really a mean, or in other units; return the column's range."""
    low, high = column.min(), column.max()
    extent = float(max(-low, high))
    implied = total / (size or weights_sum)
    estimate = f"the sample puts it near {mean * (size or weights_sum):.6g}"
    miss = abs(implied - mean)
    if abs(total - mean) < 0.9 * miss and miss > 2 * column.std() / len(column) ** 0.5:
        raise InputError(
            f"The total of {name!r} is given as {total:.10g}, but {estimate}. That looks like a "
            f"mean (the sample's is {mean:.6g}): multiply it by the population's size."
        )
    # Without a size the weights' own scale is in question, so a large total proves nothing.
    is_far = (low >= 0 or high <= 0) and (
        abs(implied) * _IMPLAUSIBLE < abs(mean) or implied * math.copysign(1, mean) < 0
    )
    slack = _AGREEMENT * extent
    if is_far or (size is not None and not low - slack <= implied <= high + slack):
        raise InputError(
            f"The total of {name!r} is given as {total:.10g}, but {estimate}. It implies a mean of "
            f"{implied:.6g}, where the sample runs from {low:.6g} to {high:.6g}. Check its units, "
            "and that it is a total over the same population."
        )
    return float(low), float(high)


def _margin(
    frame: Frame, weights: Array, name: str, given: dict[Any, Any], size: float | None
) -> Margin:
    levels = frame.levels(name, "totals", declared=given)
    labels = levels.labels
    # JSON and the command line spell every label as text.
    place = {
        spelling: j
        for j, label in enumerate(labels)
        for spelling in (str(label), f"{label:.17g}" if isinstance(label, float) else str(label))
    } | dict(zip(labels, range(len(labels))))
    is_sampled = levels.rows.sums(weights) > 0
    counts, absent = np.where(is_sampled, np.nan, 0.0), []
    for label, count in given.items():
        count = _number(count, f"The count of {label!r} in {name!r}", least=0)
        level = place.get(label, place.get(str(label)))
        if level is not None and is_sampled[level]:
            counts[level] = count
        elif count:
            absent.append(label)
    if absent:
        raise InputError(
            f"The category {listing(absent)} of {name!r} has a count but is missing from the "
            f"sample, which holds {listing(labels, is_sampled.nonzero()[0], most=8)}. Correct the "
            "spelling, or merge it with a similar category in both the frame and the totals."
        )
    if size is not None and np.isnan(counts).sum() == 1:
        counts[np.isnan(counts)] = size - np.nansum(counts)
    is_uncounted = is_sampled & ~(counts > 0)
    if is_uncounted.any():
        raise InputError(
            f"The sample holds the category {listing(labels, is_uncounted.nonzero()[0])} of "
            f"{name!r}, but the totals leave it no members. Give every category a positive "
            "count; with `size`, one may be left out and takes the rest."
        )
    return Margin(name, levels, counts)


def _number(given: Any, what: str, least: float = -math.inf) -> float:
    if not (isinstance(given, Real) and math.isfinite(given) and float(given) >= least):
        kind = "finite" if least < 0 else "positive"
        raise InputError(f"{what} is {given!r}. Give a {kind} number.")
    return float(given)
