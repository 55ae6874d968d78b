"""A column of labels as its sorted levels, and the level of each row."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.labels import as_labels

# How R, pandas, NumPy, spreadsheets and databases write a missing value in a column of text.
# "None" is not among them, because it is a common answer.
MISSING_LABELS = frozenset({"", "NA", "N/A", "NaN", "nan", "<NA>", "#N/A", "null", "NULL"})


@dataclass(frozen=True)
class Partition:
    """Rows dealt into `count` classes, none of them empty. `codes` is each row's class."""

    codes: Array
    count: int

    @classmethod
    def whole(cls, n: int) -> "Partition":
        """One class that holds all `n` rows."""
        return cls(np.zeros(n, np.intp), 1)

    @classmethod
    def of(cls, keys: Array) -> "Partition":
        """One class for each distinct number, in rising order."""
        if keys.dtype.kind == "i" and int(keys.max()) - int(keys.min()) <= 4 * len(keys):
            offsets = np.subtract(keys, keys.min(), dtype=np.intp)
            is_present = np.zeros(offsets.max() + 1, bool)
            is_present[offsets] = True
            if is_present.all():
                return cls(offsets, len(is_present))
            ranks = is_present.cumsum() - 1
            return cls(ranks[offsets], int(ranks[-1]) + 1)
        distinct, codes = np.unique(keys, return_inverse=True)
        return cls(codes, len(distinct))

    @cached_property
    def examples(self) -> Array:
        """One row of each class."""
        rows = np.empty(self.count, np.intp)
        rows[self.codes] = np.arange(len(self.codes))
        return rows

    @cached_property
    def runs(self) -> tuple[Array, Array]:
        """The rows in order of class, and where each class starts among them."""
        # NumPy sorts short integers by radix, in linear time.
        order = self.codes.astype(np.min_scalar_type(self.count)).argsort(kind="stable")
        sizes = np.bincount(self.codes)
        return order, sizes.cumsum() - sizes

    def crossed(self, other: "Partition") -> "Partition":
        """One class for each pair of classes that occurs, ordered by this one's first."""
        return Partition.of(self.codes * other.count + other.codes)

    def sums(self, values: Array) -> Array:
        """The sum of `values` within each class."""
        if self.count == 1:
            return np.array([values.sum()], np.float64)
        return np.bincount(self.codes, values, self.count)

    def expand(self, per_class: Array) -> Array:
        """Each row's entry of `per_class`, in a form that broadcasts against the rows."""
        return per_class if self.count == 1 else per_class[self.codes]


@dataclass(frozen=True)
class Levels:
    """The distinct `labels` of a column, sorted, and the `rows` that hold each."""

    rows: Partition
    labels: Sequence[Any]

    def label_at(self, row: int) -> Any:
        return self.labels[self.rows.codes[row]]

    def crossed(self, other: "Levels") -> "Levels":
        """One level for each pair of labels that occurs, named by both."""
        rows = self.rows.crossed(other.rows)
        return Levels(rows, [f"{self.label_at(i)}, {other.label_at(i)}" for i in rows.examples])


def as_array(column: Any) -> Any:
    """A series as an array, by its own conversion, which is much quicker than NumPy's."""
    return column.to_numpy() if hasattr(column, "to_numpy") else column


def read_levels(column: Any, name: str, not_missing: Collection[Hashable] = ()) -> Levels:
    """Read an array, or a series of pandas, polars or Arrow. Every row needs a label."""
    rows, labels = _distinct(column, name)
    for level, label in enumerate(labels):
        text = label.decode("latin-1") if isinstance(label, bytes) else label
        if label != label:  # Arrow keeps NaN apart from null
            _require_labels(rows.codes == level, name)
        if (
            isinstance(text, str)
            and text.strip() in MISSING_LABELS
            and not (text in not_missing or text.strip() in not_missing)
        ):
            raise InputError(
                f"The column {name!r} holds {text!r} at row {(rows.codes == level).argmax()}, "
                "which marks a missing value. Fill it in, or give such rows a label of their own. "
                f"If it is a name, pass not_missing={text!r} to Design."
            )
    try:
        order = sorted(range(rows.count), key=labels.__getitem__)
    except TypeError:  # numbers among text
        order = sorted(range(rows.count), key=lambda level: str(labels[level]))
    if order == list(range(rows.count)):
        return Levels(rows, labels)
    ranks = np.argsort(order)
    return Levels(Partition(ranks[rows.codes], rows.count), [labels[level] for level in order])


def _distinct(column: Any, name: str) -> tuple[Partition, list[Any]]:
    """The rows of each distinct label, and the labels, in no particular order."""
    if isinstance(column, np.ma.MaskedArray):
        _require_labels(np.ma.getmaskarray(column), name)
    # The dataframe libraries number their own text many times faster than Python can.
    if hasattr(column, "factorize"):
        codes, labels = column.factorize()
        _require_labels(codes < 0, name)
        return Partition(codes, len(labels)), labels.tolist()
    if hasattr(column, "is_null"):
        import polars as pl

        column = column if isinstance(column, pl.Series) else pl.Series(column)
        if column.dtype in (pl.String, pl.Categorical, pl.Enum):
            _require_labels(column.is_null().to_numpy(), name)
            texts = column.unique().cast(pl.String).sort()
            codes = column.cast(pl.Enum(texts)).to_physical().to_numpy()
            return Partition(codes.astype(np.intp), len(texts)), texts.to_list()
    # NumPy would spell the numbers and gaps among a list's text as text.
    array = np.asarray(as_array(column), object if isinstance(column, list | tuple) else None)
    rows = Partition.of(as_labels(array, f"The column {name!r}"))
    return rows, array[rows.examples].tolist()


def _require_labels(is_missing: Array, name: str) -> None:
    """Refuse a column in which some row has no label."""
    if is_missing.any():
        raise InputError(
            f"The column {name!r} has no label at row {is_missing.argmax()}. Fill it in, or give "
            "such rows a label of their own."
        )
