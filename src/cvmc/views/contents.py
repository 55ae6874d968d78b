"""The page for each kind of result."""

from functools import singledispatch
from typing import Any

from cvmc.core.errors import InputError
from cvmc.core.result import Estimate
from cvmc.core.text import estimate_cells
from cvmc.mcmc import Summary
from cvmc.views import estimate_sections as parts
from cvmc.views.page import Page, Section


@singledispatch
def page_of(result: Any, level: float) -> Page:
    """What a report says of `result`, with intervals at this level."""
    raise InputError(
        f"result is a {type(result).__name__}. Give one of cvmc's results, such as an Estimate; "
        "an Accumulator makes one with .estimate()."
    )


@page_of.register
def _estimate(result: Estimate, level: float) -> Page:
    count = len(result.names)
    answer = Section(
        "Result",
        table=estimate_cells(result, level, None),
        pictures=list(parts.overview(result, level)),
    )
    return Page(
        f"Estimate of {result.names[0]}" if count == 1 else f"Estimates of {count:,} targets",
        answer,
        result.findings,
        [*parts.method(result), *parts.target_plots(result, level)],
        result.details,
        parts.highlights(result, level),
    )


@page_of.register
def _summary(result: Summary, level: float) -> Page:
    note = (
        "mcse is the Monte Carlo standard error. The interval is for the posterior mean itself: it "
        "is not a credible interval."
    )
    answer = Section(
        "Result",
        [result.describe_run(), note],
        result.cells(level),
        pictures=list(parts.overview(result, level)),
    )
    run = {"sampler": result.sampler, "chains": result.chains, "divergences": result.divergences}
    sections = [*parts.method(result.estimate, run), *parts.target_plots(result.estimate, level)]
    return Page("Posterior summary", answer, result.findings, sections, result.estimate.details)
