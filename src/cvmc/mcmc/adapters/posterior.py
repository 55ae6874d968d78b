"""What every adapter returns, and the checks that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, listing

# Named arrays whose first two axes are (chain, draw).
Variables: TypeAlias = Mapping[str, Array]


@dataclass(frozen=True)
class Posterior:
    """A sampler's output after warm-up.

    Attributes
    ----------
    variables
        The quantities to summarise, on the scale that the model states them.
    draws, scores
        Continuous parameters in the sampler's space, and +∇ log density there, Jacobian included.
        They may leave parameters out: Stein's identity holds given the others.
    ticks
        For a variable, the labels along each of its own axes. By default they count from 0.
    diverging
        Whether each transition diverged, if the sampler says.
    log_density
        Its (chain, draw) values in the space of `draws`, up to a constant, if they are known.
    """

    sampler: str
    variables: Variables
    draws: Variables
    scores: Variables
    ticks: Mapping[str, Sequence[Sequence[Any]]] = field(default_factory=dict)
    diverging: Array | None = None
    findings: tuple[Finding, ...] = ()
    log_density: Array | None = None


def labels_of(name: str, array: Array, ticks: Sequence[Sequence[Any]] | None = None) -> list[str]:
    """ArviZ's label for each element of a variable, such as ``theta[0, b]``."""
    if array.ndim == 2:
        return [name]
    axes = ticks or [range(size) for size in array.shape[2:]]
    return [f"{name}[{', '.join(map(str, index))}]" for index in product(*axes)]


def side_by_side(arrays: Sequence[Array]) -> Array:
    """The elements of all the arrays as one of shape (chain, draw, element)."""
    flat = [
        array.reshape(*array.shape[:2], np.prod(array.shape[2:], dtype=int)) for array in arrays
    ]
    return np.concatenate(flat, axis=2)


def require_recorded(parameters: Sequence[str], variables: Variables) -> None:
    missing = [name for name in parameters if name not in variables]
    if missing:
        raise InputError(
            f"The model has the parameters {listing(missing)}, but the draws hold only "
            f"{listing(list(variables))}. Give the model that was sampled, with its data, and keep "
            "every parameter when you sample: the scores depend on them all."
        )


def require_same_density(computed: Array, recorded: Array | None) -> None:
    """Refuse a model whose log density is not the one that the sampler recorded."""
    if recorded is None or recorded.shape != computed.shape:
        return
    # Converters differ on whether they record the log density or its negative. Rounding can spoil
    # a draw at the very edge of its constraint, so a few are let pass.
    with np.errstate(invalid="ignore"):
        gaps = [computed + sign * recorded.astype(float) for sign in (1, -1)]
        mismatch = min(np.quantile(np.abs(gap - np.median(gap)), 0.9) for gap in gaps)
    # Single precision keeps about five digits of a sum over many observations.
    if mismatch > 1e-3 + 1e-5 * np.abs(np.median(computed)):
        raise InputError(
            f"The model's log density differs by about {mismatch:.2g} from the one recorded with "
            "the draws, and not by a constant. The model or its data changed after sampling, as "
            "when data are replaced to predict. Give the model as it was sampled."
        )
