"""Rows of text cells as columns, or an error that says where and why not."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np
import polars as pl

from cvmc.core.errors import InputError
from cvmc.tables.header import Header
from cvmc.tables.numbers import is_ambiguous, is_number, mark_shown_by, to_number
from cvmc.tables.table import DecimalMark, Table
from cvmc.tables.totals import TotalLabels

Record = tuple[int, Sequence[str]]  # a line number, and its cells

_DROPPING = "Find out why before you remove such rows: dropping them can change the mean."


class CellReader:
    """Converts the rows under one header. `place` is "data.csv, line" or the like."""

    def __init__(self, header: Header, place: str) -> None:
        self.header, self.place = header, place
        self.mark: DecimalMark | None = header.request.decimal
        self.totals = TotalLabels()
        self.flags: set[int] = set()  # columns of true and false, or of padded numbers

    def table(self, numbers: pl.DataFrame, labels: pl.DataFrame) -> Table:
        """Name the columns, which come in the header's order."""
        header = self.header
        numbers.columns = [header.unique_names[j] for j in header.numbers]
        labels.columns = [header.unique_names[j] for j in header.labels]
        return Table(numbers, labels, header.matches, header.names)

    def checked(self, numbers: pl.DataFrame, labels: pl.DataFrame) -> Table | None:
        """The table of columns that were parsed in bulk, unless `convert` would refuse a cell."""
        header = self.header
        if any(column.has_nulls() or (column == "").any() for column in labels):
            return None
        for j, column in zip(header.numbers, numbers):
            # A sum is finite only if its terms are, and it takes one quick pass.
            if column.has_nulls() or (header.request.finite and not math.isfinite(column.sum())):
                return None
            if j in header.non_negative and (column < 0).any():
                return None
        return self.table(numbers, labels)

    def convert(self, records: Sequence[Record]) -> Table:
        """Read the rows cell by cell."""
        header = self.header
        for line, cells in records:
            if len(cells) != len(header.names):
                self._require_width(line, cells)
        self._require_no_totals(records)
        self.learn_mark(records)
        if self.mark is None:
            self._settle_ambiguity(records)
        for _, cells in records[:3]:
            self.flags.update(j for j in header.numbers if not cells[j][-1:].isdigit())
        rows = [[self._number(record, j) for j in header.numbers] for record in records]
        numbers = np.array(rows, float).reshape(len(records), len(header.numbers))
        labels = {str(j): [self._label(record, j) for record in records] for j in header.labels}
        return self.table(
            pl.DataFrame(numbers, orient="row") if header.numbers else pl.DataFrame(),
            pl.DataFrame(labels, dict.fromkeys(labels, pl.String)),
        )

    def learn_mark(self, records: Sequence[Record]) -> None:
        """Take the decimal mark from the first number that shows it."""
        used = self.header.numbers
        self.mark = self.mark or mark_shown_by(
            cells[j] for _, cells in records for j in used if j < len(cells)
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

    def _require_no_totals(self, records: Sequence[Record]) -> None:
        for j, column in enumerate(zip(*(cells for _, cells in records))):
            row = self.totals.first_in(column)
            if row is not None and j < len(self.header.names):
                raise self.error(
                    records[row][0],
                    j,
                    f"{column[row]!r} labels a row of totals, which is not a draw. Remove the "
                    "row or, if it is a draw, give it another label.",
                )

    def _settle_ambiguity(self, records: Sequence[Record]) -> None:
        """No used cell shows the decimal mark, which matters if one is like 1,234."""
        used = [(line, j, cells[j]) for line, cells in records for j in self.header.numbers]
        doubtful = [entry for entry in used if is_number(entry[2]) and is_ambiguous(entry[2])]
        if not doubtful:
            return
        line, column, cell = doubtful[0]
        self.mark = mark_shown_by(cell for _, cells in islice(records, 1_000) for cell in cells)
        if self.mark is None and "." in cell and self.header.separator != ";":
            self.mark = "."
        if self.mark is None:
            raise self.error(
                line,
                column,
                f"in {cell!r}, the mark could start the decimals or group the thousands. Say "
                "which mark starts the decimals, with --decimal . or --decimal ,",
            )

    def _number(self, record: Record, column: int) -> float:
        line, cells = record
        cell = cells[column]
        number = to_number(cell, self.mark or ".")
        if number is None:
            if not cell.strip():
                found = "is empty" if self.header.separator else "has no value"  # or #N/A
                raise self.error(line, column, f"the cell {found}. {_DROPPING}")
            if is_number(cell):
                text = f"{cell!r} does not use the decimal mark {self.mark!r}, as the others do."
                raise self.error(line, column, f"{text} Write all the numbers in one way.")
            raise self.error(line, column, f"{cell[:60]!r} is not a number. {_DROPPING}")
        if self.header.request.finite and not math.isfinite(number):
            raise self.error(line, column, f"{cell[:60]!r} is not a finite number. {_DROPPING}")
        if number < 0 and column in self.header.non_negative:
            text = f"{cell!r} is negative. If these are log weights, give their exponentials."
            raise self.error(line, column, text)
        return number

    def _label(self, record: Record, column: int) -> str:
        label = record[1][column].strip()
        if not label:
            raise self.error(record[0], column, "the cell is empty. Give every row its label.")
        return label
