"""A user's model at frozen parameters, as a source of flat gradients in either framework."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from cvmc.backends import Tensor
from cvmc.core.errors import InputError
from cvmc.gradients.families import Family
from cvmc.gradients.problem import Options, Problem, State
from cvmc.gradients.step import step

# Maps the step's number, a state and the arguments to a flat gradient and the next state.
Gradient: TypeAlias = Callable[[int, State, tuple[Any, ...]], tuple[Tensor, State]]


@dataclass(frozen=True)
class Model:
    """`audit`'s arguments of the same names."""

    function: Callable[..., Tensor]
    params: Any
    prepare: Callable[..., tuple[Any, ...]] | None
    family: str
    batched: bool | None

    def split(self, params: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The distribution, then the function's arguments."""
        prepared = (params, *args) if self.prepare is None else self.prepare(params, *args)
        if not isinstance(prepared, tuple) or not prepared:
            raise InputError(
                f"prepare returned a {type(prepared).__name__}. Return a tuple: the distribution, "
                "then any arguments for the function."
            )
        return prepared

    def loss(
        self, family: Family, args: Any, options: Options, key: Any, state: State
    ) -> tuple[Tensor, State]:
        problem = Problem(family, lambda draw: self.function(draw, *args), options)
        return step(problem, key, None, state)


class Subject(Protocol):
    """`sizes` counts each group's parameters, in the order of the flat gradient."""

    sizes: dict[str, int]

    def seeded(self) -> AbstractContextManager[Any]: ...

    def family(self, args: tuple[Any, ...], options: Options) -> Family: ...

    def gradient(self, method: Options | Callable[..., Any]) -> Gradient: ...


def groups_of(params: Any) -> Mapping[Any, Any]:
    return params if isinstance(params, Mapping) else {"params": params}


def is_torch(tree: Any) -> bool:
    if isinstance(tree, Mapping | list | tuple):
        return any(map(is_torch, tree.values() if isinstance(tree, Mapping) else tree))
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(
        tree, torch.Tensor | torch.nn.Module | torch.distributions.Distribution
    )
