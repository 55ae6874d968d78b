"""A search for jumps in a function, which no pathwise gradient can see.

It follows segments between draws, and zooms in on each one's largest third difference. That of a
smooth function or a kink vanishes with the spacing, while that of a jump stays.
"""

from typing import Any

from cvmc.backends import Tensor
from cvmc.gradients.arrays import arange, centred, tiny, zeros
from cvmc.gradients.problem import Problem

_SEGMENTS, _CANDIDATES, _INTERVALS, _ZOOMS = 8, 32, 16, 6
# The ends are left out, since a draw may lie beside a singular edge of the support.
_MARGIN = 0.01
_LEAST_SHARE, _ROUNDINGS, _CONTRAST, _STAYING = 1e-3, 64, 100, 0.7


def count(problem: Problem, key: Any, wanted: Tensor, so_far: Tensor) -> Tensor:
    """`so_far`, plus one if a search is `wanted` and finds a jump."""

    def search(number: Tensor) -> Tensor:
        with problem.backend.no_grad():
            return problem.backend.cond(_search(problem, key), lambda: number + 1, lambda: number)

    return problem.backend.repeat(wanted, search, so_far)


def _search(problem: Problem, key: Any) -> Tensor:
    xp, backend = problem.xp, problem.backend
    starts, ends = _segments(problem, key)
    steps = arange(xp, _INTERVALS + 1, starts)[:, None, None] / _INTERVALS

    def zoom(window: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        low, width, spread, before, _ = window
        points = starts + (low + width * steps)[..., None] * (ends - starts)
        terms = backend.stop_gradient(problem.terms(xp.reshape(points, (-1, *starts.shape[1:]))))
        values = xp.reshape(xp.sum(terms, axis=2), (_INTERVALS + 1, _SEGMENTS, -1))
        thirds = xp.abs(xp.diff(values, n=3, axis=0))
        spread = xp.maximum(spread, xp.max(values, axis=0) - xp.min(values, axis=0))
        # A random function is rough everywhere, and rounding makes small steps in any function.
        floor = _CONTRAST * xp.sort(thirds, axis=0)[len(thirds) // 2] + _LEAST_SHARE * spread
        floor = floor + _ROUNDINGS * problem.precision * xp.max(xp.abs(values), axis=0)
        low = low + width * xp.astype(xp.argmax(thirds, axis=0), low.dtype) / _INTERVALS
        largest = xp.max(thirds, axis=0)
        stays = (largest > floor) & (largest > _STAYING * before)
        return low, width * 3 / _INTERVALS, spread, largest, xp.any(stays)

    nothing = zeros(xp, tuple(starts.shape[:2]), starts)
    whole = nothing + _MARGIN, nothing + (1 - 2 * _MARGIN), nothing, nothing, xp.any(nothing > 0)
    return backend.repeat(_ZOOMS, zoom, whole)[-1]


def _segments(problem: Problem, key: Any) -> tuple[Tensor, Tensor]:
    """Each runs from an ordinary draw to the most outlying of several, to cross rare jumps too."""
    xp = problem.xp
    draws = problem.family.other_draws(key, _CANDIDATES * _SEGMENTS)
    squares = centred(xp, draws) ** 2
    distances = xp.sum(squares / (xp.mean(squares, axis=0) + tiny(xp, draws)), axis=2)
    farthest = xp.argmax(xp.reshape(distances, (_CANDIDATES, _SEGMENTS, -1)), axis=0)
    draws = xp.reshape(draws, (_CANDIDATES, _SEGMENTS, *draws.shape[1:]))
    chosen = arange(xp, _CANDIDATES, draws)[:, None, None] == farthest
    return draws[0], xp.sum(xp.where(chosen[..., None], draws, 0.0), axis=0)
