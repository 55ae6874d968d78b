"""`cvmc.estimate`: the front door for rows that are already in memory."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from cvmc.core.accumulator import Coefficients, estimate_rows
from cvmc.core.arrays import Table
from cvmc.core.by_level import estimate_by_level, means_by_level, overall_means, split
from cvmc.core.draft import Draft
from cvmc.core.errors import ControlMeanError, InputError
from cvmc.core.findings import warn_of
from cvmc.core.inputs.alignment import require_aligned
from cvmc.core.inputs.declared import declare_means
from cvmc.core.inputs.options import ErrorName, FitName, Options, RowOrder
from cvmc.core.inputs.rows import Rows, no_controls, read_rows
from cvmc.core.means import Means
from cvmc.core.result import Estimate, finish
from cvmc.core.statistic import Statistic

if TYPE_CHECKING:
    from cvmc.controls.learned import Model


def estimate(
    values: Table,
    controls: Table | None = None,
    means: Means | None = None,
    *,
    statistic: Statistic | None = None,
    distribution: object = None,
    model: "Model | None" = None,
    by: ArrayLike | None = None,
    means_within: bool = False,
    fit: FitName = "auto",
    coefficients: Coefficients | None = None,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    row_order: RowOrder = "serial",
    error: ErrorName = "jackknife",
    check_means: bool = True,
) -> Estimate:
    """Estimate the mean of `values`, less the noise that controls of known mean can predict.

    The estimate is the regression of the values on the controls, read off at the known means. For
    rows that do not fit in memory use `Accumulator`; to draw until an accuracy is met, use
    `simulate`.

    Parameters
    ----------
    values : (n,) or (n, m) array, series or dataframe
        One row a draw, and one column a target. PyTorch, JAX and CuPy arrays are summed on their
        own device.
    controls : (n,) or (n, k) array, series or dataframe, optional
    means : float, sequence, mapping or Mean
        The controls' true means, matched by name where both have names.
    statistic : Statistic, optional
        What to estimate in place of the mean, from `cvmc.statistics`.
    distribution : SciPy distribution, or a list or dict of them, optional
        The whole law of `controls`, in place of `means`, as `expect` takes it. The rows must be
        independent draws from it. Controls are then learned from these inputs and cross-fitted,
        which can gain a thousandfold on a smooth function. For a quantile or a shortfall with one
        control, `cvmc.delta_gamma` gives the law of a quadratic approximation.
    model : scikit-learn regressor, optional
        With `distribution`, cross-fit copies of this in place of cvmc's own polynomials and kernel.
    by : (n,) labels, optional
        Estimate within each level of this column. A control's overall mean does not hold within a
        level, so controls are used only if `means` or `distribution` is a mapping from each level
        to its own, or with `means_within`.
    means_within : bool
        Declares that `means` or `distribution` holds within every level of `by`, as it does when
        the levels are scenarios that draw the controls alike.
    fit : {"auto", "ols", "ridge", "unbiased", "long-run"}
        ``"auto"`` is least squares where that clearly helps, scaled down where it does not, and
        ridge when there are nearly as many controls as rows. ``"unbiased"`` adjusts each block of
        rows with coefficients fitted on the others. ``"long-run"`` minimises the variance of the
        mean of correlated rows, such as a Markov chain's.
    coefficients : float, sequence, mapping or Estimate, optional
        Fixed coefficients, or the result of a pilot run on other draws.
    weights : (n,) array, optional
        Importance weights of any scale. The means must hold under the weighted distribution.
    log_weights : (n,) array, optional
        Their logarithms instead, up to a constant. They cannot overflow.
    groups : (n,) labels, optional
        The independent unit of each row: an antithetic pair, a replicate, a donor.
    row_order : {"serial", "arbitrary"}
        ``"serial"`` allows for correlation between neighbouring rows. ``"arbitrary"`` declares the
        rows independent, so they may have been sorted.
    error : {"jackknife", "textbook"}
        ``"textbook"`` is the residual mean square over n. It is for comparison with other tools:
        its intervals are often too narrow.
    check_means : bool
        Whether to test the declared means against the sample.

    Returns
    -------
    Estimate

    Raises
    ------
    ControlMeanError
        If the sample contradicts a declared mean beyond reasonable doubt.
    InputError
        For NaN, text, mismatched lengths and other input that has no right answer.

    Notes
    -----
    The error is a delete-one-block jackknife, which includes the noise in the coefficients. Where
    the blocks show no dependence it is sharpened with the variance of single rows. The interval
    allows for skew, heavy tails and the part of the controls' range that no row reached.

    References
    ----------
    Lavenberg and Welch (1981), A perspective on the use of control variables to increase the
    efficiency of Monte Carlo simulations. Nelson (1990), Control variate remedies.

    Examples
    --------
    >>> import cvmc
    >>> u = np.random.default_rng(1).random(10_000)
    >>> result = cvmc.estimate(u**2, u, 0.5)
    >>> round(result.value, 2), round(result.variance_reduction_factor)
    (0.33, 16)
    """
    options = Options(fit, coefficients, row_order, error, check_means)
    rows = read_rows(
        values, controls, weights, groups, log_weights=log_weights, stay_on_device=True
    )
    if distribution is not None and means is not None:
        raise InputError("means and distribution both describe the controls. Give one of them.")
    if model is not None and distribution is None:
        raise InputError("model learns from inputs whose law is known. Give distribution too.")
    if isinstance(statistic, Statistic):
        statistic, columns = statistic.bound_to(rows.values, values)
        rows = rows if columns is rows.values else replace(rows, values=columns)

    argument, known = ("means", means) if distribution is None else ("distribution", distribution)

    def draft_of(rows: Rows, known: Any) -> Draft:
        if distribution is None:
            return estimate_rows(rows, known, options, statistic)
        return _with_distribution(rows.on_host(), known, options, statistic, model)

    if by is None:
        if means_within:
            raise InputError("means_within describes the levels of by. Give by, or leave it out.")
        draft = draft_of(rows, known)
    else:
        require_aligned({"values": values, "controls": controls, "groups": groups, "by": by})
        places = split(by, rows.n)
        own = means_by_level(known, list(places), argument)
        if own or means_within or known is None:
            draft = estimate_by_level(rows, places, own or dict.fromkeys(places, known), draft_of)
        else:
            if distribution is None:
                declare_means(means, rows.controls)
            plain = partial(
                estimate_rows, options=replace(options, coefficients=None), statistic=statistic
            )
            rows = replace(rows, controls=no_controls(rows.n))
            draft = estimate_by_level(rows, places, dict.fromkeys(places), plain).noting(
                overall_means("means_within=True", f"give {argument} as a mapping by level")
            )
    result = finish(draft)
    warn_of(result.findings)
    return result


def _with_distribution(
    rows: Rows,
    distribution: object,
    options: Options,
    statistic: Statistic | None,
    model: "Model | None",
) -> Draft:
    """The draft for controls whose whole law is known. Its imports load SciPy's `stats`."""
    from cvmc.distributions.ramps import estimate_tail
    from cvmc.integration.study import estimate_study
    from cvmc.statistics import Quantile, Shortfall

    if isinstance(statistic, Quantile | Shortfall) and rows.controls.width == 1 and model is None:
        cause = (
            f"The draws of {rows.controls.names[0]!r} do not seem to follow distribution, from "
            "which the means of some functions of them were found. "
        )
        try:
            draft = estimate_tail(rows, distribution, options, statistic)
        except ControlMeanError as error:
            raise ControlMeanError(f"{cause}{error}") from None
        findings = (
            replace(f, message=cause + f.message) if f.code == "doubtful-mean" else f
            for f in draft.findings
        )
        return replace(draft, findings=tuple(findings))
    return estimate_study(rows, distribution, options, model=model, statistic=statistic)
