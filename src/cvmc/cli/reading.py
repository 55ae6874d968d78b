"""The options of the commands that read tables, and the note on rows that were skipped."""

import codecs
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter

from cvmc.core.errors import InputError
from cvmc.core.findings import Finding
from cvmc.tables.table import DecimalMark, Options

Repeated = Annotated[tuple[str, ...], Parameter(negative=(), json_list=False, show_default=False)]


@Parameter(name="*", group="Reading")
@dataclass(frozen=True)
class Reading:
    """What a file may leave in doubt.

    Parameters
    ----------
    sheet
        The sheet to read, if several have the columns.
    decimal
        The decimal mark, if the numbers do not show it.
    encoding
        The encoding, such as cp1251, of text that is not Unicode or Western European.
    not_missing
        A label that is a name and not a missing value, such as NA for Namibia.
    """

    sheet: str | None = None
    decimal: DecimalMark | None = None
    encoding: str | None = None
    not_missing: Repeated = ()

    @property
    def options(self) -> Options:
        try:
            encoding = self.encoding and codecs.lookup(self.encoding).name.removesuffix("-sig")
        except LookupError:
            raise InputError(
                f"--encoding is {self.encoding!r}. Give a name such as cp1251 or shift_jis."
            ) from None
        return Options(
            sheet=self.sheet, decimal=self.decimal, encoding=encoding, not_missing=self.not_missing
        )


DEFAULT_READING = Reading()


def empty_row_findings(count: int) -> tuple[Finding, ...]:
    """The finding that counts the skipped rows, if there were any."""
    message = (
        f"{count:,} empty {'row was' if count == 1 else 'rows were'} skipped. If such rows stand "
        "for failed draws or missing answers, the rest may not represent the whole."
    )
    return (Finding("empty-rows", message),) if count else ()
