"""A command's own remedy for an error of the file reader, which does not know its options."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from cvmc.core.errors import InputError


def if_text(columns: Sequence[str], remedy: str) -> dict[str, str]:
    """The remedy for a cell that is not a number, in any of these columns."""
    return {f"column {re.escape(repr(name))}: .* is not a number": remedy for name in columns}


def if_absent(columns: Sequence[str], remedy: str) -> dict[str, str]:
    """The remedy for a file that lacks any of these columns."""
    return {f"no column {re.escape(repr(name))}": remedy for name in columns}


@contextmanager
def suggesting(remedies: Mapping[str, str]) -> Iterator[None]:
    """Add to an error the first remedy whose pattern its message holds."""
    try:
        yield
    except InputError as error:
        for pattern, remedy in remedies.items():
            if re.search(pattern, str(error), re.IGNORECASE):
                raise type(error)(f"{error} {remedy}") from None
        raise
