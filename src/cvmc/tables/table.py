"""What is asked of a file, and what comes back."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import polars as pl

from cvmc.core.errors import InputError
from cvmc.core.findings import listing

DecimalMark = Literal[".", ","]


@dataclass(frozen=True)
class Request:
    """The columns to read, by name or wildcard; `read_chunks` describes each field."""

    numbers: tuple[str, ...]
    labels: tuple[str, ...] = ()
    non_negative: tuple[str, ...] = ()
    finite: bool = True
    sheet: str | None = None
    decimal: DecimalMark | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.numbers + self.labels))


@dataclass(frozen=True, eq=False)
class Table:
    """Rows of the columns that were asked for, under the names that the file gives them.

    Attributes
    ----------
    numbers, labels : polars.DataFrame
        Floats and strings, without gaps.
    matches : mapping
        The columns that each requested name or wildcard stands for.
    header : tuple of str
        The names of all the file's columns.
    settings : mapping
        The ``# key = value`` comments above the header, as Stan writes them.
    """

    numbers: pl.DataFrame
    labels: pl.DataFrame
    matches: Mapping[str, tuple[str, ...]]
    header: tuple[str, ...]
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def n(self) -> int:
        return max(self.numbers.height, self.labels.height)

    def emptied(self) -> "Table":
        return replace(self, numbers=self.numbers.clear(), labels=self.labels.clear())

    def name(self, asked: str) -> str:
        """The one column that `asked` stands for."""
        found = self.matches[asked]
        if len(found) != 1:
            raise InputError(f"{asked!r} matches {listing(found)}, but one column is needed here.")
        return found[0]


def joined(tables: Iterable[Table]) -> Table:
    """The rows of tables that have the same columns, with the numbers as Float64."""
    chunks = list(tables)
    return replace(
        chunks[0],
        numbers=pl.concat([x.numbers for x in chunks], how="vertical_relaxed", rechunk=True).cast(
            pl.Float64
        ),
        labels=pl.concat([x.labels for x in chunks], rechunk=True),
    )
