"""Unbiased gradients of expectations, with less noise. Each framework's module loads on use."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cvmc.gradients import jax, torch

__all__ = ["jax", "torch"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'cvmc.gradients' has no attribute {name!r}")
        return import_module(f"cvmc.gradients.{name}")
