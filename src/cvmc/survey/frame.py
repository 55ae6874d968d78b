"""The sample's table, with its missing answers and its subsets."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.alignment import require_aligned
from cvmc.core.inputs.frame import Frame, missing_label
from cvmc.core.inputs.levels import Levels

# Which rows an estimate is about, or None for all of them.
Members: TypeAlias = "Array | None"

_OMITTING = (
    "To estimate among those who answered, pass nan_policy='omit'. Do not drop the rows: the "
    "standard error needs the whole design."
)


class SurveyFrame(Frame):
    """A frame that also tells which members of a subset have answered."""

    def numbers_or_constant(self, source: str | float, role: str) -> Array:
        """The named column, or one number repeated on every row."""
        if isinstance(source, int | float | np.number) and source not in self.names:
            return Frame({role: np.full(self.n, source)}).numbers(role, role)
        return self.numbers(source, role)  # type: ignore[arg-type]

    def answers(self, name: str, role: str, members: Members, omit: bool) -> tuple[Array, Members]:
        """A numeric column, and those `members` who answered. Only they are sure to be finite."""
        numbers = self.numbers_with_gaps(name, role)
        is_finite = np.isfinite(numbers)
        if is_finite.all():
            return numbers, members
        is_refused = np.isinf(numbers) if omit else ~is_finite
        if members is not None:
            is_refused &= members
        if is_refused.any():
            row = int(is_refused.argmax())
            is_gap = np.isnan(numbers[row])
            state, remedy = ("NaN or missing", _OMITTING) if is_gap else ("infinite", "Correct it.")
            raise InputError(f"{role}: column {name!r} is {state} at row {row}. {remedy}")
        return numbers, is_finite if members is None else is_finite & members

    def categories(
        self, name: str, role: str, members: Members, omit: bool
    ) -> tuple[Levels, Members]:
        """A column of labels, and those `members` who have one."""
        levels, gaps = self.levels_with_gaps(name, role)
        if gaps is None:
            return levels, members
        if not omit and (refused := gaps if members is None else gaps & members).any():
            raise missing_label(name, levels, refused, _OMITTING)
        return levels, ~gaps if members is None else ~gaps & members

    def mask(self, given: ArrayLike) -> Array:
        """The rows on which a column of flags, or the named one, is true. A gap counts as false."""
        if isinstance(given, str):
            if given not in self.names and set(given) & set("<=>"):
                raise InputError(
                    f"mask is the text {given!r}, which is not a column's name. Give true or false "
                    "for each row, such as frame['age'] >= 18."
                )
            flags = self.numbers_with_gaps(given, "mask")
        elif np.shape(given) != (self.n,):
            raise InputError(
                f"mask is a {type(given).__name__} of shape {np.shape(given)}. Give one true or "
                f"false for each of the frame's {self.n:,} rows, or the name of such a column."
            )
        else:
            require_aligned({"the frame": self._first_column, "mask": given})
            flags = Frame({"mask": given}).numbers_with_gaps("mask", "mask")
        if (is_other := (flags != 0) & (flags != 1) & ~np.isnan(flags)).any():
            raise InputError(
                f"mask is {flags[is_other.argmax()]:g} at row {is_other.argmax()}. Give true or "
                "false for each row, such as frame['age'] >= 18."
            )
        return np.asarray(flags == 1)
