"""`simulate`: from a simulator and an accuracy to an estimate."""

import os
import time
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from cvmc.core.accumulator import Accumulator
from cvmc.core.errors import InputError
from cvmc.core.findings import warn_of
from cvmc.core.inputs.options import ErrorName, FitName, RowOrder
from cvmc.core.result import Estimate
from cvmc.core.rng import Seed, seed_of
from cvmc.simulation.batches import Drawer, Simulator
from cvmc.simulation.executors import require_executor
from cvmc.simulation.progress import ProgressOption, reporting
from cvmc.simulation.run import Run
from cvmc.simulation.schedule import Position
from cvmc.simulation.stopping import DEFAULT_MIN_N, Stopping, whole_number


def simulate(
    simulator: Simulator,
    means: Any = None,
    *,
    n: int | None = None,
    atol: Any = None,
    rtol: Any = None,
    seconds: float | None = None,
    max_n: int | None = None,
    min_n: int = DEFAULT_MIN_N,
    confidence_level: float = 0.95,
    pilot: int | None = None,
    rng: Seed = None,
    executor: Executor | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: ProgressOption = None,
    fit: FitName = "auto",
    coefficients: Any = None,
    row_order: RowOrder = "serial",
    error: ErrorName = "jackknife",
    check_means: bool = True,
) -> Estimate:
    """Run a simulator to a number of draws, an accuracy or a time budget, in constant memory."""
    stopping = Stopping(n, atol, rtol, seconds, max_n, confidence_level, min_n)
    blank = Accumulator(
        means,
        fit=fit,
        coefficients=coefficients,
        row_order=row_order,
        error=error,
        check_means=check_means,
    )
    result = drive(
        simulator,
        blank,
        stopping,
        pilot=pilot,
        rng=rng,
        executor=executor,
        batch_size=batch_size,
        checkpoint=checkpoint,
        progress=progress,
    )
    warn_of(result.findings)
    return result


def drive(
    simulator: Simulator,
    blank: Accumulator,
    stopping: Stopping,
    *,
    pilot: int | None = None,
    rng: Seed = None,
    executor: Executor | None = None,
    batch_size: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: ProgressOption = None,
) -> Estimate:
    """`simulate` into the empty accumulator `blank`, with findings recorded but not warned of."""
    require_executor(executor)
    seed, began = seed_of(rng), time.perf_counter()
    with reporting(progress) as report:
        result = Run(
            Drawer(simulator, blank, seed, 0, batch_size),
            stopping,
            executor,
            began,
            lambda p: report(p.draws, p.goal),
            Position(blank),
        ).finish()
    return replace(result, details={"seed": seed, "seconds": time.perf_counter() - began})
