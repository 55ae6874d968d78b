"""Parquet files, a batch of rows at a time."""

from collections.abc import Iterator
from typing import IO

import polars as pl

from cvmc.core.errors import InputError
from cvmc.tables.cells import CellReader
from cvmc.tables.header import Header, require_columns
from cvmc.tables.table import Request, Table

_BATCH_CELLS = 1 << 21


def read_parquet(file: IO[bytes], place: str, request: Request) -> Iterator[Table]:
    try:
        yield from _tables(pl.scan_parquet(file), place, request)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(
            f"{place} cannot be read as Parquet ({str(error).splitlines()[0]}). It may be cut "
            "off or damaged. Write it again."
        ) from error


def _tables(scan: pl.LazyFrame, place: str, request: Request) -> Iterator[Table]:
    types = scan.collect_schema().dtypes()
    header = require_columns(Header.of(scan.collect_schema().names(), request), place)
    reader = CellReader(header, f"{place}, row")
    used = sorted({*header.numbers, *header.labels})
    for j in used:
        is_plain = types[j].is_numeric() or types[j] in (pl.Boolean, pl.String, pl.Null)
        if not is_plain and (j in header.numbers or types[j].is_nested()):
            raise InputError(
                f"{place}, column {header.names[j]!r}: it holds {types[j]}, where a number or a "
                "label is needed. Convert the column."
            )
    size = _BATCH_CELLS // len(used) + 1
    scan = scan.select(pl.nth(j).alias(str(j)) for j in used)
    for start in range(0, scan.select(pl.len()).collect().item(), size):
        frame = scan.slice(start, size).collect()
        numbers = [frame[str(j)] for j in header.numbers]
        labels = [frame[str(j)].cast(pl.String).str.strip_chars() for j in header.labels]
        if all(column.dtype != pl.String for column in numbers):
            # Float32 stays as it is, so that the fit knows its precision.
            numbers = [x if x.dtype == pl.Float32 else x.cast(pl.Float64) for x in numbers]
            if table := reader.checked(pl.DataFrame(numbers), pl.DataFrame(labels)):
                yield table
                continue
        text = frame.cast(pl.String).fill_null("")
        blank = [""] * frame.height
        columns = [text[str(j)].to_list() if j in used else blank for j in range(len(types))]
        yield reader.convert(list(enumerate(zip(*columns), start + 1)))
