"""Map a JAX function over draws, and name the leaves of its pytrees."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cvmc.core.arrays import Array

# Draws evaluated together. Each holds a copy of the model's per-observation terms.
_BATCH = 32


def at_each_draw(function: Callable[[Any], Any], draws: Any) -> Any:
    """`function` of each draw of a pytree with axes (chain, draw, ...), as NumPy arrays."""
    import jax

    leading = jax.tree.leaves(draws)[0].shape[:2]
    count = leading[0] * leading[1]
    # Whole batches, the last filled by repeats, need only one compilation.
    order = np.arange(-(-count // _BATCH) * _BATCH).reshape(-1, _BATCH) % count
    batches = jax.tree.map(lambda leaf: np.reshape(leaf, (count, *leaf.shape[2:]))[order], draws)
    results = jax.jit(lambda batches: jax.lax.map(jax.vmap(function), batches))(batches)

    def regrouped(leaf: Any) -> Array:
        rows = np.asarray(leaf).reshape(order.size, *leaf.shape[2:])
        return rows[:count].reshape(*leading, *leaf.shape[2:])

    return jax.tree.map(regrouped, results)


def named_leaves(tree: Any) -> dict[str, Array]:
    """Each leaf under its dotted path. A bare array is called ``x``."""
    from jax.tree_util import keystr, tree_leaves_with_path

    return {
        keystr(path, simple=True, separator=".") or "x": np.asarray(leaf)
        for path, leaf in tree_leaves_with_path(tree)
    }
