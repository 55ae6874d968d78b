"""One expectation to differentiate, and the options that both frameworks share."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypeAlias

from cvmc.backends import Tensor, Tree, backend_of
from cvmc.core.errors import InputError
from cvmc.gradients.factors import Factors
from cvmc.gradients.families import Family

State: TypeAlias = dict[str, Tensor]
# A surrogate for the objective, and if there is anything to learn, a way to get the next state.
Surrogate: TypeAlias = tuple[Tensor, Callable[[], State] | None]
Objective: TypeAlias = Literal["elbo", "expectation", "importance-weighted"]

# The learned control holds rank³ numbers, and multiplies by them at every draw.
MOST_RANK = 64


class NoSlopeError(InputError):
    """The function has no derivative with respect to the draw."""


@dataclass(frozen=True)
class Options:
    """An estimator's options, as `cvmc.gradients.jax.Elbo` describes them.

    `seeks_jumps` is false where the caller makes its own search, or needs no gradient.
    """

    objective: Objective
    method: str
    n_draws: int
    factors: Factors | None = None
    vectorized: bool = False
    rank: int = 8
    seeks_jumps: bool = True

    def __post_init__(self) -> None:
        for name, count in (("n_draws", self.n_draws), ("rank", self.rank)):
            if not isinstance(count, Integral) or isinstance(count, bool) or count < 1:
                raise InputError(f"{name} is {count!r}. Give a positive whole number.")
        if self.rank > MOST_RANK:
            raise InputError(
                f"rank is {self.rank:,}, past its limit of {MOST_RANK}: the control holds rank³ "
                "numbers. The default, 8, suits thousands of dimensions."
            )


def require_function(function: object) -> None:
    """Refuse a first argument that cannot be called."""
    if not callable(function):
        raise InputError(
            f"The first argument is a {type(function).__name__}. Give the function of one draw "
            "first, and the distribution or its parameters afterwards."
        )


class Problem:
    """E f(z) over a family, plus the family's entropy if the objective is a bound."""

    def __init__(
        self, family: Family, function: Callable[[Tree], Tensor], options: Options
    ) -> None:
        self.family, self.options, self._function = family, options, function
        self.backend, self.xp, self.n = family.backend, family.xp, int(options.n_draws)
        self.has_entropy = options.objective != "expectation"
        self._name = "log_joint" if self.has_entropy else "f"

    def terms(self, draws: Tensor) -> Tensor:
        """The function at each draw, of shape (draws, rows or 1, declared terms or 1)."""
        return self.xp.astype(self.raw_terms(draws), self.family.like.dtype, copy=False)

    def raw_terms(self, draws: Tensor) -> Tensor:
        """The `terms`, in the dtype that the function gave them."""
        xp, layout, factors = self.xp, self.family.layout, self.options.factors
        evaluate = self._array if self.options.vectorized else self.backend.vmap(self._array)
        values = evaluate(layout.unflatten(draws))
        last = () if factors is None else (len(factors),)
        allowed = [(len(draws), *last), *[(len(draws), layout.rows, *last)] * layout.batched]
        if tuple(values.shape) not in allowed:
            raise InputError(self._wrong_shape(tuple(values.shape), allowed))
        return xp.reshape(values, (len(draws), -1, *(last or (1,))))

    def signals(self, terms: Tensor) -> Tensor:
        """What each variable's score multiplies: (draws, rows or 1, variables or 1), constant."""
        terms, factors = self.backend.stop_gradient(terms), self.options.factors
        return terms if factors is None else factors.signals(self.family, terms)

    def pooled(self, by_variable: Tensor, like: Tensor) -> Tensor:
        """Sum (draws, rows, variables) over the axes along which `like` is shared."""
        axes = tuple(axis for axis in (1, 2) if like.shape[axis] != by_variable.shape[axis])
        return self.xp.sum(by_variable, axis=axes, keepdims=True) if axes else by_variable

    def mean(self, array: Tensor) -> Tensor:
        """The mean over the draws of the sum over everything else."""
        return self.xp.sum(array) / self.n

    def slopes(self, draws: Tensor) -> tuple[Tensor, Tensor]:
        """The mean value, whose gradient reaches only the function's own parameters, and ∇f."""
        terms, pullback = self.backend.linearize(self.terms, draws)
        slopes, own = pullback(self.xp.ones_like(terms))
        return (self.xp.sum(terms) + own) / self.n, self.required(slopes)

    def required(self, slopes: Tensor | None) -> Tensor:
        """The slopes, or a `NoSlopeError` if no derivative reached the draws."""
        if slopes is None:
            remedy = (
                "use 'auto' or 'leave-one-out'"
                if self.family.has_score
                else "choose a family whose parameters do not move its support"
            )
            raise NoSlopeError(
                f"No derivative of {self._name} reaches the draw, so method="
                f"{self.options.method!r} would give a zero gradient. For a step function or a "
                f"black box, {remedy}."
            )
        return slopes

    def _array(self, draw: Tree) -> Tensor:
        """The function's value, which must be an array of the family's framework."""
        value = self._function(draw)
        if backend_of(value) is not self.backend:
            raise InputError(
                f"{self._name} returned a {type(value).__name__}. Return one of the framework's "
                "own arrays."
            )
        return value

    def _wrong_shape(self, found: tuple[int, ...], allowed: list[tuple[int, ...]]) -> str:
        skip, given = (0, "all the draws") if self.options.vectorized else (1, "one draw")
        shapes = " or ".join(str(shape[skip:]) for shape in allowed)
        return (
            f"{self._name} returned shape {found[skip:]} for {given}, where {shapes} is expected. "
            "Sum its terms; or set batched=True if it gives one number for each independent row, "
            "or declare the terms in factors."
        )
