"""ArviZ's containers, with scores from nutpie's statistics, a model or a score function."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.mcmc.adapters.libraries import comes_from
from cvmc.mcmc.adapters.numpyro import model_of, numpyro_scores
from cvmc.mcmc.adapters.posterior import Posterior, Variables
from cvmc.mcmc.adapters.pymc import model_in_context, pymc_scores
from cvmc.mcmc.adapters.score_function import function_scores

_AXES = ("chain", "draw")
# Statistics of PyMC's Metropolis and slice steps, which move on after NUTS has recorded `lp`.
_OTHER_STEPS = {"accepted", "nstep_out"}


def from_arviz(data: Any, model: Any) -> Posterior:
    """Read a `DataTree`, an `InferenceData`, its posterior group or a dictionary of arrays."""
    if not comes_from(data, "xarray", "arviz"):
        variables = _arrays(data)
        return Posterior("arrays", variables, *_scores(model, variables, {}))
    posterior = _group(data, "posterior")
    if posterior is None:
        posterior = data.to_dataset() if hasattr(data, "children") else data
    if not hasattr(posterior, "data_vars") or not set(_AXES) <= set(posterior.dims):
        raise InputError(
            f"This {type(data).__name__} has no posterior with the dimensions 'chain' and 'draw'. "
            "Give the sampler's whole result, before any stacking or extraction."
        )
    arrays = _by_chain(posterior)
    variables = {name: array.values for name, array in arrays.items()}
    ticks = {
        name: [array[axis].values for axis in array.dims[2:]] for name, array in arrays.items()
    }
    statistics = _statistics(_group(data, "sample_stats"), posterior)
    if {"gradient", "unconstrained_draw"} <= set(statistics):
        draws, scores = (_columns(statistics[key]) for key in ("unconstrained_draw", "gradient"))
    else:
        draws, scores = _scores(model, variables, statistics)
    diverging = None
    if "diverging" in statistics:  # several steps may each have their own flag
        flags = statistics["diverging"].values
        diverging = flags.reshape(*flags.shape[:2], -1).any(axis=2)
    sampler = str(posterior.attrs.get("inference_library", "ArviZ"))
    return Posterior(sampler, variables, draws, scores, ticks, diverging)


def _scores(
    model: Any, variables: Variables, statistics: Mapping[str, Any]
) -> tuple[Variables, Variables]:
    model = model_in_context() if model is None else model
    recorded = [statistics[key].values for key in ("lp", "logp") if key in statistics]
    log_density = recorded[0] if recorded and not _OTHER_STEPS & set(statistics) else None
    if comes_from(model, "pymc") and hasattr(model, "free_RVs"):
        return pymc_scores(model, variables, log_density)
    if comes_from(model, "numpyro") and hasattr(model, "sampler"):
        return numpyro_scores(model_of(model), variables, log_density)
    if not callable(model):
        raise InputError(
            f"These draws have no scores, and model is {_kind(model)}. Give model= the PyMC model, "
            "NumPyro's MCMC, or a function that returns the scores. nutpie stores them with "
            "store_gradient=True and store_unconstrained=True. For Stan, give the fit or its files."
        )
    try:
        signature(model).bind()
    except TypeError:
        return function_scores(model, variables)
    return numpyro_scores(model, variables, log_density)


def _kind(model: Any) -> str:
    return "not given" if model is None else f"a {type(model).__name__}"


def _group(data: Any, name: str) -> Any:
    if hasattr(data, "children"):
        return data[name].to_dataset() if name in data.children else None
    return getattr(data, name, None) if comes_from(data, "arviz") else None


def _by_chain(dataset: Any) -> dict[str, Any]:
    return {
        str(name): array.transpose(*_AXES, ...)
        for name, array in dataset.data_vars.items()
        if set(_AXES) <= set(array.dims)
    }


def _statistics(statistics: Any, posterior: Any) -> dict[str, Any]:
    """The statistics of the posterior's own draws, which may have been thinned or cut."""
    if statistics is None:
        return {}
    kept = {axis: posterior[axis].values for axis in _AXES}
    try:
        is_whole = all(np.array_equal(statistics[axis].values, kept[axis]) for axis in _AXES)
        return _by_chain(statistics if is_whole else statistics.sel(kept))
    except KeyError as error:
        raise InputError(
            "The posterior group has chains or draws that sample_stats lacks. Select from both "
            "groups at once."
        ) from error


def _columns(array: Any) -> Variables:
    """nutpie's coordinates by name, less PyMC's angles, whose density is periodic."""
    names, table = map(str, array[array.dims[2]].values), array.values
    return {name: table[..., j] for j, name in enumerate(names) if "_circular__" not in name}


def _arrays(data: Mapping[Any, Any]) -> dict[str, Array]:
    variables = {str(name): np.asarray(array) for name, array in data.items()}
    shapes = sorted({array.shape[:2] for array in variables.values()})
    if len(shapes) != 1 or len(shapes[0]) != 2:
        raise InputError(
            f"The arrays {listing(list(variables))} begin with the shapes {shapes}. Give them all "
            "the axes (chain, draw, ...); for one chain, add its axis with array[None]."
        )
    return variables
