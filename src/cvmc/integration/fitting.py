"""Coefficients from a pilot sample, and the controls that are worth trying on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from cvmc.controls.family import ControlSet, Points
from cvmc.controls.requests import Taylor
from cvmc.core.accumulator import estimate_rows
from cvmc.core.arrays import TINY, Array, column_norms
from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.options import Options
from cvmc.core.inputs.rows import Rows
from cvmc.core.rng import stream
from cvmc.integration.control_sets import MOST_KURTOSIS, richest_polynomials
from cvmc.integration.expansions import taylor_set
from cvmc.integration.integrand import Integrand, NotFiniteError, require_finite
from cvmc.integration.rules import independent_points
from cvmc.integration.surrogates import index_set, product_set

MOST_COLUMNS = 70
# Controls that are made for each output apart are tried for this many outputs at most.
_FEW_OUTPUTS = 4
# A candidate that leaves more than this share of the variance is not tried further.
_WEAK = 0.8
_FINALISTS = 2


@dataclass
class Sample:
    """Independent draws on which to fit coefficients. `spent` counts all evaluations so far."""

    integrand: Integrand
    points: Points
    table: Array
    spent: int

    @classmethod
    def of(cls, integrand: Integrand, key: tuple[int, ...], size: int) -> "Sample":
        points = independent_points(integrand.law, stream(*key), size)
        table = integrand.table(points.z.copy()).copy()
        require_finite(table, integrand.law, points.z)
        return cls(integrand, points, table, size)

    def coefficients(self, controls: ControlSet, options: Options) -> Array:
        """For `controls`, or for the declared ones if it is empty."""
        integrand, m = self.integrand, len(self.integrand.names)
        if controls.names:
            columns = Columns("controls", controls.columns(self.points).T, controls.names)
        else:
            columns = Columns("controls", self.table[:, m:], integrand.declared.names)
        rows = Rows(Columns("values", self.table[:, :m], integrand.names), columns)
        means = controls.means if controls.names else integrand.means
        return estimate_rows(rows, means, replace(options, check_means=False)).coefficients

    def frozen(self, controls: ControlSet, coefficients: Array) -> ControlSet:
        source = f"from a pilot of {len(self.table):,} rows"
        return replace(controls, coefficients=coefficients, fitted_on=source)

    def candidates(self, budget: int, operations: float) -> list[ControlSet]:
        """Promising sets with their coefficients, for about this many draws and operations."""
        found, values = [], self.table - self.table.mean(axis=0)
        norms = np.maximum(column_norms(values), TINY)
        for make in self._makers(budget, operations):
            try:
                controls = make()
            except NotFiniteError:  # the function has no such expansion
                continue
            self.spent += controls.draws
            columns = controls.columns(self.points).T
            if not (controls.names and np.isfinite(columns).all()):
                continue
            columns = columns - columns.mean(axis=0)
            if controls.coefficients is None:
                # Fresh points will judge the fit, so it needs no error of its own.
                scale = np.maximum(column_norms(columns), TINY)
                slopes = np.linalg.lstsq(columns / scale, values, rcond=1e-9)[0]
                controls = self.frozen(controls, slopes / scale[:, None])
            left = (column_norms(values - columns @ controls.coefficients) / norms) ** 2
            if left.min() < _WEAK:
                found.append((float(np.log(left + TINY).sum()), controls))
            if left.max() < (budget / 50) ** -2:  # enough for a run of the size ahead
                break
        return [controls for _, controls in sorted(found, key=lambda pair: pair[0])[:_FINALISTS]]

    def _makers(self, budget: int, operations: float) -> Iterator[Callable[[], ControlSet]]:
        """The cheapest first."""
        integrand, rows = self.integrand, len(self.table)
        law, d = integrand.law, integrand.law.dimension
        if len(integrand.names) <= _FEW_OUTPUTS and d > 1:
            cells = min(1 << (budget // d).bit_length() >> 1, 4096)
            if law.has_quick_quantiles and cells >= 8:
                yield lambda: product_set(integrand, cells)
            # Differences would call the function between a discrete distribution's atoms.
            if law.is_continuous and min(law.own_orders) >= 1 and 4 * d < budget:
                is_signed = (self.table > 0).all() or (self.table < 0).all()
                if is_signed and all(marginal.classical for marginal in law.rows_of):
                    yield lambda: index_set(integrand, is_tilted=True)
                yield lambda: index_set(integrand, is_tilted=False)
            is_light = all(f.polynomials.light_order(MOST_KURTOSIS) >= 2 for f in law.rows_of)
            if law.is_continuous and is_light and 10 < d * d < budget / 2:
                yield lambda: taylor_set(integrand, Taylor(2))
        columns = min(MOST_COLUMNS, rows // 6, int((operations / rows) ** 0.5))
        yield lambda: richest_polynomials(law, columns)
