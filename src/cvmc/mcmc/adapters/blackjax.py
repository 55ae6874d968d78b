"""BlackJAX's states carry their position and, for most kernels, its score."""

from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.jax_draws import at_each_draw, named_leaves
from cvmc.mcmc.adapters.posterior import Posterior


def states_in(output: Any) -> tuple[Any, Any] | None:
    """The stacked states in an inference loop's output, and their infos or None."""
    if hasattr(output, "position") and hasattr(output, "logdensity"):
        return output, None
    if not isinstance(output, list | tuple):
        return None
    if isinstance(output, tuple) and len(output) == 2 and type(output[0]) is not type(output[1]):
        # Either (last state, history) or (states, infos).
        if (history := states_in(output[1])) is not None:
            return history
        found = states_in(output[0])
        return None if found is None else (found[0], output[1])
    parts = [found for entry in output if (found := states_in(entry)) is not None]
    if not parts or len(parts) < len(output):
        return None
    shapes = [np.shape(states.logdensity) for states, _ in parts]
    if isinstance(output, tuple) and len(parts) == 2 and len(shapes[0]) < len(shapes[1]):
        return parts[1]
    if len(set(shapes)) > 1:
        raise InputError(
            f"The chains of states have shapes {sorted(set(shapes))}. Give chains of one length."
        )
    import jax

    stacked: tuple[Any, Any] = jax.tree.map(lambda *leaves: np.stack(leaves), *parts)
    return stacked


def from_blackjax(states: Any, infos: Any, log_density: Any) -> Posterior:
    """Read states stacked over (draw,), (chain, draw) or (draw, chain)."""
    import jax

    heights = np.asarray(states.logdensity, float)
    if heights.ndim not in (1, 2):
        raise InputError(
            f"The states' logdensity has shape {heights.shape}. Give the states of every step, "
            "stacked as jax.lax.scan returns them, for one chain or one axis of chains."
        )
    is_swapped = heights.ndim == 2 and _is_draw_first(heights)

    def by_chain(leaf: Any) -> Array:
        array = np.asarray(leaf)
        return array[None] if heights.ndim == 1 else array.swapaxes(0, 1) if is_swapped else array

    positions = jax.tree.map(by_chain, states.position)
    # A latent Gaussian kernel's state, known by its U_x, holds the likelihood's gradient alone.
    if hasattr(states, "logdensity_grad") and not hasattr(states, "U_x"):
        gradients = jax.tree.map(by_chain, states.logdensity_grad)
    elif callable(log_density):
        gradients = at_each_draw(jax.grad(log_density), positions)
    else:
        raise InputError(
            f"A {type(states).__name__} does not hold the posterior's gradient. Give the whole log "
            "density, prior included, as model=logdensity_fn."
        )
    variables = named_leaves(positions)
    diverging = by_chain(infos.is_divergent) if hasattr(infos, "is_divergent") else None
    return Posterior("BlackJAX", variables, variables, named_leaves(gradients), diverging=diverging)


def _is_draw_first(heights: Array) -> bool:
    """Time is the axis along which the log density moves less, or failing that the longer one."""
    if min(heights.shape) > 1:
        down, across = (np.mean(np.diff(heights, axis=axis) ** 2) for axis in (0, 1))
        if abs(down - across) > 8 * (down + across) / heights.size**0.5:
            return bool(down < across)
    return bool(heights.shape[0] > heights.shape[1])
