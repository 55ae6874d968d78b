"""From models and a budget to an estimate."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace

from cvmc.core.errors import InputError
from cvmc.core.findings import Finding, listing, warn_of
from cvmc.core.result import Estimate, finish
from cvmc.core.rng import Seed, seed_of
from cvmc.multifidelity.campaign import Campaign
from cvmc.multifidelity.ensemble import (
    Costs,
    read_budget,
    read_costs,
    require_few_models,
    runs_per_model,
)
from cvmc.multifidelity.estimation import estimate_runs
from cvmc.multifidelity.moments import Runs
from cvmc.multifidelity.rounding import LEAST_TARGET_DRAWS, require_enough
from cvmc.multifidelity.running import Model, Runner, Sampler
from cvmc.simulation.executors import require_executor
from cvmc.simulation.progress import ProgressOption, reporting
from cvmc.simulation.stopping import DEFAULT_MAX_N, whole_number


def simulate(
    models: Sequence[Model] | Mapping[str, Model],
    sampler: Sampler,
    *,
    costs: Costs | None = None,
    budget: float,
    rng: Seed = None,
    executor: Executor | None = None,
    progress: ProgressOption = None,
    max_n: int | None = None,
) -> Estimate:
    """Estimate the mean of the first model, spending most of a budget on cheaper ones.

    A pilot runs every model to learn their covariance, and the rest of the budget is allocated as
    by `allocate`. The pilot is charged to the budget and counts towards the estimate. The error is
    a jackknife of the draws, so it includes the noise of the estimated covariance. If a cheap
    model's mean is known exactly, `cvmc.simulate` with that model as a control does better.

    Parameters
    ----------
    models : sequence or mapping of callables
        Each maps the sampler's inputs to one number a draw. The first is the target.
    sampler : callable
        ``sampler(rng, size)`` returns `size` independent inputs, in any form that the models take.
        Each model gets its own copy.
    costs : sequence or mapping, optional
        Of one run of each model. Without them, the models are timed as they run.
    budget : float
        In the unit of the costs, and then never exceeded; otherwise seconds on the clock.
    rng : int or numpy.random.Generator, optional
        With declared costs, one seed gives one result on any executor.
    executor : concurrent.futures.Executor, optional
    progress : bool or callable, optional
        As in `cvmc.simulate`; a callable gets the budget spent so far, and the whole.
    max_n : int, optional
        The most draws of any set of models. With declared costs the default is 100 million.

    Returns
    -------
    Estimate
        `n` and `plain` refer to the target's own draws, but `variance_reduction_factor` is the
        gain over spending the same on the target alone. `details` holds each model's draws and
        cost, and the sets of models that were run.

    Notes
    -----
    The estimator is the multilevel best linear unbiased one [1]_, which includes multilevel and
    multifidelity Monte Carlo as special cases. Its coefficients are fitted on the draws that they
    weigh, which leaves a bias of order one over the target's draws, as in any regression.

    References
    ----------
    .. [1] D. Schaden and E. Ullmann (2020). On multilevel best linear unbiased estimators.
       SIAM/ASA Journal on Uncertainty Quantification 8, 601-635.

    Examples
    --------
    >>> import cvmc
    >>> result = cvmc.multifidelity.simulate(
    ...     [np.exp, lambda x: 1 + x + x**2 / 2],
    ...     lambda rng, size: rng.random(size),
    ...     costs=[1, 0.001],
    ...     budget=200,
    ...     rng=1,
    ... )
    >>> round(result.value, 2), result.details["cost"] <= 200
    (1.72, True)
    """
    names, functions = _read_models(models, sampler)
    budget, seed = read_budget(budget), seed_of(rng)
    require_executor(executor)
    most_draws: float = math.inf
    prices = None
    if costs is not None:
        is_named = isinstance(models, Mapping) or isinstance(costs, Mapping)
        prices = read_costs(costs, len(names), names if is_named else None)
        most_draws = DEFAULT_MAX_N
        require_enough(budget, prices[0])
    if max_n is not None:
        most_draws = whole_number("max_n", max_n, least=2 * len(names) + LEAST_TARGET_DRAWS)
    with reporting(progress, "seconds" if costs is None else "spent") as report:
        runner = Runner(functions, names, sampler, seed)
        campaign = Campaign(runner, prices, budget, most_draws, executor, report)
        runs = campaign.run()
    totals = runs_per_model(campaign.draws, len(names))
    work = totals @ campaign.costs + campaign.overhead * sum(campaign.draws.values())
    draft = estimate_runs(runs, plain_draws=work / (campaign.costs[0] + campaign.overhead))
    draft = replace(
        draft,
        adjustment=draft.adjustment._replace(fitted_on="from all draws; the gain is at equal cost"),
        findings=(*draft.findings, *_notes(campaign, runs)),
        details={
            **draft.details,
            "draws": dict(zip(names, totals.tolist())),
            "costs": dict(zip(names, campaign.costs.tolist())),
            "cost": campaign.spent,
            "budget": budget,
            "pilot_draws": campaign.pilot_draws,
            "seed": seed,
            "seconds": time.perf_counter() - campaign.began,
        },
    )
    result = finish(draft)
    warn_of(result.findings)
    return result


def _read_models(
    models: Sequence[Model] | Mapping[str, Model], sampler: Sampler
) -> tuple[tuple[str, ...], list[Model]]:
    """The models' names and functions, the target first."""
    if isinstance(models, Sequence):
        models = {f"model[{index}]": model for index, model in enumerate(models)}
    if not (isinstance(models, Mapping) and models and all(map(callable, models.values()))):
        raise InputError(
            f"models is {models!r:.80}. Give a list or a mapping of functions, the target first."
        )
    require_few_models(len(models))
    if not callable(sampler):
        raise InputError(f"sampler is {sampler!r:.80}. Give a function of (rng, size).")
    return tuple(map(str, models)), list(models.values())


def _notes(campaign: Campaign, runs: Runs) -> list[Finding]:
    """Findings about the plan: models that were left out, and budget that was not spent."""
    notes, names = [], runs.names
    unused = [j for j in range(len(names)) if not any(j in models for models in runs.products)]
    if unused:
        message = (
            f"{listing(names, unused)} took no part in the estimate. A model is left out if it "
            "costs as much as the target, if the budget cannot pay for a pilot of it, or if the "
            "pilot does not show that it helps."
        )
        notes.append(Finding("unused-models", message))
    if campaign.is_capped:
        message = (
            f"A set of models reached the limit of {campaign.most_draws:,.0f} draws, so part of "
            "the budget was not spent. Check the costs, or raise max_n."
        )
        notes.append(Finding("draw-limit", message))
    return notes
