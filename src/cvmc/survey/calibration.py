"""Find the weights nearest to the design's that reproduce the known totals."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, listing
from cvmc.core.solver import eliminate, solve_normal
from cvmc.survey.adjustments import Adjustment
from cvmc.survey.auxiliaries import Auxiliaries
from cvmc.survey.levels import Partition
from cvmc.survey.matrix import Matrix, OneHot

# A column with no more than this share of its square left by the earlier ones is collinear.
_COLLINEAR = 1e-11
# Misses of the totals, in units of the population's size times the column's spread.
_CONVERGED = 1e-13
_MET = 1e-9
_CONSISTENT = 1e-5
_MOST_STEPS = 60
_MOST_HALVINGS = 60
# Rows held at a bound keep this much slope, so that Newton's matrix stays invertible.
_LEAST_SLOPE = 1e-7


@dataclass(frozen=True)
class Calibration:
    """Calibrated weights, and the regression on the auxiliaries that their variance needs.

    Attributes
    ----------
    instruments : Matrix
        The coefficients leave residuals orthogonal to these under the design weights. They are
        the auxiliaries themselves, or a column of ones for the ratio estimator.
    products : (auxiliaries, auxiliaries) array
        The auxiliaries' sums of products under the design weights.
    whitener : (auxiliaries, rank) array
        W such that W·Wᵀ inverts the products of instruments and auxiliaries. The rows of
        collinear columns are zero.
    """

    method: str
    design_weights: Array
    weights: Array
    auxiliaries: Auxiliaries
    instruments: Matrix
    products: Array
    whitener: Array
    ratio_range: tuple[float, float]
    findings: tuple[Finding, ...] = ()

    def regress(self, values: Matrix) -> Array:
        products = self.instruments.cross(values, self.design_weights)
        coefficients: Array = self.whitener @ (self.whitener.T @ products)
        return coefficients


def calibrate_by_ratio(
    weights: Array, auxiliaries: Auxiliaries, adjustment: Adjustment
) -> Calibration:
    """Scale every weight by the known total over its estimate."""
    if auxiliaries.size is not None or len(auxiliaries.names) != 1:
        raise InputError(
            f"The ratio method takes one numeric total and no size, but got "
            f"{listing(auxiliaries.names)}. For more, use method='linear'."
        )
    name, matrix = auxiliaries.names[0], auxiliaries.matrix
    column, estimate = matrix @ np.ones(1), matrix.sums(weights)
    if column.min() < 0 or not estimate[0] > 0:
        raise InputError(
            f"The ratio method needs a measure of size, but {name!r} is negative on some rows or "
            "zero on all. Use method='linear'."
        )
    ratio = float(auxiliaries.targets[0] / estimate[0])
    if not adjustment.low <= ratio <= adjustment.high:
        raise InputError(
            f"The bounds ({adjustment.low:g}, {adjustment.high:g}) are infeasible: the total of "
            f"{name!r} needs every weight scaled by {ratio:.6g}. Widen them, or check that total."
        )
    ones = Matrix((np.ones((len(weights), 1)),))
    products, whitener = matrix.cross(matrix, weights), estimate[None] ** -0.5
    return Calibration(
        "ratio", weights, weights * ratio, auxiliaries, ones, products, whitener, (ratio, ratio)
    )


def calibrate(weights: Array, auxiliaries: Auxiliaries, adjustment: Adjustment) -> Calibration:
    """Linear, raking or logit calibration."""
    problem, cells = _Problem.of(weights, auxiliaries)
    if len(problem.kept) >= np.count_nonzero(weights):
        raise InputError(
            f"There are {len(problem.kept):,} independent totals for a sample of "
            f"{np.count_nonzero(weights):,} rows, which leaves nothing to estimate an error from. "
            "Use fewer totals, or merge categories."
        )
    ratios = problem.solve(adjustment)
    misses = problem.misses(ratios)
    if not misses[problem.kept].max(initial=0) <= _MET:
        raise _infeasible(problem, adjustment, auxiliaries)
    problem.require_consistent(misses, auxiliaries)
    calibrated = weights * (ratios if cells is None else ratios[cells.codes])
    findings = []
    if calibrated.min() < 0:
        findings.append(
            Finding(
                "negative-weights",
                f"Calibration made {(calibrated < 0).sum():,} weights negative (the least is "
                f"{calibrated.min():.3g}), so an estimate can fall outside the range of its "
                "values. Check the totals; then set weight_ratio_bounds or use method='raking'.",
                doubt=True,
            )
        )
    span = float(ratios.min()), float(ratios.max())
    return Calibration(
        adjustment.method,
        weights,
        calibrated,
        auxiliaries,
        auxiliaries.matrix,
        problem.products,
        problem.whitener,
        span,
        tuple(findings),
    )


@dataclass(frozen=True)
class _Problem:
    """Find λ with Σ d·F(xλ)·x = targets. This is the gradient of a convex function of λ."""

    matrix: Matrix
    weights: Array
    targets: Array
    products: Array
    kept: Array
    whitener: Array
    units: Array

    @classmethod
    def of(cls, weights: Array, auxiliaries: Auxiliaries) -> tuple["_Problem", Partition | None]:
        """With only margins, rows in one cell of their cross-table are solved as one."""
        matrix, cells = auxiliaries.matrix, None
        margins = [block.classes for block in matrix.blocks if isinstance(block, OneHot)]
        if margins and len(auxiliaries.basis) == 1:
            cells = reduce(Partition.crossed, margins)
            matrix, weights = matrix[cells.examples], cells.sums(weights)
        products = matrix.cross(matrix, weights)
        # The dense columns were scaled to about 1 before centring, so that is their rounding.
        rounding = (64 * EPS) ** 2 * weights.sum()
        kept, upper = eliminate(products, _COLLINEAR * products.diagonal() + rounding)
        whitener = np.zeros((matrix.width, len(kept)))
        whitener[kept] = upper
        spread = np.sqrt((products.diagonal() + rounding / _CONSISTENT**2) / weights.sum())
        units = np.maximum(
            spread * (auxiliaries.size or weights.sum()), np.abs(auxiliaries.targets)
        )
        return cls(matrix, weights, auxiliaries.targets, products, kept, whitener, units), cells

    def gaps(self, ratios: Array) -> Array:
        gaps: Array = self.targets - self.matrix.sums(self.weights * ratios)
        return gaps

    def misses(self, ratios: Array) -> Array:
        misses: Array = np.abs(self.gaps(ratios)) / self.units
        return misses

    def solve(self, adjustment: Adjustment) -> Array:
        """Newton's method. The ratios returned miss the targets if there is no solution."""
        whitener, predictor = self.whitener, np.zeros(len(self.weights))
        ratios, worst = adjustment.ratios(predictor), np.inf
        is_linear = adjustment.method == "linear" and not adjustment.is_bounded
        for done in range(_MOST_STEPS):
            gaps = self.gaps(ratios)
            before, worst = worst, (np.abs(gaps) / self.units)[self.kept].max(initial=0)
            if worst <= _CONVERGED or before / 2 < worst <= _MET:  # or stalled by rounding
                break
            step = whitener.T @ gaps
            if done and not is_linear:
                slopes = np.maximum(adjustment.slopes(ratios), _LEAST_SLOPE)
                curvature = self.matrix.cross(self.matrix, self.weights * slopes)
                step = solve_normal(whitener.T @ curvature @ whitener, step, tolerance=EPS)
            step = whitener @ step
            direction, wanted = self.matrix @ step, step @ self.targets
            if worst > _MET and self._is_out_of_reach(adjustment, direction, wanted):
                break
            if not is_linear and worst > _MET**0.5:
                direction *= self._step_length(adjustment, predictor, direction, wanted)
            predictor += direction
            ratios = adjustment.ratios(predictor)
        return ratios

    def require_consistent(self, misses: Array, auxiliaries: Auxiliaries) -> None:
        """Collinear columns took no part in the solution, but their totals must hold too."""
        if misses.max() <= _CONSISTENT:
            return
        worst = int(misses.argmax())
        column = self.matrix @ np.eye(1, len(misses), worst)[0]
        weights = self.whitener @ (self.whitener.T @ self.matrix.sums(self.weights * column))
        shares = np.abs(weights) * self.units / self.units[worst]
        others = (shares > _CONSISTENT).nonzero()[0]
        relation = f"follows from {listing(auxiliaries.names, others)}"
        raise InputError(
            f"In this sample {auxiliaries.names[worst]!r} "
            f"{relation if others.size else 'does not vary'}, but its total of "
            f"{auxiliaries.totals[worst]:.10g} disagrees with that. Correct the total, leave it "
            "out, or merge categories that the sample does not tell apart."
        )

    def _is_out_of_reach(self, adjustment: Adjustment, direction: Array, wanted: float) -> bool:
        """Whether even the most favourable ratios fall short along one direction (Farkas)."""
        if not np.isfinite([adjustment.low, adjustment.high]).all():
            return False
        extremes = np.where(direction > 0, adjustment.high, adjustment.low)
        return bool((self.weights * extremes) @ direction < wanted)

    def _step_length(
        self, adjustment: Adjustment, predictor: Array, direction: Array, wanted: float
    ) -> float:
        """The longest of 1, ½, ¼… along which the convex function certainly falls."""
        weighted, length = self.weights * direction, 1.0
        at_end = weighted @ adjustment.ratios(predictor + direction) - wanted
        for _ in range(_MOST_HALVINGS):
            if at_end <= 0:
                break
            # The slope rises along the step, so its values at the middle and end bound the change.
            at_middle = weighted @ adjustment.ratios(predictor + length / 2 * direction) - wanted
            if at_middle + at_end < 0:
                break
            length, at_end = length / 2, at_middle
        return length


def _infeasible(problem: _Problem, adjustment: Adjustment, auxiliaries: Auxiliaries) -> InputError:
    free = problem.solve(Adjustment.of("linear", None))
    problem.require_consistent(problem.misses(free), auxiliaries)
    furthest = np.argsort(-problem.misses(np.ones(len(free))))[:3]
    cause = "Raking cannot meet these totals: it is infeasible with positive weights."
    remedy = "Check the totals"
    if adjustment.is_bounded:
        cause = (
            f"weight_ratio_bounds ({adjustment.low:g}, {adjustment.high:g}) are infeasible: no "
            "weights within them meet these totals."
        )
        remedy = "Widen the bounds, check the totals"
    return InputError(
        f"{cause} Unbounded linear calibration scales the weights by {free.min():.3g} to "
        f"{free.max():.3g}, and the sample is furthest off in "
        f"{listing(auxiliaries.names, furthest)}. {remedy}, or merge small categories."
    )
