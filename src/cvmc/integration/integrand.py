"""The user's function under a law: call it, check what it returns, and remember a first look."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvmc.backends import backend_of
from cvmc.controls.family import Points
from cvmc.core.arrays import TINY, Array, power_of_two_below
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import Columns, as_columns
from cvmc.core.inputs.declared import DeclaredMeans, declare_means
from cvmc.distributions.laws import Law
from cvmc.integration.rules import independent_points

_FIRST_DRAWS = 15


class NotFiniteError(InputError):
    """The function gave NaN or infinity."""


@dataclass(frozen=True, eq=False)
class Integrand:
    """`function(x)` gives values, or `(values, controls)` if `means` declares any.

    `first_table` holds both at the few points `first`. Its medians, `origin`, and its reach,
    `unit`, keep later sums and squares accurate at any scale. `cost` is the operations for a draw.
    """

    function: Callable[[Array], Any]
    law: Law
    means: Any
    declared: DeclaredMeans
    names: tuple[str, ...]
    is_scalar: bool
    precision: float
    cost: float
    first: Points
    first_table: Array
    draws_per_second: float
    origin: Array
    unit: Array

    @classmethod
    def of(
        cls,
        function: Callable[[Array], Any],
        law: Law,
        means: Any,
        cost: float | None,
        rng: np.random.Generator,
    ) -> "Integrand":
        # With as many draws as coordinates, a function of the wrong axis would go unnoticed.
        size = _FIRST_DRAWS + 2 * (len(law.loc) == _FIRST_DRAWS)
        first = independent_points(law, rng, size)
        began = time.perf_counter()
        try:
            values, controls = _call(function, law, means is not None, first.z.copy())
        except InputError:
            raise
        except (TypeError, ValueError, IndexError) as error:
            draws = law.place(first.z.copy())
            usage = (
                "cvmc.expect gives the function many draws at once, one a row, as floats of shape "
                f"{draws.shape}."
            )
            if not _accepts(function, draws[0]):
                error.add_note(usage)
                raise
            wrapper = "f" if law.is_univariate else 'f, signature="(d)->()"'
            raise InputError(
                f"The function takes one draw, but fails on several ({error}). {usage} Write it "
                f"with NumPy's functions, or pass np.vectorize({wrapper})."
            ) from error
        seconds = time.perf_counter() - began
        table = np.hstack([values.take(slice(None)), controls.take(slice(None))])
        require_finite(table, law, first.z)
        origin = np.sort(table, axis=0)[size // 2]
        reach = np.abs(table - origin).max(axis=0)
        return cls(
            function,
            law,
            means,
            declare_means(means, controls),
            values.names,
            values.is_vector,
            float(values.precision.max()),
            cost or 5 + 4 * len(law.loc) + 3 * table.shape[1],
            first,
            table,
            size / max(seconds, 1e-6),
            origin,
            power_of_two_below(np.where(reach > TINY, reach, np.abs(origin) + (origin == 0))),
        )

    def columns(self, z: Array) -> tuple[Columns, Columns]:
        """The values and the declared controls. The function may overwrite `z`."""
        values, controls = _call(self.function, self.law, self.means is not None, z)
        return values.ordered_as(self.names), controls.ordered_as(self.declared.names)

    def table(self, z: Array) -> Array:
        """The same as one matrix, values first, which may hold NaN."""
        if self.means is None:
            return _values(self.function, self.law, z).ordered_as(self.names).take(slice(None))
        values, controls = self.columns(z)
        return np.vstack([values.take(slice(None)).T, controls.take(slice(None)).T]).T


def require_finite(table: Array, law: Law, z: Array) -> None:
    """`table` has one row for each point of `z`."""
    is_bad = ~np.isfinite(table)
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        x = np.array2string(law.place(z[:, [row]])[0], threshold=8)
        raise NotFiniteError(
            f"The function, or a control, is {table[row, column]} at x = {x}. It must be finite "
            "wherever the distribution can fall: look for an overflow, or a root or logarithm of a "
            "negative number."
        )


def _accepts(function: Callable[[Array], Any], draw: Array) -> bool:
    try:
        function(draw)
    except Exception:  # the caller reports the function's first error
        return False
    return True


def _call(
    function: Callable[[Array], Any], law: Law, has_controls: bool, z: Array
) -> tuple[Columns, Columns]:
    if not has_controls:
        return _values(function, law, z), as_columns(np.empty((z.shape[1], 0)), "controls")
    output, shape = _output(function, law, z)
    if not (isinstance(output, tuple) and len(output) == 2):
        raise InputError(
            "means was given without controls. Pass a function of the draws as controls, or let f "
            "return (values, controls)."
        )
    return _read(output[0], "values", shape), _read(output[1], "controls", shape)


def _values(function: Callable[[Array], Any], law: Law, z: Array) -> Columns:
    output, shape = _output(function, law, z)
    if isinstance(output, tuple):
        raise InputError(
            "f returned a tuple. For several outputs, return one (n, m) array or a dict of "
            "vectors; for (values, controls), give the controls' means."
        )
    return _read(output, "values", shape)


def _output(function: Callable[[Array], Any], law: Law, z: Array) -> tuple[Any, tuple[int, ...]]:
    x = law.place(z)
    # A result that is not finite gets its own message, and any other overflow was harmless.
    with np.errstate(all="ignore"):
        return function(x), x.shape


def _read(output: Any, role: str, shape: tuple[int, ...]) -> Columns:
    if not isinstance(output, np.ndarray) and (backend := backend_of(output)) is not None:
        output = backend.to_numpy(output)
    is_table = getattr(output, "ndim", 0 if isinstance(output, float | int | str) else 1) in (1, 2)
    columns = as_columns(output, role) if is_table and output is not None else None
    if columns is None or columns.n != shape[0] or (role == "values" and not columns.width):
        found = (
            np.shape(output) if columns is None or columns.is_vector else (columns.n, columns.width)
        )
        raise InputError(
            f"The {role} have shape {found} for draws of shape {shape}. The function takes many "
            f"draws at once, one a row, and returns ({shape[0]},) or ({shape[0]}, m): write "
            "x[:, 0] for a coordinate, and axis=1 in a sum."
        )
    return columns
