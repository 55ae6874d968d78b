"""Totals and ratios by domain, each with the scores whose total has the same error."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array, power_of_two_below
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.survey.levels import Levels, Partition
from cvmc.survey.matrix import Block, Matrix, OneHot

# The result holds the covariance of every pair of estimates.
MOST_ESTIMATES = 5_000


@dataclass(frozen=True)
class Linearisation:
    """Estimates with their Taylor linearisation: they err as `units` times the scores' totals do.

    For ratios, `shares` has a column for each domain whose weighted total is 1.
    """

    values: Array
    scores: Matrix
    units: Array
    shares: Matrix | None


@dataclass(frozen=True)
class Statistic:
    """Each variable's total in each domain, over that of `denominator` if there is one."""

    kind: str
    variables: Mapping[str, Array]
    denominator: Array | None
    domains: Partition
    names: tuple[str, ...]
    is_scalar: bool

    @classmethod
    def of(
        cls,
        kind: str,
        variables: Mapping[str, Array],
        denominator: Array | None,
        by: Levels | None,
        is_scalar: bool,
    ) -> "Statistic":
        """The statistic for each level of `by`, or for the whole population."""
        if by is None:
            whole = Partition.whole(len(next(iter(variables.values()))))
            return cls(kind, variables, denominator, whole, tuple(variables), is_scalar)
        require_few_estimates(len(variables) * by.rows.count)
        prefixes = [""] if is_scalar else [f"{name}: " for name in variables]
        names = tuple(f"{prefix}{label}" for prefix in prefixes for label in by.labels)
        return cls(kind, variables, denominator, by.rows, names, False)

    @cached_property
    def is_proportion(self) -> Array:
        """Whether each estimate is the mean of a column that holds only 0 and 1."""
        is_mean = self.kind in ("mean", "proportion")
        flags = [is_mean and _is_binary(column) for column in self.variables.values()]
        return np.repeat(flags, self.domains.count)

    def is_constant(self, values: Array, errors: Array) -> Array:
        """Whether every row of its domain agrees with each estimate. A total's are all zero."""
        is_steady = errors <= EPS**0.5 * np.abs(values)
        if not is_steady.any():
            return is_steady
        domains, divisor = self.domains, 0.0 if self.denominator is None else self.denominator
        exceptions = [
            domains.sums(~np.isclose(column, divisor * domains.expand(own), 1e-12, 0))
            for column, own in zip(self.variables.values(), values.reshape(-1, domains.count))
        ]
        return np.concatenate(exceptions) == 0

    def by_domain(self, column: Array) -> Block:
        """One column for each domain, which holds `column` on its rows and zero elsewhere."""
        return column[:, None] if self.domains.count == 1 else OneHot(self.domains, column)

    def linearise(self, weights: Array) -> Linearisation:
        """The estimates under these weights, and each row's influence on them."""
        domains, shares = self.domains, None
        if self.denominator is not None:
            sizes = self._denominators(weights * self.denominator)
            row_sizes = domains.expand(sizes)
            shares = self.denominator / row_sizes
        values, units, columns = [], [], []
        for variable in self.variables.values():
            totals, scores = domains.sums(weights * variable), variable
            if self.denominator is not None:
                totals = totals / sizes
                scores = (variable - self.denominator * domains.expand(totals)) / row_sizes
            # Scaled so that fourth powers of the units' totals neither overflow nor vanish.
            largest = max(scores.max(), -scores.min(), TINY) * np.abs(weights).max()
            unit = power_of_two_below(np.asarray(largest))
            values.append(totals)
            units.append(np.full(domains.count, unit))
            columns.append(scores / unit)
        blocks = (np.array(columns).T,) if domains.count == 1 else map(self.by_domain, columns)
        return Linearisation(
            np.concatenate(values),
            Matrix(tuple(blocks)),
            np.concatenate(units),
            None if shares is None else Matrix((self.by_domain(shares),)),
        )

    def _denominators(self, weighted: Array) -> Array:
        """Each domain's total of the weighted denominator, which must not be zero."""
        sizes = self.domains.sums(weighted)
        is_zero = sizes == 0
        if weighted.min() < 0:
            is_zero = np.abs(sizes) <= 16 * EPS * self.domains.sums(np.abs(weighted))
        if is_zero.any():
            raise InputError(
                f"The {self.kind} for {listing(self.names, is_zero.nonzero()[0])} divides by a "
                "weighted total of zero. Merge such a domain with another, or estimate totals."
            )
        return sizes


def _is_binary(column: Array) -> bool:
    """Whether the column holds only 0 and 1. Its first rows usually show that it does not."""
    return all(((part == 0) | (part == 1)).all() for part in (column[:64], column))


def require_few_estimates(count: int) -> None:
    """Refuse more estimates than a covariance matrix can be held for."""
    if count > MOST_ESTIMATES:
        raise InputError(
            f"That is {count:,} estimates, past the limit of {MOST_ESTIMATES:,} at a time. If a "
            "column is numeric, group it into bands; otherwise ask for some levels at a time, and "
            "give the rest one label."
        )
