"""The sample's table, read one named column at a time."""

from collections.abc import Collection, Hashable, Mapping, Sequence, Sized
from functools import reduce
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.core.inputs.alignment import require_aligned
from cvmc.core.inputs.columns import as_columns
from cvmc.survey.levels import Levels, as_array, read_levels

Names = str | Sequence[str]


class Frame:
    """A dataframe or a mapping of columns. `role` says in messages what a column is wanted for."""

    def __init__(self, table: Any, not_missing: str | Collection[str] = ()) -> None:
        self.not_missing = {not_missing} if isinstance(not_missing, str) else set(not_missing)
        if isinstance(table, Mapping) or hasattr(table, "iloc"):
            self.names = list(table)
        else:
            import narwhals.stable.v2 as nw

            wrapped = nw.from_native(table, pass_through=True)
            if not isinstance(wrapped, nw.DataFrame):
                raise InputError(
                    f"frame is a {type(table).__name__}. Give a dataframe held in memory, or a "
                    "mapping from names to columns."
                )
            self.names = wrapped.columns
        self.table = table
        self.n = _shape(table[self.names[0]])[0] if self.names else 0
        if self.n < 2:
            raise InputError(f"frame has {self.n} rows. A sample needs at least two.")
        if isinstance(table, Mapping):
            require_aligned({"frame": table})
        # Columns are read when they are needed, by which time the table may have been sorted.
        self._first_column = table[self.names[0]]

    def numbers(self, name: str, role: str) -> Array:
        """A column as finite float64. It may be the frame's own memory, so never write to it."""
        columns = as_columns({name: as_array(self._column(name, role))}, role)
        numbers = np.ascontiguousarray(columns.data[0], np.float64)
        if not np.isfinite(numbers).all():
            columns.require_finite()
        return numbers

    def numbers_or_constant(self, source: str | float, role: str) -> Array:
        """The named column, or one number repeated on every row."""
        if isinstance(source, int | float | np.number) and source not in self.names:
            return Frame({role: np.full(self.n, source)}).numbers(role, role)
        return self.numbers(source, role)  # type: ignore[arg-type]

    def levels(self, names: Names, role: str, declared: Collection[Hashable] = ()) -> Levels:
        """The labels in a column, or their combinations in several.

        The `declared` labels are known to be names, even if they look like missing values.
        """
        allowed = {*self.not_missing, *declared}
        each = [
            read_levels(self._column(name, role), name, allowed) for name in as_names(names, role)
        ]
        return reduce(Levels.crossed, each)

    def _column(self, name: str, role: str) -> Any:
        """The column as the table holds it, checked to have one entry for each row."""
        if not isinstance(name, str | int):
            raise InputError(
                f"{role} is a {type(name).__name__}. Give the name of a column of the frame."
            )
        if name not in self.names:
            raise InputError(
                f"{role}: the frame has no column {name!r}. It has {listing(self.names, most=12)}."
            )
        column = self.table[name]
        if _shape(column) != (self.n,):
            raise InputError(
                f"{role}: column {name!r} has shape {_shape(column)}, and the frame has "
                f"{self.n:,} rows. Each name must belong to one column with one entry a row."
            )
        require_aligned(
            {"the frame as it was given": self._first_column, f"its column {name!r} now": column}
        )
        return column


def _shape(column: object) -> tuple[int, ...]:
    """A column's shape, without the conversion that `np.shape` makes of a list or Arrow array."""
    return getattr(column, "shape", None) or (len(column) if isinstance(column, Sized) else 0,)


def is_several(names: object) -> bool:
    """Whether this is a collection of names, such as a slice of a pandas frame's columns."""
    return isinstance(names, list | tuple | np.ndarray) or hasattr(names, "get_loc")


def as_names(names: Any, role: str) -> list[Any]:
    """One name or several, as a list."""
    listed = list(names) if is_several(names) else [names]
    if not listed:
        raise InputError(f"{role} is empty. Give at least one column's name.")
    return listed
