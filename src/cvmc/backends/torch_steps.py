"""Which arguments of a PyTorch function pass through a step, such as a comparison or a rounding."""

# mypy: allow-untyped-calls

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from cvmc.backends.protocol import Dependence, Tensor
from cvmc.backends.torch_private import TorchDispatchMode, flatten

# These can jump although they return floats. So can whatever turns floats into integers.
_STEPS = {
    *("floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "fmod", "remainder"),
    *("floor_divide", "heaviside", "threshold", "hardshrink", "atan2", "angle", "copysign"),
    *("histc", "lt", "le", "gt", "ge", "eq", "ne"),
}
# These hand a tensor's numbers to Python without passing through the dispatcher.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__"}


def stepped_arguments(function: Callable[..., object], arrays: Sequence[Tensor]) -> set[int]:
    """See `cvmc.backends.Backend.stepped_arguments`. The function runs once, uncompiled."""
    arrays = [array.detach().clone() for array in arrays]
    try:
        tracker = _Tracker(arrays)
        with torch.compiler.set_stance("force_eager"), torch.no_grad(), _Exports(tracker), tracker:
            result = function(*arrays)
        return set(tracker.dependence(result).stepped | tracker.exported)
    except RuntimeError:  # What cannot be followed, such as a sparse tensor, may hide a step.
        return set(range(len(arrays)))


class _Tracker(TorchDispatchMode):
    """Follows the arguments through every operator, including those within TorchScript.

    Dependence is recorded for a tensor's storage, which its views and in-place changes share.

    Attributes
    ----------
    exported : frozenset of int
        The arguments that have reached a Python value, on which the function may have branched.
    """

    def __init__(self, arrays: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._known = {_storage(x): Dependence(frozenset([i])) for i, x in enumerate(arrays)}
        self.exported: frozenset[int] = frozenset()

    def dependence(self, tree: object) -> Dependence:
        """The joint dependence of all the tensors in a tree."""
        return Dependence.union(self._known.get(_storage(x), Dependence()) for x in _tensors(tree))

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result, joint = func(*args, **kwargs), self.dependence((args, kwargs))
        name = func.__name__.partition(".")[0].rstrip("_")
        # A distribution validates its arguments with `_is_all_true`, and only to raise an error.
        if not joint.sources or name == "_is_all_true":
            return result
        if isinstance(result, bool | int | float):
            self.exported |= joint.sources
        is_step = name in _STEPS or bool(kwargs.get("rounding_mode"))
        for tensor in _tensors(result):
            is_smooth = not is_step and (tensor.is_floating_point() or tensor.is_complex())
            self._known[_storage(tensor)] = joint if is_smooth else joint.after_step()
        return result


class _Exports(TorchFunctionMode):
    """Tells a tracker when a tensor is converted to a list or to another library's array."""

    def __init__(self, tracker: _Tracker) -> None:
        self._tracker = tracker

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if getattr(func, "__name__", "") in _EXPORTS:
            self._tracker.exported |= self._tracker.dependence(args).sources
        return func(*args, **(kwargs or {}))


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
