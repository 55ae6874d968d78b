"""Tell which sampler an object came from, without importing any of them."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.arviz import from_arviz
from cvmc.mcmc.adapters.blackjax import from_blackjax, states_in
from cvmc.mcmc.adapters.cmdstan import from_cmdstan
from cvmc.mcmc.adapters.libraries import comes_from
from cvmc.mcmc.adapters.numpyro import from_numpyro
from cvmc.mcmc.adapters.posterior import Posterior


def read_posterior(posterior: Any, model: Any = None, diagnostics: Any = None) -> Posterior:
    """Read any of the outputs that `cvmc.mcmc.summary` lists."""
    if (paths := _paths(posterior)) is not None:
        return from_cmdstan(paths + _diagnostic_paths(diagnostics, model))
    run = getattr(posterior, "runset", posterior)  # where cmdstanpy 1 keeps a fit's paths
    if hasattr(run, "csv_files"):
        written = [path for path in getattr(run, "diagnostic_files", None) or () if path]
        return from_cmdstan([*run.csv_files, *(_diagnostic_paths(diagnostics, model) or written)])
    if diagnostics is not None:
        raise InputError(
            f"diagnostics names CmdStan's files, but posterior is a {type(posterior).__name__}. "
            "Give the sample files or the cmdstanpy fit as posterior."
        )
    if comes_from(posterior, "numpyro") and hasattr(posterior, "sampler"):
        return from_numpyro(posterior)
    if comes_from(posterior, "xarray", "arviz") or isinstance(posterior, Mapping):
        return from_arviz(posterior, model)
    if (found := states_in(posterior)) is not None:
        return from_blackjax(*found, model)
    raise InputError(
        f"posterior is a {type(posterior).__name__}. Give CmdStan's files, the result of "
        "cmdstanpy's sample, NumPyro's MCMC, BlackJAX's states, or a DataTree or InferenceData as "
        "from PyMC. For arrays of draws and scores, use cvmc.mcmc.estimate."
    )


def _paths(given: Any) -> list[Any] | None:
    entries = list(given) if isinstance(given, list | tuple) else [given]
    return entries if all(isinstance(entry, str | PathLike) for entry in entries) else None


def _diagnostic_paths(diagnostics: Any, model: Any) -> list[Any]:
    if model is not None:
        raise InputError(
            f"model is a {type(model).__name__}, but Stan's scores come from its diagnostic "
            "files. Leave model out, and name those files with diagnostics=."
        )
    paths = [] if diagnostics is None else _paths(diagnostics)
    if paths is None:
        raise InputError(f"diagnostics is a {type(diagnostics).__name__}. Give a list of paths.")
    return paths
