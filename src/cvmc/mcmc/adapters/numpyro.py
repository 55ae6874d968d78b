"""NumPyro returns constrained draws, and differentiates the negative log density."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.jax_draws import at_each_draw, named_leaves
from cvmc.mcmc.adapters.posterior import (
    Posterior,
    Variables,
    require_recorded,
    require_same_density,
)


def from_numpyro(mcmc: Any) -> Posterior:
    """Read a `numpyro.infer.MCMC` that has run, with any kernel."""
    last = mcmc.last_state
    steps = np.max(getattr(last, "i", np.inf))
    if last is None or (last is mcmc.post_warmup_state and steps <= mcmc.num_warmup):
        raise InputError("This MCMC has no draws after warm-up. Call its run method first.")
    samples = mcmc.get_samples(group_by_chain=True)
    fields = mcmc.get_extra_fields(group_by_chain=True)
    variables = named_leaves(samples)
    draws: Mapping[str, Array]
    if getattr(mcmc.sampler, "model", None) is None:
        draws, scores = variables, _potential_scores(mcmc, samples, fields.get("z_grad"))
    else:
        draws, scores = numpyro_scores(
            model_of(mcmc), variables, fields.get("potential_energy"), fields.get("z_grad")
        )
    diverging = np.asarray(fields["diverging"]) if "diverging" in fields else None
    return Posterior("NumPyro", variables, draws, scores, diverging=diverging)


def model_of(mcmc: Any) -> Callable[[], Any]:
    """The model, bound to the data of the last run."""
    if type(mcmc.sampler).__name__ == "HMCECS":
        raise InputError(
            "HMCECS samples an approximate posterior from subsets of the data, so the model's "
            "scores do not belong to its draws. Sample with NUTS to use controls."
        )
    # NumPyro keeps a run's arguments only here, where ArviZ reads them too.
    return partial(mcmc.sampler.model, *mcmc._args, **mcmc._kwargs)


def numpyro_scores(
    model: Callable[[], Any],
    variables: Variables,
    log_density: Array | None,
    potential_gradient: Any = None,
) -> tuple[Variables, Variables]:
    """Unconstrained draws and their scores, given the draws of any discrete sites."""
    import jax
    from numpyro.handlers import condition, seed
    from numpyro.infer.util import initialize_model, potential_energy, unconstrain_fn

    continuous, discrete = _latent_sites(model, variables)
    require_recorded(continuous, variables)
    sampled = [name for name in discrete if name in variables]
    summed_out = None
    if len(sampled) < len(discrete):
        require_recorded(discrete if sampled else [], variables)
        summed_out = initialize_model(jax.random.key(0), model).potential_fn
    is_stored = potential_gradient is not None and set(potential_gradient) == set(continuous)

    def evaluate(draw: dict[str, Any]) -> tuple[Any, Any]:
        given = condition(seed(model, 0), data={name: draw[name] for name in sampled})
        point = unconstrain_fn(given, (), {}, {name: draw[name] for name in continuous})
        potential = summed_out or partial(potential_energy, given, (), {})
        return point, None if is_stored else jax.value_and_grad(potential)(point)

    draws, computed = at_each_draw(
        evaluate, {name: variables[name] for name in continuous + sampled}
    )
    if not is_stored:
        energy, potential_gradient = computed
        require_same_density(energy, None if log_density is None else np.asarray(log_density))
    # CircularReparam's coordinates have a periodic density, where the identity does not hold.
    usable = [name for name in continuous if not name.endswith("_unwrapped")]
    return (
        {name: draws[name] for name in usable},
        {name: -np.asarray(potential_gradient[name]) for name in usable},
    )


def _latent_sites(model: Callable[[], Any], variables: Variables) -> tuple[list[str], list[str]]:
    """The names of the continuous and of the discrete unobserved sites."""
    import jax
    from numpyro.handlers import seed, substitute, trace

    is_discrete = {}

    def inspect(draw: dict[str, Any]) -> None:
        for name, site in trace(substitute(seed(model, 0), data=draw)).get_trace().items():
            if site["type"] == "sample" and not site["is_observed"]:
                is_discrete[name] = site["fn"].support.is_discrete

    # Tracing by shape alone spares the compilation of each operation in the model.
    jax.eval_shape(inspect, {name: array[0, 0] for name, array in variables.items()})
    return (
        [name for name in is_discrete if not is_discrete[name]],
        [name for name in is_discrete if is_discrete[name]],
    )


def _potential_scores(mcmc: Any, samples: Any, gradient: Any) -> Variables:
    """A kernel built on a potential function keeps its draws in that function's space."""
    import jax

    if mcmc.postprocess_fn is not None:
        raise InputError(
            "This MCMC has a potential_fn and a postprocess_fn, so its draws cannot be mapped back "
            "to the potential's space. Run it without postprocess_fn, and give that function to "
            "summary as derived=."
        )
    if gradient is None:
        gradient = at_each_draw(jax.grad(mcmc.sampler._potential_fn), samples)
    return {name: -leaf for name, leaf in named_leaves(gradient).items()}
