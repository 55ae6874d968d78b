"""Arrays, series and dataframes as named numeric columns, without copying them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.core.errors import InputError
from cvmc.core.findings import listing

_SCAN_ROWS = 1 << 16


@dataclass(frozen=True)
class Columns:
    """A table of numbers: one matrix, or one vector a column as dataframes store them."""

    role: str
    data: Array | tuple[Array, ...]
    given_names: tuple[str, ...] | None = None
    is_vector: bool = False

    @property
    def n(self) -> int:
        return len(self.data[0] if isinstance(self.data, tuple) else self.data)

    @property
    def width(self) -> int:
        return len(self.data) if isinstance(self.data, tuple) else int(self.data.shape[1])

    @property
    def names(self) -> tuple[str, ...]:
        if self.given_names is not None:
            return self.given_names
        stem = self.role.removesuffix("s")
        return (stem,) if self.is_vector else tuple(f"{stem}[{j}]" for j in range(self.width))

    @property
    def precision(self) -> Array:
        """The relative spacing of the numbers that each column was stored in."""
        if isinstance(self.data, tuple):
            return np.array([_spacing(column) for column in self.data])
        return np.full(self.width, _spacing(self.data))

    def take(self, rows: slice | Array) -> Array:
        """The chosen rows as a float64 matrix: a view if possible, so never write to it."""
        if isinstance(self.data, tuple):
            return np.array([column[rows] for column in self.data], dtype=np.float64).T
        if isinstance(rows, slice) or not self.data.flags.c_contiguous:
            return np.asarray(self.data[rows], dtype=np.float64)
        return np.asarray(self.data.take(rows, axis=0), dtype=np.float64)

    def vector(self, column: int) -> Array:
        return self.data[column] if isinstance(self.data, tuple) else self.data[:, column]

    def sliced(self, rows: slice) -> "Columns":
        if isinstance(self.data, tuple):
            return replace(self, data=tuple(column[rows] for column in self.data))
        return replace(self, data=self.data[rows])

    def ordered_as(self, names: Sequence[str]) -> "Columns":
        """The same columns in the order of `names`; unnamed columns are taken by position."""
        if self.width != len(names) or (self.given_names and set(self.given_names) != set(names)):
            raise InputError(
                f"{self.role} has the columns {listing(self.names)}, but the earlier rows had "
                f"{listing(names)}. Give the same columns every time."
            )
        if self.given_names is None or self.given_names == tuple(names):
            return self
        by_name = {name: self.vector(j) for j, name in enumerate(self.given_names)}
        return replace(self, data=tuple(by_name[name] for name in names), given_names=tuple(names))

    def require_finite(self, first_row: int = 0) -> None:
        """Raise `InputError` at the first NaN or infinity, counting rows from `first_row`."""
        for start in range(0, self.n, _SCAN_ROWS):
            tile = self.take(slice(start, start + _SCAN_ROWS))
            finite = np.isfinite(tile)
            if not finite.all():
                row, column = np.argwhere(~finite)[0]
                found = "NaN or missing" if np.isnan(tile[row, column]) else "infinite"
                raise InputError(
                    f"{self.role}: column {self.names[column]!r} is {found} at row "
                    f"{first_row + start + row}. Find out why before you remove such rows: "
                    "dropping them can change the mean."
                )


def as_columns(table: Any, role: str) -> Columns:
    """Read an array, sequence, mapping, series or dataframe. `role` names it in messages."""
    if isinstance(table, Columns):
        return table
    if isinstance(table, Mapping):
        return _from_vectors(list(table), list(table.values()), role)
    if not isinstance(table, np.ndarray | list | tuple):
        import narwhals.stable.v2 as nw

        if nw.dependencies.is_pandas_like_dataframe(table):
            # Unlike narwhals, this admits repeated labels, so the message about them is ours.
            return _from_vectors(list(table.columns), [part for _, part in table.items()], role)
        wrapped = nw.from_native(table, pass_through=True, allow_series=True)
        if isinstance(wrapped, nw.LazyFrame):
            raise InputError(f"{role} is a lazy frame. Collect it, or feed it to an Accumulator.")
        if isinstance(wrapped, nw.DataFrame):
            return _from_vectors(wrapped.columns, list(wrapped.iter_columns()), role)
        if isinstance(wrapped, nw.Series):
            names = (wrapped.name,) if isinstance(wrapped.name, str) and wrapped.name else None
            vector = _numeric(wrapped, role, names or (role.removesuffix("s"),))
            return Columns(role, vector[:, None], names, is_vector=True)
    array = _numeric(table, role, None)
    if array.ndim not in (1, 2):
        raise InputError(
            f"{role} has shape {array.shape}. Give one row a draw: shape (n,) or (n, columns)."
        )
    return Columns(role, array[:, None] if array.ndim == 1 else array, None, array.ndim == 1)


def _from_vectors(labels: Sequence[Any], vectors: Sequence[Any], role: str) -> Columns:
    names = tuple(map(str, labels))
    if not names:
        raise InputError(f"{role} has no columns.")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"{role} has more than one column named {listing(repeated)}. Rename them.")
    arrays = tuple(_numeric(vector, role, (name,)) for name, vector in zip(names, vectors))
    for name, array in zip(names, arrays):
        if array.ndim != 1 or array.shape != arrays[0].shape:
            raise InputError(
                f"{role}: column {name!r} has shape {array.shape}, and column {names[0]!r} has "
                f"{arrays[0].shape}. Each column must be a vector with one entry a row."
            )
    return Columns(role, arrays, names)


def _numeric(entries: Any, role: str, names: Sequence[str] | None) -> Array:
    """`entries` as an array of real numbers, with NaN for what is missing."""
    if isinstance(entries, np.ma.MaskedArray) and entries.dtype.kind in "fiub":
        entries = np.ma.filled(entries.astype(np.result_type(entries.dtype, np.float32)), np.nan)
    try:
        array = np.asarray(entries)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{role} is not a rectangular table of numbers: {error}") from error
    if array.dtype.kind in "fiub" or array.ndim not in (1, 2):
        return array
    if array.dtype.kind in "US" and not isinstance(entries, np.ndarray):
        array = np.asarray(entries, dtype=object)  # so that the numbers among the text stay numbers
    numbers = np.empty(array.shape)
    for index, entry in np.ndenumerate(array):
        if isinstance(entry, Real | Decimal | np.bool_) and not isinstance(entry, np.timedelta64):
            numbers[index] = float(entry)
        elif entry is None or type(entry).__name__ == "NAType":
            numbers[index] = np.nan
        else:
            column = repr(names[0]) if names else index[1] if array.ndim == 2 else 0
            shown = str(entry) if isinstance(entry, str) else entry
            kind = "text" if isinstance(entry, str | bytes) else type(entry).__name__
            raise InputError(
                f"{role}: column {column} holds {shown!r} ({kind}) at row {index[0]}, where a real "
                "number is needed. Convert the column, or leave it out."
            )
    return numbers


def _spacing(array: Array) -> float:
    is_short_float = array.dtype.kind == "f" and array.dtype.itemsize < 8
    return float(np.finfo(array.dtype).eps) if is_short_float else EPS
