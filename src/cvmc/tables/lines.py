"""Bytes in any encoding, as numbered lines or blocks of lines in UTF-8."""

import io
import math
from collections import deque
from typing import IO, Any

from charset_normalizer import from_bytes

from cvmc.core.errors import InputError

BLOCK_BYTES = 1 << 22
LONGEST_LINE = 1 << 26
_CODE_PAGES = ("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1257", "cp932", "gb18030")


def encoding_of(head: bytes, names: str) -> str:
    """Numbers cannot tell code pages apart, so only one that can spell `names` is considered."""
    page = max(_CODE_PAGES, key=lambda page: len(names.encode(page, "ignore").decode(page)))
    end = len(head)
    while len(head) >= BLOCK_BYTES and end and (end % 4 or head[end - 1] > 47):
        end -= 1  # so as not to cut a character in two
    unmarked = ["utf_16_le", "utf_16_be"] if 0 in head[:2] else ["utf_8", page]
    best = from_bytes(
        head[:end], cp_isolation=[*unmarked, "utf_16", "utf_32"], threshold=math.inf
    ).best()
    return page if best is None else best.encoding


class Replayed(io.RawIOBase):
    """`head`, which was already taken from `stream`, and then the rest. Pipes cannot rewind."""

    def __init__(self, head: bytes, stream: Any) -> None:
        self.head, self.stream = io.BytesIO(head), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self.head.readinto(buffer) or int(self.stream.readinto(buffer))


class Lines:
    """Iterates over lines, or hands out the rest of a block. `number` counts the lines taken."""

    def __init__(self, stream: IO[bytes], encoding: str, ends_in_cr: bool, place: str) -> None:
        self.stream: IO[Any] = stream
        if encoding != "utf_8" or ends_in_cr:
            newline = None if ends_in_cr else "\n"
            self.stream = io.TextIOWrapper(stream, encoding, "backslashreplace", newline)
        self.place, self.number = place, 0
        self.block, self.offset, self.blocks = b"", 0, 0
        self.block_bytes, self.ahead = BLOCK_BYTES, deque[bytes]()

    def __iter__(self) -> "Lines":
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
                f"{self.number}. Write one draw a line, or use Parquet."
            )
        block = start + end
        return block.encode() if isinstance(block, str) else bytes(block)
