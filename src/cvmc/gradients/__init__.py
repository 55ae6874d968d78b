"""Unbiased gradients of expectations, with less noise. Each framework's module loads on use."""

from importlib import import_module
from typing import TYPE_CHECKING

from cvmc.gradients.auditing import Audit, audit

if TYPE_CHECKING:
    from cvmc.gradients import jax as jax
    from cvmc.gradients import numpyro as numpyro
    from cvmc.gradients import pyro as pyro
    from cvmc.gradients import torch as torch

# A star import must work without any framework, so their modules are not listed.
__all__ = ["Audit", "audit"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in ("jax", "numpyro", "pyro", "torch"):
            raise AttributeError(f"module 'cvmc.gradients' has no attribute {name!r}")
        return import_module(f"cvmc.gradients.{name}")
