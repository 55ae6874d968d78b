"""A user's model at frozen parameters, as a source of flat gradients in either framework."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from cvmc.backends import Key, Tensor, Tree
from cvmc.core.errors import InputError
from cvmc.gradients.families import Family
from cvmc.gradients.problem import Options, Problem, State, batch_of

# Maps the step's number, a state and the arguments to a flat gradient and the next state.
Gradient: TypeAlias = Callable[[int, State, tuple[object, ...]], tuple[Tensor, State]]


@dataclass(frozen=True)
class Model:
    """`audit`'s arguments of the same names."""

    function: Callable[..., Tensor]
    params: Tree
    prepare: Callable[..., tuple[object, ...]] | None
    family: str
    batched: bool | None
    data: Tree = None

    def problem(
        self,
        params: Tree,
        args: tuple[object, ...],
        options: Options,
        family_of: Callable[[Tree, Options], Family],
    ) -> Problem:
        """The expectation at these arguments. With `data`, the last is a batch's indices."""
        args, indices = (args, None) if self.data is None else (args[:-1], args[-1])
        prepared = (params, *args) if self.prepare is None else self.prepare(params, *args)
        if not isinstance(prepared, tuple) or not prepared:
            raise InputError(
                f"prepare returned a {type(prepared).__name__}. Return a tuple: the distribution, "
                "then any arguments for the function."
            )
        family = family_of(prepared[0], options)
        batch = batch_of(family.backend, self.data, indices, options)
        return Problem(family, self.function, prepared[1:], options, batch)


class FrozenModel(Protocol):
    """`sizes` counts each group's parameters, in the order of the flat gradient."""

    sizes: dict[str, int]

    def seeded(self) -> AbstractContextManager[object]:
        """A context in which draws follow the audit's seed."""

    def problem(self, args: tuple[object, ...], options: Options) -> tuple[Problem, Key]:
        """The expectation at the frozen parameters, and a key that no gradient uses."""

    def gradient(self, method: Options | Callable[..., Tensor]) -> Gradient:
        """The flat gradient of one of our methods, or of the user's own estimator."""


def groups_of(params: Tree) -> Mapping[str, Tree]:
    """The groups of parameters that the audit reports apart."""
    return params if isinstance(params, Mapping) else {"params": params}


def is_torch(tree: Tree) -> bool:
    """Whether a tree holds a PyTorch tensor, module or distribution."""
    if isinstance(tree, Mapping | list | tuple):
        return any(map(is_torch, tree.values() if isinstance(tree, Mapping) else tree))
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        tree, torch.Tensor | torch.nn.Module | torch.distributions.Distribution
    )
