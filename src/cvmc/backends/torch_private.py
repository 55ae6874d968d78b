"""The names that PyTorch does not make public, and for which it has no public equal."""

from collections.abc import Callable

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from cvmc.backends.protocol import Key, Tensor, Tree

__all__ = ["TorchDispatchMode", "flatten", "gamma", "gamma_slope", "is_batched"]


def flatten(tree: Tree) -> tuple[list[Tensor], Callable[[list[Tensor]], Tree]]:
    """See `cvmc.backends.Backend.flatten`."""
    leaves, structure = _pytree.tree_flatten(tree)
    return leaves, structure.unflatten


def is_batched(array: Tensor) -> bool:
    """Whether `vmap` is mapping over a tensor."""
    return bool(torch._C._functorch.is_batchedtensor(array))


# `torch.distributions.Gamma.rsample` is made of the next two operations, but offers neither alone.
def gamma(key: Key, shape: tuple[int, ...], concentration: Tensor) -> Tensor:
    draws = torch._standard_gamma(concentration.detach().expand(shape), key)
    return draws.clamp(min=torch.finfo(draws.dtype).tiny)


def gamma_slope(concentration: Tensor, draws: Tensor) -> Tensor:
    return torch._standard_gamma_grad(concentration.expand(draws.shape), draws)
