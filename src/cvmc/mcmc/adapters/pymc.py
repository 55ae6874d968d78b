"""PyMC stores neither unconstrained draws nor gradients, so both come from the model."""

import sys
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.posterior import (
    Variables,
    require_recorded,
    require_same_density,
    side_by_side,
)


def model_in_context() -> Any:
    """The model of an enclosing ``with model:`` block, or None."""
    pymc = sys.modules.get("pymc")
    return None if pymc is None else pymc.Model.get_context(error_if_none=False)


def pymc_scores(
    model: Any, variables: Variables, log_density: Array | None
) -> tuple[Variables, Variables]:
    """Unconstrained draws and their scores, given the draws of any discrete parameters."""
    require_recorded([variable.name for variable in model.free_RVs], variables)
    points = _unconstrained(model, variables)
    continuous = [value.name for value in model.continuous_value_vars]
    if not continuous:
        return {}, {}
    discrete = [name for name in points if name not in continuous]
    # This is the function that PyMC's NUTS compiles, so it is usually in the compiler's cache.
    function = model.logp_dlogp_function(ravel_inputs=True)
    flat = side_by_side([points[name] for name in continuous]).astype(function.dtype)
    heights, gradients = np.empty(flat.shape[:2]), np.empty_like(flat)
    for at in np.ndindex(heights.shape):
        function.set_extra_values({name: points[name][at] for name in discrete})
        heights[at], gradients[at] = function(flat[at])
    # NUTS records the density before the discrete parameters take their step.
    require_same_density(heights, None if discrete else log_density)
    ends = np.cumsum([points[name][0, 0].size for name in continuous])
    scores = dict(zip(continuous, np.split(gradients, ends[:-1], axis=2)))
    usable = [name for name in _on_whole_line(model) if name in scores]
    return (
        {name: points[name] for name in usable},
        {name: scores[name].reshape(points[name].shape) for name in usable},
    )


def _unconstrained(model: Any, variables: Variables) -> dict[str, Array]:
    """The draws of the model's value variables. A bound may depend on other parameters."""
    import pytensor

    free = model.free_RVs
    values = {variable: model.rvs_to_values[variable].name for variable in free}
    points = {values[v]: variables[v.name].astype(v.dtype) for v in free}
    expected = model.eval_rv_shapes()
    for variable in free:
        shape = variables[variable.name].shape[2:]
        if shape != tuple(expected[variable.name]):
            raise InputError(
                f"The draws of {variable.name!r} have shape {shape}, but the model's have "
                f"{tuple(map(int, expected[variable.name]))}. Give the model as it was sampled, "
                "and all of each parameter."
            )
    forward = {
        values[variable]: transform.forward(variable, *variable.owner.inputs)
        for variable in free
        if (transform := model.rvs_to_transforms[variable]) is not None
    }
    # These few operations run in less time than they would take to compile.
    function = pytensor.function(
        free, list(forward.values()), mode="FAST_COMPILE", on_unused_input="ignore"
    )
    constrained = list(points.values())
    leading = constrained[0].shape[:2]
    with np.errstate(all="ignore"):  # a draw on its bound is reported later, by name
        rows = [function(*(array[at] for array in constrained)) for at in np.ndindex(leading)]
    for name, column in zip(forward, zip(*rows)):
        points[name] = np.reshape(column, (*leading, *column[0].shape))
    return points


def _on_whole_line(model: Any) -> list[str]:
    """The value variables, less angles and those whose transform was switched off."""
    from pymc.distributions.transforms import _default_transform, circular

    def is_free(variable: Any) -> bool:
        transform = model.rvs_to_transforms[variable]
        if transform is None:
            return _default_transform(variable.owner.op, variable) is None
        return not isinstance(transform, type(circular))

    return [model.rvs_to_values[variable].name for variable in model.free_RVs if is_free(variable)]
