"""The Stein control of any vector field."""

from typing import Any

import numpy as np

from cvmc.controls.stein_inputs import shape_of
from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import as_columns


def stein(h: Any, divergence: Any, scores: Any) -> Array:
    """The control ``div h + h·s``, which has mean zero under the density whose score is s.

    The density is needed only up to a constant. `h` times the density must vanish at the edge of
    the support: on an interval with a bound, choose an `h` that is zero there.

    Parameters
    ----------
    h : array
        The field at each draw. For `scores` of shape (n,): a number, (n,), or (n, k) for k fields.
        For `scores` of shape (..., d): (d,), (..., d), or (..., k, d) for k fields.
    divergence : number or array
        The sum of ∂h_i/∂x_i, for each draw and field.
    scores : (n,), (n, d) or (chain, draw, d) array
        The gradient of the log density at each draw.

    Returns
    -------
    array
        One entry for each draw, with a last axis of k if there are k fields.

    See Also
    --------
    stein_polynomials : The columns of all polynomials up to an order.

    Examples
    --------
    >>> import cvmc
    >>> x = np.random.default_rng(1).normal(size=1000)
    >>> control = cvmc.controls.stein(np.cos(x), -np.sin(x), scores=-x)
    >>> cvmc.estimate(np.sin(x), control, 0).variance_reduction_factor > 2
    True
    """
    field, spread = _numbers(h, "h"), _numbers(divergence, "divergence")
    gradient = _numbers(scores, "scores")
    shapes = f"h has shape {field.shape}, divergence {spread.shape} and scores {gradient.shape}"
    if gradient.ndim == 0:
        raise InputError(f"{shapes}. Give a score for each draw.")
    if gradient.ndim == 1:
        field, gradient = field[..., None], gradient[:, None]
    if field.ndim == gradient.ndim + 1:
        gradient = gradient[..., None, :]
    shape = (*gradient.shape[:-2], *field.shape[-2:]) if field.ndim > 2 else gradient.shape
    # Only numbers and the leading axes broadcast: any other mismatch would pair the wrong entries.
    is_field = field.shape in (shape, shape[-1:]) and gradient.shape[0] == shape[0]
    is_field &= field.ndim < 3 or gradient.shape[-2:] in (shape[-2:], (1, shape[-1]))
    is_number = field.size == 1 and gradient.shape[-1] == 1
    is_spread = spread.shape in ((), shape[:-1], shape[-2:-1])
    if not ((is_field or is_number) and is_spread):
        raise InputError(
            f"{shapes}. Give h the shape of scores, and one divergence a draw; for k fields, give "
            "h of shape (n, k, d), or (n, k) in one dimension, and divergence (n, k)."
        )
    control: Array = spread + (field * gradient).sum(axis=-1)
    return control


def _numbers(entries: Any, role: str) -> Array:
    if callable(entries):
        raise InputError(f"{role} is a function. Give its values at the draws: {role}(draws).")
    shape = shape_of(entries, role)
    table = entries if len(shape) in (1, 2) else np.reshape(entries, (*(shape[:1] or (1,)), -1))
    columns = as_columns(table, role)
    columns.require_finite()
    return columns.take(slice(None)).reshape(shape)
