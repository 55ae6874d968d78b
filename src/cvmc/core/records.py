"""What an estimate remembers about how it was made."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, overload

from cvmc.core.arrays import Array


@dataclass(frozen=True)
class Control:
    """One control, its declared mean, and the check of that mean.

    Attributes
    ----------
    mean, mean_standard_error : float
        As declared. The error is zero for a mean that is known exactly.
    reason : str or None
        Why the mean holds, as given with `cvmc.Mean`.
    t_statistic : float
        The sample mean's distance from the declared one, in standard errors; NaN if not tested.
    detectable_offset : float
        About the smallest mistake in the mean that the check would have reported.
    used : bool
        Whether any target has a non-zero coefficient on it.
    """

    name: str
    mean: float
    mean_standard_error: float
    reason: str | None
    sample_mean: float
    t_statistic: float
    detectable_offset: float
    used: bool


@dataclass(frozen=True, eq=False)
class ControlTable(Sequence[Control]):
    """A sequence of `Control`, stored by column because there may be thousands."""

    names: Sequence[str]
    means: Array
    mean_standard_errors: Array
    reasons: Sequence[str | None]
    sample_means: Array
    t_statistics: Array
    detectable_offsets: Array
    used: Array

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Control]:
        return map(self.__getitem__, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Control: ...
    @overload
    def __getitem__(self, index: slice) -> list[Control]: ...
    def __getitem__(self, index: int | slice) -> Control | list[Control]:
        if isinstance(index, slice):
            return [self[j] for j in range(len(self))[index]]
        return Control(
            self.names[index],
            float(self.means[index]),
            float(self.mean_standard_errors[index]),
            self.reasons[index],
            float(self.sample_means[index]),
            float(self.t_statistics[index]),
            float(self.detectable_offsets[index]),
            bool(self.used[index]),
        )

    def __repr__(self) -> str:
        return repr(self[:])


class RowTable(NamedTuple):
    """A few rows of controls (r, k) and values (r, m), each with its weight.

    As `Draft.sample` they are evenly spaced draws, and `positions` is each one's row. As
    `Draft.trace` they are the jackknife blocks' means, and `positions` counts the rows up to
    each block's end.
    """

    positions: Array
    controls: Array
    values: Array
    weights: Array | None


class Tail(NamedTuple):
    """The distribution behind a quantile or a shortfall, for plots.

    Attributes
    ----------
    level, quantile : float
        The level that was asked for, and the estimated quantile there.
    is_lower : bool
        Whether the tail of interest is the lower one.
    is_shortfall : bool
        Whether the entry is the mean beyond the quantile, and not the quantile itself.
    points, shares : arrays
        Some of the values in rising order, and the share of the draws at or below each.
    """

    level: float
    quantile: float
    is_lower: bool
    is_shortfall: bool
    points: Array
    shares: Array
