"""Scores from the user's own function of one draw."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.devices import to_host
from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.posterior import Posterior, Variables, side_by_side

_CONTRACT = (
    "It must take one draw, as a dictionary of the posterior's variables, and return a dictionary "
    "with the gradient of the log density for each parameter, as jax.grad(log_density) does."
)


def each_draw(variables: Variables) -> Iterator[dict[str, Any]]:
    """The draws one at a time, chain by chain."""
    for at in np.ndindex(next(iter(variables.values())).shape[:2]):
        yield {name: array[at] for name, array in variables.items()}


def with_log_density(output: Posterior, log_density: Callable[[dict[str, Any]], Any]) -> Posterior:
    """The output with the user's function of one draw, and with its value at each."""
    variables = output.variables
    leading = next(iter(variables.values())).shape[:2]

    def function(row: int, moved: Mapping[str, Array]) -> Any:
        at = divmod(int(row), leading[1])
        return log_density({**{name: array[at] for name, array in variables.items()}, **moved})

    heights = np.reshape([to_host(log_density(draw)) for draw in each_draw(variables)], leading)
    # Only a score function's coordinates are sure to be the variables that the function takes.
    return replace(output, log_density=heights, function=function if output.needs_support else None)


def from_score_function(
    score: Callable[[dict[str, Any]], Any], variables: Variables, recorded: Array | None
) -> Posterior:
    """The draws and scores of the variables that `score` returns gradients for.

    `recorded` is the log density of each draw, or its negative.
    """
    rows = [score(draw) for draw in each_draw(variables)]
    if not isinstance(rows[0], Mapping):
        raise InputError(f"The score function returned a {type(rows[0]).__name__}. {_CONTRACT}")
    scores = {}
    for name in rows[0]:
        gradients = np.array([to_host(row[name]) for row in rows])
        if name not in variables or gradients.shape[1:] != variables[name].shape[2:]:
            raise InputError(
                f"The score function returned {name!r} with shape {gradients.shape[1:]}, and the "
                f"posterior has no such variable. {_CONTRACT}"
            )
        if gradients.any():  # differentiation gives zeros for a derived quantity
            scores[name] = gradients.reshape(variables[name].shape)
    draws = {name: variables[name] for name in scores}
    if recorded is not None and draws:
        x, s = (side_by_side(list(table.values())) for table in (draws, scores))
        rises = (np.diff(x, axis=1) * (s[:, 1:] + s[:, :-1])).sum(axis=2)  # the trapezoid rule
        recorded = recorded if np.sign(rises * np.diff(recorded)).sum() >= 0 else -recorded
    return Posterior(
        "arrays",
        variables,
        draws,
        scores,
        log_density=recorded,
        is_partial=len(draws) < len(variables),
        needs_support=True,
    )
