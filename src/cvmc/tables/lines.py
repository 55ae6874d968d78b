"""Bytes in any encoding, as numbered lines or blocks of lines in UTF-8."""

import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Self

from cvmc.core.errors import InputError

BLOCK_BYTES = 1 << 22
LONGEST_LINE = 1 << 26


def split_row(line: str, rest: Iterable[str], separator: str) -> tuple[list[str], list[str]]:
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
    rows = csv.reader(chain([start], further()), delimiter=separator, skipinitialspace=True)
    return next(rows), taken


class Replayed(io.RawIOBase):
    """`head`, which was already taken from `stream`, and then the rest. Pipes cannot rewind."""

    def __init__(self, head: bytes, stream: IO[bytes]) -> None:
        self.head, self.stream = io.BytesIO(head), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        return self.head.readinto(buffer) or self.stream.readinto(buffer)  # type: ignore


class Lines:
    """Iterates over lines, or hands out the rest of a block. `number` counts the lines taken."""

    def __init__(self, stream: IO[bytes], encoding: str, ends_in_cr: bool, place: str) -> None:
        self.stream: IO[bytes] | IO[str] = stream
        if encoding != "utf_8" or ends_in_cr:
            newline = None if ends_in_cr else "\n"
            self.stream = io.TextIOWrapper(stream, encoding, "backslashreplace", newline)
        self.place, self.number = place, 0
        self.block, self.offset, self.blocks = b"", 0, 0
        self.block_bytes, self.ahead = BLOCK_BYTES, deque[bytes]()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not self.has_more():
            raise StopIteration
        start = self.offset
        self.offset = self.block.find(b"\n", start) + 1 or len(self.block)
        self.number += 1
        return self.block[start : self.offset].decode(errors="backslashreplace").lstrip("\ufeff")

    @property
    def is_at_block_end(self) -> bool:
        return self.offset == len(self.block)

    def has_more(self) -> bool:
        if self.is_at_block_end:
            self.block, self.offset = self.ahead.popleft() if self.ahead else self._read(), 0
            self.blocks += 1
        return not self.is_at_block_end

    def upcoming(self, count: int) -> list[bytes]:
        """The next blocks, which stay to be read. Past the end they are empty."""
        while len(self.ahead) < count:
            self.ahead.append(self._read())
        return list(self.ahead)

    def skip(self, size: int, lines: int) -> None:
        self.offset += size
        self.number += lines

    def _read(self) -> bytes:
        start, end = self.stream.read(self.block_bytes), self.stream.readline(LONGEST_LINE)
        if len(end) == LONGEST_LINE:
            raise InputError(
                f"{self.place} has a line of over {LONGEST_LINE >> 20} MB after line "
                f"{self.number}. Write one row a line, or use Parquet."
            )
        block = start + end  # type: ignore[operator]
        return block.encode() if isinstance(block, str) else bytes(block)
