"""`cvmc estimate`: stream tables through the accumulator."""

import sys
from functools import partial
from itertools import chain
from typing import Annotated

from cyclopts import Parameter

from cvmc.cli.declarations import Declarations, Repeated
from cvmc.cli.feeding import feed, feed_on_cluster, reading_progress, require_distinct
from cvmc.cli.output import DEFAULT_OUTPUT, Output
from cvmc.cli.roles import Roles
from cvmc.core.accumulator import Accumulator
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import ErrorName, FitName, RowOrder
from cvmc.tables import read_chunks
from cvmc.tables.table import DecimalMark

_NO_CONTROLS = Declarations()
_reading = Parameter(group="Reading")


def run(
    *files: str,
    target: Repeated,
    controls: Declarations = _NO_CONTROLS,
    weights: str | None = None,
    groups: str | None = None,
    fit: FitName = "auto",
    row_order: RowOrder = "serial",
    error: ErrorName = "jackknife",
    sheet: Annotated[str | None, _reading] = None,
    decimal: Annotated[DecimalMark | None, _reading] = None,
    scheduler: Annotated[str | None, _reading] = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Estimate means from a table of draws and controls of known mean.

    Parameters
    ----------
    files
        CSV, TSV, Stan CSV, Parquet or Excel files, one row a draw. With none, or -, standard
        input is read.
    target
        The column whose mean is wanted. Repeat it, or use a wildcard.
    weights
        A column of importance weights.
    groups
        A column that labels the independent units, such as pairs or replicates.
    fit
        How to choose the coefficients.
    row_order
        "arbitrary" declares the rows independent, so they may have been sorted.
    error
        "textbook" is for comparison with other tools; its intervals are often too narrow.
    sheet
        The sheet to read, if several have the columns.
    decimal
        The decimal mark, if the numbers do not show it.
    scheduler
        The address of a Dask scheduler, whose workers then read one file each.
    """
    files = files or ("-",)
    if "-" in files and (scheduler or not sys.stdin or sys.stdin.isatty()):
        raise InputError("Name the files to read. Without --scheduler, you can also pipe one in.")
    require_distinct([*files, *controls.pilot])
    require_distinct(controls.means_from)
    weight_column = [] if weights is None else [weights]
    read = partial(
        read_chunks,
        numbers=[*target, *controls.names, *weight_column],
        labels=[] if groups is None else [groups],
        non_negative=weight_column,
        sheet=sheet,
        decimal=decimal,
    )
    with reading_progress([*files, *controls.means_from, *controls.pilot]) as progress:
        watched = partial(read, progress=progress)
        tables = watched(files)
        first = next(tables)
        roles = Roles.of(first, target, controls.names, weights, groups)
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
    if scheduler is not None:
        total = feed_on_cluster(empty, files, partial(read, like=first.emptied()), roles, scheduler)
    output.show(total.estimate())
