"""Posterior means and standard deviations from a sampler's own output."""

from collections.abc import Sequence
from typing import Any

from cvmc.core.findings import warn_of
from cvmc.mcmc.adapters import read_posterior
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
    support: Any = "real",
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
        enclosing ``with``); NumPyro's `MCMC`, or its model bound to the data; or a function from
        one draw, as a dictionary, to a dictionary of gradients of the log density. For BlackJAX's
        gradient-free kernels, it is the log density itself.
    var_names : str or sequence of str, optional
        Variables, or labels such as ``"theta[0]"``. A leading ``~`` leaves one out.
    diagnostics : path or sequence of paths, optional
        CmdStan's diagnostic files, if they are not beside the sample files that name them.
    derived : callable or mapping, optional
        More quantities: a dictionary of arrays with axes (chain, draw, ...), or a function that
        makes one from the dictionary of variables.
    support : "real", (lower, upper) or {name: (lower, upper)}
        Bounds that the sampler does not transform away, as when a score function or a BlackJAX
        density takes a positive parameter as it is. None is an open end.
    method : "auto", Polynomial or ControlFunctional
        As in `cvmc.mcmc.estimate`.

    Returns
    -------
    Summary

    Examples
    --------
    >>> import cvmc
    >>> draws = {"x": np.random.default_rng(1).logistic(size=(4, 500))}
    >>> table = cvmc.mcmc.summary(draws, model=lambda draw: {"x": -np.tanh(draw["x"] / 2)})
    >>> table.names
    ('x',)
    >>> bool(abs(table.sd[0] - np.pi / 3**0.5) < 4 * table.mcse_sd[0] and table.gain[0] > 20)
    True
    """
    output = read_posterior(posterior, model, diagnostics)
    names, values = chosen_quantities(output, var_names, derived)
    result = summarise(output, names, values, support, method)
    warn_of(result.findings)
    return result
