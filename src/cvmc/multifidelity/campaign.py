"""Spend a budget: a pilot of every model, then the draws that its covariance calls for."""

import time
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import TINY, Array
from cvmc.multifidelity.allocation import runs_per_model
from cvmc.multifidelity.blue import Draws, further_draws, merged
from cvmc.multifidelity.ensemble import Ensemble, ModelSet
from cvmc.multifidelity.equations import draws_to_fit
from cvmc.multifidelity.moments import Runs, Units
from cvmc.multifidelity.pilot import affordable_models, pilot_size, useful_covariance
from cvmc.multifidelity.rounding import LEAST_TARGET_DRAWS, affordable, require_enough
from cvmc.multifidelity.running import Batcher, Runner
from cvmc.simulation.executors import map_in_order
from cvmc.simulation.progress import Report

# Enough batches for a machine's cores.
_PIECES = 24
# With measured costs, each leg spends this share of the time left, and they are measured again.
_LEGS = (0.1, 0.3, 0.6, 0.85)


class Campaign:
    """The state of one run. Without declared `costs`, the budget is seconds on the clock."""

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
        self.batcher = Batcher()
        self.draws: Draws = {}
        self.piloted: ModelSet = ()
        self.pilot_draws, self.is_capped = 0, False

    @property
    def spent(self) -> float:
        if self.is_timed:
            return time.perf_counter() - self.began
        return float(runs_per_model(self.draws, len(self.costs)) @ self.costs)

    def run(self) -> Runs:
        values = self._timed_pilot() if self.is_timed else self._declared_pilot()
        self.pilot_draws = values.shape[1]
        columns = dict(zip(self.piloted, values))
        units = Units.of([columns.get(j, np.zeros(1)) for j in range(len(self.costs))])
        self.runner, piloted = replace(self.runner, units=units), list(self.piloted)
        scaled = (values - units.shift[piloted, None]) / units.scale[piloted, None]
        places, covariance = useful_covariance(scaled, self.costs[piloted])
        useful = tuple(piloted[place] for place in places)
        products = {useful: units.block_products(useful, values[places], 0)}
        drawn = {tuple(range(len(useful))): self.pilot_draws}
        for share in _LEGS if self.is_timed else (1.0,):
            plan = self._plan(useful, covariance, drawn, share)
            drawn = merged(drawn, plan)
            draws = {tuple(useful[j] for j in models): count for models, count in plan.items()}
            for models, data in self._leg(draws):
                products[models] = products.get(models, 0) + data
        return Runs(self.runner.names, units, products)

    def _declared_pilot(self) -> Array:
        self.piloted = tuple(affordable_models(self.costs, self.budget))
        most = affordable(self.budget, self.costs[list(self.piloted)].sum())
        size = min(pilot_size(len(self.piloted), most), most, self.most_draws)
        return np.concatenate([data for _, data in self._leg({self.piloted: int(size)})], axis=1)

    def _timed_pilot(self) -> Array:
        """Grow the pilot in steps: a first call may compile, and small ones are mostly overhead."""
        self.piloted, parts = tuple(range(len(self.costs))), []
        drawn, size = 0, 2
        while size > 0:
            parts += [data for _, data in self._leg({self.piloted: size})]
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
        left = max(self.budget * (1 - 1e-14) - self.spent, 0) * share * self.speedup
        if len(useful) == 1:
            plan: Draws = {(0,): affordable(left, self.costs[0] + self.overhead)}
        else:
            # No model is planned to be so cheap that it would run far past the limit.
            costs = np.maximum(self.costs[list(useful)], left * 1e-12)
            plan = further_draws(Ensemble.of(covariance, costs, self.overhead), left, drawn)
        allowed = {s: int(min(n, self.most_draws - drawn.get(s, 0))) for s, n in plan.items()}
        self.is_capped |= allowed != plan
        return {models: count for models, count in allowed.items() if count > 0}

    def _leg(self, draws: Draws) -> list[tuple[ModelSet, Array]]:
        """Run `draws`. With measured costs, stop when time is up, and measure them anew."""
        pieces = 1 if self.is_timed and self.executor is None else _PIECES
        batches = self.batcher.cut(draws, self.costs, pieces)
        results: list[tuple[ModelSet, Array]] = []
        began, work, done = time.perf_counter(), 0.0, dict[ModelSet, int]()
        seconds = np.zeros(len(self.costs))
        with closing(map_in_order(self.runner, batches, self.executor)) as outcomes:
            for batch, data, model_seconds, batch_seconds in outcomes:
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
