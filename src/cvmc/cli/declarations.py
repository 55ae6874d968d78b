"""The controls' means and coefficients, as the command line gives them."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from cyclopts import Parameter

from cvmc.cli.feeding import Reader
from cvmc.cli.reading import Repeated
from cvmc.cli.roles import Roles, name_and_text, typed_number
from cvmc.core.arrays import Array
from cvmc.core.errors import EstimateWarning, InputError
from cvmc.core.findings import listing
from cvmc.core.inputs.options import RowOrder
from cvmc.core.means import Mean
from cvmc.core.text import printable
from cvmc.tables.names import NameIndex
from cvmc.tables.table import joined

Files = Annotated[Repeated, Parameter(consume_multiple=True)]


@Parameter(name="*", group="Controls")
@dataclass(frozen=True)
class Declarations:
    """What is known of the controls.

    Parameters
    ----------
    control
        NAME=MEAN: a column and its true mean. Repeat it, or use a wildcard in the name.
    standard_error
        NAME=ERROR: the standard error of a mean that was itself estimated.
    reason
        NAME=TEXT: why the mean holds, for the record.
    means_from
        Files of extra rows, which give the mean of each control that is named without one.
    includes_sample
        The sample's own rows are among the extra rows.
    means_within
        The means hold within every level of --by, and not only over all the rows.
    check_means
        Test the declared means against the sample.
    coefficients
        NAME=NUMBER: fix a control's coefficient. Commas part the numbers for several targets.
    pilot
        Files of other draws to fit the coefficients on.
    """

    control: Repeated = ()
    standard_error: Repeated = ()
    reason: Repeated = ()
    means_from: Files = ()
    includes_sample: Annotated[bool, Parameter(negative=())] = False
    means_within: Annotated[bool, Parameter(negative=())] = False
    check_means: bool = True
    coefficients: Repeated = ()
    pilot: Files = ()

    def __post_init__(self) -> None:
        unknown = [entry for entry in self.control if not name_and_text(entry, "--control")[1]]
        if unknown and not self.means_from:
            raise InputError(
                f"--control {listing(unknown)} has no mean. Give its true mean as NAME=MEAN, or "
                "extra rows to estimate it from with --means-from."
            )
        if self.means_from and not unknown:
            raise InputError("--means-from needs a control without a mean: give --control NAME.")
        if self.includes_sample and not self.means_from:
            raise InputError("--includes-sample describes extra rows. Give them with --means-from.")
        if self.pilot and self.coefficients:
            raise InputError("--pilot and --coefficients both fix the coefficients. Give one.")

    @property
    def names(self) -> list[str]:
        return [name_and_text(entry, "--control")[0] for entry in self.control]

    def means(self, roles: Roles, read: Reader, row_order: RowOrder) -> dict[str, Mean] | None:
        known = roles.assigned([x for x in self.control if name_and_text(x, "")[1]], "--control")
        errors = roles.assigned(self.standard_error, "--standard-error")
        reasons = roles.assigned(self.reason, "--reason")
        means = {
            name: Mean(
                typed_number(text, "--control"),
                standard_error=typed_number(errors.pop(name, "0"), "--standard-error"),
                reason=reasons.get(name),
            )
            for name, text in known.items()
        }
        if errors:
            raise InputError(
                f"--standard-error is given for {listing(list(errors))}, whose error comes from "
                "--means-from. Leave it out."
            )
        if unknown := [name for name in roles.controls if name not in known]:
            mean = self._from_extra_rows(unknown, roles, read, row_order)
            means |= {x: replace(mean, reason=reasons.get(x, mean.reason)) for x in unknown}
        return means or None

    def fixed_coefficients(self, roles: Roles) -> dict[str, list[float]] | None:
        texts = roles.assigned(self.coefficients, "--coefficients")
        return {
            name: [typed_number(part, "--coefficients") for part in text.split(",")]
            for name, text in texts.items()
        } or None

    def _from_extra_rows(
        self, names: list[str], roles: Roles, read: Reader, row_order: RowOrder
    ) -> Mean:
        """The weights and groups apply to the extra rows too, where those have the columns."""
        role = "log_weights" if roles.are_logs else "non_negative"
        read = partial(read, self.means_from, numbers=names, labels=(), **{role: ()})
        index = NameIndex(next(read(count=False)).header if roles.weights or roles.groups else ())
        weights, groups = (
            [name] if name and index.named(name) else [] for name in (roles.weights, roles.groups)
        )
        tables = read(numbers=names + weights, labels=groups, **{role: weights})
        weight, group = (found[0] if found else None for found in (weights, groups))
        extra = Roles(tuple(names), (), weight, group)
        rows: dict[str, Array] | Iterator[dict[str, Array]]
        if weights or groups:
            table = joined(tables)
            rows, row_weights, row_groups = (
                extra.values(table),
                extra.row_weights(table),
                extra.row_groups(table),
            )
            if roles.are_logs and row_weights is not None:
                row_weights = np.exp(row_weights - row_weights.max())
        else:
            rows, row_weights, row_groups = (extra.values(t) for t in tables if t.n), None, None
        with warnings.catch_warnings(record=True) as doubts:
            warnings.simplefilter("always", EstimateWarning)
            mean = Mean.from_draws(
                rows,
                includes_sample=self.includes_sample,
                weights=row_weights,
                groups=row_groups,
                row_order=row_order,
            )
        for doubt in doubts:
            print(f"cvmc: in the extra rows: {printable(str(doubt.message))}", file=sys.stderr)
        return mean


def typed_levels(texts: Sequence[str], option: str) -> list[float]:
    """The distinct levels of a repeated option, each typed as 0.99 or 99%."""
    levels = [
        typed_number(text.removesuffix("%"), option) / (100 if text.endswith("%") else 1)
        for text in texts
    ]
    for text, level in zip(texts, levels):
        if not 0 < level < 1:
            raise InputError(f"{option} is {text}. Give a level between 0 and 1, as 0.99 or 99%.")
    return list(dict.fromkeys(levels))
