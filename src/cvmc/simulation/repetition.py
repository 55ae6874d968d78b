"""Detect a simulator whose batches repeat because it does not take its randomness from `rng`.

Repeated draws count as independent ones, so the interval shrinks around the wrong value. A worker
takes a `Fingerprint` of each batch, and the driver shows them in turn to one `RepetitionCheck`.
"""

import hashlib
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError

REMEDY = (
    "Take all randomness from `rng`: pass random_state=rng to SciPy's rvs, call rng's methods in "
    "place of np.random's, and seed any other generator or JAX key with rng.integers(2**32)."
)
# This many distinct numbers do not recur in one order by chance. Only the first columns are kept.
_LEADING_ROWS, _LEADING_COLUMNS = 16, 8
# The chance of a false alarm at each batch, small enough for runs of 100,000 batches.
_LOG_FALSE_ALARM = math.log(1e-8)
# Repeats show early, so later batches are compared but not remembered.
_MOST_REMEMBERED = 4096


class Fingerprint(NamedTuple):
    """Enough of one call's values to recognise them.

    `leading` is the first rows. If the call left its generator unused, `digest` identifies all the
    rows, and `log_chance` bounds the log probability of independent draws giving exactly those.
    """

    leading: Array
    digest: bytes | None = None
    log_chance: float = 0.0

    @classmethod
    def of(cls, values: Array, uses_rng: bool) -> "Fingerprint":
        """`values` has one row a draw and one column a target."""
        leading = values[:_LEADING_ROWS, :_LEADING_COLUMNS].copy()
        if uses_rng:
            return cls(leading)
        column = max(values.T[:_LEADING_COLUMNS], key=lambda each: np.count_nonzero(np.diff(each)))
        counts = np.unique(column, return_counts=True)[1]
        # No distribution makes a sample likelier than its own frequencies do. Sorting voids this.
        log_chance = float(counts @ np.log(counts / len(column)))
        if len(counts) < len(column) and _is_monotone(column):
            log_chance = 0.0
        return cls(leading, hashlib.sha256(column.tobytes()).digest(), log_chance)


@dataclass
class RepetitionCheck:
    """The batches seen so far. `log_chance` bounds that of the latest unbroken run of repeats."""

    subject: str = "The simulator"
    columns: set[bytes] = field(default_factory=set)
    digests: set[bytes] = field(default_factory=set)
    log_chance: float = 0.0

    def require_fresh(self, batch: Fingerprint) -> None:
        """Remember a batch, and raise `InputError` if chance cannot explain its repeats."""
        if batch.digest in self.digests:
            any_match = batch.log_chance + math.log(len(self.digests))
            self.log_chance = min(self.log_chance + any_match, 0.0)
        else:
            self.log_chance = 0.0
        keys = [column.tobytes() for column in batch.leading.T]
        if self.log_chance < _LOG_FALSE_ALARM or any(
            key in self.columns and _is_irregular(column)
            for key, column in zip(keys, batch.leading.T)
        ):
            raise InputError(
                f"{self.subject} returned the same draws in two batches, so it has a fixed seed or "
                f"key, or a copy of another generator. {REMEDY}"
            )
        if len(self.columns) + len(self.digests) < _MOST_REMEMBERED:
            self.columns.update(keys)
            if batch.digest is not None:
                self.digests.add(batch.digest)


def _is_irregular(column: Array) -> bool:
    """Whether a column looks like continuous draws, and not like counts or a fixed grid."""
    return len(set(column.tolist())) == _LEADING_ROWS and not _is_monotone(column)


def _is_monotone(column: Array) -> bool:
    return bool((column[1:] >= column[:-1]).all() or (column[1:] <= column[:-1]).all())
