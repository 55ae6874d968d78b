"""Open files of any format, and give their rows under one set of names."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import polars as pl

from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.tables.delimited import read_delimited
from cvmc.tables.lines import BLOCK_BYTES, Replayed
from cvmc.tables.names import NameIndex
from cvmc.tables.parquet import read_parquet
from cvmc.tables.table import DecimalMark, Request, Table, joined
from cvmc.tables.totals import RunningSums

Source = str | os.PathLike[str]
Progress = Callable[[int, int], object]


def read_table(
    sources: Source | Sequence[Source],
    numbers: Sequence[str] = (),
    labels: Sequence[str] = (),
    **options: Any,
) -> Table:
    """Whole columns of one or more files, as Float64 and String. It takes `read_chunks`'s options.

    Examples
    --------
    >>> from cvmc.tables import read_table
    >>> path = getfixture("tmp_path") / "runs.csv"
    >>> _ = path.write_text("Runs in May\\nSite;Net Cost\\nnorth;1,5\\nsouth;2\\n")
    >>> table = read_table(path, numbers=["net_cost"], labels=["site"])
    >>> table.numbers[table.name("net_cost")].to_list()
    [1.5, 2.0]
    """
    return joined(read_chunks(sources, numbers, labels, **options))


def read_chunks(
    sources: Source | Sequence[Source],
    numbers: Sequence[str] = (),
    labels: Sequence[str] = (),
    *,
    non_negative: Sequence[str] = (),
    finite: bool = True,
    sheet: str | None = None,
    decimal: DecimalMark | None = None,
    like: Table | None = None,
    progress: Progress | None = None,
) -> Iterator[Table]:
    """The rows of CSV, TSV, Stan CSV, Parquet or Excel files, a few megabytes at a time.

    Title rows, blank rows, comments and Stan's warm-up are passed over. Any other row is either
    read or refused with an `InputError` that gives its file, line and column.

    Parameters
    ----------
    sources : path or sequence of paths
        ``"-"`` is standard input. Text may be compressed with gzip.
    numbers, labels : sequence of str
        Column names, in any case and spacing, or wildcards with ``*`` and ``?``.
    non_negative : sequence of str
        Those of `numbers` that hold weights.
    finite : bool
        Whether to refuse NaN and infinity.
    sheet : str, optional
        Needed only if several sheets of a workbook have the columns.
    decimal : {".", ","}, optional
        Needed only if every fraction is like 1,234.
    like : Table, optional
        The names and order that the columns take. By default they are the first file's.
    progress : callable, optional
        Called after each chunk with its rows, and the bytes that were read for it.
    """
    request = Request(tuple(numbers), tuple(labels), tuple(non_negative), finite, sheet, decimal)
    paths = [sources] if isinstance(sources, str | os.PathLike) else sources
    if not (paths and request.names):
        raise InputError("Name at least one file and one column to read.")
    for path in (os.fspath(source) for source in paths):
        place, rows, sums = "standard input" if path == "-" else path, 0, RunningSums()
        with _opened(path) as file:
            position = 0
            for table in _tables(file, place, request):
                if not table.n:
                    continue
                like = like or table.emptied()
                rows += table.n
                sums.add(table.numbers)
                if progress is not None:
                    before, position = position, file.tell() if file.seekable() else 0
                    progress(table.n, position - before)
                yield _renamed(table, like, place)
        if not rows:
            raise InputError(f"{place} has a header, but no draws below it. Was the run cut short?")
        if sums.ends_in_total():
            raise InputError(
                f"{place}: the last row is the sum of the {rows - 1:,} above it in "
                f"{listing(sums.names)}, so it is a row of totals. Remove it."
            )


def _opened(path: str) -> AbstractContextManager[IO[bytes]]:
    if path == "-":
        return nullcontext(sys.stdin.buffer)
    try:
        return Path(path).open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}. Check the path.") from error


def _tables(file: IO[bytes], place: str, request: Request) -> Iterator[Table]:
    """The first bytes tell the format, since a pipe has no suffix and a suffix can be wrong."""
    head = file.read(BLOCK_BYTES)
    if head.startswith(b"PAR1\x15") or (head.startswith(b"PAR1") and head.endswith(b"PAR1")):
        yield from read_parquet(
            file if _rewound(file) else io.BytesIO(head + file.read()), place, request
        )
    elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        from cvmc.tables.workbook import read_workbook

        yield from read_workbook(head + file.read(), place, request)
    elif head.startswith(b"\x1f\x8b"):
        try:
            with io.BufferedReader(gzip.open(Replayed(head, file))) as text:
                yield from read_delimited(text, text.read(BLOCK_BYTES), place, request)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{place} is cut off or damaged ({error}). Copy it again.") from error
    else:
        yield from read_delimited(file, head, place, request)


def _rewound(file: IO[bytes]) -> bool:
    return file.seekable() and file.seek(0) == 0


def _renamed(table: Table, like: Table, place: str) -> Table:
    """Files may spell and order their columns differently, but must have the same ones."""
    frames = []
    for frame, names in (
        (table.numbers, like.numbers.columns),
        (table.labels, like.labels.columns),
    ):
        if frame.columns != names:
            index = NameIndex(frame.columns)
            order = [j for name in names for j in index.named(name)[:1]]
            if len(order) != len(names) or sorted(order) != list(range(frame.width)):
                raise InputError(
                    f"{place} has the columns {listing(frame.columns, most=12)}, but the first "
                    f"file has {listing(names, most=12)}. Give files with the same columns."
                )
            frame = pl.DataFrame([frame.to_series(j).alias(x) for j, x in zip(order, names)])
        frames.append(frame)
    return replace(table, numbers=frames[0], labels=frames[1], matches=like.matches)
