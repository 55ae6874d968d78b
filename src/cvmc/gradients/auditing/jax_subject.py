"""A JAX model as the subject of an audit. Each method's step is compiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from cvmc.backends import Tensor
from cvmc.core.errors import InputError
from cvmc.gradients.auditing.subject import Gradient, Model, groups_of
from cvmc.gradients.families import Family
from cvmc.gradients.jax import family_from
from cvmc.gradients.problem import Options, State


class JaxSubject:
    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._params = jax.tree.map(jnp.asarray, model.params)
        self._key = jax.random.fold_in(jax.random.key(seed & 0x7FFFFFFF), seed >> 31 & 0x7FFFFFFF)
        self.sizes = {
            str(name): sum(leaf.size for leaf in jax.tree.leaves(group))
            for name, group in groups_of(self._params).items()
        }

    def seeded(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def family(self, args: tuple[Any, ...], options: Options) -> Family:
        return self._prepared(self._params, args)[0]

    def gradient(self, method: Options | Callable[..., Any]) -> Gradient:
        def loss(params: Any, key: Any, state: State, args: Any) -> tuple[Tensor, State]:
            assert isinstance(method, Options)
            return self._model.loss(*self._prepared(params, args), method, key, state)

        @partial(jax.jit, static_argnums=(4, 5))
        def compiled(
            params: Any, number: int, state: State, arrays: Any, others: Any, tree: Any
        ) -> tuple[Tensor, State]:
            args = tree.unflatten([other if x is None else x for x, other in zip(arrays, others)])
            key = jax.random.fold_in(self._key, number)
            if isinstance(method, Options):
                grads, state = jax.grad(loss, has_aux=True)(params, key, state, args)
            else:
                grads = method(key, params, *args)
                if jax.tree.map(jnp.shape, grads) != jax.tree.map(jnp.shape, params):
                    raise InputError(
                        f"A method returned the shapes {jax.tree.map(jnp.shape, grads)}. "
                        "Return a gradient with the tree and the shapes of params."
                    )
            groups = [groups_of(grads)[name] for name in groups_of(self._params)]
            return jnp.concatenate([x.ravel() for x in jax.tree.leaves(groups)]), state

        def gradient(number: int, state: State, args: tuple[Any, ...]) -> tuple[Tensor, State]:
            # Whole numbers, strings and the like may steer Python, so they are not traced.
            leaves, tree = jax.tree.flatten(args)
            arrays = [x if isinstance(x, float) or hasattr(x, "dtype") else None for x in leaves]
            others = tuple(leaf if x is None else None for x, leaf in zip(arrays, leaves))
            flat, state = compiled(self._params, number, state, arrays, others, tree)
            return flat, state

        return gradient

    def _prepared(self, params: Any, args: tuple[Any, ...]) -> tuple[Family, Any]:
        q, *rest = self._model.split(params, args)
        return family_from(self._model.family, q, bool(self._model.batched)), rest
