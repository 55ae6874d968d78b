"""Independent draws are rows like any simulator's, so they run as `cvmc.simulate` does."""

from dataclasses import replace
from typing import cast

import numpy as np

from cvmc.controls.family import Points
from cvmc.core.accumulator import Accumulator, Coefficients
from cvmc.core.draft import Draft
from cvmc.core.inputs.columns import Columns
from cvmc.distributions.laws import Law
from cvmc.integration.function import require_finite
from cvmc.integration.recipes import recipe_for
from cvmc.integration.resuming import Position
from cvmc.integration.settings import Settings
from cvmc.integration.witnesses import Witnesses
from cvmc.simulation.checkpoint import Checkpoint
from cvmc.simulation.driver import Record, Run
from cvmc.simulation.entry import run_simulator
from cvmc.simulation.stopping import Stopping


def independent_draws(start: Position, stopping: Stopping, settings: Settings, run: Run) -> Draft:
    """The draft from independent draws, with the controls of the design."""
    integrand, controls, options = start.design.integrand, start.design.controls, settings.options
    if start.has_probes:
        Witnesses(integrand.first.z, integrand.first_table).require_unmixed(integrand)

    def simulator(rng: np.random.Generator, size: int) -> tuple[Columns, Columns]:
        z = integrand.law.sample(rng, size)
        built = Columns("controls", controls.columns(Points(z)).T, tuple(controls.names))
        values, declared = integrand.outputs_at(z.copy())
        require_finite(values.take(slice(None)), integrand.law, z)
        return values, built if controls.names else declared

    # The whole run fits better coefficients than the pilot that chose the controls.
    if controls.coefficients is not None and settings.controls != "auto":
        options = replace(options, fit="auto", coefficients=controls.coefficients)
    blank = Accumulator(
        controls.means if controls.names else integrand.means,
        statistic=settings.statistic,
        fit=options.fit,
        coefficients=cast("Coefficients | None", options.coefficients),
        check_means=options.check_means and not controls.names,
    )
    if stopping.seconds is not None and settings.checkpoint is None:
        left = stopping.seconds - run.seconds
        stopping = replace(stopping, seconds=max(left, stopping.seconds / 100))
    return run_simulator(
        simulator,
        blank,
        stopping,
        rng=settings.rng,
        executor=settings.executor,
        batch_size=settings.batch_size,
        checkpoint=settings.checkpoint,
        progress=run.report,
        spent=start.spent,
    )


def saved_recipe(law: Law, settings: Settings) -> Record | None:
    """The controls of the run in the checkpoint, if there is one."""
    checkpoint = Checkpoint(settings.checkpoint, None, None)
    if checkpoint.state is None or "main" not in checkpoint.state.get("stages", ()):
        return None
    with checkpoint.reading():
        names = checkpoint.state["stages"]["main"]["state"]["first_batch"]["columns"][1]
        return recipe_for(names, law, 0)
