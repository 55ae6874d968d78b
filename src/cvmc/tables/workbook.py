"""Excel workbooks, which are read whole."""

from collections.abc import Iterator, Sequence
from typing import Literal

import fastexcel
import polars as pl

from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.tables.cells import CellReader
from cvmc.tables.header import MOST_TITLE_ROWS, Header, choose_header, require_columns
from cvmc.tables.numbers import Stored
from cvmc.tables.table import Request, Table


def read_workbook(content: bytes, place: str, request: Request) -> Iterator[Table]:
    """The rows of the one sheet that has the requested columns."""
    try:
        book = fastexcel.read_excel(content)
        name, header, text = _find_sheet(book, place, request)
        exact = _load(book, name, "float")  # as text, numbers come rounded to nine decimals
        native = _load(book, name, "boolean")  # null unless the cell is stored as a number
    except fastexcel.FastExcelError as error:
        raise InputError(
            f"{place} cannot be read as an Excel workbook ({str(error).splitlines()[0]}). It may "
            "be cut off or locked with a password. Save it again."
        ) from error
    reader = CellReader(header, f"{place}, sheet {name!r}, row")
    if table := _in_bulk(reader, text, exact, native):
        yield table
        return
    columns = [column.to_list() for column in text]
    for j in header.numbers:
        columns[j] = [
            cell if flag is None else Stored.of(cell, number)
            for cell, number, flag in zip(columns[j], exact.to_series(j), native.to_series(j))
        ]
    titles = text.row(header.line - 1)
    records = [
        (line, cells)
        for line, cells in enumerate(zip(*columns), 1)
        if line > header.line and _is_row(cells) and cells != titles
    ]
    yield reader.convert(records)


def _in_bulk(
    reader: CellReader, text: pl.DataFrame, exact: pl.DataFrame, native: pl.DataFrame
) -> Table | None:
    """The table, if every used cell is stored as a number and no row is labelled as a total."""
    header = reader.header
    is_row = text.select(
        pl.any_horizontal(pl.all() != "") & (pl.int_range(pl.len()) >= header.line)
    )
    text, exact, native = (frame.filter(is_row.to_series()) for frame in (text, exact, native))
    others = (text.to_series(j) for j in range(text.width) if j not in header.numbers)
    if not header.numbers or any(native.to_series(j).has_nulls() for j in header.numbers):
        return None
    if any(reader.totals.first_in(column.to_list()) is not None for column in others):
        return None
    labels = [text.to_series(j).str.strip_chars() for j in header.labels]
    return reader.checked(exact[:, header.numbers], pl.DataFrame(labels))


def _find_sheet(
    book: fastexcel.ExcelReader, place: str, request: Request
) -> tuple[str, Header, pl.DataFrame]:
    if request.sheet is not None and request.sheet not in book.sheet_names:
        raise InputError(
            f"{place} has no sheet {request.sheet!r}. Its sheets are {listing(book.sheet_names)}."
        )
    found: list[tuple[str, Header, pl.DataFrame]] = []
    misses = found.copy()
    for name in book.sheet_names if request.sheet is None else [request.sheet]:
        text = _load(book, name, "string").fill_null("")
        rows = [(i, x) for i, x in enumerate(text.head(MOST_TITLE_ROWS).rows(), 1) if _is_row(x)]
        header = choose_header(
            (Header.of(cells, request, line), below)
            for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, ())])
        )
        if header is not None:
            (misses if header.missing else found).append((name, header, text))
    if len(found) > 1:
        raise InputError(
            f"{place} has these columns on the sheets {listing([entry[0] for entry in found])}. "
            "Choose one with --sheet."
        )
    nearest = min(found or misses, key=lambda entry: len(entry[1].missing), default=None)
    require_columns(nearest[1] if nearest else None, place)
    return found[0]


def _load(
    book: fastexcel.ExcelReader, sheet: str, dtype: Literal["string", "float", "boolean"]
) -> pl.DataFrame:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype).to_polars()


def _is_row(cells: Sequence[str]) -> bool:
    """Neither blank nor a comment."""
    rest = "".join(cells[1:]).strip()
    return bool(rest or (cells[0].strip() and not cells[0].startswith("# ")))
