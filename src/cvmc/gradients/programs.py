"""What the NumPyro and Pyro losses share.

A step runs the guide and the model once for each draw, or particle, in one of two ways. Usually the
normal sites get noise that sums to zero over the particles, and stick the landing. For the learned
controls, the normal sites whose parameters depend on nothing random are instead the roots of
one normal family, and the rest of the guide joins the model as that family's log joint.

Either way, a site gets the score function if its draws are not differentiable, or if the log joint
jumps in it. Its signal is summed within its plates, and the other particles' are its baseline.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeAlias, TypeVar

from cvmc.backends import Backend, Tensor
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.gradients import jumps
from cvmc.gradients.estimators.normal import FEWEST_TO_CENTRE
from cvmc.gradients.estimators.score import less_others
from cvmc.gradients.families.base import bounds_of
from cvmc.gradients.layout import Layout
from cvmc.gradients.methods import DEFAULT_DRAWS
from cvmc.gradients.minibatch import FEWEST_BATCHES

METHODS = ("auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise")

# A model or a guide.
Program: TypeAlias = Callable[..., object]
# The value of each of some sites, by name.
Values: TypeAlias = dict[str, Tensor]
# One run's ELBO; the log density and the signal of each site that needs its score; and the values
# of the latent sites that the minibatch control asks for.
Particle: TypeAlias = tuple[Tensor, dict[str, tuple[Tensor, Tensor]], Values]

Root = TypeVar("Root")

# A guide with more parameters than this for each latent number is taken to be a network.
_MOST_PARAMETERS_EACH = 4
# The score function is so much noisier that it is given this many times the draws.
_SCORE_FACTOR = 8


class Plate(NamedTuple):
    """A plate that draws `batch` of its `size` rows."""

    name: str
    size: int
    batch: int


@dataclass(frozen=True)
class Outline:
    """What one run shows of a model and its guide.

    Attributes
    ----------
    latent, observed, parameters : int
        How many numbers the guide draws, the model observes, and the guide trains.
    has_covariance : bool
        Whether the guide has a multivariate normal site, which explains many parameters.
    has_scores : bool
        Whether a site needs the score function, and so a second draw for its baseline.
    is_scaled : bool
        Whether some observations stand for more than themselves, as those of a minibatch do.
    plates : sequence of Plate
        The subsampled plates whose rows the loss draws, and in which no latent site lies.
    """

    latent: int
    observed: int
    parameters: int
    has_covariance: bool
    has_scores: bool
    is_scaled: bool
    plates: Sequence[Plate]

    @property
    def is_amortised(self) -> bool:
        """Whether the guide's parameters are too many or too few to belong to its latent sites."""
        is_direct = self.latent <= self.parameters <= _MOST_PARAMETERS_EACH * self.latent
        return self.parameters > DEFAULT_DRAWS and not (is_direct or self.has_covariance)


class Plan(NamedTuple):
    """A step's draws, whether it learns controls on the roots, and the plates that get anchors."""

    n_draws: int
    learns: bool
    plates: Sequence[Plate] = ()


def plan_for(outline: Outline, method: str, n_draws: int | None, free_numbers: int) -> Plan:
    """The automatic choices of both losses.

    Under ``"auto"``, a plate gets the minibatch control if the data hold at least four batches. The
    default number of draws is the first of these that applies:

    - one, if the guide draws nothing but point masses;
    - two, if the loss draws the rows of a plate that holds no latent site;
    - one, if the guide is amortised or the data come in any other batches, since more draws cannot
      remove the noise of the batches; but two if a site needs the score function;
    - from two to sixteen, as many as keep the observed and latent numbers of all the draws within
      `free_numbers`, below which the framework's overhead outweighs the arithmetic. The limit is
      eight times higher if a site needs the score function.

    Learned controls cost more time than they save in a short run. They are used only if the user
    asks for four draws or more, and no plate has the minibatch control.
    """
    if method != "auto":
        return Plan(n_draws or DEFAULT_DRAWS, learns=True)
    plates = [x for x in outline.plates if x.size >= FEWEST_BATCHES * x.batch]
    if n_draws is not None:
        return Plan(n_draws, n_draws >= FEWEST_TO_CENTRE and not plates, plates)
    if outline.plates or not outline.latent:
        return Plan(2 if outline.latent else 1, learns=False, plates=plates)
    if outline.is_amortised or outline.is_scaled:
        return Plan(1 + outline.has_scores, learns=False)
    limit = free_numbers * (_SCORE_FACTOR if outline.has_scores else 1)
    affordable = limit // max(outline.latent + outline.observed, 1)
    return Plan(min(max(affordable, 2), DEFAULT_DRAWS), learns=False)


def count_numbers(arrays: Iterable[Tensor]) -> int:
    """How many entries the arrays have in all. Anything without a shape counts as one."""
    return sum(math.prod(getattr(array, "shape", ())) for array in arrays)


def moving_edge_error(name: str) -> InputError:
    """The refusal of a site that needs the score function, which an edge of its support biases."""
    return InputError(
        f"The parameters of the guide's site {name!r} move the edge of a support, and it is a "
        "mixture or the log joint jumps in it. That leaves no unbiased gradient. Use a "
        "distribution whose support is fixed."
    )


@dataclass(frozen=True)
class Site:
    """One sample statement in one run.

    Attributes
    ----------
    term : array
        What it adds to the ELBO: its log density, scaled and masked, and negated in the guide.
    plates : mapping
        The axis of each plate around it.
    score : array or None
        If it needs the score function, the log density whose gradient that is.
    """

    term: Tensor
    plates: Mapping[str, int]
    score: Tensor | None = None


def particle(
    backend: Backend, model: Iterable[Site], guide: Mapping[str, Site], latent: Values
) -> Particle:
    """Sum the sites of one run of the model and the guide."""
    xp, sites, scored = backend.xp, [*model, *guide.values()], {}
    for name, site in guide.items():
        if site.score is not None:
            signal = sum(_within(xp, other, site.plates) for other in sites)
            scored[name] = site.score, backend.stop_gradient(signal + xp.zeros_like(site.score))
    return sum(xp.sum(site.term) for site in sites), scored, latent


def score_term(backend: Backend, log_probs: Tensor, signals: Tensor) -> Tensor:
    """For each draw along the first axis, a zero whose gradient is the score-function term."""
    xp = backend.xp
    terms = less_others(xp, signals) * (log_probs - backend.stop_gradient(log_probs))
    return xp.sum(xp.reshape(terms, (len(terms), -1)), axis=1)


def held_in_support(backend: Backend, value: Tensor, support: object) -> Tensor:
    """A continuous draw for the score function, which moves only with the edges of its support.

    The score has mean zero only on a fixed support. So the draw is held at its distance from a
    single edge, or at its share of the way between two, and the score is that of this quantity.
    """
    xp, stop, value = backend.xp, backend.stop_gradient, backend.stop_gradient(value)
    low, high = _edges(xp, support, value)
    both = xp.isfinite(low) & xp.isfinite(high)
    origin = xp.where(xp.isfinite(low), low, xp.where(xp.isfinite(high), high, 0.0))
    width = xp.where(both, high - low, 1.0)
    return value + (origin - stop(origin)) + stop((value - origin) / width) * (width - stop(width))


def log_width(backend: Backend, log_prob: Tensor, value: Tensor, support: object) -> Tensor:
    """A zero shaped as `log_prob`, with the gradient of the log Jacobian of `held_in_support`."""
    xp = backend.xp
    low, high = _edges(xp, support, value)
    logs = xp.log(xp.where(xp.isfinite(low) & xp.isfinite(high), high - low, 1.0))
    return xp.sum(xp.reshape(logs - backend.stop_gradient(logs), (*log_prob.shape, -1)), axis=-1)


def chosen_roots(diagonal: dict[str, Root], full: dict[str, Root]) -> dict[str, Root]:
    """One family holds all the diagonal sites, or else a single full-covariance one."""
    return diagonal or dict(list(full.items())[:1])


def require_guided(unguided: Sequence[str]) -> None:
    """Refuse a model with these discrete latent sites, which the guide does not draw."""
    if unguided:
        raise InputError(
            f"The guide does not draw the model's discrete sites {listing(unguided)}, and this "
            "loss does not enumerate them. Draw them in the guide, sum them out in the model (as "
            "MixtureSameFamily does), or use TraceEnum_ELBO."
        )


def count_jumps(
    backend: Backend,
    like: Values,
    log_density: Callable[[Values], Tensor],
    sample: Callable[[int], Values],
    wanted: Tensor,
    found: Tensor,
) -> Tensor:
    """`cvmc.gradients.jumps.count` over the sites in `like`, the others being held fixed.

    `sample(n)` draws those sites along a new first axis, and `log_density` takes one such draw.
    """
    names, leaves = list(like), like.values()
    shapes, dtypes = [tuple(x.shape) for x in leaves], [x.dtype for x in leaves]
    layout = Layout(backend, names, shapes, dtypes, lambda x: dict(zip(names, x)), batched=False)

    def flat_sample(n: int) -> Tensor:
        draws = sample(n)
        return layout.flatten([draws[name] for name in names], (n,))

    def function(draws: Tensor) -> Tensor:
        return backend.vmap(log_density)(layout.unflatten(draws))

    return jumps.count(backend, function, flat_sample, wanted, found)


def _edges(xp: ModuleType, support: object, value: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper edge of the support at each entry, infinite where there is none."""
    low, high = bounds_of(support)
    zero = xp.zeros_like(value)
    return zero + (-xp.inf if low is None else low), zero + (xp.inf if high is None else high)


def _within(xp: ModuleType, site: Site, plates: Mapping[str, int]) -> Tensor:
    """The site's term, summed over every axis but those of the given plates."""
    kept = [axis for name, axis in site.plates.items() if name in plates]
    summed = tuple(axis for axis in range(-site.term.ndim, 0) if axis not in kept)
    term = xp.sum(site.term, axis=summed, keepdims=True) if summed else site.term
    return xp.reshape(term, term.shape[min(kept) :] if kept else ())
