"""`cvmc estimate`: stream tables through the accumulator."""

import sys
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Annotated

from cyclopts import Parameter

from cvmc.cli.declarations import Declarations
from cvmc.cli.feeding import (
    CountingReader,
    feed,
    feed_on_cluster,
    reading_progress,
    require_distinct,
)
from cvmc.cli.output import DEFAULT_OUTPUT, Output, require_not_input
from cvmc.cli.reading import DEFAULT_READING, Reading, Repeated, empty_row_findings
from cvmc.cli.roles import Roles
from cvmc.core.accumulator import Accumulator
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding
from cvmc.core.inputs.options import ErrorName, FitName, RowOrder
from cvmc.core.result import finish
from cvmc.tables import read_chunks
from cvmc.tables.reading import expand_wildcards
from cvmc.tables.stan import are_diagnostic

_NO_CONTROLS = Declarations()
_UNCONSTRAINED = Finding(
    "unconstrained",
    "These are Stan's diagnostic files, which hold each parameter on its unconstrained scale: for "
    "a positive parameter, this is the mean of its logarithm. For the parameters as the model "
    "states them, run `cvmc mcmc` on the sample files.",
)


def run(
    *files: str,
    target: Repeated,
    controls: Declarations = _NO_CONTROLS,
    weights: str | None = None,
    log_weights: str | None = None,
    groups: str | None = None,
    fit: FitName = "auto",
    row_order: RowOrder = "serial",
    error: ErrorName = "jackknife",
    reading: Reading = DEFAULT_READING,
    scheduler: Annotated[str | None, Parameter(group="Reading")] = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Estimate means from a table of draws and controls of known mean.

    Parameters
    ----------
    files
        Text, Parquet, Feather, JSON Lines, NumPy or Excel files, one row a draw. With none, or -,
        standard input is read.
    target
        The column whose mean is wanted. Repeat it, or use a wildcard.
    weights
        A column of importance weights.
    log_weights
        A column of the logarithms of importance weights, in place of --weights.
    groups
        A column that labels the independent units, such as pairs or replicates.
    fit
        How to choose the coefficients.
    row_order
        "arbitrary" declares the rows independent, so they may have been sorted.
    error
        "textbook" is for comparison with other tools; its intervals are often too narrow.
    scheduler
        The address of a Dask scheduler, whose workers then read one file each.
    """
    files = tuple(expand_wildcards(files)) or ("-",)
    pilots, extras = (tuple(expand_wildcards(x)) for x in (controls.pilot, controls.means_from))
    controls = replace(controls, pilot=pilots, means_from=extras)
    require_not_input(output.report, [*files, *pilots, *extras])
    if weights is not None and log_weights is not None:
        raise InputError("--weights and --log-weights both weight the rows. Give one.")
    are_logs, weights = log_weights is not None, weights if log_weights is None else log_weights
    if "-" in files and (scheduler or not sys.stdin or sys.stdin.isatty()):
        raise InputError("Name the files to read. Without --scheduler, you can also pipe one in.")
    require_distinct([*files, *controls.pilot])
    require_distinct(controls.means_from)
    weight_column = [] if weights is None else [weights]
    options = reading.options
    options["log_weights" if are_logs else "non_negative"] = weight_column
    read = partial(
        read_chunks,
        numbers=[*target, *controls.names, *weight_column],
        labels=[] if groups is None else [groups],
        **options,
    )
    with reading_progress([*files, *controls.means_from, *controls.pilot]) as progress:
        watched = CountingReader(partial(read, progress=progress))
        tables = watched(files) if scheduler is None else read(files)
        first = next(tables)
        roles = Roles.of(first, target, controls.names, weights, groups)
        parameters = [name for name in first.header if name and not name.endswith("__")]
        is_unconstrained = (
            "lp__" in first.header
            and are_diagnostic(parameters)
            and not set(roles.targets).isdisjoint(parameters)
        )
        # Programs look a result up by its name, so JSON has only the finding.
        is_marked = is_unconstrained and not output.json and set(roles.targets) <= set(parameters)
        roles = replace(roles, are_logs=are_logs, suffix=" (unconstrained)" * is_marked)
        accumulator = partial(
            Accumulator,
            controls.means(roles, watched, row_order),
            row_order=row_order,
            error=error,
            check_means=controls.check_means,
        )
        if controls.pilot:
            pilot = feed(accumulator(fit=fit), watched(controls.pilot, like=first), roles)
            empty = accumulator(coefficients=pilot.estimate())
        else:
            empty = accumulator(fit=fit, coefficients=controls.fixed_coefficients(roles))
        if scheduler is None:
            total = feed(empty, chain([first], tables), roles)
    skipped = 0
    if scheduler is not None:
        alike = partial(read, like=first.emptied())
        total, skipped = feed_on_cluster(empty, files, alike, roles, scheduler)
    result = total.estimate()
    notes = (_UNCONSTRAINED,) * is_unconstrained + empty_row_findings(watched.empty_rows + skipped)
    output.show(finish(result.draft.noting(*notes)))
