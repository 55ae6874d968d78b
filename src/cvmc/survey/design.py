"""A sample with its design, and the estimates that it gives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, warn_of
from cvmc.core.memory import keep_freed_memory
from cvmc.core.result import Estimate, finish
from cvmc.survey.adjustments import Bounds, CalibrationFunction, Method
from cvmc.survey.calibration import Calibration, calibrate, calibrate_by_ratio
from cvmc.survey.checks import check_totals
from cvmc.survey.estimation import estimate_statistic
from cvmc.survey.frame import Frame, Names, as_names, is_several
from cvmc.survey.stages import Stage, read_stages
from cvmc.survey.statistics import Statistic
from cvmc.survey.totals import DeclaredTotals, build_auxiliaries, read_totals

if TYPE_CHECKING:
    from narwhals.typing import IntoDataFrame

# Each category is a column of numbers while its share is estimated.
MOST_PROPORTION_CELLS = 50_000_000


class _WeightedSample:
    """The estimators that `Design` and `CalibratedDesign` share."""

    def __init__(
        self,
        frame: Frame,
        stages: tuple[Stage, ...],
        weights: Array,
        calibration: Calibration | None,
    ) -> None:
        self._frame, self._stages, self._weights = frame, stages, weights
        self._calibration = calibration

    @property
    def weights(self) -> Array:
        """The weights that estimates use, one for each row of the frame, in its order."""
        return (self._weights if self._calibration is None else self._calibration.weights).copy()

    def mean(self, values: Names, *, by: Names | None = None) -> Estimate:
        """Estimate the population mean of a column, or of several.

        Parameters
        ----------
        values : str or sequence of str
        by : str or sequence of str, optional
            Columns of labels. There is then one entry for each level, or combination of levels,
            in sorted order. Always estimate a subgroup this way: a frame that was filtered first
            has lost the clusters without members, and gives too small an error.

        Returns
        -------
        Estimate
            Its `standard_error` is the linearised one. Its interval has the design's degrees of
            freedom at most, and comes from a jackknife where clusters are few.
        """
        return self._of_columns("mean", values, np.ones(self._frame.n), by)

    def total(self, values: Names, *, by: Names | None = None) -> Estimate:
        """Estimate the population total of a column, or of several; `by` is as for `mean`."""
        return self._of_columns("total", values, None, by)

    def ratio(self, numerator: Names, denominator: str, *, by: Names | None = None) -> Estimate:
        """Estimate the ratio of two columns' population totals; `by` is as for `mean`."""
        divisor = self._frame.numbers(denominator, "denominator")
        return self._of_columns("ratio", numerator, divisor, by, f"/{denominator}")

    def proportions(self, categories: str, *, by: Names | None = None) -> Estimate:
        """Estimate each category's share of the population; `by` is as for `mean`."""
        levels, n = self._frame.levels(categories, "categories"), self._frame.n
        if n * levels.rows.count > MOST_PROPORTION_CELLS:
            raise InputError(
                f"{levels.rows.count:,} categories of {categories!r} on {n:,} rows are past the "
                f"limit of {MOST_PROPORTION_CELLS:,} cells. Merge categories, or count them with "
                "the total of a column of ones, by this column."
            )
        columns = {
            str(label): (levels.rows.codes == level).astype(np.float64)
            for level, label in enumerate(levels.labels)
        }
        return self._estimate("proportion", columns, np.ones(n), by, is_scalar=False)

    def __repr__(self) -> str:
        first, calibration = self._stages[0], self._calibration
        parts = [f"{self._frame.n:,} rows"]
        if first.units is not None:
            parts.append(f"{first.count:,} clusters")
        if first.parents.count > 1:
            parts.append(f"{first.parents.count:,} strata")
        if calibration is not None:
            low, high = calibration.ratio_range
            parts.append(
                f"{calibration.method} calibration scales weights by {low:.3g} to {high:.3g}"
            )
        return f"<{type(self).__name__}: {', '.join(parts)}>"

    def _of_columns(
        self, kind: str, names: Names, divisor: Array | None, by: Names | None, suffix: str = ""
    ) -> Estimate:
        """Estimate the named columns' totals, over that of `divisor` if there is one."""
        columns = {
            f"{name}{suffix}": self._frame.numbers(name, "values")
            for name in as_names(names, "values")
        }
        return self._estimate(kind, columns, divisor, by, not is_several(names))

    def _estimate(
        self,
        kind: str,
        columns: Mapping[str, Array],
        divisor: Array | None,
        by: Names | None,
        is_scalar: bool,
    ) -> Estimate:
        """Estimate a statistic in each domain, and warn of its findings."""
        domains = None if by is None else self._frame.levels(by, "by")
        statistic = Statistic.of(kind, columns, divisor, domains, is_scalar)
        result = finish(
            estimate_statistic(statistic, self._stages, self._weights, self._calibration)
        )
        warn_of(result.findings)
        return result


class CalibratedDesign(_WeightedSample):
    """A design whose weights reproduce known totals. `Design.calibrate` makes one.

    Standard errors allow for the calibration, and each estimate's `plain` is the estimate with the
    design weights. To add totals, calibrate the original design to all of them at once.
    """

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What the calibration found; every estimate repeats it."""
        return () if self._calibration is None else self._calibration.findings


class Design(_WeightedSample):
    """A probability sample and how it was drawn.

    Parameters
    ----------
    frame : dataframe or mapping of columns
        One row a respondent.
    weights : str or float
        The column of design weights (one over the chance of selection), or one weight for all.
    strata : str or sequence of str, optional
    clusters : str or sequence of str, optional
        The column that identifies first-stage units, then the one for a second stage. Labels may
        restart in each stratum. Without clusters, the rows themselves were drawn.
    population_sizes : str, float or sequence of them, optional
        For each stage, the number of units that it drew from: clusters in the row's stratum, then
        units in the row's cluster. They give the finite-population corrections. Without them the
        first stage counts as drawn with replacement, which errs on the wide side.
    not_missing : str or collection of str, optional
        Labels to take as names although they usually mark a missing value, such as ``"NA"`` for
        North America. Otherwise ``"NA"``, ``"NaN"``, empty text and the like are refused.

    Raises
    ------
    InputError
        For a stratum with one cluster, a negative weight, or a missing value.

    Notes
    -----
    Totals are Horvitz-Thompson estimates, and means and proportions are ratios of two of them.
    Their variances come from Taylor linearisation, summed over the stages of the design [1]_. Where
    clusters are few, the interval comes from the delete-one-cluster jackknife [2]_.

    References
    ----------
    .. [1] C.-E. Särndal, B. Swensson and J. Wretman (1992). Model Assisted Survey Sampling,
       chapters 4 and 5. Springer.
    .. [2] K. M. Wolter (2007). Introduction to Variance Estimation, 2nd edition, chapter 4.
       Springer.

    Examples
    --------
    >>> import cvmc
    >>> sample = {"staff": [2, 4, 5, 9], "sales": [21, 38, 52, 89], "weight": [25, 25, 25, 25]}
    >>> design = cvmc.survey.Design(sample, weights="weight")
    >>> design.total("sales").value
    5000.0
    >>> sales = design.calibrate(totals={"staff": 550}, size=100).total("sales")
    >>> round(sales.value), round(sales.standard_error), round(sales.plain.standard_error)
    (5490, 83, 1446)
    """

    def __init__(
        self,
        frame: "IntoDataFrame | Mapping[str, ArrayLike]",
        *,
        weights: str | float,
        strata: Names | None = None,
        clusters: Names | None = None,
        population_sizes: str | float | Sequence[str | float] | None = None,
        not_missing: str | Collection[str] = (),
    ) -> None:
        keep_freed_memory()
        table = Frame(frame, not_missing)
        numbers = table.numbers_or_constant(weights, "weights").copy()
        if numbers.min() < 0 or not numbers.any():
            raise InputError(
                f"weights: {weights!r} is {numbers.min():g} at row {numbers.argmin()}. A design "
                "weight is one over the chance of selection: none may be negative, nor all zero."
            )
        super().__init__(
            table, read_stages(table, strata, clusters, population_sizes), numbers, None
        )

    def calibrate(
        self,
        totals: DeclaredTotals | None = None,
        *,
        method: Method = "linear",
        size: float | None = None,
        weight_ratio_bounds: Bounds | None = None,
    ) -> CalibratedDesign:
        """Adjust the weights, as little as possible, to reproduce what is known of the population.

        The auxiliaries are control variates: the better they predict a column, the smaller its
        error becomes.

        Parameters
        ----------
        totals : mapping
            For a numeric column, its population total (not its mean). For a column of
            categories, a mapping from each to its count.
        method : {"linear", "ratio", "raking", "logit"}
            ``"linear"`` is the regression estimator, and may give negative weights. ``"ratio"``
            scales all weights to meet one numeric total. ``"raking"`` keeps them positive.
            ``"logit"`` keeps them strictly within the bounds.
        size : float, optional
            The number of members of the population; counts of categories imply it. Without it,
            the regression passes through the origin.
        weight_ratio_bounds : (low, high), optional
            Limits on each calibrated weight over its design weight.

        Raises
        ------
        InputError
            For infeasible bounds, margins that disagree, a category missing from the sample, or a
            mean given as a total.

        Warns
        -----
        EstimateWarning
            For a total that is further from the sample's estimate than sampling error explains.
            It is still used, because nonresponse moves the sample away from right totals too.

        Notes
        -----
        Each weight is scaled by F(x·λ), where x holds the row's auxiliaries and the method sets the
        function F. Newton's method finds the λ that meets the totals [1]_. In large samples every
        method has the variance of the regression estimator: that of the weighted residuals on x.

        References
        ----------
        .. [1] J.-C. Deville and C.-E. Särndal (1992). Calibration estimators in survey sampling.
           Journal of the American Statistical Association 87, 376-382.
        """
        function = CalibrationFunction.of(method, weight_ratio_bounds)
        frame, weights = self._frame, self._weights
        auxiliaries = build_auxiliaries(frame, weights, read_totals(frame, weights, totals, size))
        solve = calibrate_by_ratio if method == "ratio" else calibrate
        calibration = solve(weights, auxiliaries, function)
        findings = (*check_totals(calibration, self._stages), *calibration.findings)
        calibration = replace(calibration, findings=findings)
        warn_of(findings)
        return CalibratedDesign(frame, self._stages, weights, calibration)
