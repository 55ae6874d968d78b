"""Rows of text cells as columns, or an error that says where and why not."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from cvmc.core.errors import InputError
from cvmc.tables.header import Header
from cvmc.tables.numbers import MISSING, is_ambiguous, is_number, mark_shown_by, to_number
from cvmc.tables.table import DecimalMark, Record, Records, Table

_DROPPING = "Find out why before you remove such rows: dropping them can change the mean."


def records_of(frame: pl.LazyFrame, rows: slice) -> list[Record]:
    """Rows of a frame whose first column is the line number."""
    text = frame[rows].cast(pl.String).fill_null("").collect()
    return [(int(row[0]), row[1:]) for row in text.iter_rows()]


class CellReader:
    """Converts the rows under one header. `place` is "data.csv, line" or the like."""

    def __init__(self, header: Header, place: str) -> None:
        self.header, self.place = header, place
        self.mark: DecimalMark | None = header.request.decimal
        self.missing = MISSING - {*header.request.not_missing} | {""}
        self.flags: set[int] = set()  # columns of true and false, padded numbers or NA

    def table(self, numbers: pl.DataFrame, labels: pl.DataFrame, records: Records) -> Table:
        """Name the columns, which come in the header's order."""
        header = self.header
        numbers.columns = [header.unique_names[j] for j in header.numbers]
        labels.columns = [header.unique_names[j] for j in header.labels]
        return Table(numbers, labels, header.matches, header.names, self.place, records)

    def checked(
        self, numbers: pl.DataFrame, labels: pl.DataFrame, records: Records
    ) -> Table | None:
        """The table of columns that were parsed in bulk, unless `convert` would refuse a cell."""
        header = self.header
        for place, (j, column) in enumerate(zip(header.labels, labels.get_columns())):
            if j in header.optional:
                labels.replace_column(place, column.replace(list(self.missing), None))
            elif column.has_nulls() or column.is_in(self.missing).any():
                return None
        for place, (j, column) in enumerate(zip(header.numbers, numbers.get_columns())):
            if j in header.optional:
                numbers.replace_column(place, column.fill_null(math.nan))
                column = column.drop_nulls().drop_nans()
            # A sum is finite only if its terms are, and it takes one quick pass.
            if column.has_nulls() or (header.request.finite and not math.isfinite(column.sum())):
                return None
            if j in header.non_negative and (column < 0).any():
                return None
        return self.table(numbers, labels, records)

    def convert(self, records: Sequence[Record]) -> Table:
        """Read the rows cell by cell."""
        header = self.header
        for line, cells in records:
            if len(cells) != len(header.names):
                self._require_width(line, cells)
        self.mark = self.mark or self._decimal_mark(records)
        for _, cells in records[:3]:
            self.flags.update(j for j in header.numbers if not cells[j][-1:].isdigit())
        for j in set(header.numbers).intersection(header.optional):
            if any(cells[j] and cells[j] in MISSING for _, cells in records):
                self.flags.add(j)
        rows = [[self._number(record, j) for j in header.numbers] for record in records]
        numbers = np.array(rows, float).reshape(len(records), len(header.numbers))
        labels = {str(j): [self._label(record, j) for record in records] for j in header.labels}
        return self.table(
            pl.DataFrame(numbers, orient="row") if header.numbers else pl.DataFrame(),
            pl.DataFrame(labels, dict.fromkeys(labels, pl.String)),
            records.__getitem__,
        )

    def error(self, line: int, column: int | None, text: str) -> InputError:
        where = "" if column is None else f", column {self.header.names[column] or column + 1!r}"
        return InputError(f"{self.place} {line}{where}: {text}")

    def _require_width(self, line: int, cells: Sequence[str]) -> None:
        header = self.header
        counts = f"the row has {len(cells)} cell{'s' * (len(cells) > 1)}, but the header has"
        if len(cells) < header.width:
            raise self.error(
                line,
                len(cells),
                f"{counts} {header.width}, so it was cut off or lacks a cell. Complete or remove "
                "it. If it is a note, start it with '# '.",
            )
        if any(cell.strip() for cell in cells[len(header.names) :]):
            raise self.error(
                line,
                None,
                f"{counts} {len(header.names)}. Name every column, and put quotes around any cell "
                f"that contains {header.separator!r}.",
            )

    def _decimal_mark(self, records: Sequence[Record]) -> DecimalMark | None:
        """The mark that the used cells show. Other columns may hold lists, dates or codes."""
        header = self.header
        if mark := mark_shown_by(cells[j] for _, cells in records for j in header.numbers):
            return mark
        for line, cells in records:
            for j in (j for j in header.numbers if is_ambiguous(cells[j])):
                if "." in cells[j] and header.implies_decimal_point:
                    return "."
                raise self.error(
                    line,
                    j,
                    f"in {cells[j]!r}, the mark could start the decimals or group the thousands. "
                    "Say which mark starts the decimals, with --decimal . or --decimal ,",
                )
        return None

    def _number(self, record: Record, column: int) -> float:
        line, cells = record
        cell = cells[column]
        if column in self.header.optional and cell.strip() in MISSING:
            return math.nan
        number = to_number(cell, self.mark or ".")
        if number is None:
            if not cell.strip():
                found = "is empty" if self.header.separator else "has no value"  # or #N/A
                raise self.error(line, column, f"the cell {found}. {_DROPPING}")
            if is_number(cell):
                text = f"{cell!r} does not use the decimal mark {self.mark!r}, as the others do."
                raise self.error(line, column, f"{text} Write all the numbers in one way.")
            raise self.error(line, column, f"{cell[:60]!r} is not a number. {_DROPPING}")
        is_zero_weight = number == -math.inf and column in self.header.log_weights
        if self.header.request.finite and not (math.isfinite(number) or is_zero_weight):
            raise self.error(line, column, f"{cell[:60]!r} is not a finite number. {_DROPPING}")
        if number < 0 and column in self.header.non_negative:
            text = f"{cell!r} is negative. Give logs of weights with --log-weights."
            raise self.error(line, column, text)
        return number

    def _label(self, record: Record, column: int) -> str | None:
        label = record[1][column].strip()
        if label in self.missing:
            if column in self.header.optional:
                return None
            found = f"{label!r} marks a missing value" if label else "the cell is empty"
            remedy = f" If it is a name, add --not-missing {label}" if label else ""
            raise self.error(record[0], column, f"{found}. Give every row its label.{remedy}")
        return label
