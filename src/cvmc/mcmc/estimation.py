"""Posterior expectations from draws and their scores."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from cvmc.core.errors import InputError
from cvmc.core.findings import warn_of
from cvmc.core.result import Estimate
from cvmc.mcmc.chains import read_chains
from cvmc.mcmc.polynomial import Polynomial

Method: TypeAlias = Literal["auto"] | Polynomial


def estimate(
    values: Any,
    draws: Any,
    scores: Any,
    *,
    support: Any,
    method: Method = "auto",
    weights: Any = None,
) -> Estimate:
    """Estimate the posterior mean of `values`, less the noise that the scores can predict."""
    result = estimate_quietly(
        values, draws, scores, support=support, method=method, weights=weights
    )
    warn_of(result.findings)
    return result


def estimate_quietly(
    values: Any,
    draws: Any,
    scores: Any,
    *,
    support: Any,
    method: Method = "auto",
    weights: Any = None,
    names: Sequence[str] | None = None,
    coordinate_names: Sequence[str] | None = None,
) -> Estimate:
    """`estimate`, with findings recorded but not warned of, and labels for values and draws."""
    if not (isinstance(method, Polynomial) or method == "auto"):
        raise InputError(f"method is {method!r}. Give 'auto' or cvmc.mcmc.Polynomial(...).")
    chains = read_chains(values, draws, scores, support, weights, names, coordinate_names)
    return (Polynomial(fit="auto") if method == "auto" else method).estimate(chains)
