"""`cvmc survey`: design-based estimates, with calibrated weights."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from unicodedata import normalize

import polars as pl
from cyclopts import Parameter

from cvmc.cli.output import DEFAULT_OUTPUT, Output, require_not_input, require_writable
from cvmc.cli.reading import DEFAULT_READING, Reading, empty_row_findings
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.core.result import finish
from cvmc.files import WEIGHTS, replacing
from cvmc.survey import CalibratedDesign, Design
from cvmc.survey.adjustments import Method
from cvmc.survey.levels import MISSING_LABELS
from cvmc.tables import Table, read_table
from cvmc.tables.reading import expand_wildcards

_DESIGN = Parameter(group="Design", negative=())
_CALIBRATION = Parameter(group="Calibration", negative=())
_ESTIMATE = Parameter(group="Estimate", negative=())
_EXPORT = Parameter(group="Export", negative=())


def run(
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    target: Annotated[list[str], _ESTIMATE],
    weights: Annotated[str, _DESIGN],
    statistic: Annotated[Literal["mean", "total", "proportions"], _ESTIMATE] = "mean",
    over: Annotated[str | None, _ESTIMATE] = None,
    by: Annotated[Sequence[str], _ESTIMATE] = (),
    strata: Annotated[Sequence[str], _DESIGN] = (),
    clusters: Annotated[Sequence[str], _DESIGN] = (),
    population_sizes: Annotated[Sequence[str], _DESIGN] = (),
    total: Annotated[Sequence[str], _CALIBRATION] = (),
    count: Annotated[Sequence[str], _CALIBRATION] = (),
    size: Annotated[float | None, _CALIBRATION] = None,
    method: Annotated[Method, _CALIBRATION] = "linear",
    weight_ratio_bounds: Annotated[tuple[float, float] | None, _CALIBRATION] = None,
    export_weights: Annotated[Path | None, _EXPORT] = None,
    keep: Annotated[Sequence[str], _EXPORT] = (),
    reading: Reading = DEFAULT_READING,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Estimate means, totals and ratios from a survey sample, calibrated to known totals.

    Parameters
    ----------
    file
        A CSV, Parquet, Excel or other table with one row a respondent; - is standard input.
    target
        A column to estimate. Repeat it, or use a wildcard, for several.
    weights
        The column of design weights, or one weight for every row.
    statistic
        What to estimate. Proportions are those of the categories in one target.
    over
        Estimate the ratio of each target's total to this column's.
    by
        Estimate within each level of this column. Repeat it to cross several.
    strata
        The column of strata.
    clusters
        The column of first-stage clusters. Repeat it for a second stage.
    population_sizes
        How many units a stage drew from, as a column or a number. Repeat it for a second stage.
    total
        COLUMN=TOTAL: a numeric column's population total.
    count
        COLUMN:CATEGORY=COUNT: the members that a category has in the population.
    size
        The members of the whole population. Counts imply it.
    method
        How the weights are adjusted.
    weight_ratio_bounds
        LOW HIGH: limits on each calibrated weight over its design weight.
    export_weights
        Write each row's design weight and calibrated weight to this CSV file.
    keep
        A column, such as an identifier, to write beside the exported weights.
    """
    totals = _known_totals(total, count)
    is_calibrated = bool(totals) or size is not None
    is_categorical = statistic == "proportions"
    if not is_calibrated and (method != "linear" or weight_ratio_bounds or export_weights):
        raise InputError("There is nothing to calibrate to. Give --total, --count or --size.")
    if over is not None and statistic != "mean":
        raise InputError(f"--over asks for a ratio, and --statistic for {statistic}. Give one.")
    if keep and export_weights is None:
        raise InputError("--keep adds a column to --export-weights, which was not given.")
    files = expand_wildcards([file])
    require_not_input(output.report, files)
    if export_weights is not None:
        require_not_input(export_weights, [*files, *filter(None, [output.report])])
        require_writable(export_weights, WEIGHTS)

    margins = [name for name, known in totals.items() if isinstance(known, dict)]
    numbers = [name for name in (weights, *population_sizes) if not _is_constant(name)]
    numbers += [name for name in totals if name not in margins]
    labels = [*strata, *clusters, *by, *margins, *keep]
    (labels if is_categorical else numbers).extend([*target, *([over] if over else [])])
    table = read_table(files, numbers, labels, **reading.options)

    def columns(asked: Sequence[str]) -> list[str] | None:
        return [name for pattern in asked for name in table.matches[pattern]] or None

    sizes: list[str | float] = []
    for size_or_name in population_sizes:
        sizes += (
            [float(size_or_name)] if _is_constant(size_or_name) else table.matches[size_or_name]
        )
    design = Design(
        _frame(table),
        weights=float(weights) if _is_constant(weights) else table.name(weights),
        strata=columns(strata),
        clusters=columns(clusters),
        population_sizes=sizes or None,
        not_missing=MISSING_LABELS,  # the reader has refused those that are not names
    )
    weighted: Design | CalibratedDesign = design
    if is_calibrated:
        known = {table.name(name): value for name, value in totals.items()}
        if len(known) < len(totals):
            raise InputError(
                f"Among {listing(list(totals), most=12)}, one column is spelled in two ways. Spell "
                "it alike in every --count, and give it no more than one --total."
            )
        weighted = design.calibrate(
            known, method=method, size=size, weight_ratio_bounds=weight_ratio_bounds
        )
    names = columns(target) or []
    if is_categorical and len(names) > 1:
        raise InputError(f"Proportions are of one column, but there are {len(names)} targets.")
    targets = names if len(names) > 1 else names[0]
    if over is None:
        result = getattr(weighted, statistic)(targets, by=columns(by))
    else:
        result = weighted.ratio(targets, table.name(over), by=columns(by))
    if export_weights is not None:
        kept = [table.labels[name] for name in dict.fromkeys(columns(keep) or [])]
        _export(export_weights, kept, design, weighted)
    output.show(finish(result.draft.noting(*empty_row_findings(table.empty_rows))))


def _known_totals(totals: Sequence[str], counts: Sequence[str]) -> dict[str, Any]:
    known: dict[str, Any] = {}
    for text in counts:
        key, count = _assignment(text, "--count", "COLUMN:CATEGORY=COUNT, as in age:young=850")
        name, colon, category = map(str.strip, normalize("NFC", key).partition(":"))
        if not colon or category in known.setdefault(name, {}):
            raise InputError(f"--count is {text!r}. Give COLUMN:CATEGORY=COUNT, once a category.")
        known[name][category] = count
    for text in totals:
        name, total = _assignment(text, "--total", "COLUMN=TOTAL, as in income=6.3e4")
        if name in known:
            raise InputError(f"{name!r} has more than one --total, or a --count too. Keep one.")
        known[name] = total
    return known


def _assignment(text: str, option: str, form: str) -> tuple[str, float]:
    key, _, number = text.rpartition("=")
    try:
        return key.strip(), float(number if key else "")
    except ValueError:
        raise InputError(
            f"{option} is {text!r}. Give {form}, with a decimal point and no thousands separator."
        ) from None


def _is_constant(text: str) -> bool:
    """Whether an option gives a number, and not a column's name."""
    return re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", text, re.IGNORECASE) is not None


def _frame(table: Table) -> dict[str, pl.Series]:
    """All the columns. Labels that spell numbers become numbers, so that 2 sorts before 10."""
    # An accented letter has two encodings that look alike, and must not make two labels.
    frame = {labels.name: labels.str.normalize("NFC") for labels in table.labels}
    frame |= table.numbers.to_dict()
    for labels in table.labels:
        for kind in (pl.Int64, pl.Float64):
            numbers = labels.cast(kind, strict=False)
            is_finite = not numbers.has_nulls() and numbers.is_finite().all()
            if is_finite and (numbers.cast(pl.String) == labels).all():
                frame[labels.name] = numbers
                break
    return frame


def _export(
    path: Path, kept: Sequence[pl.Series], design: Design, calibrated: Design | CalibratedDesign
) -> None:
    columns = {"row": pl.int_range(1, len(design.weights) + 1, eager=True)}
    added = {"design_weight": design.weights, "calibrated_weight": calibrated.weights}
    for labels in kept:
        if labels.name in (*columns, *added):
            raise InputError(f"--keep {labels.name!r}: the export has its own column of that name.")
        columns[_inert(pl.Series([labels.name]))[0]] = _inert(labels)
    with replacing(path, WEIGHTS) as file:
        pl.DataFrame({**columns, **added}).write_csv(file, include_bom=True)


def _inert(texts: pl.Series) -> pl.Series:
    """With an apostrophe before whatever a spreadsheet would take for a formula."""
    is_formula = texts.str.contains(r"^\s*[=+\-@]") & ~texts.str.contains(r"^-[0-9.]+$")
    return ("'" + texts).zip_with(is_formula, texts)
