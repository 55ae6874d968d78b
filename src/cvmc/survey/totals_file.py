"""Known totals from a table with one row for each total or count."""

import os
from typing import Unpack
from unicodedata import normalize

from cvmc.core.errors import InputError
from cvmc.tables import read_table
from cvmc.tables.table import Options

KnownTotals = dict[str, float | dict[str, float]]


def read_totals_file(path: str | os.PathLike[str], **options: Unpack[Options]) -> KnownTotals:
    """Read the columns ``column``, ``category`` and ``total``. A numeric total has no category."""
    options |= Options(optional=["category"], is_sample=False)
    table = read_table(path, ["total"], ["column", "category"], **options)
    names, categories = (table.labels[table.name(role)] for role in ("column", "category"))
    known: KnownTotals = {}
    for name, category, total in zip(names, categories, table.numbers[table.name("total")]):
        add_total(known, name, category, total)
    return known


def add_total(known: KnownTotals, name: str, category: str | None, total: float) -> None:
    """Record a column's total or a category's count, which must not have been given already."""
    counts = known.get(name, {})
    if not isinstance(counts, dict) or (counts and category is None):
        raise InputError(f"{name!r} has more than one total, or a count too. Keep one.")
    if category is None:
        known[name] = total
        return
    if (category := normalize("NFC", category)) in counts:
        raise InputError(
            f"The category {category!r} of {name!r} has more than one count. Keep one."
        )
    known[name] = counts | {category: total}
