"""The PyTorch backend; `cvmc.backends.Backend` describes each operation."""

from typing import Any

import numpy as np
import torch

from cvmc.backends.protocol import Function, Tensor
from cvmc.core.arrays import Array
from cvmc.core.extras import require

xp = require("array_api_compat.torch", "torch")
stop_gradient = torch.Tensor.detach


def from_numpy(array: Any, like: Tensor) -> Tensor:
    array = np.asarray(array, order="C")
    dtype = like.dtype if array.dtype.kind == "f" else None
    return torch.tensor(array, dtype=dtype, device=like.device)


def to_numpy(array: Tensor) -> Array:
    numbers: Array = (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
    return numbers


def jvp(function: Function, point: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    # Dual tensors cannot be broadcast views.
    value, derivative, *_ = torch.func.jvp(
        function, (point.contiguous(),), (direction.contiguous(),)
    )
    return value, derivative


def vjp(function: Function, point: Tensor) -> tuple[Tensor, Function]:
    value, pullback, *_ = torch.func.vjp(function, point)
    return value, lambda cotangent: pullback(cotangent)[0]


def vmap(function: Function) -> Function:
    return torch.func.vmap(function, randomness="different")


def normal(key: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.randn(shape, generator=key, dtype=like.dtype, device=like.device)


def uniform(key: Any, shape: tuple[int, ...], like: Tensor) -> Tensor:
    return torch.rand(shape, generator=key, dtype=like.dtype, device=like.device)
