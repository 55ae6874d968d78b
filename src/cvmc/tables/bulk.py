"""Parse a block of regular lines at once. Whatever is in doubt is left to the cell reader."""

import re
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from cvmc.tables.cells import CellReader
from cvmc.tables.lines import Lines, split_row
from cvmc.tables.numbers import MISSING
from cvmc.tables.table import Record, Records, Table

# polars spreads each block over the cores, so two at a time keep them busy.
THREADS = 2
_SWAP_MARKS = bytes.maketrans(b".,", b",.")


class BulkParser:
    """Takes whole blocks from `lines`, while other threads parse those that follow."""

    def __init__(self, lines: Lines, reader: CellReader, pool: Executor) -> None:
        self.lines, self.reader, self.pool = lines, reader, pool
        self.started: dict[int, Future[_Parsed | None]] = {}

    def take(self) -> Table | None:
        """The rows in the rest of this block. If any is irregular, none is taken."""
        lines = self.lines
        early = self.started.get(lines.blocks) if lines.offset == 0 else None
        self.started = {
            index: self.started.get(index) or self.pool.submit(_parse_block, block, self.reader)
            for index, block in enumerate(lines.upcoming(THREADS + 1), lines.blocks + 1)
            if block
        }
        # A second try knows what the rows in between have shown, such as the decimal mark.
        parsed = (early and early.result()) or _parse_block(
            lines.block[lines.offset :], self.reader
        )
        if parsed is None:
            return None
        records = partial(parsed.table.records, first=lines.number + 1)  # type: ignore[call-arg]
        lines.skip(parsed.size, parsed.lines)
        return replace(parsed.table, records=records)


class _Parsed(NamedTuple):
    table: Table
    size: int
    lines: int


def _parse_block(text: bytes, reader: CellReader) -> _Parsed | None:
    block = text[: text.rfind(b"\n") + 1]
    lines = _count(block, b"\n")
    records = partial(_records, block, reader.header.separator)
    table = _parse(block, lines, reader, records) if lines and b"#" not in block else None
    if table is None:
        tidy, empty_rows = _tidied(block, reader.header.separator)
        is_whole = len(reader.header.names) > 1 or b"\n\n" not in b"\n" + block.replace(b"\r", b"")
        if tidy and is_whole and not re.search(rb'(?m)^[ "]*#', tidy):
            table = _parse(tidy, _count(tidy, b"\n"), reader, records)
            table = table and replace(table, empty_rows=empty_rows)
    return None if table is None else _Parsed(table, len(block), lines)


def _records(block: bytes, separator: str, rows: slice, first: int = 0) -> list[Record]:
    """Rows of a block that was parsed in bulk, whose first line has the number `first`."""
    lines = enumerate(block.decode(errors="replace").split("\n"), first)
    kept = [x for x in lines if x[1].strip(" \t\r" + separator)[:1] not in ("", "#")]
    return [(number, split_row(line + "\n", [], separator)[0]) for number, line in kept[rows]]


def _tidied(block: bytes, separator: str) -> tuple[bytes, int]:
    """A block without blank lines, comments, padding and stray bytes, and its empty rows."""
    mark = re.escape(separator.encode())
    text = b"\n" + block.decode(errors="backslashreplace").encode()
    text, empty_rows = re.subn(rb"\n(?=[^\n%b]*%b)[ \t\r%b]*(?=\n)" % (mark, mark, mark), b"", text)
    text = re.sub(rb"\n(?:# +[A-Za-z][^\n%b]*|#?[ \t\r]*)(?=\n)" % mark, b"", text)
    if b" " in text and b'"' not in text and separator == " ":
        text = re.sub(rb"  +", b" ", text).replace(b"\n ", b"\n").replace(b" \n", b"\n")
        text = text.replace(b" \r\n", b"\n")
    return text[1:], empty_rows


def _parse(block: bytes, rows: int, reader: CellReader, records: Records) -> Table | None:
    header, separator = reader.header, reader.header.separator.encode()
    used, last = {*header.numbers, *header.labels}, len(header.names) - 1
    if reader.mark is None and not header.implies_decimal_point and b".000" in block:
        return None  # 1.000 may be a thousand
    if reader.mark == ",":  # polars's own option would take 1.234 for a little over 1
        block, separator = block.translate(_SWAP_MARKS), separator.translate(_SWAP_MARKS)
    as_floats = set(header.numbers) - set(header.labels) - reader.flags
    has_quotes = b'"' in block
    if (has_quotes or separator == b" ") and _is_read_otherwise(block, separator):
        return None
    try:
        frame = pl.read_csv(
            block,
            has_header=False,
            separator=separator.decode(),
            quote_char='"' if has_quotes else None,
            schema={str(j): pl.Float64 if j in as_floats else pl.String for j in range(last + 1)},
            columns=None if has_quotes or len(used | {last}) > last else sorted(used | {last}),
        )
        numbers = pl.DataFrame([_as_floats(frame[str(j)]) for j in header.numbers])
    except pl.exceptions.PolarsError:
        return None
    if frame.height != rows or not _is_rectangular(frame, block, separator, last):
        return None
    labels = [frame[str(j)].str.strip_chars() for j in header.labels]
    if any(column.str.contains('^["\ufeff]').any() for column in labels):
        return None  # a quote after padding, or the start of a file that was joined on
    if reader.mark == ",":
        labels = [column.str.replace_many([".", ","], [",", "."]) for column in labels]
    if reader.mark is None and any((column != column.floor()).any() for column in numbers):
        return None  # the first fractions show the decimal mark
    return reader.checked(numbers, pl.DataFrame(labels), records)


def _is_read_otherwise(block: bytes, separator: bytes) -> bool:
    """polars passes a stray carriage return, and takes padding with spaces for empty cells."""
    codes = np.frombuffer(block, np.uint8)
    if b"\r" in block and ((codes[:-1] == ord("\r")) & (codes[1:] != ord("\n"))).any():
        return True
    if separator != b" ":
        return False
    is_blank = codes <= ord(" ")
    return bool(is_blank[0] or (is_blank[:-1] & is_blank[1:] & (codes[:-1] != ord("\r"))).any())


def _is_rectangular(frame: pl.DataFrame, block: bytes, separator: bytes, last: int) -> bool:
    """polars fills short rows with nulls, and cuts long ones unless it reads every column."""
    none_short, none_long = not frame[str(last)].has_nulls(), frame.width > last
    if none_short and none_long:
        return True
    codes = np.frombuffer(block, np.uint8)
    if b'"' in block:
        codes = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    if none_short or none_long:
        return bool(np.count_nonzero(codes == ord(separator)) == frame.height * last)
    marks = codes[(codes == ord(separator)) | (codes == ord("\n"))]
    return len(marks) == frame.height * (last + 1) and bool(
        (marks[last :: last + 1] == ord("\n")).all()
    )


def _as_floats(column: pl.Series) -> pl.Series:
    if column.dtype != pl.String:
        return column
    words = column.str.strip_chars().replace(list(MISSING), None).str.to_lowercase()
    return words.replace({"true": "1", "false": "0"}).cast(pl.Float64)


def _count(block: bytes, byte: bytes) -> int:
    """How often the byte occurs. NumPy counts many times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(byte)))
