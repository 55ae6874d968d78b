"""`cvmc.expect`'s arguments, other than when to stop."""

import os
from concurrent.futures import Executor
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from cvmc.core.errors import InputError
from cvmc.core.inputs.options import Options
from cvmc.core.rng import Seed
from cvmc.integration.menus import read_controls
from cvmc.simulation.executors import require_executor
from cvmc.simulation.progress import ProgressOption
from cvmc.simulation.stopping import positive, whole_number


@dataclass(frozen=True)
class Settings:
    """`cvmc.expect` describes each."""

    _: KW_ONLY
    controls: Any = "auto"
    means: Any = None
    points: str = "auto"
    replicates: int | None = None
    pilot: int | None = None
    cost: float | None = None
    rng: Seed = None
    executor: Executor | None = None
    batch_size: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: ProgressOption = None
    options: Options = field(default_factory=Options)

    def __post_init__(self) -> None:
        require_executor(self.executor)
        object.__setattr__(self, "controls", read_controls(self.controls, self.means))
        for name in ("replicates", "pilot", "batch_size"):
            if getattr(self, name) is not None:
                least = 1 if name == "batch_size" else 2
                object.__setattr__(self, name, whole_number(name, getattr(self, name), least))
        if self.cost is not None and np.ndim(positive("cost", self.cost)):
            raise InputError(f"cost is {self.cost!r}. Give one number.")
        if self.options.coefficients is not None and self.controls == "auto":
            raise InputError("coefficients was given, but controls is 'auto'. Name the controls.")
