"""Find rows that summarise the others, such as a sum or a mean, which would pass for draws.

A row is a summary if each of its numbers equals a statistic of its column, to the digits shown,
and a draw would seldom do so. The rows that are tested are the last few, the first few, and any
early row that is the running sum or mean, as the first subtotal is.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.tables.numbers import is_number
from cvmc.tables.table import Record, Table

_COLUMNS = 4  # enough to rule out chance
_KEPT_ROWS, _EDGE_ROWS, _FEWEST_ROWS = 1_000, 10, 3
# The chance of a coincidence below which a first or last row is refused. A label or a gap that
# sets the row apart is evidence too. Rows further in are many, so they are held to a hundredth.
_CHANCE, _CHANCE_IF_SET_APART = 1e-4, 0.1


class SummaryRows:
    """Keeps a file's first and last rows, and the moments and range of those in between."""

    def __init__(self) -> None:
        self.rows: Array = np.empty(0)
        self.columns: list[str] = []
        self.first: list[Table] = []
        self.last: list[Table] = []
        # Of the rows in between: count, sum and sum of squares about the first row; range.
        self.moments: Array = np.zeros((3, 1))
        self.low: Array = np.array(np.inf)
        self.high: Array = np.array(-np.inf)

    @np.errstate(all="ignore")
    def add(self, table: Table) -> None:
        if not self.first:  # a column with gaps has no total to compare
            self.columns = [x.name for x in table.numbers if not x.is_nan().any()][:_COLUMNS]
        if not self.columns or "lp__" in table.header:
            return
        if len(self.rows) < _KEPT_ROWS:
            self.first.append(table)
        self.last.append(table)
        while sum(later.n for later in self.last[1:]) >= _KEPT_ROWS:
            del self.last[0]
        new = table.numbers[self.columns].to_numpy().astype(float, copy=False)
        self.rows = self.rows if len(self.rows) else new[:0]
        origin = (self.rows if len(self.rows) else new)[0]
        self.rows = self._ends(np.concatenate([self.rows, self._ends(new, origin)]), origin)

    def _ends(self, rows: Array, origin: Array) -> Array:
        """The first and last rows. Those in between go into the moments and the range."""
        if not len(middle := rows[_KEPT_ROWS:-_KEPT_ROWS]):
            return rows
        self.moments = self.moments + _moments(middle - origin)
        self.low = np.minimum(self.low, middle.min(axis=0))
        self.high = np.maximum(self.high, middle.max(axis=0))
        return np.concatenate([rows[:_KEPT_ROWS], rows[-_KEPT_ROWS:]])

    @np.errstate(all="ignore")
    def require_none(self) -> None:
        """Refuse the first row that summarises others."""
        found: dict[int, str] = {}
        for body, suspects in self._splits():
            statistics = self._statistics(body)
            for row in suspects:
                relation, chance = self._match(row, body, statistics)
                chance *= 1 if row in (0, len(self.rows) - 1) else 100
                if chance < _CHANCE_IF_SET_APART:
                    line, is_set_apart = self._look_up(row, body)
                    if is_set_apart or chance < _CHANCE:
                        side = "below" if row < body.start else "above"
                        found.setdefault(line, f"{relation} of the rows {side} it")
        if found:
            raise InputError(
                f"{self.last[0].place} {min(found)}: its numbers are {found[min(found)]}, so it is "
                "a row of totals or statistics, and not data. Remove every such row or, if it is "
                "data, move it to the middle of the file."
            )

    def _splits(self) -> Iterator[tuple[slice, range]]:
        """Runs of rows that may be the draws, each with the rows that may summarise it."""
        count, early = len(self.rows), self.rows[:_KEPT_ROWS]
        if count <= _FEWEST_ROWS:
            return
        sums, later = np.cumsum(early, axis=0)[:-1], early[1:]
        means = sums / np.arange(1, len(early))[:, None]
        is_close = np.isclose(later, sums, 0.01, 0) | np.isclose(later, means, 0.01, 0)
        found = [int(row) for row in np.flatnonzero(is_close.all(axis=1)) + 1]
        for row in [row for row in found if row >= _FEWEST_ROWS][:_EDGE_ROWS]:
            yield slice(0, row), range(row, row + 1)
        for stop in range(max(count - _EDGE_ROWS, count // 2, _FEWEST_ROWS), count):
            yield slice(0, stop), range(stop, count)
        for start in range(1, min(_EDGE_ROWS // 2, count - _FEWEST_ROWS) + 1):
            yield slice(start, count), range(start)

    def _statistics(self, body: slice) -> dict[str, Array]:
        rows, moments = self.rows[body], _moments(self.rows[body] - self.rows[0])
        low, high, median = rows.min(axis=0), rows.max(axis=0), np.median(rows, axis=0)
        if body.stop > _KEPT_ROWS and self.moments[0, 0]:
            moments, median = moments + self.moments, median * np.nan
            low, high = np.minimum(low, self.low), np.maximum(high, self.high)
        n, total, squares = moments
        mean, variance = self.rows[0] + total / n, (squares - total**2 / n) / (n - 1)
        return {
            "sum": n * mean,
            "grand total": np.where(n > _KEPT_ROWS, n * mean / 2, np.nan),  # after late subtotals
            "mean": mean,
            "standard deviation": np.sqrt(variance),
            "population standard deviation": np.sqrt(variance * (n - 1) / n),
            "standard error": np.sqrt(variance / n),
            "variance": variance,
            "median": median,
            "minimum": low,
            "maximum": high,
            "count": n,
        }

    def _match(self, row: int, body: slice, statistics: dict[str, Array]) -> tuple[str, float]:
        """The statistic that a row comes closest to, and the chance that a draw does as well."""
        cells, rows = self.rows[row], self.rows[body]
        n, sd = statistics["count"], statistics["standard deviation"]
        gaps, rounding = np.abs(np.array([*statistics.values()]) - cells), _last_digit(cells) / 2
        # A spreadsheet sums its numbers before it rounds them for the file.
        slack = np.array([n, n, *[n**0] * 5, *[n * 0] * 4]) / np.sqrt(n)
        gaps[~(gaps <= rounding + slack * _last_digit(rows[-20:]).min(axis=0))] = np.inf
        near, far = rows[:2] if row < body.start else rows[:-3:-1]
        is_next = np.isclose(cells, 2 * near - far, 1e-9, 0) & (sd > 0)  # as on a grid
        distance = np.abs(cells - statistics["mean"])
        excess = np.maximum(cells - statistics["maximum"], statistics["minimum"] - cells)
        if np.isinf(gaps.min(axis=0)).any() or is_next.all():
            # A total is stale once the rows have changed. Any draw is the largest one time in n.
            is_alone = len(rows) == len(self.rows) - 1
            is_stale = is_alone and ((excess > 5 * sd) & (sd > 0)).any()
            return "far outside the range", max(1 / n[0], _CHANCE) if is_stale else 1.0
        is_outside = (excess > sd) & (sd > 0)
        # A column adds evidence only by its spread given the columns before it.
        triangle = np.linalg.qr(np.vstack([rows - rows.mean(axis=0), 0 * cells]), "r")
        spread = np.where(is_outside, distance * n, np.abs(np.diag(triangle)) / len(rows) ** 0.5)
        chances = np.fmin(2 * np.maximum(gaps.min(axis=0), rounding) / spread, 1)
        is_tied = rows == cells
        chance = np.maximum(chances, is_tied.mean(axis=0)).prod()
        if is_tied.all(axis=1).any():  # sorted, resampled and rejected draws repeat whole rows
            chance = max(chance, is_tied.all(axis=1).mean(), _CHANCE)
        return "the " + list(statistics)[gaps[:, chances.argmin()].argmin()], float(chance)

    def _look_up(self, row: int, body: slice) -> tuple[int, bool]:
        """A row's line, and whether it has a kind of cell that the draws nearby never have."""
        shift = 0 if row < _KEPT_ROWS else sum(table.n for table in self.last) - len(self.rows)
        tables = self.first if row < _KEPT_ROWS else self.last

        def records(start: int, stop: int) -> Iterator[Record]:
            for table in tables:
                yield from table.records(slice(max(start, 0), max(stop, 0)))
                start, stop = start - table.n, stop - table.n

        ((line, cells),) = records(row + shift, row + shift + 1)
        nearby = records(max(body.start, row - 200) + shift, min(body.stop, row + 200) + shift)
        # A label that a neighbour shares is that of a group, however new it is.
        beside = [x for at, x in records(row + shift - 1, row + shift + 2) if at != line]
        shared = {cell for other in beside for cell in other if cell.strip()}
        columns = zip(cells, zip(*(others for _, others in nearby)))
        return line, any(x not in shared and _is_novel(x, column) for x, column in columns)


def _moments(rows: Array) -> Array:
    return np.array([[len(rows)] * rows.shape[1], rows.sum(0), np.einsum("ij,ij->j", rows, rows)])


def _last_digit(numbers: Array) -> Array:
    """The place value of each number's last decimal, as far as its twelfth significant digit."""
    steps = 10.0 ** -np.arange(16).reshape(-1, *[1] * numbers.ndim)
    is_whole = np.abs(np.round(numbers / steps) * steps - numbers) <= 1e-13 * np.abs(numbers)
    return np.asarray(np.maximum((steps * is_whole).max(axis=0), 1e-11 * np.abs(numbers)))


def _is_novel(cell: str, column: Sequence[str]) -> bool:
    """Whether the cell's pattern is new, where Good and Turing's estimate makes that rare."""
    own, *others = (
        "0" if is_number(x) else re.sub(r"\d+", "0", x.strip()) for x in (cell, *column)
    )
    return own not in others and [*Counter(others).values()].count(1) <= len(others) / 50
