"""Results as text and as a plain HTML table."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from cvmc.core.findings import Finding

if TYPE_CHECKING:
    from cvmc.core.result import Estimate

_WIDTH = 96
_FITS = {
    "ols": "least squares",
    "shrunk": "least squares, scaled down",
    "ridge": "ridge regression",
    "unbiased": "cross-fitted least squares",
    "long-run": "least long-run variance",
    "fixed": "fixed",
}


def printable(text: str) -> str:
    """Text in which control characters are spelled out, so that a terminal cannot obey them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH)


def to_precision(value: float, error: float) -> str:
    """`value`, down to the second significant digit of `error`."""
    if not math.isfinite(value):
        return str(value)
    if not (math.isfinite(error) and error > 0):
        return f"{value:.10g}"
    last = math.floor(math.log10(float(f"{error:.1e}"))) - 1
    first = math.floor(math.log10(max(abs(value), error)))
    last = max(last, first - 15)
    if first < -5 or first > 11:
        return f"{round(value, -last):.{max(first - last, 0)}e}"
    return f"{round(value, -last) + 0.0:.{max(-last, 0)}f}"


def as_factor(gain: float) -> str:
    """A gain to two or three digits: ``1.4x``, ``419x``."""
    if math.isnan(gain):
        return "-"
    if gain > 1e14:
        return "exact"
    if gain >= 1e6:
        return f"{gain:.1e}x"
    return f"{float(f'{gain:.3g}'):,.0f}x" if gain >= 10 else f"{gain:#.2g}".rstrip(".") + "x"


def aligned(table: Sequence[Sequence[str]]) -> list[str]:
    """Rows of cells as lines: the first column to the left, the others to the right."""
    cells = [[printable(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    ]


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    return [
        textwrap.fill(
            printable(
                f"{'Warning' if finding.doubt else 'Note'} [{finding.code}]: {finding.message}"
            ),
            _WIDTH,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        for finding in findings
    ]


def html_table(table: Sequence[Sequence[str]], notes: Iterable[str]) -> str:
    """The first row is the header. Every cell and note is escaped."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in table[0])
    rows = ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in table[1:]]
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes)
    # The class keeps notebooks from typesetting a name that holds dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><table><thead><tr>{head}</tr></thead>'
        f"<tbody>{body}</tbody></table>{paragraphs}</div>"
    )


def estimate_cells(result: "Estimate", level: float, most_rows: int | None) -> list[list[str]]:
    """A header, then one row of formatted cells for each target."""
    low, high = map(np.atleast_1d, result.confidence_interval(level))
    gains, plain = np.atleast_1d(result.variance_reduction_factor), result.plain
    table = [["", "estimate", "std. error", f"{100 * level:g}% interval"]]
    if plain is not result:
        table[0] += ["plain", "std. error", "gain"]
    for j, name in enumerate(result.names[:most_rows]):
        error = result.uncertainty.standard_error[j]
        step = max(error, result.uncertainty.unseen[j])
        interval = f"[{to_precision(low[j], step)}, {to_precision(high[j], step)}]"
        row = [name, to_precision(result.values[j], step), _error_cell(error)]
        row.append("-" if math.isnan(error) else interval)
        if plain is not result:
            error = plain.uncertainty.standard_error[j]
            row += [to_precision(plain.values[j], error), _error_cell(error), as_factor(gains[j])]
        table.append(row)
    return table


def describe_run(result: "Estimate") -> str:
    """One sentence on the rows, the controls and the fit."""
    text = f"{result.n:,} rows"
    if result.n_groups is not None:
        text += f" in {result.n_groups:,} independent groups"
    if result.controls:
        text += f"; {len(result.controls):,} control{'s' * (len(result.controls) > 1)}"
    if result.fit != "none":
        source = f" ({result.fitted_on})" if result.fitted_on else ""
        text += f"; coefficients: {_FITS.get(result.fit, result.fit)}{source}"
    if result.converged is not None:
        text += "; tolerance met" if result.converged else "; tolerance NOT met"
    return text + "."


def _error_cell(error: float) -> str:
    return "withheld" if math.isnan(error) else to_precision(error, error)
