"""Arrays of other libraries: PyTorch, JAX, CuPy and any that follows the array API standard."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from cvmc.core.arrays import Array

# The standard defines no static type for an array or its namespace.
DeviceArray: TypeAlias = Any
Namespace: TypeAlias = Any

# DLPack's device types that cannot sum in double precision any faster than NumPy: the CPU, pinned
# memory and Metal.
_HOST_DEVICES = (1, 3, 8)
_BFLOAT16_SPACING = 2.0**-7


def is_foreign(array: object) -> bool:
    """Whether this is an array of some library other than NumPy."""
    return (
        hasattr(array, "__dlpack_device__")
        and hasattr(array, "device")
        and not isinstance(array, np.ndarray)
    )


def is_on_device(array: DeviceArray) -> bool:
    """Whether `array` should be summed where it is, because NumPy cannot share its memory."""
    if not is_foreign(array) or (hasattr(array, "devices") and len(array.devices()) > 1):
        return False
    if _library(array) in ("torch", "jax", "jaxlib"):
        return int(array.__dlpack_device__()[0]) not in _HOST_DEVICES
    return True


def namespace_of(array: DeviceArray) -> Namespace:
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def detached(array: DeviceArray) -> DeviceArray:
    """`array`, without the record that PyTorch keeps for a gradient."""
    return array.detach() if hasattr(array, "requires_grad") else array


def to_host(array: object) -> Array:
    """Anything array-like as a NumPy array. A bfloat16 array becomes float32, exactly."""
    if not is_foreign(array):
        host = np.asarray(array)
    else:
        foreign = detached(array)
        if _library(foreign) == "torch" or hasattr(foreign, "requires_grad"):
            return np.asarray((foreign.float() if is_bfloat16(foreign) else foreign).cpu())
        if hasattr(foreign, "__cuda_array_interface__") and hasattr(foreign, "get"):
            return np.asarray(foreign.get())
        is_jax = _library(foreign) in ("jax", "jaxlib")
        host = np.asarray(foreign) if is_jax else np.from_dlpack(foreign)
    return host.astype(np.float32) if host.dtype.kind == "V" and is_bfloat16(host) else host


def to_device_of(model: DeviceArray, array: DeviceArray) -> DeviceArray:
    """A NumPy `array` in the library and on the device of `model`. Others are left as they are."""
    if isinstance(model, np.ndarray) or not isinstance(array, np.ndarray):
        return array
    return namespace_of(model).asarray(np.array(array), device=model.device)


def double_precision(array: DeviceArray) -> AbstractContextManager[object]:
    """A context in which the library of `array` allows float64, which JAX by default does not."""
    if _library(array) not in ("jax", "jaxlib"):
        return nullcontext()
    import jax
    import jax.experimental

    # JAX 0.8 moved it out of the experimental module.
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    context: AbstractContextManager[object] = home.enable_x64(True)
    return context


def is_bfloat16(array: object) -> bool:
    dtype = getattr(array, "dtype", None)
    return getattr(dtype, "kind", "V") == "V" and str(dtype).endswith("bfloat16")


def spacing_of(array: DeviceArray) -> float:
    """The relative spacing of the numbers that `array` can hold; zero for booleans."""
    if is_bfloat16(array):
        return _BFLOAT16_SPACING
    xp = namespace_of(array)
    if xp.isdtype(array.dtype, "bool"):
        return 0.0
    is_float = xp.isdtype(array.dtype, "real floating")
    return max(float(xp.finfo(array.dtype).eps) if is_float else 0.0, float(np.finfo(float).eps))


def _library(array: object) -> str:
    return type(array).__module__.partition(".")[0]
