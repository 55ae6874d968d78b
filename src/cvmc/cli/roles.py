"""Which column is a target, a control or a weight, and what was declared of each control."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import polars as pl

from cvmc.core.arrays import Array
from cvmc.core.by_level import require_few_entries
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.core.inputs.labels import as_labels
from cvmc.core.inputs.levels import read_levels
from cvmc.core.inputs.rows import Rows, read_rows
from cvmc.tables import Table
from cvmc.tables.names import NameIndex, is_wildcard


@dataclass(frozen=True)
class Roles:
    """The columns of each role, as the first file spells them."""

    targets: tuple[str, ...]
    controls: tuple[str, ...]
    weights: str | None
    groups: str | None
    by: str | None = None
    are_logs: bool = False  # whether the weights are logarithms
    suffix: str = ""  # what follows each target's name in the result

    @classmethod
    def of(
        cls,
        table: Table,
        targets: Sequence[str],
        controls: Sequence[str],
        weights: str | None,
        groups: str | None,
        by: str | None = None,
    ) -> "Roles":
        """A wildcard leaves out the columns that another role names more narrowly."""
        special = [name for name in (weights, groups, by) if name is not None]

        def reach(asked: str) -> int:
            return len(table.matches[asked]) + is_wildcard(asked)

        def columns(own: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
            chosen = []
            for asked in own:
                narrower = [other for other in others if reach(other) < reach(asked)]
                taken = {name for other in narrower for name in table.matches[other]}
                left = [name for name in table.matches[asked] if name not in taken]
                if not left:
                    raise InputError(
                        f"{asked!r} matches only {listing(table.matches[asked])}, already in "
                        "another role. Correct the pattern, or leave it out."
                    )
                chosen += left
            return tuple(dict.fromkeys(chosen))

        return cls(
            columns(targets, [*controls, *special]),
            columns(controls, [*targets, *special]),
            None if weights is None else table.name(weights),
            None if groups is None else table.name(groups),
            None if by is None else table.name(by),
        )

    def values(self, table: Table) -> dict[str, Array]:
        return {name + self.suffix: _vector(table, name) for name in self.targets}

    def control_values(self, table: Table) -> dict[str, Array] | None:
        return {name: _vector(table, name) for name in self.controls} or None

    def row_weights(self, table: Table) -> Array | None:
        return None if self.weights is None else _vector(table, self.weights)

    def row_groups(self, table: Table) -> Array | None:
        if self.groups is None:
            return None
        return _group_keys(table.labels[_spelling(table, self.groups)])

    def rows(self, table: Table) -> Rows:
        weights = self.row_weights(table)
        return read_rows(
            self.values(table),
            self.control_values(table),
            None if self.are_logs else weights,
            self.row_groups(table),
            log_weights=weights if self.are_logs else None,
        )

    def chunks(self, table: Table) -> Iterator[tuple[Hashable, Rows]]:
        """Each level of `by` with its rows; or None with all of them."""
        rows = self.rows(table)
        if self.by is None:
            yield None, rows
            return
        # Programs differ in how they write an accent, and a whole number.
        labels = table.labels[self.by].str.normalize("NFC").str.replace(r"^(-?\d+)\.0$", "$1")
        levels = read_levels(labels, self.by)
        require_few_entries(levels.rows.count)
        order, starts = levels.rows.runs
        for level, chosen in zip(levels.labels, np.split(order, starts[1:])):
            yield level, rows.sliced(chosen)

    def assigned(self, entries: Sequence[str], option: str) -> dict[str, str]:
        """The text that NAME=TEXT entries give each control. A name overrides a wildcard."""
        index, texts, ranks = NameIndex(self.controls), dict[str, str](), dict[str, int]()
        for entry in entries:
            asked, text = name_and_text(entry, option)
            names = [self.controls[j] for j in index.matching(asked)]
            if not text or not names:
                raise InputError(
                    f"{option} is {entry!r}. Give NAME=VALUE, where NAME is among the controls "
                    f"({listing(self.controls) or 'there are none'})."
                )
            rank = len(names) + is_wildcard(asked)
            for name in names:
                if ranks.get(name) == rank and texts[name] != text:
                    raise InputError(
                        f"{option} gives {name!r} both {texts[name]!r} and {text!r}. Keep one."
                    )
                if rank <= ranks.get(name, rank):
                    texts[name], ranks[name] = text, rank
        return texts


def name_and_text(entry: str, option: str) -> tuple[str, str]:
    """Part NAME=TEXT. A number holds no "=", so then the name may; a reason is free text."""
    name, equals, text = entry.partition("=") if option == "--reason" else entry.rpartition("=")
    return (name.strip(), text.strip()) if equals else (entry.strip(), "")


def typed_number(text: str, option: str) -> float:
    """The number in an option: a decimal, or a fraction such as 1/3."""
    try:
        return float(Fraction(text)) if "/" in text else float(text.replace("−", "-"))
    except (ValueError, ArithmeticError) as error:
        raise InputError(
            f"{option} has {text!r} where a number is needed. Write it like 0.5, -2e-3 or 1/3, "
            "and repeat the option for each column."
        ) from error


def _vector(table: Table, name: str) -> Array:
    return table.numbers[_spelling(table, name)].to_numpy()


def _spelling(table: Table, name: str) -> str:
    return table.name(name) if name in table.matches else name


def _group_keys(labels: pl.Series) -> Array:
    """An integer key for each label, alike in every chunk. A whole number is its own key."""
    digits = labels.str.strip_suffix(".0")
    whole = digits.cast(pl.Int64, strict=False)
    is_text = digits.ne_missing(whole.cast(pl.String))
    keys = whole.fill_null(0).to_numpy(writable=True)
    if is_text.any():
        keys[is_text.to_numpy()] = as_labels(labels.filter(is_text).to_numpy())
    return keys
