"""Excel workbooks, which are read whole."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal
from xml.etree.ElementTree import fromstring
from zipfile import ZipFile, is_zipfile

import fastexcel
import polars as pl

from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.tables.cells import CellReader, records_of
from cvmc.tables.header import MOST_TITLE_ROWS, Header, choose_header, require_columns
from cvmc.tables.numbers import Stored
from cvmc.tables.table import Request, Table

# A cell's column, row, attributes, formula and saved value, in a worksheet's XML.
_CELL = re.compile(r'<c r="([A-Z]+)(\d+)"([^>]*)>\s*(<f[^>]*>(?:[^<]*</f>)?)?\s*(?:<v>([^<]*))?')


def read_workbook(content: bytes, place: str, request: Request) -> Iterator[Table]:
    """The rows of the one sheet that has the requested columns."""
    book = fastexcel.read_excel(content)
    header, sheet = _find_sheet(book, place, request)
    reader = CellReader(header, f"{place}, sheet {sheet.name!r}, row")
    _require_calculated(content, sheet, reader)
    text = sheet.to_polars().fill_null("")
    exact = _load(book, sheet.name, "float").to_polars()  # as text, numbers have nine decimals
    native = _load(book, sheet.name, "boolean").to_polars()  # null unless stored as a number
    is_below, is_filled = pl.int_range(pl.len()) >= header.line, pl.any_horizontal(pl.all() != "")
    is_row = text.select(is_below & is_filled).to_series()
    records = partial(records_of, text.with_row_index(offset=1).filter(is_row).lazy())
    exact, native = exact.filter(is_row), native.filter(is_row)
    labels = pl.DataFrame([text[:, j].filter(is_row).str.strip_chars() for j in header.labels])
    is_numeric = header.numbers and not any(native[:, j].has_nulls() for j in header.numbers)
    table = reader.checked(exact[:, header.numbers], labels, records) if is_numeric else None
    if table is None:
        rows, titles = [], text.row(header.line - 1)
        for (line, cells), numbers, flags in zip(records(slice(None)), exact.rows(), native.rows()):
            if _is_row(cells) and cells != titles:
                typed = zip(cells, numbers, flags)
                rows.append(
                    (line, [x if flag is None else Stored.of(x, y) for x, y, flag in typed])
                )
        table = reader.convert(rows)
    yield replace(table, empty_rows=text.height - header.line - exact.height)


def _require_calculated(content: bytes, sheet: fastexcel.ExcelSheet, reader: CellReader) -> None:
    """Refuse errors and formulas without a result, which fastexcel gives as blanks or zeros."""
    archive = ZipFile(io.BytesIO(content)) if is_zipfile(io.BytesIO(content)) else None
    if archive is None or "xl/workbook.xml" not in archive.namelist():
        return
    book, links = (archive.read(f"xl/{x}") for x in ("workbook.xml", "_rels/workbook.xml.rels"))
    entry = next(x for x in fromstring(book).iterfind(".//{*}sheet") if x.get("name") == sheet.name)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    part = next(x.attrib["Target"] for x in fromstring(links) if x.get("Id") == link)
    xml = archive.read(part[1:] if part.startswith("/") else f"xl/{part}").decode()
    header, formulas = reader.header, defaultdict(list)
    used = {sheet.selected_columns[j].absolute_index: j for j in (*header.numbers, *header.labels)}
    for letters, row, attributes, formula, value in _CELL.findall(
        xml * ("<f" in xml or 't="e"' in xml)
    ):
        j = used.get(sum((ord(x) - 64) * 26**k for k, x in enumerate(letters[::-1])) - 1)
        if j is not None and int(row) > header.line and 't="e"' in attributes:
            raise reader.error(int(row), j, f"the cell is the error {value}. Mend its formula.")
        if j is not None and int(row) > header.line and formula:
            formulas[j].append((int(row), value or ("text" if 't="str"' in attributes else "")))
    for j, cells in formulas.items():
        # Libraries that write formulas save no result, or save 0 and ask Excel to calculate.
        is_stale = b'fullCalcOnLoad="1"' in book and all(value == "0" for _, value in cells)
        for row in (row for row, value in cells if is_stale or not value):
            text = "its formula was never calculated. Open the file in Excel, and save it again."
            raise reader.error(row, j, text)


def _find_sheet(
    book: fastexcel.ExcelReader, place: str, request: Request
) -> tuple[Header, fastexcel.ExcelSheet]:
    if request.sheet is not None and request.sheet not in book.sheet_names:
        raise InputError(
            f"{place} has no sheet {request.sheet!r}. Its sheets are {listing(book.sheet_names)}."
        )
    found = []
    for name in book.sheet_names if request.sheet is None else [request.sheet]:
        sheet = _load(book, name, "string")
        top = sheet.to_polars().head(MOST_TITLE_ROWS).fill_null("")
        rows = [(line, cells) for line, cells in enumerate(top.rows(), 1) if _is_row(cells)]
        if header := choose_header(
            (Header.of(cells, request, line), below)
            for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, ())])
        ):
            found.append((header, sheet))
    found.sort(key=lambda entry: len(entry[0].missing))
    if len(names := [sheet.name for header, sheet in found if not header.missing]) > 1:
        raise InputError(
            f"{place} has these columns on the sheets {listing(names)}. Choose one with --sheet."
        )
    return require_columns(found[0][0] if found else None, place), found[0][1]


def _load(
    book: fastexcel.ExcelReader, sheet: str, dtype: Literal["string", "float", "boolean"]
) -> fastexcel.ExcelSheet:
    return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=dtype)


def _is_row(cells: Sequence[str]) -> bool:
    """Whether the cells are neither blank nor a comment."""
    rest = "".join(cells[1:]).strip()
    return bool(rest or (cells[0].strip() and not re.match(r"# +[^\d ]", cells[0])))
