"""Stata, SPSS and SAS transport files, whose numeric codes may carry labels.

Values that the file declares missing are read as gaps. Any other labelled code may be a quantity,
as with 80 for "80 or older", or no quantity at all, as with 99 for "Refused". Only the user can
tell, so such a column is not read as numbers until they have.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO

import polars as pl

from cvmc.core.errors import InputError
from cvmc.core.extras import require
from cvmc.core.findings import listing
from cvmc.tables.frames import read_frame
from cvmc.tables.header import Header, require_columns
from cvmc.tables.names import NameIndex
from cvmc.tables.table import Request, Table

# The first bytes of each format, and the function of pyreadstat that reads it.
SIGNATURES = {
    rb"<stata_dta>|[h-s][\x01\x02]\x01\0": "read_dta",
    rb"\$FL[23]@\(#\)": "read_sav",
    rb"HEADER RECORD\*{7}LIB": "read_xport",
}


def read_labelled(file: IO[bytes], function: str, place: str, request: Request) -> Iterator[Table]:
    """The requested columns. Labels come as their codes, with the texts in `Table.categories`."""
    pyreadstat = require("pyreadstat", "survey")
    read, options = getattr(pyreadstat, function), {"output_format": "polars"}
    if request.encoding:
        options["encoding"] = request.encoding
    try:
        names = read(file, metadataonly=True, **options)[1].column_names
        header = require_columns(Header.of(names, request), place)
        file.seek(0)
        used = [names[j] for j in sorted({*header.numbers, *header.labels})]
        frame, meta = read(file, usecols=used, **options)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from error
    frame = frame.select(_with_whole_codes(column) for column in frame)
    texts = {
        name: {_spelled(code): text for code, text in sorted(labels.items(), key=_code_order)}
        for name, labels in meta.variable_value_labels.items()
    }
    for j in header.numbers:
        _require_quantities(frame[names[j]], texts.get(names[j], {}), header, place)
    columns = (pl.col(name) if name in used else pl.lit(None).alias(name) for name in names)
    for table in read_frame(frame.lazy().select(columns), place, request):
        yield replace(table, categories=texts)


def _with_whole_codes(column: pl.Series) -> pl.Series:
    """The column with its gaps as nulls, and as integers if it holds only whole numbers."""
    if not column.dtype.is_float():
        return column
    column = column.fill_nan(None)
    is_whole = ((column == column.floor()) & (column.abs() < 2**53)).all()
    return column.cast(pl.Int64) if is_whole else column


def _spelled(code: float | str) -> str:
    return str(int(code) if isinstance(code, float) and code.is_integer() else code)


def _code_order(entry: tuple[float | str, str]) -> tuple[bool, float | str]:
    """Numbers in rising order, then text, such as Stata's letters for missing values."""
    return isinstance(entry[0], str), entry[0]


def _require_quantities(
    column: pl.Series, texts: Mapping[str, str], header: Header, place: str
) -> None:
    """Refuse labelled codes that `not_missing` does not list, as COLUMN or as COLUMN=CODE.

    A column of only 0 and 1 is a yes or no, whatever its labels.
    """
    if not texts:
        return
    codes, index = (
        {_spelled(code) for code in column.drop_nulls().unique()},
        NameIndex(header.names),
    )
    for entry in header.request.not_missing:
        name, equals, accepted = (part.strip() for part in entry.partition("="))
        if column.name in [header.names[j] for j in index.matching(name)]:
            codes = {code for code in codes if equals and accepted not in (code, texts.get(code))}
    doubtful = [f"{code} = {text}" for code, text in texts.items() if code in codes]
    if doubtful and not codes <= {"0", "1"}:
        raise InputError(
            f"{place}, column {column.name!r}: it holds the labelled codes "
            f"{listing(doubtful, most=10)}, which would be taken for quantities. If they all are, "
            f"add --not-missing {column.name}. Recode any that stands for no answer, or give it to "
            f"cvmc survey as --missing {column.name}=CODE."
        )
