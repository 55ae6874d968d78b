"""Runs of a Pyro guide: the first finds the normal sites that depend on no other draw."""

from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch.overrides import TorchFunctionMode

from cvmc.backends import Tensor
from cvmc.gradients.families.distributions import unwrapped

_READS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
_READS |= {f"__{name}__" for name in ("bool", "int", "float", "index", "array")}
_FILLS = {"normal_", "uniform_", "exponential_", "cauchy_"}


class Untraceable(BaseException):
    """Ends the survey where a draw leaves the tensors, since any later site could depend on it."""


class _Drawn(torch.Tensor):
    """A draw. PyTorch gives this type to whatever is computed from one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = args[0] if in_place and args else (kwargs or {}).get("out")
        if name in _READS or not (written is None or isinstance(written, cls)):
            raise Untraceable
        return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]


class Survey(Messenger):
    """Collects such sites' distributions by name, and the plates' subsamples."""

    def __init__(self) -> None:
        self.diagonal: dict[str, Any] = {}
        self.full: dict[str, Any] = {}
        self.subsamples: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        name, base = msg["name"], unwrapped(msg["fn"])
        if site_is_subsample(msg):
            self.subsamples[name] = msg["value"]
            return
        if msg["is_observed"] or isinstance(base, dist.Delta):
            return
        msg["value"] = msg["value"].as_subclass(_Drawn)
        depends = any(isinstance(attribute, _Drawn) for attribute in vars(base).values())
        if depends or msg["mask"] is not None or not msg["fn"].has_rsample:
            return
        if type(base) in (dist.Normal, torch.distributions.Normal) and base.loc.numel():
            self.diagonal[name] = base
        elif type(base) is dist.MultivariateNormal and not base.batch_shape:
            self.full[name] = base


class Given(Messenger):
    """Fixes the values of some sites, which stay latent. Inside `vmap`, `zero` is batched."""

    def __init__(self, values: dict[str, Tensor], zero: Tensor | None) -> None:
        self.values, self.zero = values, zero

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values:
            msg["value"], msg["done"] = self.values[msg["name"]], True
        elif self.zero is not None and msg["value"] is None:
            with _BatchedFills(self.zero):
                msg["value"], msg["done"] = msg["fn"](*msg["args"], **msg["kwargs"]), True


class _BatchedFills(TorchFunctionMode):
    """Distributions fill a new tensor with noise, which `vmap` allows only if it is batched."""

    def __init__(self, zero: Tensor) -> None:
        self.zero = zero

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _FILLS:
            args = (args[0] + self.zero.to(args[0]), *args[1:])
        return func(*args, **(kwargs or {}))
