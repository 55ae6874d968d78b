"""Formats whose columns have types: Parquet, Feather, JSON and NumPy's."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from cvmc.core.errors import InputError
from cvmc.tables.cells import CellReader, records_of
from cvmc.tables.header import Header, require_columns
from cvmc.tables.table import Request, Table

_BATCH_CELLS = 1 << 21


def scan_numpy(file: IO[bytes], request: Request) -> pl.LazyFrame:
    """An array's fields or columns, or the requested arrays of an archive, as x or x[0], x[1]."""
    loaded, columns = np.load(file, allow_pickle=False), {}
    for name, array in [("column", loaded)] if isinstance(loaded, np.ndarray) else loaded.items():
        for field in array.dtype.names or [None]:
            part, label = (array[field], field) if field else (array, name)
            for index in np.ndindex(part.shape[1:]) if part.ndim else ():
                columns[f"{label}{list(index) or ''}"] = part[:, *index]
    header = Header.of(list(columns), request)
    used = {name for found in header.matches.values() for name in found}
    lengths = {len(x) for name, x in columns.items() if name in used} or {0}
    # Arrays of another length, such as a run's settings, are not columns of this table.
    return pl.LazyFrame({k: x if len(x) in lengths else None for k, x in columns.items()})


def scan_folder(folder: Path) -> pl.LazyFrame:
    """The Parquet files in a folder, with part.2 before part.10. Markers and checksums are left."""
    paths = [path for path in folder.rglob("[!._]*") if path.suffix in (".parquet", ".parq", ".pq")]
    paths = [x for x in paths if not any(y[0] in "._" for y in x.relative_to(folder).parts)]
    if not paths:
        raise InputError(f"{folder} is a folder without Parquet files. Name the files to read.")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda run: run[0].zfill(20), str(path)))
    return pl.scan_parquet(paths, hive_partitioning=True, glob=False)


def read_frame(scan: pl.LazyFrame, place: str, request: Request) -> Iterator[Table]:
    """The requested columns, a batch of rows at a time."""
    schema = scan.collect_schema()
    header, types = require_columns(Header.of(schema.names(), request), place), schema.dtypes()
    reader = CellReader(header, f"{place}, row")
    used = {*header.numbers, *header.labels}
    for j in used:
        is_plain = types[j].is_numeric() or types[j] in (pl.Boolean, pl.String, pl.Null)
        if not is_plain and (j in header.numbers or types[j].is_nested()):
            raise InputError(
                f"{place}, column {header.names[j]!r}: it holds {types[j].base_type()}, where a "
                "number or a label is needed. Convert the column."
            )
    orders = {
        name: {label: label for label in kind.categories}
        for name, kind in schema.items()
        if isinstance(kind, pl.Enum)
    }
    size = _BATCH_CELLS // len(used) + 1
    for start in range(0, scan.select(pl.len()).collect().item(), size):
        batch = scan.slice(start, size)
        frame = batch.select(pl.nth(j).alias(str(j)) for j in used).collect()
        cells = batch.select(
            (pl.nth(j) if j in used or kind == pl.String else pl.lit("")).alias(str(j))
            for j, kind in enumerate(types)
        )
        records = partial(records_of, cells.with_row_index(offset=start + 1))
        numbers = [frame[str(j)] for j in header.numbers]
        labels = [frame[str(j)].cast(pl.String).str.strip_chars() for j in header.labels]
        table = None
        if all(column.dtype != pl.String for column in numbers):
            # Float32 stays as it is, so that the fit knows its precision.
            numbers = [x if x.dtype == pl.Float32 else x.cast(pl.Float64) for x in numbers]
            table = reader.checked(pl.DataFrame(numbers), pl.DataFrame(labels), records)
        yield replace(table or reader.convert(records(slice(None))), categories=orders)
