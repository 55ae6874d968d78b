"""What the NumPyro and Pyro losses share.

A guide's normal sites whose parameters depend on nothing random are its roots. They form one normal
family, and the rest of the guide joins the model as that family's log joint. Among the rest, a site
gets the score function if its draws are not differentiable, or if the log joint jumps in it. Its
signal is summed within its plates, and the other particles' signals are its baseline.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TypeAlias, TypeVar

from cvmc.backends import Backend, Tensor
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.gradients import jumps
from cvmc.gradients.estimators.score import less_others
from cvmc.gradients.families.base import bounds_of
from cvmc.gradients.layout import Layout

METHODS = ("auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise")

# A model or a guide.
Program: TypeAlias = Callable[..., object]
# The value of each of some sites, by name.
Values: TypeAlias = dict[str, Tensor]
# One run's ELBO, and the log density and the signal of each site that needs its score.
Particle: TypeAlias = tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]

Root = TypeVar("Root")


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


def particle(backend: Backend, model: Iterable[Site], guide: Mapping[str, Site]) -> Particle:
    """Sum the sites of one run of the model and the guide."""
    xp, sites, scored = backend.xp, [*model, *guide.values()], {}
    for name, site in guide.items():
        if site.score is not None:
            signal = sum(_within(xp, other, site.plates) for other in sites)
            scored[name] = site.score, backend.stop_gradient(signal + xp.zeros_like(site.score))
    return sum(xp.sum(site.term) for site in sites), scored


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
