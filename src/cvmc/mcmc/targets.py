"""The values in standard units, and the way back from their adjustment to an `Estimate`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import EPS, Array, column_norms
from cvmc.core.checks.interval import check_replicates, guard_vanishing_error
from cvmc.core.findings import Finding, listing
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import read_rows
from cvmc.core.result import Estimate
from cvmc.mcmc.chains import Chains
from cvmc.mcmc.folds import Folds

# Residuals with this share of the values' variance are rounding.
_EXACT = 1e-14
_LEAST_GAIN = 1.05


class Outcome(NamedTuple):
    """What a method makes of m standardised targets.

    Attributes
    ----------
    shifts : (m,) array
        The estimates, less the plain means.
    deviations : (m, blocks) array
        What deleting each block does to them.
    bias, unexplained : (m,) arrays
        An allowance to add to the error, and the residuals' variance.
    """

    shifts: Array
    deviations: Array
    bias: Array
    unexplained: Array

    def standard_error(self, folds: Folds) -> Array:
        return np.asarray(np.hypot(folds.error(self.deviations).standard_error, self.bias))

    def where(self, is_kept: Array, other: "Outcome") -> "Outcome":
        """This one for the targets that are kept, and `other` for the rest."""
        return Outcome(*(np.where(is_kept, a.T, b.T).T for a, b in zip(self, other)))


@dataclass(frozen=True)
class Targets:
    """`table` is the (m, n) values, less their plain means and over their spread, `scale`."""

    plain: Estimate
    table: Array
    scale: Array
    varies: Array
    precision: Array
    effective_rows: float

    @classmethod
    def of(cls, chains: Chains) -> "Targets":
        plain = estimate_rows(read_rows(chains.values, None, chains.weights, None), None, Options())
        table = np.subtract(chains.values.take(slice(None)), plain.values, order="F")
        shares = chains.shares
        varies = ~np.isnan(plain.uncertainty.standard_error)
        scale = np.where(varies, column_norms(table * np.sqrt(shares)[:, None]), 1.0)
        table *= varies / scale
        return cls(plain, table.T, scale, varies, chains.values.precision, 1 / (shares @ shares))

    def estimate(self, outcome: Outcome, folds: Folds) -> Estimate:
        """The result in the values' own units, with its findings."""
        shifts, deviations, bias, unexplained = outcome
        error = folds.error(deviations * self.scale[:, None])
        if bias.any():
            error = error.plus((bias * self.scale)[None])
        plain, names = self.plain, self.plain.names
        values = plain.values + shifts * self.scale
        rounding = 2 * self.precision * np.hypot(plain.values / self.scale, 1)
        is_exact = unexplained <= np.maximum(_EXACT, rounding**2)
        shakiness = check_replicates(error, names, ~is_exact)
        error, vanished = guard_vanishing_error(
            error.plus_independent(EPS * (np.abs(values) + self.scale * self.varies)),
            names,
            is_exact=is_exact,
            is_constant=~self.varies,
            spread=self.scale,
            units=self.effective_rows,
        )
        with np.errstate(all="ignore"):
            gains = (plain.uncertainty.standard_error / error.standard_error) ** 2
            # The ratio of the rows' variances is steadier, where the blocks do not contradict it.
            is_steady = (plain.spread is not None) & (np.abs(np.log2(gains * unexplained)) < 1)
            gains = np.where(is_steady, 1 / unexplained, gains)
        return Estimate(
            values,
            error,
            names,
            plain.n,
            is_scalar=plain.is_scalar,
            unadjusted=plain,
            gains=gains,
            explained=np.where(self.varies, 1 - unexplained, np.nan),
            findings=(*vanished, *shakiness, *_check_gain(gains, names)),
            sample=plain.sample,
            trace=plain.trace,
        )


def _check_gain(gains: Array, names: tuple[str, ...]) -> list[Finding]:
    unhelped = (gains < _LEAST_GAIN).nonzero()[0]
    if not unhelped.size:
        return []
    message = (
        f"The controls did not help {listing(names, unhelped)}. The estimate is still valid. Stein "
        "controls need a smooth function of the draws, and a chain that has mixed."
    )
    return [Finding("no-gain", message)]
