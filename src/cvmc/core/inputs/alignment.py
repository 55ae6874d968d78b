"""Refuse labelled inputs whose rows would be paired wrongly by position."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cvmc.core.errors import InputError


def require_aligned(named: Mapping[str, object]) -> None:
    """Raise `InputError` if two inputs share row labels but not their positions.

    The inputs are pandas or xarray objects, or mappings, lists or tuples of them; anything else has
    no labels. Indexes with no label in common say nothing about the pairing, and pass.
    """
    first_along: dict[object, tuple[str, Any]] = {}
    for role, given in named.items():
        if given is None or isinstance(given, np.ndarray):
            continue
        for name, axis, index in _indexes(role, given):
            first_name, first = first_along.setdefault(axis, (name, index))
            if len(first) != len(index) or first.equals(index) or first.nlevels != index.nlevels:
                continue
            is_shared = first.isin(index)
            if is_shared.any():
                how = "the same" if is_shared.all() else "some of the same"
                raise InputError(
                    f"{first_name} and {name} have {how} index labels in a different order, and "
                    "rows are paired by position. Align them first, with .loc or .sel; or, if the "
                    "positions are right, pass .to_numpy()."
                )


def _indexes(name: str, given: Any) -> Iterator[tuple[str, object, Any]]:
    """Each pandas index in `given`, with its axis: 0 for the rows, or an xarray dimension."""
    if isinstance(given, Mapping):
        for key, entry in given.items():
            yield from _indexes(f"{name}[{key!r}]", entry)
    elif isinstance(given, list | tuple):
        if given and hasattr(given[0], "equals"):
            for position, entry in enumerate(given):
                yield from _indexes(f"{name}[{position}]", entry)
    elif hasattr(given, "dims") and hasattr(given, "indexes"):
        for position, dimension in enumerate(given.dims):
            if dimension in given.indexes:
                yield name, dimension, given.indexes[dimension]
                if position == 0:
                    yield name, 0, given.indexes[dimension]
    elif hasattr(getattr(given, "index", None), "equals"):
        yield name, 0, given.index
