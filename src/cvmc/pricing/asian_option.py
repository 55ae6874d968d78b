"""Asian options under Black-Scholes."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from cvmc.core.accumulator import Accumulator
from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.draft import Draft
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, warn_of
from cvmc.core.inputs.options import Options, require_choice
from cvmc.core.result import Estimate, finish
from cvmc.core.rng import Seed
from cvmc.core.uncertainty import from_factor
from cvmc.distributions import standard_normal
from cvmc.integration import Settings, integrate
from cvmc.pricing.conditional import Conditional
from cvmc.pricing.contract import PRICE, Contract, black_formula
from cvmc.pricing.paths import Paths, log_average
from cvmc.simulation.entry import run_simulator
from cvmc.simulation.progress import ProgressOption
from cvmc.simulation.stopping import Stopping

Kind = Literal["call", "put"]
Method = Literal["auto", "geometric", "plain"]

DEFAULT_RTOL = 1e-3
# "auto" factorises a matrix of fixings by fixings.
MOST_AUTO_FIXINGS = 4_000
# The other methods hold a few hundred whole paths at a time: 40 MB at this limit.
MOST_FIXINGS = 20_000
# This many standard deviations from the money, the option's time value is below 1e-80 of spot.
_NO_TIME_VALUE = 20
# So many prices take milliseconds, and so many paths show the skew of a payoff.
_CHEAP_PRICES, _LEAST_PATHS = 1 << 20, 2048


def asian(
    *,
    spot: float,
    strike: float,
    rate: float,
    volatility: float,
    fixing_times: Sequence[float] | Array,
    kind: Kind = "call",
    dividend: float = 0.0,
    payment_time: float | None = None,
    past: Sequence[float] | Array = (),
    method: Method = "auto",
    n: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    seconds: float | None = None,
    max_n: int | None = None,
    confidence_level: float = 0.95,
    rng: Seed = None,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: ProgressOption = None,
) -> Estimate:
    """Price a fixed-strike option on the arithmetic average of a Black-Scholes asset.

    Parameters
    ----------
    spot, strike : float
    rate, volatility, dividend : float
        Constant, a year, as fractions; the rate and the dividend yield compound continuously.
    fixing_times : sequence of float
        The fixings still to come, in years from today. Today's price counts only if 0 is listed.
    kind : {"call", "put"}
    payment_time : float, optional
        In years from today; by default, at the last fixing.
    past : sequence of float
        The prices already fixed. Every fixing has the same weight in the average.
    method : {"auto", "geometric", "plain"}
        ``"auto"`` integrates the average's main direction in closed form, and the rest on Sobol
        points with a control. ``"geometric"`` simulates paths with the option on their geometric
        average as the control, and ``"plain"`` without it.
    n, atol, rtol, seconds, max_n, confidence_level
        When to stop, as in `cvmc.simulate`. By default, at ``rtol=0.001``.
    rng, executor, checkpoint, progress
        As in `cvmc.simulate`.

    Returns
    -------
    Estimate
        Where the price has a closed form, it is returned with ``n == 0``.

    Notes
    -----
    ``"auto"`` conditions on the normal variable that moves the average most. That gives a lower
    bound in closed form [1]_ [2]_, and only the price's small excess over it is simulated.
    ``"geometric"`` uses the control variate of Kemna and Vorst [3]_, with importance sampling when
    the option is far out of the money.

    References
    ----------
    .. [1] M. Curran (1994). Valuing Asian and portfolio options by conditioning on the geometric
       mean price. Management Science 40, 1705-1711.
    .. [2] L. C. G. Rogers and Z. Shi (1995). The value of an Asian option. Journal of Applied
       Probability 32, 1077-1088.
    .. [3] A. G. Z. Kemna and A. C. F. Vorst (1990). A pricing method for options based on average
       asset values. Journal of Banking and Finance 14, 113-129.

    Examples
    --------
    >>> import cvmc
    >>> price = cvmc.pricing.asian(
    ...     spot=100, strike=100, rate=0.05, volatility=0.2, fixing_times=np.arange(1, 13) / 12,
    ...     atol=1e-6, rng=1,
    ... )
    >>> round(price.value, 5)
    6.15604
    """
    require_choice("method", method, get_args(Method))
    contract = Contract.of(
        spot, strike, rate, volatility, fixing_times, kind, dividend, payment_time, past
    )
    _require_affordable(len(contract.times), method)
    if all(goal is None for goal in (n, atol, rtol, seconds)):
        rtol = DEFAULT_RTOL
    stopping = Stopping(n, atol, rtol, seconds, max_n, confidence_level)
    how: dict[str, Any] = {
        "rng": rng, "executor": executor, "checkpoint": checkpoint, "progress": progress
    }  # fmt: skip
    result = _closed_form(contract, method)
    if result is None and method == "auto":
        result = _conditioned(Conditional.of(contract), stopping, how)
    elif result is None:
        paths = Paths(contract, has_control=method == "geometric")
        blank, cheap = (
            Accumulator(paths.means, check_means=False),
            _CHEAP_PRICES // len(contract.times),
        )
        result = finish(
            run_simulator(
                paths, blank, replace(stopping, min_n=_LEAST_PATHS), cheap_draws=cheap, **how
            )
        )
        result = _against_plain_paths(result, contract) if paths.shift else result
    if stopping.has_tolerance and result.converged is not False:
        is_met = stopping.half_width(result) <= stopping.tolerance(result.draft.values)
        result = stopping.concluded(result, bool(is_met[0]), "the precision of float64")
    warn_of(result.findings)
    return finish(result.draft.noting(method=method))


def geometric_asian(
    *,
    spot: float,
    strike: float,
    rate: float,
    volatility: float,
    fixing_times: Sequence[float] | Array,
    kind: Kind = "call",
    dividend: float = 0.0,
    payment_time: float | None = None,
    past: Sequence[float] | Array = (),
) -> float:
    """The exact price of `asian`'s option on the geometric average, past fixings included.

    It is the mean of the discounted geometric payoff, for use as a control in your own simulator.

    Notes
    -----
    The geometric average of lognormal prices is lognormal, so Black's formula prices it [1]_.

    References
    ----------
    .. [1] A. G. Z. Kemna and A. C. F. Vorst (1990). A pricing method for options based on average
       asset values. Journal of Banking and Finance 14, 113-129.

    Examples
    --------
    >>> import cvmc
    >>> price = cvmc.pricing.geometric_asian(
    ...     spot=100, strike=100, rate=0.05, volatility=0.2, fixing_times=np.arange(1, 13) / 12
    ... )
    >>> round(price, 8)
    5.94020022
    """
    contract = Contract.of(
        spot, strike, rate, volatility, fixing_times, kind, dividend, payment_time, past
    )
    log_mean, deviation = log_average(contract, contract.fixings)
    log_mean += np.log(contract.known).sum() / contract.fixings
    forward = math.exp(log_mean + deviation**2 / 2)
    return contract.discount * black_formula(forward, contract.strike, deviation, contract.sign)


def _require_affordable(fixings: int, method: str) -> None:
    """Refuse more fixings than the method can hold."""
    if fixings > MOST_FIXINGS or (fixings > MOST_AUTO_FIXINGS and method == "auto"):
        raise InputError(
            f"fixing_times has {fixings:,} entries, past the limit of {MOST_AUTO_FIXINGS:,} for "
            f"method='auto' and {MOST_FIXINGS:,} for 'geometric'. Use the latter, or fewer fixings."
        )


def _closed_form(contract: Contract, method: str) -> Estimate | None:
    """The price where no paths are needed, and otherwise None."""
    forward, times, deviation = float(contract.discounted_forwards.sum()), contract.times, 0.0
    if not (times.size and contract.volatility**2 > 0 and contract.adjusted_strike > 0):
        reason = "the payoff is certain, or linear in the prices still to be fixed"
    elif times[0] == times[-1] and method != "plain":
        reason, deviation = "only one price is still to be fixed", contract.step_variances[0] ** 0.5
    elif (
        abs(contract.boundary(contract.loadings(contract.discounted_forwards))[0]) > _NO_TIME_VALUE
    ):
        reason = "the option is so far from the money that it has no time value"
    else:
        return None
    price = black_formula(forward, contract.adjusted_strike, deviation, contract.sign)
    rounding = 4 * EPS * (forward + abs(contract.adjusted_strike))
    return _exact(price, min(rounding, price * EPS**0.5), reason)


def _exact(price: float, rounding: float, reason: str) -> Estimate:
    """A price whose only error is rounding, with the reason as a finding."""
    finding = Finding("closed-form", f"No paths were drawn, because {reason}.")
    error = from_factor(np.array([[rounding]]), np.inf)
    return finish(Draft(np.array([price]), error, (PRICE,), 0, is_scalar=True, findings=(finding,)))


def _conditioned(excess: Conditional, stopping: Stopping, how: dict[str, Any]) -> Estimate:
    """The closed-form lower bound, plus the price's excess over it on Sobol points."""
    bound = excess.lower_bound
    if excess.is_tight:
        return _exact(bound, excess.rounding, "the average's main direction holds all its variance")
    if stopping.rtol is not None:
        # Few digits, so that a checkpoint's settings are the same on any machine.
        relative = float(f"{0.999 * float(np.min(stopping.rtol)) * bound:.4g}")
        stopping = replace(stopping, atol=max(stopping.atol or TINY, relative))
    settings = Settings(
        controls="auto" if excess.means else None,
        means=excess.means,
        points="sobol",
        options=Options(check_means=False),
        **how,
    )
    draft = integrate(excess, standard_normal(len(excess.loadings) - 1), stopping, settings)
    price = draft.shifted(bound)
    price = replace(price, error=price.error.plus_unshared(np.array([excess.rounding])))
    return _against_plain_paths(finish(price), excess.contract)


def _against_plain_paths(result: Estimate, contract: Contract) -> Estimate:
    """Measure the gain from as many plain paths, not from draws that were already improved."""
    error = from_factor(np.array([[contract.plain_deviation() / result.n**0.5]]), result.n - 1)
    plain = replace(result.plain.draft, error=error)
    context = result.draft.context._replace(skipped=("no-gain",), knows_tails=True)
    return finish(replace(result.draft, plain=plain, context=context))
