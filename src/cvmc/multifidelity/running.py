"""Run sets of models on fresh inputs, in batches that any executor can take."""

import copy
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.inputs.columns import as_columns
from cvmc.core.rng import stream
from cvmc.multifidelity.ensemble import ModelSet
from cvmc.multifidelity.moments import Scaling
from cvmc.simulation.extreme_calls import GeneratorState
from cvmc.simulation.repetition import Fingerprint

# The inputs are whatever the sampler returns: only the models need to understand them.
Model: TypeAlias = Callable[[Any], ArrayLike]
Sampler: TypeAlias = Callable[[np.random.Generator, int], object]

# The models' own arrays stay small, and mostly in cache, at this many draws a call.
_MOST_CALL_DRAWS = 1 << 14
# Progress is reported, and the clock is read, between batches.
_MOST_BATCH_DRAWS = 1 << 20


class Batch(NamedTuple):
    """`size` draws of `models`, after `start` others that have the same first model."""

    number: int
    models: ModelSet
    start: int
    size: int


class BatchResult(NamedTuple):
    """A batch's values or block products, its seconds in each model and in all, and a sample."""

    batch: Batch
    data: Array
    model_seconds: Array
    seconds: float
    fingerprint: Fingerprint


@dataclass(frozen=True)
class Runner:
    """The task that a worker runs on a batch: draw the inputs, and call each model on them.

    It returns sums of products, or the values themselves until a pilot has set `units`.
    """

    models: Sequence[Model]
    names: tuple[str, ...]
    sampler: Sampler
    seed: int
    units: Scaling | None = None

    def __call__(self, batch: Batch) -> BatchResult:
        began, rng = time.perf_counter(), stream(self.seed, 0, batch.number)
        seconds, parts, start = np.zeros(len(batch.models)), [], batch.start
        before, fingerprints = GeneratorState.of(rng), list[Fingerprint]()
        for size in _split(batch.size, math.ceil(batch.size / _MOST_CALL_DRAWS)):
            inputs, values = self.sampler(rng, size), np.empty((len(batch.models), size))
            for place, model in enumerate(batch.models):
                is_last_use = model == batch.models[-1] and _is_fresh_array(inputs)
                own = inputs if is_last_use else _private_copy(inputs, rng)
                called = time.perf_counter()
                output = self.models[model](own)
                seconds[place] += time.perf_counter() - called
                values[place] = self._checked(output, model, size)
            if not fingerprints:
                fingerprints.append(Fingerprint.of(values.T, GeneratorState.of(rng) != before))
            if self.units is None:
                parts.append(values)
            else:
                parts = [sum(parts, self.units.block_products(batch.models, values, start))]
            start += size
        return BatchResult(
            batch,
            np.concatenate(parts, axis=1),
            seconds,
            time.perf_counter() - began,
            fingerprints[0],
        )

    def _checked(self, output: ArrayLike, model: int, size: int) -> Array:
        """A model's output as one finite number for each draw."""
        role = f"The output of {self.names[model]!r}"
        columns = as_columns(output if np.ndim(output) else [output], role)
        if (columns.n, columns.width) != (size, 1):
            raise InputError(
                f"{role} has shape {np.shape(output)} for the inputs of size={size:,}. The sampler "
                "must give that many draws, and each model one number for each of them."
            )
        values = columns.take(slice(None))[:, 0]
        if not np.isfinite(values).all():
            raise InputError(
                f"{role} holds {values[~np.isfinite(values)][0]}, in the run with rng={self.seed}. "
                "Find out why: leaving out the inputs where a model fails can bias the mean."
            )
        return values


def _is_fresh_array(inputs: object) -> bool:
    """Whether this is an array of numbers that is no view of something which the sampler keeps."""
    return isinstance(inputs, np.ndarray) and inputs.base is None and not inputs.dtype.hasobject


def _private_copy(inputs: object, rng: np.random.Generator) -> object:
    """A copy that a model may change without reaching the next model, or the sampler's own data.

    If the inputs hold `rng`, that is shared: a copy would repeat the numbers of the next draws.
    """
    try:
        return copy.deepcopy(inputs, {id(rng): rng})
    except (TypeError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The sampler's inputs cannot be copied ({error}). Each model gets a copy, in case it "
            "changes them. Return the draws alone, as arrays or containers of arrays, and bind "
            "anything else into the models."
        ) from error


class Batcher:
    """Cuts draws into batches. Their sizes and random streams do not depend on the executor."""

    def __init__(self) -> None:
        self.batches, self.dealt = 0, Counter[int]()

    def cut(self, draws: Mapping[ModelSet, int], costs: Array, pieces: int) -> Iterator[Batch]:
        """About `pieces` batches of equal cost, the target's first."""
        prices = {models: count * costs[list(models)].sum() for models, count in draws.items()}
        for models, count in sorted(draws.items()):
            # A call for a single draw trips models that squeeze their arrays.
            wanted = min(math.ceil(pieces * prices[models] / sum(prices.values())), count // 2)
            for size in _split(count, max(wanted, math.ceil(count / _MOST_BATCH_DRAWS))):
                yield Batch(self.batches, models, self.dealt[models[0]], size)
                self.batches += 1
                self.dealt[models[0]] += size


def _split(total: int, parts: int) -> Iterator[int]:
    """The sizes of `parts` nearly equal parts of `total`."""
    return (total // parts + (part < total % parts) for part in range(parts))
