"""emcee keeps no gradients, so they come from the user's function. Each walker is one chain."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.posterior import Posterior
from cvmc.mcmc.adapters.score_function import from_score_function

_VECTOR = "x"


def from_emcee(sampler: Any, score: Any, discard: int | None) -> Posterior:
    """Read an `EnsembleSampler` or its backend, whose arrays have the axes (step, walker, ...)."""
    if not callable(score):
        raise InputError(
            "emcee's draws have no scores. Give model= the gradient of the log probability, as a "
            "function of the same point, such as jax.grad(log_prob)."
        )
    if not isinstance(discard, Integral) or not 0 <= discard < sampler.iteration:
        raise InputError(
            f"discard is {discard!r}, and emcee keeps the warm-up among its {sampler.iteration:,} "
            "steps. Give the number of steps to drop, or discard=0 if the sampler was reset."
        )
    points = sampler.get_chain(discard=discard).swapaxes(0, 1)
    places = sampler.parameter_names if getattr(sampler, "params_are_named", False) else None
    if places is None:
        variables = {_VECTOR: points}
    else:
        variables = {name: points[..., place] for name, place in places.items()}

    def named_score(draw: dict[str, Any]) -> Any:
        return score(draw) if places else {_VECTOR: score(draw[_VECTOR])}

    return replace(
        from_score_function(named_score, variables, None),
        sampler="emcee",
        log_density=sampler.get_log_prob(discard=discard).T,
        function=_log_probability(sampler, variables) if hasattr(sampler, "log_prob_fn") else None,
        is_untransformed=True,
    )


def _log_probability(
    sampler: Any, variables: Mapping[str, Array]
) -> Callable[[int, Mapping[str, Array]], Any]:
    """The sampler's own function, called directly because its pool may have been closed."""
    steps = next(iter(variables.values())).shape[1]

    def function(row: int, moved: Mapping[str, Array]) -> Any:
        draw = {name: moved.get(name, x[divmod(row, steps)]) for name, x in variables.items()}
        point = draw if sampler.params_are_named else draw[_VECTOR]
        if sampler.vectorize:
            result = sampler.log_prob_fn(
                [point] if sampler.params_are_named else np.array([point])
            )[0]
        else:
            result = sampler.log_prob_fn(point)
        return result[0] if isinstance(result, tuple | list) or np.ndim(result) else result

    return function
