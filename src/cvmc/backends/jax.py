"""The JAX backend; `cvmc.backends.Backend` describes each operation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cvmc.backends.protocol import Function, Tensor
from cvmc.core.arrays import Array

xp = jnp
stop_gradient = jax.lax.stop_gradient
vmap = jax.vmap


def from_numpy(array: Any, like: Tensor) -> Tensor:
    # An array that is not committed to a device follows whatever it is combined with.
    array = np.asarray(array)
    return jnp.asarray(array, like.dtype if array.dtype.kind == "f" else None)


def to_numpy(array: Tensor) -> Array:
    return np.asarray(array.astype(jnp.float32) if array.dtype == jnp.bfloat16 else array)


def jvp(function: Function, point: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    value, derivative = jax.jvp(function, (point,), (direction,))
    return value, derivative


def vjp(function: Function, point: Tensor) -> tuple[Tensor, Function]:
    value, pullback = jax.vjp(function, point)
    return value, lambda cotangent: pullback(cotangent)[0]


def normal(key: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return jax.random.normal(key, shape, like.dtype)


def uniform(key: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return jax.random.uniform(key, shape, like.dtype)
