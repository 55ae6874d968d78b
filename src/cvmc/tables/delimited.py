"""Text tables: CSV, TSV, Stan CSV and columns parted by spaces."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import IO

from cvmc.core.errors import InputError
from cvmc.tables.bulk import THREADS, BulkParser
from cvmc.tables.cells import CellReader, Record
from cvmc.tables.header import MOST_TITLE_ROWS, Header, choose_header, require_columns
from cvmc.tables.lines import Lines, Replayed, encoding_of
from cvmc.tables.numbers import is_number
from cvmc.tables.settings import rows_before_draws, settings_in
from cvmc.tables.table import Request, Table

_SEPARATORS = ",\t;| "
_SAMPLE_BYTES = 1 << 15
_TAIL_BYTES = 1 << 16
_BATCH_CELLS = 1 << 18


def read_delimited(stream: IO[bytes], head: bytes, place: str, request: Request) -> Iterator[Table]:
    """The rows of `stream`, from which `head` has been read."""
    encoding = encoding_of(head, "".join(request.names))
    text = head.decode(encoding, "backslashreplace").lstrip("\ufeff")
    if "\0" in text[:8]:
        raise InputError(f"{place} is not text, Parquet or Excel. Save the table as CSV.")
    ends_in_cr = "\n" not in text[:-1]
    titles = text.split("\r" if ends_in_cr else "\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS]
    header = require_columns(choose_header(_candidates(titles, request)), place)
    lines = Lines(io.BufferedReader(Replayed(head, stream)), encoding, ends_in_cr, place)
    yield from _Body(lines, header).tables()


def _candidates(lines: list[str], request: Request) -> Iterator[tuple[Header, Sequence[str]]]:
    """Each line as a header under each separator, widest first, with the row below it."""
    for i, line in enumerate(lines):
        options = []
        for separator in _SEPARATORS if line.strip() else "":
            rest = (later + "\n" for later in islice(lines, i + 1, None))
            try:
                cells, extra = _split(line + "\n", rest, separator)
            except csv.Error:
                continue
            row = next((x for x in rest if x.strip(" \t\r\n" + separator)[:1] not in "#"), "")
            try:
                below = _split(row, rest, separator)[0]
            except csv.Error:
                below = []
            options.append((Header.of(cells, request, i + 1 + len(extra), separator), below))
        yield from sorted(options, key=lambda pair: (pair[0].separator == " ", -pair[0].width))


def _split(line: str, rest: Iterable[str], separator: str) -> tuple[list[str], list[str]]:
    """The cells of the row that starts on `line`, and the further lines that quotes took in."""
    if '"' not in line:
        return line.split() if separator == " " else line.rstrip("\r\n").split(separator), []
    taken: list[str] = []

    def further() -> Iterator[str]:
        for later in rest:
            taken.append(later)
            yield later
        raise csv.Error("unexpected end of data")

    start = line.strip(" \r\n") + "\n" if separator == " " else line
    return next(
        csv.reader(chain([start], further()), delimiter=separator, skipinitialspace=True)
    ), taken


class _Body:
    """The lines under the header: in bulk where they are regular, and else one by one."""

    def __init__(self, lines: Lines, header: Header) -> None:
        self.lines, self.header = lines, header
        self.reader = CellReader(header, f"{lines.place}, line")
        self.settings = settings_in(islice(lines, header.line))
        self.warmup_left = rows_before_draws(self.settings, lines.place)
        # Each block costs some time for every column, so wide tables take larger ones.
        lines.block_bytes *= min(1 + header.width // 500, 8)
        self.comments: list[str] = []
        self.first_column_has_hashes: bool | None = None

    def tables(self) -> Iterator[Table]:
        with ThreadPoolExecutor(THREADS) as pool:
            for table in self._tables(BulkParser(self.lines, self.reader, pool)):
                yield replace(table, settings=self.settings)

    def _tables(self, bulk: BulkParser) -> Iterator[Table]:
        lines, reader = self.lines, self.reader
        # The first rows show how the numbers and labels are written.
        sample: list[Record] = []
        while not sample and lines.has_more():
            sample = list(self._records(_SAMPLE_BYTES))
        yield reader.convert(sample)
        while lines.has_more():
            if not self.warmup_left and (table := bulk.take()):
                yield table
            else:
                records, size = self._records(math.inf), _BATCH_CELLS // self.header.width
                while batch := list(islice(records, size + 1)):
                    yield reader.convert(batch)

    def _records(self, most_bytes: float) -> Iterator[Record]:
        """Rows up to the end of the block, or of so many bytes."""
        lines, block = self.lines, self.lines.blocks
        for line in lines:
            number, cells = lines.number, self._cells(line)
            if cells is not None and self.warmup_left:
                self.warmup_left -= 1
            elif cells is not None:
                if not line.endswith("\n") and number == lines.number:
                    self._require_whole(number, cells)
                most_bytes -= len(line)
                yield number, cells
            if most_bytes < 0 or lines.is_at_block_end or lines.blocks != block:
                return

    def _cells(self, line: str) -> list[str] | None:
        """None for a line that is blank, a comment, or the header again."""
        header, number = self.header, self.lines.number
        if line.lstrip(' "').startswith("#") and self._is_comment(line):
            self.comments = (
                [*self.comments[-MOST_TITLE_ROWS:], line] if "=" in line else self.comments
            )
            return None
        try:
            cells, taken = _split(line, self.lines, header.separator)
        except csv.Error as error:
            text = f"the row cannot be split ({error}). Is a quote left open, or the file cut off?"
            raise self.reader.error(number, None, text) from error
        if any(header.numbers and header.heads(x.split(header.separator)) for x in taken):
            raise self.reader.error(number, None, "a quote takes in the rows below. Remove it.")
        # In a table of one column, "" is how pandas writes a missing value.
        is_gap = len(header.names) == 1 and line.strip() == '""'
        if not (is_gap or "".join(cells).strip(" \t\r\x1a\xa0")):
            return None
        if cells[0].strip() == header.names[0] and tuple(map(str.strip, cells)) == header.names:
            # Files were joined, and each has its own warm-up.
            self.warmup_left = rows_before_draws(settings_in(self.comments), self.lines.place)
            self.comments = []
            return None
        if self.first_column_has_hashes is None:
            self.first_column_has_hashes = line.startswith("#")
        return cells

    def _is_comment(self, line: str) -> bool:
        """A row can start with # too: a spreadsheet's #N/A, or a label such as #12."""
        cells = line.rstrip("\r\n").split(self.header.separator)
        first = cells[0].strip(' "')
        if re.fullmatch(r"#(N/A|NV|[A-Z/0]+[!?])", first):
            return False
        if line.lstrip().startswith('"'):
            return not "".join(cells[1:]).strip() and first.startswith("# ")
        if not re.match(r"#\S", first) or not self.header.heads(cells):
            return True
        if self.first_column_has_hashes is False:
            text = (
                "this could be a row or a comment. Put quotes around the cell, or a space after #."
            )
            raise self.reader.error(self.lines.number, 0, text)
        return False

    def _require_whole(self, number: int, cells: Sequence[str]) -> None:
        """The file ends without a line break, so its last number may have lost digits."""
        j = len(cells) - 1
        if j not in self.header.numbers or j < self.header.width - 1 or not is_number(cells[j]):
            return
        above = self.lines.block[-_TAIL_BYTES:].decode(errors="replace").splitlines()[1:-1]
        ends = [line.rpartition(self.header.separator)[2] for line in above]
        usual = [_decimals(cell) for cell in ends if is_number(cell)]
        # Where trailing zeros are left out, one digit fewer than all the others is chance.
        is_short = len(usual) >= 20 and _decimals(cells[j]) < min(usual) - (len(set(usual)) > 1)
        if is_short or "stan_version_major" in self.settings:
            raise self.reader.error(
                number,
                j,
                f"the file stops at {cells[j]!r} without a line break, so it seems cut off. "
                "Remove the row or, if it is whole, end it with a line break.",
            )


def _decimals(cell: str) -> int:
    return len(cell.strip().replace(",", ".").partition(".")[2])
