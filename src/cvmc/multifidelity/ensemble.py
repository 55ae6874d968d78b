"""The models' covariance and costs, and what a draw of any set of them tells about their means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from cvmc.core.arrays import Array
from cvmc.core.devices import is_foreign, to_host
from cvmc.core.errors import InputError
from cvmc.core.findings import listing
from cvmc.core.solver import solve_normal
from cvmc.simulation.stopping import positive

ModelSet: TypeAlias = tuple[int, ...]
Costs: TypeAlias = ArrayLike | Mapping[str, float]

# The search looks at every set of models: a million at this limit.
MOST_MODELS = 20
# Each model gets this much noise of its own, so that a singular covariance needs no special case.
JITTER = 1e-10
# A covariance that was stored in single precision may be indefinite by this much.
_ROUNDING = 1e-6
# A mean is not determined by the draws if the others leave it no more than this share of its
# information: a few units of rounding.
UNIDENTIFIED = 1e-15


@dataclass(frozen=True)
class Ensemble:
    """The models' correlation matrix and costs, the target first. A draw also costs `overhead`."""

    correlation: Array
    costs: Array
    overhead: float = 0.0

    @classmethod
    def of(cls, covariance: Array, costs: Array, overhead: float = 0.0) -> "Ensemble":
        """Standardise a covariance, and add enough to its diagonal to make it positive definite."""
        scale = np.sqrt(covariance.diagonal())
        correlation = covariance / scale / scale[:, None]
        jitter = JITTER + 2 * max(-np.linalg.eigvalsh(correlation)[0], 0)
        return cls(correlation + jitter * np.eye(len(scale)), costs, overhead)

    def membership(self, sets: list[ModelSet]) -> Array:
        """A (sets, models) table of which models each set holds."""
        is_member = np.zeros((len(sets), len(self.costs)), bool)
        for row, models in zip(is_member, sets):
            row[list(models)] = True
        return is_member

    def costs_of(self, sets: list[ModelSet]) -> Array:
        """The cost of one draw of each set."""
        costs: Array = self.membership(sets) @ self.costs + self.overhead
        return costs

    def information(self, sets: list[ModelSet]) -> Array:
        """Each set's inverse correlation matrix, with zeros for the models that it leaves out."""
        is_member = self.membership(sets)
        is_inside = is_member[:, :, None] & is_member[:, None, :]
        padded = np.where(is_inside, self.correlation, np.eye(len(self.costs)))
        roots = np.linalg.inv(np.linalg.cholesky(padded)) * is_inside
        information: Array = roots.mT @ roots
        return information

    def sensitivities(self, multipliers: Array) -> Array:
        """yᵀ·C⁻¹·y over the cost, for every set of models. Bit j of the index is model j."""
        squares, costs, residuals = np.zeros(1), np.full(1, self.overhead), multipliers[None]
        for (pivots, slopes), cost in zip(self._eliminations, self.costs):
            leading, rest = residuals[:, 0], residuals[:, 1:]
            squares = np.concatenate([squares, squares + leading**2 / pivots])
            costs = np.concatenate([costs, costs + cost])
            residuals = np.concatenate([rest, rest - slopes * leading[:, None]])
        costs[0] = np.inf
        sensitivities: Array = squares / costs
        return sensitivities

    @cached_property
    def _eliminations(self) -> list[tuple[Array, Array]]:
        """Cholesky's steps for all sets at once: each model doubles the sets, out and then in."""
        steps, left = [], self.correlation[None]
        for _ in self.costs:
            pivots, rest = left[:, 0, 0], left[:, 1:, 1:]
            slopes = left[:, 1:, 0] / pivots[:, None]
            steps.append((pivots, slopes))
            left = np.concatenate([rest, rest - slopes[:, :, None] * left[:, None, 0, 1:]])
        return steps


def runs_per_model(draws: Mapping[ModelSet, int], models: int) -> Array:
    """How often each of the `models` is run, over all the sets that hold it."""
    runs = np.zeros(models, np.int64)
    for members, count in draws.items():
        runs[list(members)] += count
    return runs


def multipliers_of(information: Array) -> Array:
    """The y with information·y = e₀. Its first entry is the best estimator's variance."""
    # With the target last, it is the one passed over if the draws do not determine its mean.
    backward = information[::-1, ::-1]
    wanted = np.eye(len(information))[-1]
    multipliers = solve_normal(backward, wanted, tolerance=UNIDENTIFIED)[::-1]
    return multipliers if multipliers[0] > 0 else np.full(len(wanted), np.inf)


def require_few_models(count: int) -> None:
    """Refuse more models than the search over their sets can take."""
    if count > MOST_MODELS:
        raise InputError(
            f"{count:,} models are past the limit of {MOST_MODELS}: they form 2^{count} sets to "
            "choose from. Keep the best correlated model at each level of cost; the best "
            "allocation seldom uses more than a few."
        )


def read_costs(costs: Costs, count: int, names: Sequence[str] | None) -> Array:
    """One cost a model. Costs that have names are matched to the models' `names`."""
    by_label = dict(costs.items()) if hasattr(costs, "items") else {}
    by_name = {str(label): cost for label, cost in by_label.items()}
    # A series with numbers for labels has names only if the models have the same numbers.
    is_text = bool(by_label) and all(isinstance(label, str) for label in by_label)
    if isinstance(costs, Mapping) or (names and (is_text or set(by_name) == set(names))):
        if names is None or set(by_name) != set(names):
            raise InputError(
                f"costs names {listing(list(by_name))}, but the models "
                + (f"are {listing(names)}." if names else "have no names. Give a list, in order.")
            )
        costs = [by_name[name] for name in names]
    numbers = np.atleast_1d(positive("costs", _on_host(costs)))
    if len(numbers) != count:
        raise InputError(f"costs has {len(numbers)} entries for {count} models. Give one each.")
    return numbers


def _on_host(given: object) -> object:
    """Numbers, or lists of them, with any tensor among them as a NumPy array."""
    if isinstance(given, list | tuple):
        return [_on_host(entry) for entry in given]
    return to_host(given) if is_foreign(given) else given


def read_budget(budget: float) -> float:
    """The budget as one positive number."""
    if np.ndim(to_host(budget)):
        raise InputError(f"budget is {budget!r}. Give one number.")
    return float(positive("budget", _on_host(budget)))


def read_covariance(covariance: ArrayLike) -> Array:
    """The covariance as a symmetric, positive semi-definite matrix, up to rounding."""
    try:
        matrix = np.array(_on_host(covariance), np.float64, ndmin=2)
    except (TypeError, ValueError) as error:
        raise InputError(f"covariance is not a matrix of numbers: {error}") from error
    if matrix.shape != (len(matrix),) * 2 or not np.isfinite(matrix).all():
        raise InputError(
            f"covariance has shape {matrix.shape} and {(~np.isfinite(matrix)).sum()} entries that "
            "are not finite. Give a square matrix of numbers, with the target model first."
        )
    require_few_models(len(matrix))
    scale = np.sqrt(np.abs(matrix.diagonal()))
    scale[scale == 0] = scale.max() or 1
    correlation = matrix / scale / scale[:, None]
    if np.abs(correlation - correlation.T).max() > _ROUNDING:
        raise InputError("covariance is not symmetric. Give the whole matrix, not one triangle.")
    least = np.linalg.eigvalsh(correlation)[0]
    if least < -_ROUNDING:
        raise InputError(
            f"covariance is not positive semi-definite: as correlations, it has an eigenvalue of "
            f"{least:.2g}. Rounded entries, or entries from different draws, do that. Compute it "
            "from one set of draws, and keep every digit."
        )
    symmetric: Array = matrix / 2 + matrix.T / 2
    return symmetric
