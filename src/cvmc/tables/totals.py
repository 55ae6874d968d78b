"""Notice rows that summarise the others, which would pass for draws."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

_WORDS = (
    "totals?|totale|totaal|totalt|totaux|sum|summe|summa|suma|somme|som|gesamt|gesamtsumme"
    "|gesamtergebnis|insgesamt|mean|mittelwert|moyenne|average|avg"
)
# Every word has one of these letters, and no number does.
_LETTERS = b"tTmMgG"
_LABEL = rf"(?:(?:(?:grand|overall|column|sample|sub)[ -]?)?(?:{_WORDS})|[\w ]+ total)"
_LABEL += r"(?: ?\([^()\n]*\)| of [\w ]+| all[\w ]*| général)?"
_SUMMED_COLUMNS = 8  # enough to rule out chance
_CELL = re.compile(rf"\W*({_LABEL})\W*", re.IGNORECASE)


class TotalLabels:
    """Finds labels such as "Total", unless the file uses them as ordinary categories."""

    def __init__(self) -> None:
        self.categories: set[str] = set()

    def may_be_in(self, block: bytes) -> bool:
        """A quick look at a block of text, which errs towards yes."""
        if not any(letter in block for letter in _LETTERS):
            return False
        text = pl.Series([block.decode(errors="replace")])
        found = text.str.extract_all(rf"(?i)(?-u:\b)(?:sub)?(?:{_WORDS})(?-u:\b)")[0].unique()
        return not {word.lower() for word in found} <= self.categories

    def first_in(self, cells: Sequence[str]) -> int | None:
        """The first row of a column that is labelled as a summary."""
        text = "".join(cells)
        if not any(chr(letter) in text for letter in _LETTERS):
            return None
        labels = {cell for cell in set(cells) if len(cell) < 60 and _CELL.fullmatch(cell)}
        if not labels:
            return None
        rows = defaultdict(list)
        for row, cell in enumerate(cells):
            if cell in labels:
                rows[cell.strip().lower()].append(row)
        for label, found in rows.items():
            # Subtotals stand apart from each other; a category comes often, or in runs.
            if len(found) > 2 and (4 * len(found) >= len(cells) or 1 in np.diff(found)):
                self.categories.update([label, *re.findall(r"\w+", label)])
        return min((rows[label][0] for label in rows.keys() - self.categories), default=None)


class RunningSums:
    """Tells whether the last row is the sum of the others, whatever it is labelled."""

    def __init__(self) -> None:
        self.sums = np.zeros(1)
        self.names: list[str] = []
        self.latest: list[tuple[float, ...]] = []

    def add(self, numbers: pl.DataFrame) -> None:
        if numbers.width:
            columns = [numbers.to_series(j) for j in range(min(numbers.width, _SUMMED_COLUMNS))]
            with np.errstate(all="ignore"):
                self.sums = self.sums + [column.sum() for column in columns]
            self.names = [column.name for column in columns]
            self.latest = [*self.latest, *zip(*(x.tail(100).to_list() for x in columns))][-100:]

    def ends_in_total(self) -> bool:
        if len(self.latest) < 6:
            return False
        rows = np.array(self.latest)
        last, others = rows[-1], np.abs(rows[:-1])
        with np.errstate(all="ignore"):
            is_sum = np.abs(self.sums - 2 * last) <= 1e-4 * np.abs(last)
            # Among a few small counts, such a row can be chance.
            is_telling = (np.abs(last) > 4 * others.max(axis=0)) | (last != np.round(last))
        return bool(is_sum.all() and (is_telling & (np.count_nonzero(others, axis=0) > 4)).any())
