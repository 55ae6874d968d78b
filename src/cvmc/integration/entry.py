"""`expect`: from a function and a distribution to an estimate, with controls found on the way."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from cvmc.core.findings import warn_of
from cvmc.core.inputs.options import FitName, Options
from cvmc.core.result import Estimate
from cvmc.core.rng import Seed
from cvmc.distributions.from_scipy import law_of
from cvmc.integration.integration import integrate
from cvmc.integration.menus import PointsName
from cvmc.integration.settings import Settings
from cvmc.simulation.progress import ProgressOption
from cvmc.simulation.stopping import DEFAULT_MIN_N, Stopping

DEFAULT_N = 1 << 14


def expect(
    f: Callable[[Any], Any],
    distribution: Any,
    *,
    controls: Any = "auto",
    points: PointsName = "auto",
    means: Any = None,
    n: int | None = None,
    atol: Any = None,
    rtol: Any = None,
    seconds: float | None = None,
    max_n: int | None = None,
    min_n: int = DEFAULT_MIN_N,
    confidence_level: float = 0.95,
    replicates: int | None = None,
    pilot: int | None = None,
    cost: float | None = None,
    rng: Seed = None,
    executor: Executor | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: ProgressOption = None,
    fit: FitName = "auto",
    coefficients: Any = None,
    check_means: bool = True,
) -> Estimate:
    """The expectation of `f` under a distribution, with the controls and points that suit it.

    Use `simulate` when the randomness is not a fixed number of draws from known distributions.

    Parameters
    ----------
    f : callable
        Maps draws, of shape (n,) for a univariate distribution and (n, d) otherwise, to values of
        shape (n,) or (n, m), or to a dict or dataframe of named outputs. Draws are floats.
    distribution : scipy.stats distribution, list of them, or multivariate normal
        Of the old style or the new. A list, or a vector of parameters, gives independent
        coordinates; put the most important first.
    controls : {"auto", "polynomial", "taylor", None}, request or callable
        A request is a `cvmc.controls.Polynomials`, `Taylor` or `SteinField`. A callable is your
        own cheaper approximation, or several as columns, with its mean in `means`.
    points : str
        ``"random"``, ``"antithetic"``, ``"sobol"``, ``"sobol-antithetic"``, either of the last two
        with ``"-tails"`` (weighted to reach further into the tails) or, for normals,
        ``"spherical-radial"``. Where `points` or `controls` is ``"auto"``, a short pilot picks by
        variance times cost, if the run is long enough to repay one. `details` names the choice.
    means : float, sequence, mapping or Mean, optional
        The true means of your own controls. If they share work with `f`, leave `controls` out and
        let `f` return ``(values, controls)``.
    n, atol, rtol, seconds, max_n, min_n, confidence_level : optional
        When to stop, as in `simulate`; by default at 16,384 draws. Replicates are equal, so `n`
        may be rounded down, by at most 3%. A pilot's draws are extra.
    replicates : int, optional
        The replicates to start from; by default 32. Fewer give a smaller error for the same draws,
        and a less reliable interval.
    pilot : int, optional
        About how many draws the pilot takes.
    cost : float, optional
        The operations, or nanoseconds, that `f` takes for one draw. By default it is taken for a
        short formula. State it for a slow `f`, so that the pilot values draws above its own work.
    rng, executor, batch_size, checkpoint, progress, fit, coefficients, check_means : optional
        As in `simulate`.

    Returns
    -------
    Estimate
        Its error comes from `n_groups` independent replicates. `plain` has the error of as many
        independent draws, so `variance_reduction_factor` is the gain of points and controls.

    Examples
    --------
    >>> import cvmc
    >>> from scipy import stats
    >>> result = cvmc.expect(lambda z: np.logaddexp(0, z), stats.norm(0.5, 1.5), atol=1e-6, rng=1)
    >>> round(result.value, 5), result.converged
    (1.19705, True)
    """
    if all(goal is None for goal in (n, atol, rtol, seconds)):
        n = DEFAULT_N if max_n is None else max_n
    stopping = Stopping(n, atol, rtol, seconds, max_n, confidence_level, min_n)
    settings = Settings(
        controls=controls,
        means=means,
        points=points,
        replicates=replicates,
        pilot=pilot,
        cost=cost,
        rng=rng,
        executor=executor,
        batch_size=batch_size,
        checkpoint=checkpoint,
        progress=progress,
        options=Options(fit, coefficients, check_means=check_means),
    )
    result = integrate(f, law_of(distribution), stopping, settings)
    warn_of(result.findings)
    return result
