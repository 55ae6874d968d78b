"""Map a JAX function over draws, and name the leaves of its pytrees."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cvmc.core.arrays import Array

# Draws evaluated together. Each holds a copy of the model's per-observation terms.
_BATCH = 32


def batched(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function` mapped over the first axis of a pytree of any length, and compiled only once."""
    import jax

    compiled = jax.jit(jax.vmap(function))

    def mapped(rows: Any) -> Any:
        leaves, structure = jax.tree.flatten(rows)
        count = len(leaves[0])
        # The last batch is filled by repeats, so that all have one shape.
        order = np.arange(-(-count // _BATCH) * _BATCH).reshape(-1, _BATCH) % count
        results = [
            compiled(jax.tree.unflatten(structure, [leaf[at] for leaf in leaves])) for at in order
        ]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    return mapped


def at_each_draw(mapped: Callable[[Any], Any], draws: Any) -> Any:
    """A `batched` function of each draw of a pytree with axes (chain, draw, ...)."""
    import jax

    leading = jax.tree.leaves(draws)[0].shape[:2]
    results = mapped(jax.tree.map(_as_rows, draws))
    return jax.tree.map(lambda leaf: leaf.reshape(*leading, *leaf.shape[1:]), results)


class JaxDensity:
    """A log density of a pytree `position`, given a pytree of parameters that have no gradient.

    Both hold the draws, with axes (chain, draw, ...). An instance is a `ModelDensity`.
    """

    def __init__(
        self, log_density: Callable[[Any, Any], Any], position: Any, given: Any = None
    ) -> None:
        import jax

        self._mapped = batched(lambda draw: jax.value_and_grad(log_density)(*draw))
        self._draws = jax.tree.map(np.asarray, (position, given))

    def at_draws(self) -> tuple[Array, dict[str, Array]]:
        """The log density and the scores of every draw."""
        heights, scores = at_each_draw(self._mapped, self._draws)
        return heights, named_leaves(scores)

    def __call__(self, rows: Array, points: Mapping[str, Array]) -> tuple[Array, dict[str, Array]]:
        import jax

        position, given = jax.tree.map(lambda leaf: _as_rows(leaf)[rows], self._draws)
        leaves = [
            points.get(k, leaf).astype(leaf.dtype) for k, leaf in named_leaves(position).items()
        ]
        heights, scores = self._mapped(
            (jax.tree.unflatten(jax.tree.structure(position), leaves), given)
        )
        return heights, named_leaves(scores)


def _as_rows(leaf: Any) -> Array:
    return np.asarray(leaf).reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])


def named_leaves(tree: Any) -> dict[str, Array]:
    """Each leaf under its dotted path. A bare array is called ``x``."""
    from jax.tree_util import keystr, tree_leaves_with_path

    return {
        keystr(path, simple=True, separator=".") or "x": np.asarray(leaf)
        for path, leaf in tree_leaves_with_path(tree)
    }
