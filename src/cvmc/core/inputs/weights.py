"""Importance weights, given as they are or as logarithms."""

import math
from typing import NamedTuple

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import as_columns

# A hundred million weights of this size still have a finite sum.
_HEAVIEST = 1e295
# A sum or mean this near 1 was made so, allowing for single precision.
_NORMALISED = 1e-6
# Weights count as continuous if most of this many differ.
_PROBED_WEIGHTS = 16


class Weights(NamedTuple):
    """Each row's weight is ``relative * exp(log_scale)``."""

    relative: Array
    log_scale: float = 0.0


def read_weights(weights: object, log_weights: object = None, first_row: int = 0) -> Weights | None:
    """One finite, non-negative float64 a row, from whichever argument is given."""
    if weights is None and log_weights is None:
        return None
    if weights is not None and log_weights is not None:
        raise InputError("Both weights and log_weights were given. Give one or the other.")
    role = "weights" if log_weights is None else "log_weights"
    columns = as_columns(weights if log_weights is None else log_weights, role)
    if columns.width != 1:
        raise InputError(f"{role} has {columns.width} columns. Give one weight a row.")
    vector = columns.take(slice(None))[:, 0]
    if log_weights is not None:
        return _from_logarithms(vector, first_row)
    if not (vector.min(initial=0.0) >= 0 and vector.max(initial=0.0) < _HEAVIEST):
        columns.require_finite(first_row)
        row = int(np.argmax((vector < 0) | (vector >= _HEAVIEST)))
        fault = "negative" if vector[row] < 0 else "too large to sum"
        raise InputError(
            f"weights is {fault} ({vector[row]:g}) at row {first_row + row}. If these are "
            "logarithms, or too large to exponentiate, pass the logarithms as log_weights."
        )
    return Weights(vector)


def is_self_normalised(weights: Array, log_scale: float) -> bool | None:
    """Whether weights were divided by their own maximum, sum or mean.

    That does no harm to a whole sample, but it puts each chunk of one on a different scale. The
    answer is None for weights that take few or round values, which can reach 1 by nature.
    """
    probed = weights[:_PROBED_WEIGHTS].tolist()
    if 2 * len({weight for weight in probed if weight != round(weight, 4)}) < len(probed):
        return None
    largest, total = float(weights.max()), float(weights.sum())
    if math.log(largest) + log_scale == 0 and np.count_nonzero(weights == largest) == 1:
        return True
    log_total = math.log(total) + log_scale
    # A mean near 1 is what true likelihood ratios have, so it must be far nearer than chance.
    by_chance = float(weights[:1024].std()) * len(weights) ** 0.5 / total
    is_unit_mean = abs(log_total - math.log(len(weights))) < _NORMALISED * by_chance
    return abs(log_total) < _NORMALISED * min(1.0, 1e3 * by_chance) or is_unit_mean


def _from_logarithms(logarithms: Array, first_row: int) -> Weights:
    largest = float(logarithms.max(initial=-np.inf))
    if not largest < np.inf:
        row = int(np.argmax(~(logarithms < np.inf)))
        raise InputError(
            f"log_weights is {logarithms[row]} at row {first_row + row}. Give a finite number, or "
            "-inf for a weight of zero."
        )
    if largest == -np.inf:
        return Weights(np.zeros(len(logarithms)), -np.finfo(float).max / 2)
    return Weights(np.exp(logarithms - largest), largest)
