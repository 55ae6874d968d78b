"""Posterior expectations from draws and their scores."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from cvmc.core.draft import Draft
from cvmc.core.errors import InputError
from cvmc.core.findings import warn_of
from cvmc.core.result import Estimate, finish
from cvmc.mcmc.auto import estimate_auto
from cvmc.mcmc.chains import Chains, read_chains
from cvmc.mcmc.functional import ControlFunctional
from cvmc.mcmc.guards import Evidence, guarded_estimate
from cvmc.mcmc.polynomial import Polynomial

Method: TypeAlias = Literal["auto"] | Polynomial | ControlFunctional


def estimate(
    values: Any,
    draws: Any,
    scores: Any,
    *,
    support: Any,
    log_density: Any = None,
    method: Method = "auto",
    weights: Any = None,
    log_weights: Any = None,
) -> Estimate:
    """Estimate the posterior mean of `values`, less the noise that the scores can predict.

    By Stein's identity, the gradient of the log density gives controls of mean zero for any
    posterior, with no further sampling. The standard error allows for autocorrelation. For a
    sampler's own output use `summary`, which finds the scores, their sign and their space.

    Parameters
    ----------
    values : array, dataframe or mapping of arrays
        The quantities to average, with the leading axes of `draws`.
    draws : (chain, draw, d), (draw, d) or (draw,) array
        In the order drawn, without warm-up.
    scores : array
        The gradient of the log density at each draw, in the same coordinates.
    support : "real" or (lower, upper)
        Each bound is a number, or one a coordinate; use ``np.inf`` or None for an open end. There
        is no default, because an undeclared bound biases the answer and may not show in the draws.
    log_density : array or callable, optional
        The log density at each draw, up to a constant and in the same coordinates, or a function
        that gives it for one (d,) draw. The scores are tested against it, which finds jumps and
        scores of another density. If they fail, the result is the plain estimate, with a warning.
    method : "auto", Polynomial or ControlFunctional
        ``"auto"`` fits several families of vector fields, judges them on held-out runs of draws,
        and averages them for each target; ``details["chosen"]`` has the weights. In high dimension
        it aims a few controls at the coordinates that each target depends on.
    weights, log_weights : array, optional
        Importance weights, or their logarithms. The scores and the log density are then those of
        the weighted distribution.

    Returns
    -------
    Estimate

    Raises
    ------
    ControlMeanError
        If the draws contradict the scores beyond reasonable doubt: the wrong sign, another space,
        or an undeclared boundary.
    InputError
        For NaN, mismatched shapes, draws outside `support`, or a method too large to fit.

    Examples
    --------
    The half-normal has mean √(2/π) = 0.7979.

    >>> import cvmc
    >>> x = np.abs(np.random.default_rng(1).normal(size=1000))
    >>> result = cvmc.mcmc.estimate(x, x, -x, support=(0, np.inf))
    >>> round(result.value, 3), round(result.plain.value, 3)
    (0.798, 0.783)
    """
    draft = estimate_quietly(
        values,
        draws,
        scores,
        Evidence(log_density),
        support=support,
        method=method,
        weights=weights,
        log_weights=log_weights,
    )
    result = finish(draft)
    warn_of(result.findings)
    return result


def estimate_quietly(
    values: Any,
    draws: Any,
    scores: Any,
    evidence: Evidence,
    *,
    support: Any,
    method: Method = "auto",
    weights: Any = None,
    log_weights: Any = None,
    names: Sequence[str] | None = None,
    coordinate_names: Sequence[str] | None = None,
) -> Draft:
    """`estimate`, with findings recorded but not warned of, and labels for values and draws."""
    is_auto = isinstance(method, str) and method == "auto"
    if not (is_auto or isinstance(method, Polynomial | ControlFunctional)):
        raise InputError(
            f"method is {method!r}. Give 'auto', cvmc.mcmc.Polynomial(...) or "
            "cvmc.mcmc.ControlFunctional(...)."
        )
    chains = read_chains(
        values, draws, scores, support, weights, log_weights, names, coordinate_names
    )

    def estimator(chains: Chains) -> Draft:
        if isinstance(method, str):
            return estimate_auto(chains)
        method.require_affordable(chains)
        return method.estimate(chains)

    return guarded_estimate(chains, evidence, estimator)
