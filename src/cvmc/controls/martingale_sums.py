"""Controls for a path that is driven by shocks, from the state before each shock."""

import numpy as np
from numpy.typing import ArrayLike

from cvmc.core.arrays import Array
from cvmc.core.devices import to_host
from cvmc.core.errors import InputError


def martingale(shocks: ArrayLike, states: ArrayLike) -> Array:
    """Sums over a path of each state times the next shock. Each has mean zero.

    A path's payoff is its mean plus the sum of every shock times the payoff's sensitivity to it at
    that moment. Give states whose combinations can follow that sensitivity, as an option's delta or
    a few bumps in the price would. `cvmc.estimate` then finds the combination.

    Parameters
    ----------
    shocks : (n, steps) array
        Each has mean zero given everything before it, as a standard normal draw does.
    states : (n, steps, k) or (n, steps) array
        ``states[:, t]`` must be known before ``shocks[:, t]`` is drawn. States that are the same
        on every path, such as functions of time, may have the shape (1, steps, k).

    Returns
    -------
    (n, k) array
        Pass it as `controls`, with ``means=0``.

    Notes
    -----
    The sums are martingale transforms. A path that stops early is handled by states that are zero
    from then on. The states need finite variances. A state that includes its own step's shock gives
    a mean other than zero, which `cvmc.estimate` tests for.

    References
    ----------
    Clewlow and Carverhill (1994), On the simulation of contingent claims. Henderson and Glynn
    (2002), Approximating martingales for variance reduction in Markov process simulation.

    Examples
    --------
    The square of a random walk grows by twice its position times each shock.

    >>> import cvmc
    >>> shocks = np.random.default_rng(1).standard_normal((1000, 100)) / 10
    >>> walk = shocks.cumsum(axis=1)
    >>> controls = cvmc.controls.martingale(shocks, walk - shocks)
    >>> result = cvmc.estimate(walk[:, -1] ** 2, controls, 0)
    >>> round(result.value, 1), result.variance_reduction_factor > 50
    (1.0, True)
    """
    moves, weights = _numbers(shocks, "shocks"), _numbers(states, "states")
    weights = weights[..., None] if weights.ndim == 2 else weights
    if moves.ndim != 2:
        raise InputError(
            f"shocks has shape {moves.shape}. Give (paths, steps). With several shocks a step, "
            "call martingale for each, and join the results with np.hstack."
        )
    paths, steps = moves.shape
    if weights.ndim != 3 or weights.shape[:2] not in ((paths, steps), (1, steps)):
        raise InputError(
            f"states has shape {np.shape(states)}, and shocks has {moves.shape}. Give ({paths}, "
            f"{steps}, k): the state before each shock, without the one after the last. Join "
            "several states with np.stack(states, axis=2). Those that all paths share may have "
            f"the shape (1, {steps}, k)."
        )
    sums = np.einsum("nt,ntk->nk", moves, weights)
    if not np.isfinite(sums).all():
        path = int(np.argmin(np.isfinite(sums).all(axis=1)))
        raise InputError(f"The shocks or the states of path {path} are NaN or infinite.")
    return np.asarray(sums)


def _numbers(given: ArrayLike, name: str) -> Array:
    numbers = to_host(given)
    if numbers.dtype.kind not in "fiub":
        raise InputError(f"{name} is not an array of real numbers.")
    return numbers if numbers.dtype in (np.float32, np.float64) else numbers.astype(float)
