"""Arguments that count something."""

from numbers import Real
from typing import Any

from cvmc.core.errors import InputError


def whole_number(name: str, given: Any, least: int) -> int:
    """`given` as an int; 1e6 counts as whole."""
    is_number = isinstance(given, Real) and not isinstance(given, bool)
    if not (is_number and least <= given < 2**62 and given == int(given)):
        raise InputError(f"{name} is {given!r}. Give a whole number, at least {least}.")
    return int(given)
