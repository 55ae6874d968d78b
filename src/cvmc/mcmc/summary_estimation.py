"""Posterior means and standard deviations from a sampler's own output."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cvmc.core.errors import InputError
from cvmc.core.findings import warn_of
from cvmc.mcmc.adapters import Posterior, read_posterior
from cvmc.mcmc.adapters.score_function import each_draw
from cvmc.mcmc.estimation import Method
from cvmc.mcmc.summary_moments import summarise
from cvmc.mcmc.summary_quantities import Derived, chosen_quantities
from cvmc.mcmc.summary_table import Summary


def summary(
    posterior: Any,
    *,
    model: Any = None,
    var_names: str | Sequence[str] | None = None,
    diagnostics: Any = None,
    derived: Derived | None = None,
    support: Any = None,
    log_density: Any = None,
    method: Method = "auto",
) -> Summary:
    """Tabulate posterior means and standard deviations, as accurate as from far longer chains.

    The gradient of the log density predicts much of the noise in each average, which is then
    subtracted. The gradient's sign and the parameters' transforms are handled here. The chains
    must still have converged: controls do not repair a sampler. For arrays of draws and scores, or
    importance weights, use `cvmc.mcmc.estimate`.

    Parameters
    ----------
    posterior
        One of:

        - CmdStan's CSV files (paths, a wildcard or a folder), or a cmdstanpy fit, sampled with
          diagnostic files;
        - NumPyro's `MCMC`;
        - BlackJAX's stacked states after warm-up, or ``(states, infos)``;
        - a `DataTree` or `InferenceData`, as from PyMC and nutpie, or a dictionary of arrays with
          axes (chain, draw, ...).
    model : optional
        Where scores come from when `posterior` has none: a PyMC model (by default that of an
        enclosing ``with``); a Bambi model; NumPyro's `MCMC`, or its model bound to the data; or a
        function from one draw, as a dictionary, to a dictionary of gradients of the log density.
        For BlackJAX it is the log density itself, which gradient-free kernels need.
    var_names : str or sequence of str, optional
        Variables, or labels such as ``"theta[0]"``. A leading ``~`` leaves one out.
    diagnostics : path or sequence of paths, optional
        CmdStan's diagnostic files, if they are not beside the sample files that name them.
    derived : callable or mapping, optional
        More quantities: a dictionary of arrays with axes (chain, draw, ...), or a function that
        makes one from the dictionary of variables.
    support : "real", (lower, upper) or {name: (lower, upper)}
        Bounds that the sampler does not transform away, as when a score function or a BlackJAX
        density takes a positive parameter as it is. None is an open end. A score function needs
        it; otherwise the default is "real".
    log_density : (chain, draw) array or callable, optional
        The log density that a score function is the gradient of, at each draw or as a function of
        one. The scores are tested against it. By default it is what the sampler recorded.
    method : "auto", Polynomial or ControlFunctional
        As in `cvmc.mcmc.estimate`.

    Returns
    -------
    Summary

    Examples
    --------
    >>> import cvmc
    >>> draws = {"x": np.random.default_rng(1).logistic(size=(4, 500))}
    >>> score = lambda draw: {"x": -np.tanh(draw["x"] / 2)}
    >>> table = cvmc.mcmc.summary(draws, model=score, support="real")
    >>> table.names
    ('x',)
    >>> bool(abs(table.sd[0] - np.pi / 3**0.5) < 4 * table.mcse_sd[0] and table.gain[0] > 20)
    True
    """
    output = read_posterior(posterior, model, diagnostics)
    if output.needs_support:
        output = _with_support(output, support)
    if callable(log_density):
        heights = [log_density(draw) for draw in each_draw(output.variables)]
        log_density = np.reshape(heights, next(iter(output.variables.values())).shape[:2])
    if log_density is not None:
        output = replace(output, log_density=log_density)
    names, values = chosen_quantities(output, var_names, derived)
    result = summarise(output, names, values, "real" if support is None else support, method)
    warn_of(result.findings)
    return result


def _with_support(output: Posterior, support: Any) -> Posterior:
    """The output for a score function, which works in the space of the draws as they are given."""
    if support is None:
        raise InputError(
            "A score function needs support, because an undeclared bound biases the answer and may "
            "not show in the draws. Give support='real' if every parameter can take any value, or "
            "the bounds, as support={'scale': (0, None)}."
        )
    # A sampler that maps bounds away records the density of another space.
    return output if isinstance(support, str) else replace(output, log_density=None)
