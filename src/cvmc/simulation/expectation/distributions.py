"""Read SciPy's distributions, of the old style and the new, as a `Law`."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from cvmc.core.arrays import EPS, Array
from cvmc.core.errors import InputError
from cvmc.simulation.expectation.families import Family, normal, uniform
from cvmc.simulation.expectation.laws import Law

# A quantile that SciPy finds by root-finding on an integral.
_SOLVED_COST = 1e5
_ACCEPTED = (
    "Give a univariate scipy.stats distribution, such as stats.gamma(2), a list of independent "
    "ones, or stats.multivariate_normal(mean, cov). For anything else, use cvmc.simulate."
)

Coordinate = tuple[Family, float, float]


def law_of(distribution: Any) -> Law:
    if isinstance(distribution, Law):
        return distribution
    if type(distribution).__name__ == "multivariate_normal_frozen":
        return _multivariate_normal(distribution.mean, distribution.cov)
    is_list = isinstance(distribution, list | tuple)
    read: dict[int, tuple[list[Coordinate], bool]] = {}
    coordinates: list[Coordinate] = []
    for j, entry in enumerate(distribution if is_list else [distribution]):
        if id(entry) not in read:
            read[id(entry)] = _coordinates(
                entry, f"distribution[{j}]" if is_list else "distribution"
            )
        coordinates += read[id(entry)][0]
    if not coordinates:
        raise InputError(f"distribution is empty. {_ACCEPTED}")
    families, locs, scales = zip(*coordinates)
    return Law(
        families, np.array(locs), np.array(scales), not is_list and read[id(distribution)][1]
    )


def _multivariate_normal(mean: Array, covariance: Array) -> Law:
    """Principal axes, the longest first, since Sobol's first coordinates are its most even."""
    spreads = np.sqrt(covariance.diagonal())
    if not np.isfinite(mean).all():
        raise InputError(f"distribution has the mean {mean}. Give finite numbers.")
    if np.count_nonzero(covariance) == np.count_nonzero(spreads):
        return Law((normal(),) * len(mean), mean, spreads)
    # Axes of the correlations, so that no coordinate is lost for its small units.
    units = np.where(spreads > 0, spreads, 1)
    variances, axes = np.linalg.eigh(covariance / units / units[:, None])
    kept = np.flatnonzero(variances > len(mean) * EPS * variances[-1])[::-1]
    factor = spreads[:, None] * axes[:, kept] * np.sqrt(variances[kept])
    return Law((normal(),) * len(kept), mean, factor)


def _coordinates(given: Any, role: str) -> tuple[list[Coordinate], bool]:
    """A coordinate for each entry of the parameters, and whether they were all scalars."""
    from scipy import stats

    generator = getattr(given, "dist", given)
    if isinstance(generator, stats.rv_continuous | stats.rv_discrete):
        loc, scale, *shapes = _parameters(given, generator, role)
        # SciPy's named distributions are copied on freezing, and their class says all about them.
        is_named = type(getattr(stats, str(generator.name), None)) is type(generator)
        key = getattr(stats, generator.name) if is_named and _is_stock(generator) else generator
        make = _old_style if key is not generator else _old_style.__wrapped__
        found: dict[Hashable, Family] = {}

        def family(*shape: float) -> Family:
            return found.get(shape) or found.setdefault(shape, make(key, shape))

    elif isinstance(given, stats.Normal | stats.Uniform):
        is_normal = isinstance(given, stats.Normal)
        loc, end = (given.mean(), given.standard_deviation()) if is_normal else given.support()
        scale, shapes = end if is_normal else end - loc, []
        family = normal if is_normal else uniform
    elif hasattr(given, "icdf") and hasattr(given, "iccdf"):
        loc, scale, shapes, family = 0.0, 1.0, [], lambda: _new_style(given, role)  # type: ignore[assignment,misc]
    else:
        raise InputError(f"{role} is {given!r:.80}. {_ACCEPTED}")
    table = np.broadcast(loc, scale, *shapes)
    if table.ndim > 1:
        raise InputError(f"{role} has parameters of shape {table.shape}. Give numbers or vectors.")
    coordinates = [(family(*map(float, shape)), float(at), float(by)) for at, by, *shape in table]
    if not all(
        abs(at) < np.inf > by > 0 and f.support[0] <= f.support[1] for f, at, by in coordinates
    ):
        raise InputError(
            f"{role} has invalid parameters (loc {loc}, scale {scale}, shapes {shapes}). See the "
            "distribution's page in SciPy's manual for their ranges."
        )
    return coordinates, table.ndim == 0


def _parameters(given: Any, generator: Any, role: str) -> list[Any]:
    """loc, scale, then the shapes."""
    names = (generator.shapes or "").replace(",", " ").split()
    bound = dict(zip([*names, "loc", "scale"], getattr(given, "args", ())))
    bound |= getattr(given, "kwds", {})
    if not bound.keys() >= set(names):
        raise InputError(
            f"{role} is stats.{generator.name} without its parameters. Freeze it: "
            f"stats.{generator.name}({generator.shapes})."
        )
    return [bound.get("loc", 0.0), bound.get("scale", 1.0), *(bound[name] for name in names)]


def _is_stock(generator: Any) -> bool:
    from scipy import stats

    stock = getattr(stats, generator.name)
    return bool((stock.a, stock.b) == (generator.a, generator.b) or generator.shapes)


@lru_cache(maxsize=256)
def _old_style(generator: Any, shapes: tuple[float, ...]) -> Family:
    from scipy import stats

    if generator is stats.norm or generator is stats.uniform:
        return normal() if generator is stats.norm else uniform()
    is_discrete, kind = isinstance(generator, stats.rv_discrete), type(generator)
    base: Any = stats.rv_discrete if is_discrete else stats.rv_continuous
    log_density = generator.logpmf if is_discrete else generator.logpdf
    # These are the methods that SciPy's subclasses override when they know a quicker way.
    has_quantile, has_sampler = kind._ppf is not base._ppf, kind._rvs is not base._rvs
    return Family(
        generator.name or "distribution",
        generator.support(*shapes),
        lambda u: generator.ppf(u, *shapes),
        lambda q: generator.isf(q, *shapes),
        lambda x: generator.cdf(x, *shapes),
        lambda x: log_density(x, *shapes),
        lambda rng, shape: generator.rvs(*shapes, size=shape, random_state=rng),
        is_discrete,
        getattr(generator, "xk", None),
        quantile_cost=25 if has_quantile else _SOLVED_COST,
        sample_cost=30 if has_quantile or has_sampler else _SOLVED_COST,
    )


def _new_style(given: Any, role: str) -> Family:
    support = given.support()
    if np.ndim(support[0]):
        raise InputError(
            f"{role} has parameters of shape {np.shape(support[0])}. Give a list with one "
            "distribution for each coordinate."
        )
    is_discrete = any(kind.__name__ == "DiscreteDistribution" for kind in type(given).__mro__)
    return Family(
        type(given).__name__,
        support,
        given.icdf,
        given.iccdf,
        given.cdf,
        given.logpmf if is_discrete else given.logpdf,
        lambda rng, shape: given.sample(shape, rng=rng),
        is_discrete,
    )
