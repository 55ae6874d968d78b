"""PyMC stores neither unconstrained draws nor gradients, so both come from the model."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.mcmc.adapters.posterior import (
    Posterior,
    Variables,
    require_recorded,
    sampled_density,
    side_by_side,
)


def model_in_context() -> Any:
    """The model of an enclosing ``with model:`` block, or None."""
    pymc = sys.modules.get("pymc")
    return None if pymc is None else pymc.Model.get_context(error_if_none=False)


def from_pymc_model(model: Any, variables: Variables, recorded: Array | None) -> Posterior:
    """Unconstrained draws and their scores, given the draws of any discrete parameters."""
    require_recorded([variable.name for variable in model.free_RVs], variables)
    points = _unconstrained(model, variables)
    continuous = [value.name for value in model.continuous_value_vars]
    if not continuous:
        return Posterior("PyMC", variables, {}, {})
    discrete = [name for name in points if name not in continuous]
    # This is the function that PyMC's NUTS compiles, so it is usually in the compiler's cache.
    function = model.logp_dlogp_function(ravel_inputs=True)
    leading = points[continuous[0]].shape[:2]
    count = leading[0] * leading[1]
    by_row = {name: array.reshape(count, *array.shape[2:]) for name, array in points.items()}
    ends = np.cumsum([by_row[name][0].size for name in continuous])

    def density(rows: Array, moved: Mapping[str, Array]) -> tuple[Array, dict[str, Array]]:
        parts = [moved.get(name, by_row[name][rows]) for name in continuous]
        flat = side_by_side([part[None] for part in parts])[0].astype(function.dtype)
        heights, gradients = np.empty(len(rows)), np.empty_like(flat)
        for j, row in enumerate(rows):
            function.set_extra_values({name: by_row[name][row] for name in discrete})
            heights[j], gradients[j] = function(flat[j])
        columns = zip(continuous, parts, np.split(gradients, ends[:-1], axis=1))
        return heights, {name: scores.reshape(part.shape) for name, part, scores in columns}

    heights, scores = density(np.arange(count), {})
    # NUTS records the density before the discrete parameters take their step.
    recorded = None if discrete else recorded
    usable = [name for name in _on_whole_line(model) if name in scores]
    return Posterior(
        "PyMC",
        variables,
        {name: points[name] for name in usable},
        {name: scores[name].reshape(points[name].shape) for name in usable},
        log_density=sampled_density(heights.reshape(leading), recorded),
        density=density,
        is_partial=len(usable) < len(points),
        is_unconfirmed=recorded is None,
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
