"""Scores from the user's own function of one draw."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.posterior import Variables

_CONTRACT = (
    "It must take one draw, as a dictionary of the posterior's variables, and return a dictionary "
    "with the gradient of the log density for each parameter, as jax.grad(log_density) does."
)


def function_scores(
    score: Callable[[dict[str, Any]], Any], variables: Variables
) -> tuple[Variables, Variables]:
    """The draws and scores of the variables that `score` returns gradients for."""
    leading = next(iter(variables.values())).shape[:2]
    rows = [
        score({name: array[at] for name, array in variables.items()}) for at in np.ndindex(leading)
    ]
    if not isinstance(rows[0], Mapping):
        raise InputError(f"The score function returned a {type(rows[0]).__name__}. {_CONTRACT}")
    scores = {}
    for name in rows[0]:
        gradients = np.array([np.asarray(row[name]) for row in rows])
        if name not in variables or gradients.shape[1:] != variables[name].shape[2:]:
            raise InputError(
                f"The score function returned {name!r} with shape {gradients.shape[1:]}, and the "
                f"posterior has no such variable. {_CONTRACT}"
            )
        if gradients.any():  # differentiation gives zeros for a derived quantity
            scores[name] = gradients.reshape(variables[name].shape)
    return {name: variables[name] for name in scores}, scores
