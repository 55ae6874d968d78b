"""Some of a run's draws, with the function's values there, kept so that they can be replayed.

They show a function that mixes its rows, and one that has changed since a checkpoint was written.
Both often differ only in the tails, so the extremes are kept as well as ordinary draws.
"""

from dataclasses import dataclass

import numpy as np

from cvmc.core.arrays import Array
from cvmc.integration.integrand import Integrand
from cvmc.simulation.row_mixing import require_unmixed as require_same_rows

PROBES = 6
# At most this many draws are kept, holding this many numbers, and one in this many of a short run.
_MOST_DRAWS, _MOST_NUMBERS, _ONE_IN = 2048, 1 << 15, 16
# Extremes are kept for this many outputs, and for the leading coordinates, where a new threshold
# may lie that no value reveals.
_MOST_COLUMNS, _COORDINATES = 64, 4
# Another machine may round differently: by this share of a value, or this many last places.
_DRIFT, _LAST_PLACES = 1e-9, 100
_REMEDY = (
    "Each row is one draw: write axis=1 in a sum, mean, norm or sort. For a function with "
    "randomness of its own, use cvmc.simulate. If it is a solver that shares its steps between "
    "rows, tighten the solver's tolerance."
)


@dataclass(frozen=True)
class Witnesses:
    """Standard coordinates `z`, as (dimension, draws), and the integrand's `table` at them."""

    z: Array
    table: Array

    def __add__(self, other: "Witnesses") -> "Witnesses":
        return Witnesses(np.hstack([self.z, other.z]), np.vstack([self.table, other.table]))

    def thinned(self, draws: int) -> "Witnesses":
        """This call's share of the witnesses for a run of `draws`: extremes, and evenly spaced."""
        count = len(self.table)
        share = max(self._most(draws) * count // draws, 4)
        # The extremes of each of several stretches cost one pass, where sorting would cost many.
        stretches = min(max(share // (4 * len(self._columns)), 1), count & -count)
        stretches = 1 << stretches.bit_length() - 1
        starts = np.arange(0, count, count // stretches)
        chosen = [np.arange(0, count, 2 * count // share | 1)]
        for column in self._columns:
            by_stretch = column.reshape(stretches, -1)
            chosen += [starts + by_stretch.argmin(axis=1), starts + by_stretch.argmax(axis=1)]
        return self._at(np.unique(np.concatenate(chosen)))

    def bounded(self, draws: int) -> "Witnesses":
        """No more than a run of `draws` keeps: half the most extreme, half evenly spaced."""
        count, most = len(self.table), self._most(draws)
        if count <= most:
            return self
        each, order = max(most // (4 * len(self._columns)), 1), np.argsort(self._columns, axis=1)
        spaced = np.linspace(0, count - 1, most // 2).astype(int)
        return self._at(np.unique(np.r_[order[:, :each].ravel(), order[:, -each:].ravel(), spaced]))

    def probes(self) -> "Witnesses":
        """Six of the draws: the first three include the greatest values, the others the least."""
        if len(self.table) == PROBES:
            return self
        count, first, last = len(self.table), self.table[:, 0], self.table[:, -1]
        rows = first.argmax(), count // 2, last.argmax(), count // 3, first.argmin(), last.argmin()
        return self._at(np.array(rows))

    def require_unmixed(self, integrand: Integrand) -> Array:
        """Refuse a function whose value at a draw depends on the other draws in the call.

        This takes `PROBES` evaluations. It returns how far each column moved within the tolerance.
        """
        probes, spread = self.probes(), np.ptp(self.table, axis=0)
        # Neither call has both ends of the range, so a maximum or minimum over rows shows too.
        calls = np.split(probes.z, 2, axis=1)
        again = np.vstack([integrand.table(z.copy()).copy() for z in calls])
        require_unmixed(probes.table, again, integrand.precision, spread)
        return np.asarray(np.abs(again - probes.table).max(axis=0))

    def are_reproduced_by(self, integrand: Integrand) -> bool:
        """Whether the function still has these values, apart from its own rounding."""
        now = Witnesses(self.z, np.array(integrand.table(self.z.copy())))
        if not np.isfinite(now.table).all():
            return False
        tables = self.table, now.table, integrand.precision
        return are_reproduced(*tables) or are_reproduced(
            *tables, 10 * now.require_unmixed(integrand)
        )

    @property
    def _columns(self) -> list[Array]:
        return [*self.table.T[:_MOST_COLUMNS], *self.z[:_COORDINATES]]

    def _most(self, draws: int) -> int:
        affordable = max(_MOST_NUMBERS // (len(self.z) + self.table.shape[1]), 64)
        return max(min(draws // _ONE_IN, _MOST_DRAWS, affordable), PROBES)

    def _at(self, rows: Array) -> "Witnesses":
        return Witnesses(self.z[:, rows], self.table[rows])


def require_unmixed(first: Array, again: Array, precision: float, spread: Array) -> None:
    """Refuse a function whose values at the same draws differ between two calls."""
    require_same_rows(first, again, precision, "The function", _REMEDY, spread)


def are_reproduced(saved: Array, now: Array, precision: float, slack: Array | float = 0.0) -> bool:
    """Whether two tables agree apart from rounding, and from a `slack` for each column."""
    share, sizes = max(_DRIFT, _LAST_PLACES * precision), np.abs(saved)
    return bool((np.abs(now - saved) - share * (sizes + sizes.mean(axis=0)) <= slack).all())
