"""A JAX model at frozen parameters. Each method's step is compiled."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import jax
import jax.numpy as jnp

from cvmc.backends import Key, Tensor, Tree
from cvmc.core.errors import InputError
from cvmc.gradients.auditing.frozen import Gradient, Model, groups_of
from cvmc.gradients.families import Family
from cvmc.gradients.jax import family_from
from cvmc.gradients.problem import Options, Problem, State
from cvmc.gradients.step import step


class FrozenJaxModel:
    def __init__(self, model: Model, seed: int) -> None:
        self._model = model
        self._params = jax.tree.map(jnp.asarray, model.params)
        self._key = jax.random.fold_in(jax.random.key(seed & 0x7FFFFFFF), seed >> 31 & 0x7FFFFFFF)
        self.sizes = {
            str(name): sum(leaf.size for leaf in jax.tree.leaves(group))
            for name, group in groups_of(self._params).items()
        }

    def seeded(self) -> AbstractContextManager[object]:
        return nullcontext()

    def problem(self, args: tuple[object, ...], options: Options) -> tuple[Problem, Key]:
        return self._problem(self._params, args, options), self._key

    def gradient(self, method: Options | Callable[..., Tensor]) -> Gradient:
        def loss(params: Tree, key: Key, state: State, args: Tree) -> tuple[Tensor, State]:
            assert isinstance(method, Options)
            return step(self._problem(params, args, method), key, None, state)

        @partial(jax.jit, static_argnums=(4, 5))
        def compiled(
            params: Tree, number: int, state: State, arrays: Tree, others: Tree, tree: Tree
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

        def gradient(number: int, state: State, args: tuple[object, ...]) -> tuple[Tensor, State]:
            # Whole numbers, strings and the like may steer Python, so they are not traced.
            leaves, tree = jax.tree.flatten(args)
            arrays = [x if isinstance(x, float) or hasattr(x, "dtype") else None for x in leaves]
            others = tuple(leaf if x is None else None for x, leaf in zip(arrays, leaves))
            flat, state = compiled(self._params, number, state, arrays, others, tree)
            return flat, state

        return gradient

    def _problem(self, params: Tree, args: tuple[object, ...], options: Options) -> Problem:
        def family_of(q: Tree, _: Options) -> Family:
            return family_from(self._model.family, q, bool(self._model.batched))

        return self._model.problem(params, args, options, family_of)
