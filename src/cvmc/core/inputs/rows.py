"""Values, controls, weights and group labels that belong together, row by row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import Columns, as_columns
from cvmc.core.inputs.labels import as_labels

_HEAVIEST = 1e295


@dataclass(frozen=True)
class Rows:
    """A chunk of draws. It may still hold NaN: the pass finds those at no extra cost."""

    values: Columns
    controls: Columns
    weights: Array | None = None
    labels: Array | None = None

    @property
    def n(self) -> int:
        return self.values.n

    @property
    def width(self) -> int:
        return self.controls.width + self.values.width

    @property
    def precision(self) -> Array:
        return np.concatenate([self.controls.precision, self.values.precision])

    def take(self, rows: slice | Array) -> Array:
        """The chosen rows as a new matrix: controls first, then values."""
        return np.concatenate([self.controls.take(rows), self.values.take(rows)], axis=1)

    def sliced(self, rows: slice) -> "Rows":
        return Rows(
            self.values.sliced(rows),
            self.controls.sliced(rows),
            None if self.weights is None else self.weights[rows],
            None if self.labels is None else self.labels[rows],
        )

    def require_finite(self, first_row: int = 0) -> None:
        self.values.require_finite(first_row)
        self.controls.require_finite(first_row)


def read_rows(values: Any, controls: Any, weights: Any, groups: Any, first_row: int = 0) -> Rows:
    """Validate the arguments' types, shapes and weights."""
    targets = as_columns(values, "values")
    if targets.width == 0:
        raise InputError("values has no columns.")
    rows = Rows(
        targets,
        as_columns(np.empty((targets.n, 0)) if controls is None else controls, "controls"),
        None if weights is None else read_weights(weights, first_row),
        None if groups is None else as_labels(groups),
    )
    for role, given, length in (
        ("controls", controls, rows.controls.n),
        ("weights", weights, rows.n if rows.weights is None else len(rows.weights)),
        ("groups", groups, rows.n if rows.labels is None else len(rows.labels)),
    ):
        if length != rows.n:
            transposed = role == "controls" and rows.controls.width == rows.n
            raise InputError(
                f"values has {rows.n} rows, but {role} has {length}. "
                + ("Transpose it: each draw is a row." if transposed else "Each draw is a row.")
            )
        _require_aligned(values, given, role)
    return rows


def read_weights(weights: Any, first_row: int = 0) -> Array:
    """One finite, non-negative float64 a row."""
    columns = as_columns(weights, "weights")
    if columns.width != 1:
        raise InputError(f"weights has {columns.width} columns. Give one weight a row.")
    vector = columns.take(slice(None))[:, 0]
    if not (vector.min(initial=0.0) >= 0 and vector.max(initial=0.0) < _HEAVIEST):
        columns.require_finite(first_row)
        row = int(np.argmax((vector < 0) | (vector >= _HEAVIEST)))
        fault = "negative" if vector[row] < 0 else "too large to sum"
        raise InputError(
            f"weights is {fault} ({vector[row]:g}) at row {first_row + row}. "
            "From log weights, pass exp(log_weights - log_weights.max())."
        )
    return vector


def join_rows(chunks: Sequence[Rows]) -> Rows:
    """The chunks, copied into one."""
    first = chunks[0]
    return Rows(
        Columns("values", np.concatenate([chunk.values.take(slice(None)) for chunk in chunks])),
        Columns("controls", np.concatenate([chunk.controls.take(slice(None)) for chunk in chunks])),
        None if first.weights is None else np.concatenate([chunk.weights for chunk in chunks]),
        None if first.labels is None else np.concatenate([chunk.labels for chunk in chunks]),
    )


def _require_aligned(values: Any, other: Any, role: str) -> None:
    """Rows pair by position, so two pandas objects sorted differently would pair wrongly."""
    left, right = getattr(values, "index", None), getattr(other, "index", None)
    if left is None or right is None or not (hasattr(left, "equals") and hasattr(right, "equals")):
        return
    if not left.equals(right) and left.isin(right).all():
        raise InputError(
            f"values and {role} have the same index labels in a different order, and rows are "
            f"paired by position. Align them first, with {role}.loc[values.index]."
        )
