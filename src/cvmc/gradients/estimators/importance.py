"""Gradients of the importance-weighted bound, E log mean(p / q), with one bound for each row."""

import math

from cvmc.backends import Tensor
from cvmc.gradients.arrays import identity
from cvmc.gradients.problem import Problem, State


def plain(problem: Problem, noise: Tensor, state: State) -> tuple[Tensor, State]:
    draws = problem.family.draw(noise)
    terms, pullback = problem.backend.linearize(problem.terms, draws)
    densities = problem.pooled(problem.family.log_prob(draws), terms)
    bounds, shares = _bounds(problem, terms - problem.backend.stop_gradient(densities))
    slopes, own = pullback(shares)
    pairs = [(draws, _where_weighty(problem, shares, slopes)), (densities, -shares)]
    return problem.backend.with_gradients(problem.xp.sum(bounds) + own, pairs), state


def doubly_reparameterised(problem: Problem, noise: Tensor, state: State) -> tuple[Tensor, State]:
    """Tucker, Lawson, Gu and Maddison (2019): squared shares on the path, and no score term."""
    family, stop = problem.family, problem.backend.stop_gradient
    draws = family.draw(noise)
    terms, pullback = problem.backend.linearize(problem.terms, draws)
    densities = problem.pooled(stop(family.log_prob(stop(draws))), terms)
    bounds, shares = _bounds(problem, terms - densities)
    slopes, own = pullback(shares)
    slopes = shares * (_where_weighty(problem, shares, slopes) - shares * family.slope(draws))
    return problem.backend.with_gradients(problem.xp.sum(bounds) + own, [(draws, slopes)]), state


def leave_one_out(problem: Problem, noise: Tensor, state: State) -> tuple[Tensor, State]:
    """Mnih and Rezende (2016): a draw's baseline is the bound with the others' mean in its place."""
    xp, n, stop = problem.xp, problem.n, problem.backend.stop_gradient
    draws = stop(problem.family.draw(noise))
    terms = problem.terms(draws)
    densities = problem.pooled(problem.family.log_prob(draws), terms)
    logs = stop(terms - densities)
    bounds, shares = _bounds(problem, logs)
    advantages = bounds
    if n > 1:
        others = (xp.sum(logs, axis=0) - logs) / (n - 1)
        replaced = xp.where(identity(xp, n, logs)[..., None, None] == 1, others, logs[:, None])
        advantages = bounds - _bounds(problem, replaced)[0]
    pairs = [(terms, shares), (densities, advantages - shares)]
    return problem.backend.with_gradients(xp.sum(bounds), pairs), state


def _bounds(problem: Problem, logs: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the mean weight along the first axis, and each weight's share of their sum."""
    xp = problem.xp
    largest = xp.max(logs, axis=0)
    weights = xp.exp(logs - largest)
    total = xp.sum(weights, axis=0)
    return largest + xp.log(total) - math.log(problem.n), weights / total


def _where_weighty(problem: Problem, shares: Tensor, slopes: Tensor | None) -> Tensor:
    """A draw of zero weight adds nothing, even if its slope is not finite."""
    return problem.xp.where(shares == 0, 0.0, problem.required(slopes))
