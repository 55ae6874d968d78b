"""Text tables: CSV, TSV, Stan CSV and columns parted by spaces."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import IO

from charset_normalizer import from_bytes

from cvmc.core.errors import InputError
from cvmc.tables.bulk import THREADS, BulkParser
from cvmc.tables.cells import CellReader
from cvmc.tables.header import MOST_TITLE_ROWS, Header, choose_header, require_columns
from cvmc.tables.lines import BLOCK_BYTES, Lines, split_row
from cvmc.tables.numbers import is_number
from cvmc.tables.settings import rows_before_draws, settings_in
from cvmc.tables.table import Record, Request, Table

_SEPARATORS = ",\t;| "
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 1 << 15
_TAIL_BYTES = 1 << 16
_BATCH_CELLS = 1 << 18


def read_delimited(stream: IO[bytes], head: bytes, place: str, request: Request) -> Iterator[Table]:
    """The rows of `stream`, which begins with `head`."""
    whole = head if len(head) < BLOCK_BYTES else head[: head.rfind(b"\n")]
    choices = [request.encoding] if request.encoding else _ENCODINGS
    decoded = from_bytes(whole, cp_isolation=choices, threshold=math.inf).best()
    text = str(decoded or "").lstrip("\ufeff")
    ends_in_cr = "\n" not in text[:-1]
    titles = text.split("\r" if ends_in_cr else "\n", MOST_TITLE_ROWS)[:MOST_TITLE_ROWS]
    found = choose_header(_candidates(titles, request))
    is_binary = re.search(r"^%PDF|[\0-\x08]", text[:4096]) and (not found or found.missing)
    if decoded is None or is_binary:
        raise InputError(
            f"{place} is not text in a known encoding, nor Parquet, Feather, JSON, NumPy or Excel. "
            "Save the table as CSV in UTF-8, or give its --encoding."
        )
    header = require_columns(found, place)
    yield from _Body(Lines(stream, decoded.encoding, ends_in_cr, place), header).tables()


def _candidates(lines: list[str], request: Request) -> Iterator[tuple[Header, Sequence[str]]]:
    """Each line as a header under each separator, widest first, with the row below it."""
    for i, line in enumerate(lines):
        options = []
        for separator in _SEPARATORS if line.strip() else "":
            rest = (later + "\n" for later in islice(lines, i + 1, None))
            try:
                cells, extra = split_row(line + "\n", rest, separator)
            except csv.Error:
                continue
            row = next((x for x in rest if x.strip(" \t\r\n" + separator)[:1] not in "#"), "")
            try:
                below = split_row(row, rest, separator)[0]
            except csv.Error:
                below = []
            # R's write.table starts each row with its name, and gives that column no heading.
            is_quoted = line[0] == row[:1] == '"' and row.count('"') < 2 * len(below)
            is_numbered = separator in " \t" and below[:1] == ["1"]
            if len(below) == len(cells) + 1 and below[-1].strip() and (is_quoted or is_numbered):
                yield Header.of(["", *cells], request, i + 1 + len(extra), separator), below
            options.append((Header.of(cells, request, i + 1 + len(extra), separator), below))
        yield from sorted(options, key=lambda pair: (pair[0].separator == " ", -pair[0].width))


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
        self.empty_rows, self.gap = 0, 0  # the gap is the first blank line in a single column

    def tables(self) -> Iterator[Table]:
        with ThreadPoolExecutor(THREADS) as pool:
            for table in self._tables(BulkParser(self.lines, self.reader, pool)):
                empty_rows, self.empty_rows = self.empty_rows + table.empty_rows, 0
                yield replace(table, settings=self.settings, empty_rows=empty_rows)

    def _tables(self, bulk: BulkParser) -> Iterator[Table]:
        lines, reader = self.lines, self.reader
        # The first rows show how the numbers and labels are written.
        sample: list[Record] = []
        while not sample and lines.has_more():
            sample = list(self._records(_SAMPLE_BYTES))
        yield reader.convert(sample)
        while lines.has_more():
            if not (self.warmup_left or self.gap) and (table := bulk.take()):
                yield table
            else:
                records, size = self._records(math.inf), _BATCH_CELLS // self.header.width
                while batch := list(islice(records, size + 1)):
                    yield reader.convert(batch)
        yield reader.convert([])  # with the count of any empty rows at the end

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
            cells, taken = split_row(line, self.lines, header.separator)
        except csv.Error as error:
            text = f"the row cannot be split ({error}). Is a quote left open, or the file cut off?"
            raise self.reader.error(number, None, text) from error
        spanned = (x.split(header.separator) for x in (line, *taken))
        if taken and header.numbers and sum(map(header.heads, spanned)) > 1:
            raise self.reader.error(number, None, "a quote takes in the rows below. Remove it.")
        is_single = len(header.names) == 1
        if not "".join(cells).strip(" \t\r\x1a\xa0") and not (is_single and '"' in line):
            self.empty_rows += is_single or header.separator in line
            self.gap = self.gap or number * is_single
            return None
        if self.gap:  # a blank line is how polars writes a missing value in a single column
            self.reader.convert([(self.gap, [""])])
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
        bare = [first.lstrip("# "), *cells[1:]]
        if '"' in line:
            bare[1:] = next(csv.reader([line.replace("\r", "")], delimiter=self.header.separator))[
                1:
            ]
        is_as_wide = self.header.width <= len(bare) <= len(self.header.names)
        if not (self.header.heads(bare) or is_as_wide) or not any(map(is_number, bare)):
            return True
        if self.first_column_has_hashes is False or 0 in self.header.numbers:
            text = (
                "this could be a row or a comment. Put quotes around the cell, or delete the line."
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
