"""Spend a budget: a pilot of every model, then the draws that its covariance calls for.

The pilot takes the models that it can afford, and its size grows as the square root of the budget.
Models that predict nothing in it are dropped. The rest of the budget is allocated in one stage if
the costs are declared, and in several if they are measured on the clock.
"""

import math
import time
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.core.solver import eliminate
from cvmc.multifidelity.blue import Draws, further_draws, merged
from cvmc.multifidelity.ensemble import Ensemble, ModelSet, runs_per_model
from cvmc.multifidelity.equations import EXACT, draws_to_fit
from cvmc.multifidelity.moments import Runs, Scaling
from cvmc.multifidelity.rounding import (
    BUDGET_MARGIN,
    LEAST_TARGET_DRAWS,
    affordable,
    require_enough,
)
from cvmc.multifidelity.running import Batcher, Runner
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.progress import Report
from cvmc.simulation.repetition import RepetitionCheck

# Enough batches for a machine's cores.
_BATCHES_PER_STAGE = 24
# With measured costs, each stage spends this share of the time left, and they are measured again.
_STAGE_SHARES = (0.1, 0.3, 0.6, 0.85)
# The pilot's draws count towards the estimate, so it may take this much of a small budget.
_MOST_PILOT_SHARE = 0.6
# The pilot's values are held in memory, and at this size correlations are known to half a percent.
_MOST_PILOT_DRAWS = 50_000
# A model is dropped as a predictor when its squared t statistic is below this.
_LEAST_SQUARED_T = 4.0
# Planning for this multiple of the target's residual variance loses at most 3% if it was right.
_RESIDUAL_ALLOWANCE = 2.0


class Campaign:
    """One call of `simulate`: the draws made so far, and the costs as they are now known.

    Without declared `costs`, the budget is seconds on the clock.
    """

    def __init__(
        self,
        runner: Runner,
        costs: Array | None,
        budget: float,
        most_draws: float,
        executor: Executor | None,
        report: Report,
    ) -> None:
        self.runner, self.budget, self.most_draws = runner, budget, most_draws
        self.executor, self.report = executor, report
        self.is_timed, self.began = costs is None, time.perf_counter()
        self.costs = np.ones(len(runner.models)) if costs is None else costs
        # Measured only: the seconds of a draw outside the models, and of work per second of clock.
        self.overhead, self.speedup = 0.0, 1.0
        self.batcher, self.repetition = Batcher(), RepetitionCheck("The sampler")
        self.draws: Draws = {}
        self.piloted: ModelSet = ()
        self.pilot_draws, self.is_capped = 0, False

    @property
    def spent(self) -> float:
        """The budget used so far."""
        if self.is_timed:
            return time.perf_counter() - self.began
        return float(runs_per_model(self.draws, len(self.costs)) @ self.costs)

    def run(self) -> Runs:
        """Run the pilot and the later stages, and return the sums of products of their draws."""
        values = self._timed_pilot() if self.is_timed else self._declared_pilot()
        self.pilot_draws = values.shape[1]
        columns = dict(zip(self.piloted, values))
        units = Scaling.of([columns.get(j, np.zeros(1)) for j in range(len(self.costs))])
        self.runner, piloted = replace(self.runner, units=units), list(self.piloted)
        scaled = (values - units.shift[piloted, None]) / units.scale[piloted, None]
        places, covariance = useful_covariance(scaled, self.costs[piloted])
        useful = tuple(piloted[place] for place in places)
        products = {useful: units.block_products(useful, values[places], 0)}
        drawn = {tuple(range(len(useful))): self.pilot_draws}
        for share in _STAGE_SHARES if self.is_timed else (1.0,):
            plan = self._plan(useful, covariance, drawn, share)
            drawn = merged(drawn, plan)
            draws = {tuple(useful[j] for j in models): count for models, count in plan.items()}
            for models, data in self._run_stage(draws):
                products[models] = products.get(models, 0) + data
        return Runs(self.runner.names, units, products)

    def _declared_pilot(self) -> Array:
        """The (models, draws) values of a pilot that is sized from the declared costs."""
        self.piloted = tuple(affordable_models(self.costs, self.budget))
        most = affordable(self.budget, self.costs[list(self.piloted)].sum())
        size = min(pilot_size(len(self.piloted), most), most, self.most_draws)
        return np.concatenate(
            [data for _, data in self._run_stage({self.piloted: int(size)})], axis=1
        )

    def _timed_pilot(self) -> Array:
        """Grow the pilot in steps: a first call may compile, and small ones are mostly overhead."""
        self.piloted, parts = tuple(range(len(self.costs))), []
        drawn, size = 0, 2
        while size > 0:
            parts += [data for _, data in self._run_stage({self.piloted: size})]
            drawn += size
            each = (self.costs.sum() + self.overhead) / self.speedup
            most = drawn + (self.budget - self.spent) / each
            if len(parts) == 1 and self.spent < self.budget / 2:
                continue
            if drawn < LEAST_TARGET_DRAWS:
                require_enough(self.budget, self.budget / max(most, 1))
            wanted = min(pilot_size(len(self.costs), max(most, 1)), most, self.most_draws)
            size = int(min(wanted - drawn, 3 * drawn)) if drawn < 0.8 * wanted else 0
        values = np.concatenate(parts, axis=1)
        # A pilot that the clock cut short can fit only some of the models: the cheapest.
        others = (np.argsort(self.costs[1:]) + 1).tolist()
        kept = [model for count, model in enumerate(others, 1) if draws_to_fit(count) <= drawn]
        self.piloted = (0, *sorted(kept))
        return values[list(self.piloted)]

    def _plan(self, useful: ModelSet, covariance: Array, drawn: Draws, share: float) -> Draws:
        """The next draws, with the models numbered by their place in `useful`."""
        left = max(self.budget * BUDGET_MARGIN - self.spent, 0) * share * self.speedup
        if len(useful) == 1:
            plan: Draws = {(0,): affordable(left, self.costs[0] + self.overhead)}
        else:
            # No model is planned to be so cheap that it would run far past the limit.
            costs = np.maximum(self.costs[list(useful)], left * 1e-12)
            plan = further_draws(Ensemble.of(covariance, costs, self.overhead), left, drawn)
        allowed = {s: int(min(n, self.most_draws - drawn.get(s, 0))) for s, n in plan.items()}
        self.is_capped |= allowed != plan
        return {models: count for models, count in allowed.items() if count > 0}

    def _run_stage(self, draws: Draws) -> list[tuple[ModelSet, Array]]:
        """Run `draws`. With measured costs, stop when time is up, and measure them anew."""
        pieces = 1 if self.is_timed and self.executor is None else _BATCHES_PER_STAGE
        batches = self.batcher.cut(draws, self.costs, pieces)
        results: list[tuple[ModelSet, Array]] = []
        began, work, done = time.perf_counter(), 0.0, dict[ModelSet, int]()
        seconds = np.zeros(len(self.costs))
        with closing(map_in_order(self.runner, batches, self.executor)) as outcomes:
            for batch, data, model_seconds, batch_seconds, fingerprint in outcomes:
                self.repetition.require_fresh(fingerprint)
                if self.runner.units is not None and results and results[-1][0] == batch.models:
                    data = data + results.pop()[1]
                results.append((batch.models, data))
                self.draws = merged(self.draws, {batch.models: batch.size})
                done = merged(done, {batch.models: batch.size})
                seconds[list(batch.models)] += model_seconds
                work += batch_seconds
                self.report(min(self.spent, self.budget), self.budget)
                if self.is_timed and self.runner.units is not None and self.spent > self.budget:
                    break
        if self.is_timed and done:
            runs = runs_per_model(done, len(self.costs))
            self.costs = np.where(runs, np.maximum(seconds, TINY) / np.maximum(runs, 1), self.costs)
            self.overhead = max(work - seconds.sum(), 0) / sum(done.values())
            self.speedup = work / (time.perf_counter() - began)
        return results


def affordable_models(costs: Array, budget: float) -> list[int]:
    """The target and the cheapest others, as many as a pilot can pay for."""
    models = [0]
    for model in np.argsort(costs, kind="stable").tolist():
        price = draws_to_fit(len(models)) * costs[[*models, model]].sum()
        if costs[model] < costs[0] and price <= _MOST_PILOT_SHARE * budget:
            models.append(model)
    return sorted(models)


def pilot_size(models: int, affordable: float) -> int:
    """The pilot's draws, where the budget would pay for `affordable` draws of every model.

    A plan's loss from a noisy covariance falls as 1/size, and the pilot's own cost rises as size,
    so the best size grows as the square root of the budget.
    """
    wanted = max(3 * models + 5, 2 * math.sqrt(affordable))
    least = max(draws_to_fit(models - 1), LEAST_TARGET_DRAWS)
    return int(max(min(wanted, _MOST_PILOT_SHARE * affordable, _MOST_PILOT_DRAWS), least))


def useful_covariance(values: Array, costs: Array) -> tuple[list[int], Array]:
    """The models that help, and their covariance, from the pilot's (models, draws) `values`.

    A cheap model that correlates by chance would draw budget and add a coefficient's noise. So a
    model stays only if it clearly predicts the target, or a dearer model that stays.
    """
    n = values.shape[1]
    deviations = values - values.mean(axis=1, keepdims=True)
    products = deviations @ deviations.T
    # Of models that determine one another, the cheapest are enough.
    others = np.array([j for j in np.argsort(costs, kind="stable") if costs[j] < costs[0]], int)
    if others.size:
        others = others[
            eliminate(products[np.ix_(others, others)], EXACT * products[others, others])[0]
        ]
    direct = _significant_predictors(products, 0, others.tolist(), n)
    useful = {0, *direct}
    for place in range(len(others) - 1, 0, -1):
        if others[place] in useful:
            useful.update(
                _significant_predictors(products, others[place], others[:place].tolist(), n)
            )
    models = sorted(useful)
    covariance = products[np.ix_(models, models)] / (n - 1)
    if direct:
        covariance[0, 0] += _variance_allowance(deviations[0], deviations[direct].T)
    return models, covariance


def _variance_allowance(target: Array, predictors: Array) -> float:
    """What to add to the target's own variance, so that the plan does not starve it of draws.

    A few draws seldom show the tail of the residuals, and too few draws of the target cost far
    more than too many. So the plan takes the residuals of draws left out of the fit, and more.
    """
    n, basis = len(target), np.linalg.qr(predictors)[0]
    residuals = target - basis @ (basis.T @ target)
    variance = float(target @ target) / n
    if residuals @ residuals <= EXACT * n * variance:  # the next draw may be the first that differs
        return variance / n
    held_out = residuals / np.maximum(1 - 1 / n - (basis * basis).sum(axis=1), 1 / n)
    return float(_RESIDUAL_ALLOWANCE * np.mean(held_out**2) - np.mean(residuals**2))


def _significant_predictors(
    products: Array, model: int, candidates: list[int], n: int
) -> list[int]:
    """What backward elimination leaves of `candidates`, as predictors of `model`."""
    while candidates:
        kept, whitener = eliminate(
            products[np.ix_(candidates, candidates)], np.zeros(len(candidates))
        )
        candidates = [candidates[place] for place in kept]
        whitened = whitener.T @ products[candidates, model]
        left = products[model, model] - whitened @ whitened
        losses = (whitener @ whitened) ** 2 / (whitener * whitener).sum(axis=1)
        noise = max(left, EXACT * products[model, model]) / (n - 1 - len(candidates))
        if losses.min() > _LEAST_SQUARED_T * noise:
            return candidates
        candidates.pop(int(losses.argmin()))
    return []
