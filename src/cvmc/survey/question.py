"""The columns that one estimate asks for, and the rows that have answered them."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, listing
from cvmc.core.inputs.frame import Names, as_names
from cvmc.core.inputs.levels import Levels
from cvmc.core.inputs.options import require_choice
from cvmc.survey.estimands import Domains, Variable
from cvmc.survey.frame import Members, SurveyFrame

NanPolicy = Literal["raise", "omit"]

# Each category is a column of numbers while its share is estimated.
MOST_PROPORTION_CELLS = 50_000_000


class Question:
    """Reads the columns of one estimate, and narrows `members` to the rows that have them all."""

    def __init__(
        self, frame: SurveyFrame, members: Members, by: Names | None, nan_policy: NanPolicy
    ) -> None:
        require_choice("nan_policy", nan_policy, get_args(NanPolicy))
        self.frame, self.members, self.omit = frame, members, nan_policy == "omit"
        self.omitted: dict[str, int] = {}
        self.by = [] if by is None else as_names(by, "by")
        self._by_levels = [self.categories(name, "by") for name in self.by]

    def numbers(self, name: str, role: str) -> Array:
        column, members = self.frame.answers(name, role, self.members, self.omit)
        self.members = self._noted(name, members)
        return column

    def categories(self, name: str, role: str) -> Levels:
        levels, members = self.frame.categories(name, role, self.members, self.omit)
        self.members = self._noted(name, members)
        return levels

    def variables(
        self, names: Names, denominator: Array | None, suffix: str = ""
    ) -> list[Variable]:
        """Each named column among its own respondents, so that one's gaps cost no other."""
        variables = []
        for name in dict.fromkeys(as_names(names, "values")):
            column, members = self.frame.answers(name, "values", self.members, self.omit)
            variables.append(
                Variable.of(f"{name}{suffix}", column, denominator, self._noted(name, members))
            )
        respondents = [x.members for x in variables if x.members is not None]
        if len(respondents) == len(variables):
            self.members = np.any(respondents, axis=0)
        return variables

    def indicators(self, levels: Levels) -> dict[str, Array]:
        """For each label that the members have, the column that is 1 on its rows."""
        codes, n = levels.rows.codes, self.frame.n
        present = np.flatnonzero(np.bincount(codes, self.members)).tolist()
        if n * len(present) > MOST_PROPORTION_CELLS:
            raise InputError(
                f"{len(present):,} categories ({listing(levels.labels)}) on {n:,} rows are past "
                f"the limit of {MOST_PROPORTION_CELLS:,} cells. Merge categories, or count them "
                "with the total of a column of ones, by this column."
            )
        return {str(levels.labels[j]): (codes == j).astype(np.float64) for j in present}

    def predictors(self, names: Sequence[str], response: str) -> dict[str, Array]:
        """Numeric columns as they are, and an indicator of each category but a column's first."""
        if response in names:
            raise InputError(f"{response!r} is both the response and a predictor. Leave it out.")
        read = {
            name: self.categories(name, "predictors")
            if self.frame.holds_categories(name, "predictors")
            else self.numbers(name, "predictors")
            for name in names
        }
        columns: dict[str, Array] = {}
        for name, column in read.items():
            if isinstance(column, Levels):
                indicators = list(self.indicators(column).items())
                columns |= {f"{name}={label}": x for label, x in indicators[1:] or indicators}
            else:
                columns[name] = column
        return columns

    def domains(self) -> Domains:
        return Domains.of(self._by_levels, self.members, self.frame.n)

    def findings(self) -> tuple[Finding, ...]:
        counts = [f"{count:,} for {name!r}" for name, count in self.omitted.items()]
        message = (
            f"Rows without an answer were left out: {', '.join(counts[:8])}"
            f"{' and more' * (len(counts) > 8)}. The estimates describe those who would answer, "
            "and a total counts only them."
        )
        return (Finding("missing-answers", message),) if counts else ()

    def _noted(self, name: str, members: Members) -> Members:
        """Count the rows that a column leaves out of the present members."""
        if members is not None and members is not self.members:
            before = self.frame.n if self.members is None else np.count_nonzero(self.members)
            if not (after := np.count_nonzero(members)):
                raise InputError(f"No row that is left has an answer in the column {name!r}.")
            if after < before:
                self.omitted[name] = int(before - after)
        return members
