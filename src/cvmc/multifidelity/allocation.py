"""A plan of draws, and the variance that it promises."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.result import strict_json
from cvmc.core.tabular import Tabular
from cvmc.core.text import as_factor
from cvmc.multifidelity.ensemble import ModelSet


@dataclass(frozen=True, eq=False, repr=False)
class Allocation(Tabular):
    """How many inputs to draw for each set of models. Model 0 is the target.

    Attributes
    ----------
    method : str
    model_sets : mapping
        From a tuple of models to its number of draws. All its models are run on the same inputs,
        and different sets on independent ones.
    coefficients : mapping
        For each set, what its models' sample means are multiplied by. The sum is the estimate.
    variance : float
        The variance of that estimate, if the covariance is right.
    plain_variance : float
        The variance if the whole budget went to the target.
    costs : array
        Of one run of each model.
    budget : float
    """

    method: str
    model_sets: Mapping[ModelSet, int]
    coefficients: Mapping[ModelSet, Array]
    variance: float
    plain_variance: float
    costs: Array
    budget: float

    @property
    def draws(self) -> Array:
        """How often each model is run; zero for one that is left out."""
        return runs_per_model(self.model_sets, len(self.costs))

    @property
    def cost(self) -> float:
        """What the draws cost in all."""
        return float(self.draws @ self.costs)

    @property
    def variance_reduction_factor(self) -> float:
        """The gain over plain Monte Carlo with the same budget."""
        return self.plain_variance / self.variance if self.variance else float("nan")

    def to_dict(self, confidence_level: float = 0.95) -> dict[str, Any]:
        """Everything as plain JSON values. A plan has no interval, so the level is not used."""
        table = self._columns()
        names = ("method", "variance", "plain_variance", "variance_reduction_factor")
        record = {
            name: getattr(self, name) for name in (*names, "cost", "budget", "costs", "draws")
        }
        record["model_sets"] = [dict(zip(table, row)) for row in zip(*table.values())]
        return dict(strict_json(record))

    def cells(
        self, confidence_level: float = 0.95, most_rows: int | None = None
    ) -> list[list[str]]:
        """A header, then one row of formatted cells for each set of models."""
        rows = [
            [", ".join(map(str, models)), f"{count:,}", f"{cost:.4g}"]
            for models, count, cost, _ in zip(*self._columns().values())
        ]
        return [["models", "draws", "cost"], *rows[:most_rows]]

    def notes(self) -> list[str]:
        return [
            f"{self.method.upper()}: variance {self.variance:.3g} for {self.cost:.6g} of "
            f"{self.budget:.6g}; gain over plain Monte Carlo: "
            f"{as_factor(self.variance_reduction_factor)}."
        ]

    def _columns(self, confidence_level: float = 0.95) -> dict[str, list[Any]]:
        sets = self.model_sets
        return {
            "models": [list(models) for models in sets],
            "draws": list(sets.values()),
            "cost": [
                count * float(self.costs[list(models)].sum()) for models, count in sets.items()
            ],
            "coefficients": [self.coefficients[models].tolist() for models in sets],
        }


def runs_per_model(draws: Mapping[ModelSet, int], models: int) -> Array:
    runs = np.zeros(models, np.int64)
    for members, count in draws.items():
        runs[list(members)] += count
    return runs
