"""Expected shortfall: the mean of the values beyond a quantile."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from cvmc.core.arrays import Array
from cvmc.core.draft import Draft
from cvmc.core.findings import Finding
from cvmc.core.inputs.columns import Columns
from cvmc.core.records import Tail
from cvmc.core.statistic import Equation, Statistic
from cvmc.statistics.knots import Grid, Root, draws_to_anchor, entry_keys, grids_for, read_levels
from cvmc.statistics.quantile import Band, check_resolution, combined

# The mean of fewer draws from an exponential tail is too skewed for its interval to cover 92%.
_LEAST_BEYOND = 30


@dataclass(frozen=True)
class Shortfall(Statistic):
    """Expected shortfall of each target, also called conditional value at risk.

    Parameters
    ----------
    q : float or sequence of float
        The levels of the quantiles. ``Shortfall(0.99)`` is the mean of the largest 1% of the
        values. Entries run by target, then by level, and have names such as ``"loss es99"``.
    lower : bool
        Whether to average below the quantile. ``Shortfall(0.01, lower=True)`` is the mean of the
        smallest 1%.

    Notes
    -----
    The shortfall is the least value over t of t + E max(Y − t, 0) / (1 − q), which it takes at the
    quantile. So an atom at the quantile counts only as far as is needed to fill the tail, and the
    error of the quantile has no effect at first order. The controls adjust those expectations at
    the knots that `Quantile` uses. The interval needs a finite variance.

    References
    ----------
    Rockafellar and Uryasev (2002), Conditional value-at-risk for general loss distributions.

    Examples
    --------
    The mean of the largest tenth of U² is 0.9033.

    >>> import cvmc
    >>> from cvmc.statistics import Shortfall
    >>> u = np.random.default_rng(1).random(200_000)
    >>> round(cvmc.estimate(u**2, u, 0.5, statistic=Shortfall(0.9)).value, 2)
    0.9
    """

    q: ArrayLike
    lower: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", read_levels(self.q))

    @property
    def anchor_draws(self) -> int:
        return draws_to_anchor(self.q)

    def equation(self, values: Columns, weights: Array | None) -> Equation:
        is_scalar = values.is_vector and isinstance(self.q, float)
        return _Hinges(grids_for(values, weights, self.q), is_scalar, bool(self.lower))


@dataclass(frozen=True, eq=False)
class _Hinges(Equation):
    """The columns are the indicators at all the knots, then the excesses beyond them."""

    grids: tuple[Grid, ...]
    is_scalar: bool
    is_lower: bool

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"{grid.target} es{100 * grid.level:.12g}" for grid in self.grids)

    @property
    def sign(self) -> int:
        return -1 if self.is_lower else 1

    def columns(self, values: Columns) -> Columns:
        indicators, excesses = [], []
        for grid in self.grids:
            indicators += list(grid.indicators(values))
            excess = self.sign * np.asarray(values.vector(grid.column), float)
            excess = excess - self.sign * grid.knots[:, None]
            excesses += list(np.maximum(excess, 0, out=excess))
        names = (
            f"{name}, {kind} {j}"
            for kind in ("knot", "excess")
            for name, grid in zip(self.names, self.grids)
            for j in range(len(grid.knots))
        )
        return Columns("values", (*indicators, *excesses), tuple(names))

    def solve(self, means: Draft) -> Draft:
        band, names = Band.of(self.grids, means), self.names
        knots = len(means.values) // 2
        chances = np.array([g.level if self.is_lower else 1 - g.level for g in self.grids])
        solved = [
            self._shortfall(grid, root, band.shares(at), means.values[knots:][at], chance)
            for grid, root, at, chance in zip(self.grids, band.roots, band.places, chances)
        ]
        values, allowances = np.array(solved).T
        # An excess that is zero on every row adds no error, unless both of an entry's are.
        errors = means.standard_error[band.cells + knots]
        is_alone = np.isnan(errors[::-1]) & ~np.isnan(errors)
        blend = np.where(is_alone, 1.0, np.where(is_alone[::-1], 0.0, band.blend))
        draft = combined(means, band.cells + knots, self.sign * blend / chances, names)
        findings = check_resolution(names, allowances, draft.standard_error)
        for name, grid, chance in zip(names, self.grids, chances):
            if not band.is_exact:
                findings += grid.check_draws(name, means.n, chance, _LEAST_BEYOND)
            if chance > 0.5:
                message = (
                    f"{name!r} is the mean of the {'smallest' if self.is_lower else 'largest'} "
                    f"{100 * chance:.12g}% of the values, which is most of them. For the other "
                    f"tail, set lower={not self.is_lower}."
                )
                findings.append(Finding("wide-tail", message, False, (name,)))
        return replace(
            draft.shifted(values),
            error=draft.error.plus_unshared(allowances),
            is_scalar=self.is_scalar,
            plain=means.plain and self.solve(means.plain),
            tails=tuple(
                Tail(grid.level, root.value, self.is_lower, True, grid.points, grid.shares)
                for grid, root in zip(self.grids, band.roots)
            ),
            keys=entry_keys(self.grids),
        ).noting(*findings)

    def _shortfall(
        self, grid: Grid, root: Root, shares: Array, excesses: Array, chance: float
    ) -> tuple[float, float]:
        """One entry's value, and the allowance for what lies between the knots."""
        bounds = grid.knots + self.sign * excesses / chance
        if grid.is_anchor(shares):
            return bounds[grid.centre], 0.0
        # From each side, take off the triangle between the distribution function and the level.
        cell = slice(root.cell, root.cell + 2)
        triangles = np.abs((shares[cell] - grid.level) * (grid.knots[cell] - root.value)) / 2
        left, right = bounds[cell] - self.sign * triangles / chance
        unseen = 0.0
        if root.allowance:  # a curve makes the two sides err in opposite directions
            slope = np.ptp(shares[cell]) * (root.allowance / np.ptp(grid.knots[cell]))
            unseen = slope * root.allowance / (2 * chance) + abs(right - left) / 2
        return left + root.fraction * (right - left), unseen
