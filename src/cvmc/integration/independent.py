"""Independent draws are rows like any simulator's, so the driver runs them."""

import time
from dataclasses import replace
from typing import cast

import numpy as np

from cvmc.controls.family import Points
from cvmc.core.accumulator import Accumulator, Coefficients
from cvmc.core.inputs.columns import Columns
from cvmc.core.result import Estimate, finish
from cvmc.integration.integrand import require_finite
from cvmc.integration.settings import Settings
from cvmc.integration.tally import Design
from cvmc.simulation.entry import run_simulator
from cvmc.simulation.progress import Report
from cvmc.simulation.stopping import Stopping


def drive_independent(
    design: Design, stopping: Stopping, settings: Settings, began: float, report: Report
) -> Estimate:
    integrand, controls, options = design.integrand, design.controls, settings.options

    def simulator(rng: np.random.Generator, size: int) -> tuple[Columns, Columns]:
        z = integrand.law.sample(rng, size)
        built = Columns("controls", controls.columns(Points(z)).T, controls.names)
        values, declared = integrand.columns(z.copy())
        require_finite(values.take(slice(None)), integrand.law, z)
        return values, built if controls.names else declared

    # The whole run fits better coefficients than the pilot that chose the controls.
    if controls.coefficients is not None and settings.controls != "auto":
        options = replace(options, fit="auto", coefficients=controls.coefficients)
    blank = Accumulator(
        controls.means if controls.names else integrand.means,
        fit=options.fit,
        coefficients=cast("Coefficients | None", options.coefficients),
        check_means=options.check_means and not controls.names,
    )
    if stopping.seconds is not None and settings.checkpoint is None:
        left = stopping.seconds - (time.perf_counter() - began)
        stopping = replace(stopping, seconds=max(left, stopping.seconds / 100))
    draft = run_simulator(
        simulator,
        blank,
        stopping,
        rng=settings.rng,
        executor=settings.executor,
        batch_size=settings.batch_size,
        checkpoint=settings.checkpoint,
        progress=report,
    )
    return finish(draft)
