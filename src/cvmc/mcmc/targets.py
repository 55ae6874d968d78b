"""The values in standard units, and the way back from their adjustment to an `Estimate`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import EPS, Array, column_norms
from cvmc.core.draft import Context, Draft
from cvmc.core.floors import Scatter
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import read_rows
from cvmc.mcmc.chains import Chains
from cvmc.mcmc.folds import Folds

CHAINS = Context(
    # Near a normal posterior, low polynomials do fit exactly.
    expects_exact_fit=True,
    negligible_share=0.01,
    gain_remedy="Stein controls need a smooth function of the draws, and a chain that has mixed.",
)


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

    plain: Draft
    table: Array
    scale: Array
    varies: Array
    precision: Array
    effective_rows: float

    @classmethod
    def of(cls, chains: Chains) -> "Targets":
        plain = estimate_rows(
            read_rows(chains.values, None, chains.weights, None), None, Options(), context=CHAINS
        )
        table = np.subtract(chains.values.take(slice(None)), plain.values, order="F")
        shares = chains.shares
        varies = ~np.isnan(plain.standard_error)
        scale = np.where(varies, column_norms(table * np.sqrt(shares)[:, None]), 1.0)
        table *= varies / scale
        return cls(plain, table.T, scale, varies, chains.values.precision, 1 / (shares @ shares))

    def estimate(self, outcome: Outcome, folds: Folds) -> Draft:
        """The result in the values' own units, with its findings."""
        shifts, deviations, bias, unexplained = outcome
        error = folds.error(deviations * self.scale[:, None])
        if bias.any():
            error = error.plus((bias * self.scale)[None])
        plain, names = self.plain, self.plain.names
        values = plain.values + shifts * self.scale
        rounding = 2 * self.precision * np.hypot(plain.values / self.scale, 1)
        error = error.plus_unshared(EPS * (np.abs(values) + self.scale * self.varies))
        with np.errstate(all="ignore"):
            gains = (plain.standard_error / error.standard_error) ** 2
            # The ratio of the rows' variances is steadier, where the blocks do not contradict it.
            is_steady = plain.error.is_independent & (np.abs(np.log2(gains * unexplained)) < 1)
            gains = np.where(is_steady, 1 / unexplained, gains)
        deviation = self.scale * self.varies
        residual = deviation * np.sqrt(unexplained)
        return Draft(
            values,
            error,
            names,
            plain.n,
            is_scalar=plain.is_scalar,
            plain=plain,
            known_gains=gains,
            scatter=Scatter(
                plain.values, deviation, residual, rounding * deviation, self.effective_rows
            ),
            sample=plain.sample,
            trace=plain.trace,
            context=CHAINS,
        )
