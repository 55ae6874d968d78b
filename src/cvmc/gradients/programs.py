"""What the NumPyro and Pyro losses share.

A guide's normal sites whose parameters depend on no other draw are its roots. They form one normal
family, and the rest of the guide joins the model as that family's log joint. Among the rest, a site
without differentiable draws gets a score function, summed within its plates, less the other draws'.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cvmc.backends import Backend, Tensor
from cvmc.gradients.estimators.score import less_others

METHODS = ("auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise")


@dataclass(frozen=True)
class Site:
    """One sample statement in one run.

    Attributes
    ----------
    term : array
        What it adds to the ELBO: its log density, scaled and masked, and negated in the guide.
    plates : mapping
        The axis of each plate around it.
    log_prob : array or None
        Its bare log density, if its gradient needs the score function.
    """

    name: str
    term: Tensor
    plates: Mapping[str, int]
    log_prob: Tensor | None = None


def particle(
    backend: Backend, sites: Sequence[Site]
) -> tuple[Tensor, dict[str, tuple[Tensor, Tensor]]]:
    """One run's ELBO, and the log density and the signal of each site that needs its score."""
    xp, stop = backend.xp, backend.stop_gradient
    # The gradient of such a site's own term is a score, whose mean is zero.
    total = sum(xp.sum(site.term if site.log_prob is None else stop(site.term)) for site in sites)
    scored = {}
    for site in sites:
        if site.log_prob is not None:
            signal = sum(_within(xp, other, site.plates) for other in sites)
            scored[site.name] = site.log_prob, stop(signal + xp.zeros_like(site.log_prob))
    return total, scored


def score_term(backend: Backend, log_probs: Tensor, signals: Tensor) -> Tensor:
    """For each draw along the first axis, a zero whose gradient is the score-function term."""
    xp = backend.xp
    terms = less_others(xp, signals) * (log_probs - backend.stop_gradient(log_probs))
    return xp.sum(xp.reshape(terms, (len(terms), -1)), axis=1)


def chosen_roots(diagonal: dict[str, Any], full: dict[str, Any]) -> dict[str, Any]:
    """One family holds all the diagonal sites, or else a single full-covariance one."""
    return diagonal or dict(list(full.items())[:1])


def _within(xp: Any, site: Site, plates: Mapping[str, int]) -> Tensor:
    """The site's term, summed over every axis but those of the given plates."""
    kept = [axis for name, axis in site.plates.items() if name in plates]
    summed = tuple(axis for axis in range(-site.term.ndim, 0) if axis not in kept)
    term = xp.sum(site.term, axis=summed, keepdims=True) if summed else site.term
    return xp.reshape(term, term.shape[min(kept) :] if kept else ())
