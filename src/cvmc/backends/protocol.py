"""What a backend offers beyond the array API, and how to find an array's backend."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, TypeAlias

from cvmc.core.arrays import Array

Tensor: TypeAlias = Any
Function: TypeAlias = Callable[[Tensor], Tensor]

_ARRAY_TYPES = {"jax": "Array", "torch": "Tensor"}


class Backend(Protocol):
    """A framework. The modules `cvmc.backends.jax` and `cvmc.backends.torch` are the two.

    New arrays take the device and dtype of `like`. A `key` is a JAX key, or in PyTorch a generator
    or None for the global one.
    """

    @property
    def xp(self) -> Any:
        """The array API namespace."""

    def from_numpy(self, array: Any, like: Tensor) -> Tensor:
        """Floats take the dtype of `like`; integers and booleans stay what they are."""

    def to_numpy(self, array: Tensor) -> Array: ...

    def stop_gradient(self, array: Tensor) -> Tensor: ...

    def jvp(self, function: Function, point: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
        """The value, and the derivative along `direction`. Calls may be nested."""

    def vjp(self, function: Function, point: Tensor) -> tuple[Tensor, Function]:
        """The value, and the map from a cotangent of it to one of `point`."""

    def vmap(self, function: Function) -> Function: ...

    def normal(self, key: Any, shape: tuple[int, ...], like: Tensor) -> Tensor: ...

    def uniform(self, key: Any, shape: tuple[int, ...], like: Tensor) -> Tensor: ...


def backend_of(array: object) -> Backend | None:
    """The backend of a JAX array or a PyTorch tensor, and None for anything else."""
    for name, array_type in _ARRAY_TYPES.items():
        # Such an array can exist only once its framework has been imported.
        framework = sys.modules.get(name)
        if framework is not None and isinstance(array, getattr(framework, array_type)):
            return import_module(f"cvmc.backends.{name}")
    return None
