"""A PyTorch model at frozen parameters. Auditing it changes no `grad` and no generator."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from cvmc.backends import Key, Tensor, Tree
from cvmc.backends import torch as backend
from cvmc.gradients.auditing.frozen import Gradient, Model, groups_of
from cvmc.gradients.families import Family
from cvmc.gradients.families.distributions import family_of, is_batched, named_parameters, unwrapped
from cvmc.gradients.families.named import named_family, require_parameters
from cvmc.gradients.problem import Options, Problem, State
from cvmc.gradients.step import step


class FrozenTorchModel:
    def __init__(self, model: Model, seed: int) -> None:
        self._seed = seed
        if model.prepare is None:
            model = self._without_prepare(model)
        self._model = model
        groups = {name: self._tensors(group) for name, group in self._named(model.params).items()}
        self._trained = [tensor for group in groups.values() for tensor in group]
        self.sizes = {str(k): sum(map(torch.numel, group)) for k, group in groups.items() if group}

    @contextmanager
    def seeded(self) -> Iterator[None]:
        with torch.random.fork_rng(), torch.enable_grad():
            torch.manual_seed(self._seed)
            yield

    def problem(self, args: tuple[object, ...], options: Options) -> tuple[Problem, Key]:
        return self._model.problem(self._model.params, args, options, self._family), None

    def gradient(self, method: Options | Callable[..., Tensor]) -> Gradient:
        def gradient(number: int, state: State, args: tuple[object, ...]) -> tuple[Tensor, State]:
            if isinstance(method, Options):
                loss, state = step(*self.problem(args, method), None, state)
            else:
                loss = method(self._model.params, *args)
            grads = torch.autograd.grad(
                loss, self._trained, retain_graph=True, materialize_grads=True
            )
            return torch.cat([grad.ravel() for grad in grads]), state

        return gradient

    def _family(self, q: Tree, options: Options) -> Family:
        """The family of a distribution, or of a dict of named parameters."""
        if isinstance(q, Mapping) and all(map(torch.is_tensor, q.values())):
            require_parameters(self._model.family, q)
            leaves, batched = {key: [q[key]] for key in q}, bool(self._model.batched)
            return named_family(backend, self._model.family, leaves, ["z"], lambda x: x[0], batched)
        return family_of(q, self._model.batched, options.n_draws)

    def _without_prepare(self, model: Model) -> Model:
        """The groups are a named family's parameters, or else the tensors behind `q`."""
        q = model.params
        if isinstance(q, torch.distributions.Distribution):
            batched = is_batched(q, model.batched)
            if named := named_parameters([unwrapped(q)], batched):
                model = replace(model, family=named[0], batched=batched)
                q = {key: leaves[0] for key, leaves in named[1].items()}
        if isinstance(q, Mapping) and all(map(torch.is_tensor, q.values())):
            return replace(model, params={k: x.detach().requires_grad_() for k, x in q.items()})
        with self.seeded():
            family = family_of(q, model.batched, 1)
            densities = family.log_prob(family.draw(family.noise(None, 1)).detach())
        params = {f"parameter {i}": x for i, x in enumerate(backend.leaves_behind(densities))}
        return replace(model, params=params, prepare=lambda _, *args: (q, *args))

    def _named(self, params: Tree) -> Mapping[str, Tree]:
        """The groups by name: a module's children and own parameters, or a dict's entries."""
        if isinstance(params, torch.nn.Module):
            return dict(params.named_children()) | dict(params.named_parameters(recurse=False))
        return groups_of(params)

    def _tensors(self, group: Tree) -> list[Tensor]:
        """The trainable tensors in a group."""
        if isinstance(group, torch.Tensor):
            return [group] if group.requires_grad else []
        if isinstance(group, torch.nn.Module):
            group = group.parameters()
        members = group.values() if isinstance(group, Mapping) else group
        return [tensor for member in members for tensor in self._tensors(member)]
