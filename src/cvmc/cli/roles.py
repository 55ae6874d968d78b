"""Which column is a target, a control or a weight, and what was declared of each control."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import polars as pl

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.core.inputs.labels import as_labels
from cvmc.tables import Table
from cvmc.tables.names import NameIndex, is_wildcard


@dataclass(frozen=True)
class Roles:
    """The columns of each role, as the first file spells them."""

    targets: tuple[str, ...]
    controls: tuple[str, ...]
    weights: str | None
    groups: str | None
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
    ) -> "Roles":
        """A wildcard leaves out the columns that another role names more narrowly."""
        special = [name for name in (weights, groups) if name is not None]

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
        )

    def values(self, table: Table) -> dict[str, Array]:
        return {name + self.suffix: _vector(table, name) for name in self.targets}

    def control_values(self, table: Table) -> dict[str, Array] | None:
        return {name: _vector(table, name) for name in self.controls} or None

    def row_weights(self, table: Table) -> Array | None:
        return None if self.weights is None else _vector(table, self.weights)

    def row_groups(self, table: Table) -> Array | None:
        return None if self.groups is None else _group_keys(table.labels.to_series())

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
    return table.numbers[table.name(name) if name in table.matches else name].to_numpy()


def _group_keys(labels: pl.Series) -> Array:
    """An integer key for each label, alike in every chunk. A whole number is its own key."""
    digits = labels.str.strip_suffix(".0")
    whole = digits.cast(pl.Int64, strict=False)
    is_text = digits.ne_missing(whole.cast(pl.String))
    keys = whole.fill_null(0).to_numpy(writable=True)
    if is_text.any():
        keys[is_text.to_numpy()] = as_labels(labels.filter(is_text).to_numpy())
    return keys
