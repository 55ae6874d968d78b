"""Gradient estimators for PyTorch, as modules whose call returns a loss."""

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from cvmc.core.extras import require

require("torch", "torch")

import torch

from cvmc.backends import Tensor
from cvmc.gradients.factors import Declaration
from cvmc.gradients.families import Family
from cvmc.gradients.families.distributions import Guide, family_of
from cvmc.gradients.methods import checked_options
from cvmc.gradients.problem import Objective, Problem, State, require_function
from cvmc.gradients.step import first_state, step

__all__ = ["Elbo", "Expectation", "ImportanceWeighted"]


class Estimator(torch.nn.Module):
    """What the three objectives share."""

    objective: ClassVar[Objective]

    def __init__(
        self,
        *,
        method: str = "auto",
        n_draws: int = 16,
        batched: bool | None = None,
        factors: Declaration | None = None,
        vectorized: bool = False,
        rank: int = 8,
    ) -> None:
        super().__init__()
        self.options = checked_options(self.objective, method, n_draws, factors, vectorized, rank)
        self.batched = batched
        self.state: State = {}
        self._learned_for: list[str | int] = []

    def forward(
        self, function: Callable[..., Tensor], q: Guide, *args: object, noise: Tensor = None
    ) -> Tensor:
        """A surrogate for the loss, whose value and first derivatives are unbiased.

        The gradient reaches whatever made `q`, `args`, and the function's own parameters. `noise`
        is as in `cvmc.gradients.jax.Elbo.loss`; without it, draws use the global generator.
        """
        require_function(function)
        family = family_of(q, self.batched, self.options.n_draws)
        options = self.options
        if not torch.is_grad_enabled():
            options = replace(options, seeks_jumps=False)
        problem = Problem(family, lambda draw: function(draw, *args), options)
        signature: list[str | int] = [family.name, sum(family.layout.sizes), sum(family.variables)]
        signature += family.like.shape[2:] if family.name == "categorical" else []
        state = self._state_for(family, signature)
        # Tensors made in inference mode cannot enter a graph, even one that only yields slopes.
        value_only = torch.is_inference_mode_enabled()
        value, state = step(problem, None, noise, state, value_only=value_only)
        if self.training and torch.is_grad_enabled():
            self.state, self._learned_for = state, signature
        return value

    def get_extra_state(self) -> dict[str, Any]:
        return {"state": self.state, "learned_for": self._learned_for}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.state, self._learned_for = dict(state["state"]), state["learned_for"]

    def extra_repr(self) -> str:
        return f"method={self.options.method!r}, n_draws={self.options.n_draws}"

    def _state_for(self, family: Family, signature: list[str | int]) -> State:
        """The learned state on the family's device, or a fresh one if the draws have changed."""
        if signature == self._learned_for:
            return {
                name: array.to(family.like) if array.is_floating_point() else array.cpu()
                for name, array in self.state.items()
            }
        return first_state(family, self.options)


class Elbo(Estimator):
    """Unbiased, quiet gradients of the loss −ELBO: ``elbo(log_joint, q, *args).backward()``.

    ``log_joint(z, *args)`` maps one draw to a number, and runs under `torch.func.vmap` if it can.
    `q` is any `torch.distributions` object, or a dict of independent ones, and then so is `z`.

    The module learns its controls as it is called, except in `eval` mode or under `no_grad`, and
    its `state_dict` saves them. It starts afresh if the size of a draw changes.

    Parameters
    ----------
    method, n_draws, factors, rank
        As in `cvmc.gradients.jax.Elbo`.
    batched : bool, optional
        Whether the first axis counts independent rows, for each of which the function may return a
        number. By default it does if `q` has batch and event axes, as ``Independent(rows, 1)`` has.
    vectorized : bool
        Whether the function takes all the draws at once, along a first axis. That is faster.

    Notes
    -----
    Normal, Bernoulli, categorical and gamma distributions get the controls that
    `cvmc.gradients.jax.Elbo` describes, with their references. Any other gets weighted sticking the
    landing [1]_ if its draws are differentiable, and otherwise the score function.

    References
    ----------
    .. [1] Geffner and Domke (2018). Using large ensembles of control variates for variational
       inference. Advances in Neural Information Processing Systems 31.

    Examples
    --------
    >>> import torch, cvmc
    >>> loc = torch.zeros(2, requires_grad=True)
    >>> q = torch.distributions.Normal(loc, 1.0)
    >>> elbo = cvmc.gradients.torch.Elbo()
    >>> elbo(lambda z: -0.5 * ((z - 3) ** 2).sum(), q).backward()
    >>> loc.grad.round(decimals=3)
    tensor([-3., -3.])
    """

    objective = "elbo"


class Expectation(Estimator):
    """Unbiased gradients of E f(z): ``expectation(f, q, *args).backward()``. Options as in `Elbo`.

    ``"auto"`` uses the score function if no derivative of `f` reaches the draw, or once it has
    found a jump in `f`, as `cvmc.gradients.jax.Expectation` does.

    Examples
    --------
    >>> import torch, cvmc
    >>> loc = torch.tensor(1.5, requires_grad=True)
    >>> q = torch.distributions.Normal(loc, 1.0)
    >>> cvmc.gradients.torch.Expectation()(torch.square, q).backward()
    >>> round(loc.grad.item(), 3)
    3.0
    """

    objective = "expectation"


class ImportanceWeighted(Estimator):
    """Unbiased gradients of −E log mean(p / q); see `cvmc.gradients.jax.ImportanceWeighted`.

    Examples
    --------
    >>> import torch, cvmc
    >>> loc = torch.tensor(0.0, requires_grad=True)
    >>> target, q = torch.distributions.Normal(0.0, 1.0), torch.distributions.Normal(loc, 1.0)
    >>> cvmc.gradients.torch.ImportanceWeighted()(target.log_prob, q).backward()
    >>> loc.grad.abs().item() < 1e-6
    True
    """

    objective = "importance-weighted"
