"""Coverage of the default intervals. Each module here has `CASES`, a list of `Case`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    """`run(rng)` returns an `Estimate` of `truth`, which is exact, by a default path."""

    estimator: str
    problem: str
    run: Callable[[Any], Any]
    truth: Any
    repeats: int = 400
