"""The one result type."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any

import numpy as np

from cvmc.core.arrays import TINY, Array, diagonal
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding
from cvmc.core.gains import gains_of
from cvmc.core.inputs.options import require_confidence_level
from cvmc.core.records import Control, RowTable, Spread
from cvmc.core.tabular import Tabular
from cvmc.core.text import describe_run, estimate_cells
from cvmc.core.transform import jacobian, vector_function
from cvmc.core.uncertainty import Uncertainty


@dataclass(frozen=True, eq=False, repr=False)
class Estimate(Tabular):
    """One or more expectations, with their error and a record of how they were estimated.

    Numbers are floats when the values were one vector, and otherwise arrays with one entry for
    each of `names`.

    Attributes
    ----------
    value, standard_error : float or array
        The standard error is NaN when the rows cannot measure it.
    plain : Estimate
        The same expectations without controls.
    variance_reduction_factor : float or array
        How many plain draws each draw is worth.
    r_squared : float or array
        The share of the values' variance that the adjustment removed on these rows.
    coefficients : array
        Of shape (controls,) or (controls, targets).
    controls : sequence of Control
        Each control's name, declared mean, reason and check.
    fit, fitted_on : str
        How the coefficients were chosen, and from which rows.
    n, n_groups : int
        The rows, and the independent groups among them (None without groups).
    findings : tuple of Finding
    converged : bool or None
        Whether a run met its tolerance; None if it had none.
    details : mapping
        Facts of the run that apply to it, such as its seed, time and pilot draws.
    """

    values: Array
    uncertainty: Uncertainty
    names: tuple[str, ...]
    n: int
    _: KW_ONLY
    is_scalar: bool = False
    n_groups: int | None = None
    unadjusted: "Estimate | None" = None
    gains: Array | None = None
    explained: Array | None = None
    controls: Sequence[Control] = ()
    coefficient_matrix: Array = field(default_factory=lambda: np.empty((0, 0)))
    fit: str = "none"
    fitted_on: str = ""
    findings: tuple[Finding, ...] = ()
    converged: bool | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    spread: Spread | None = None
    mean_noise: Array | None = None
    sample: RowTable | None = None
    trace: RowTable | None = None

    @property
    def value(self) -> Any:
        return self._shaped(self.values)

    @property
    def standard_error(self) -> Any:
        return self._shaped(self.uncertainty.standard_error)

    @property
    def degrees_of_freedom(self) -> Any:
        return self._shaped(self.uncertainty.degrees_of_freedom)

    @property
    def covariance(self) -> Array:
        """The (targets, targets) covariance of the estimates."""
        return self.uncertainty.covariance()

    @property
    def plain(self) -> "Estimate":
        return self if self.unadjusted is None else self.unadjusted

    @property
    def coefficients(self) -> Array:
        matrix = self.coefficient_matrix.reshape(len(self.coefficient_matrix), len(self.names))
        return (matrix[:, 0] if self.is_scalar else matrix).copy()

    @property
    def variance_reduction_factor(self) -> Any:
        return self._shaped(self._gains())

    @property
    def r_squared(self) -> Any:
        with np.errstate(divide="ignore"):
            return self._shaped(1 - 1 / self._gains() if self.explained is None else self.explained)

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[Any, Any]:
        """The interval (low, high). It is longer on the side that the errors are skewed towards."""
        low, high = self._limits(confidence_level)
        return self._shaped(low), self._shaped(high)

    def draws_needed(
        self,
        atol: float | None = None,
        *,
        rtol: float | None = None,
        confidence_level: float = 0.95,
    ) -> Any:
        """About how many rows in all bring the half-width under ``max(atol, rtol·|value|)``.

        The answer is infinite where no number of rows would do, because the error is withheld or
        the noise of an estimated mean exceeds the tolerance.
        """
        from scipy.special import stdtrit

        require_confidence_level(confidence_level)
        tolerance = tolerance_for(self.values, atol, rtol)
        error, noise = self.uncertainty.standard_error, self.mean_noise
        noise = np.zeros(len(error)) if noise is None else noise
        with np.errstate(all="ignore"):
            if self.spread is None:
                own = error * np.sqrt(np.maximum(1 - (noise / np.maximum(error, TINY)) ** 2, 0))
            else:
                own = np.sqrt(np.maximum(diagonal(self.spread.adjusted), 0)) * self.spread.unit
            # A long run has about 48 blocks, whatever this one has.
            allowed = tolerance / stdtrit(47, 0.5 + confidence_level / 2)
            growth = (own / allowed) ** 2 / np.maximum(1 - (noise / allowed) ** 2, 0)
            unseen = self.uncertainty.unseen * -math.log1p(-confidence_level) / tolerance
            rows = np.ceil(self.n * np.maximum(growth, unseen))
        rows = np.where(np.isnan(rows + error), np.inf, np.maximum(rows, 2))
        if not (rows < 2.0**62).all():
            return self._shaped(rows)
        return int(rows[0]) if self.is_scalar else rows.astype(np.int64)

    def apply(
        self, function: Callable[[Any], Any], *, names: str | Sequence[str] | None = None
    ) -> "Estimate":
        """Estimate a smooth function of the expectations, with its own interval.

        Parameters
        ----------
        function : callable
            Takes `value` (an array of the targets, or one number), and returns a number or a
            vector.
        names : str or sequence of str, optional
            What to call the results.

        Examples
        --------
        >>> import cvmc
        >>> u = np.random.default_rng(1).random(10_000)
        >>> moments = cvmc.estimate(np.c_[u**2, u**4], u, 0.5)
        >>> sd = moments.apply(lambda m: np.sqrt(m[1] - m[0] ** 2))
        >>> low, high = sd.confidence_interval()
        >>> low < (4 / 45) ** 0.5 < high
        True
        """
        mapped, is_scalar = vector_function(function, self.values, self.is_scalar)
        values = mapped(self.values)
        if not np.isfinite(values).all():
            raise InputError(
                f"The function gives {values} at the estimates {self.values}. It must be finite "
                "and smooth there."
            )
        if names is None:
            names = ["result"] if is_scalar else [f"result[{j}]" for j in range(len(values))]
        labels = (names,) if isinstance(names, str) else tuple(map(str, names))
        if len(labels) != len(values):
            raise InputError(f"names has {len(labels)} entries for {len(values)} results.")
        return replace(self._mapped(mapped, labels, is_scalar), findings=self.findings)

    def to_dict(self, confidence_level: float = 0.95) -> dict[str, Any]:
        """Everything as plain JSON values, with None for numbers that are not finite."""
        table = self._columns(confidence_level)
        matrix = self.coefficient_matrix
        controls = [
            {**asdict(control), "coefficients": matrix[j] if len(matrix) else None}
            for j, control in enumerate(self.controls)
        ]
        record = {
            "n": self.n,
            "n_groups": self.n_groups,
            "confidence_level": confidence_level,
            "estimates": [dict(zip(table, row)) for row in zip(*table.values())],
            "fit": self.fit,
            "fitted_on": self.fitted_on,
            "controls": controls,
            "converged": self.converged,
            "details": self.details,
            "findings": [asdict(finding) for finding in self.findings],
        }
        return dict(strict_json(record))

    def cells(
        self, confidence_level: float = 0.95, most_rows: int | None = None
    ) -> list[list[str]]:
        return estimate_cells(self, confidence_level, most_rows)

    def notes(self) -> list[str]:
        return [describe_run(self)]

    def _shaped(self, numbers: Array) -> Any:
        return float(numbers[0]) if self.is_scalar else numbers.copy()

    def _limits(self, confidence_level: float) -> tuple[Array, Array]:
        require_confidence_level(confidence_level)
        below, above = self.uncertainty.margins(confidence_level)
        return self.values - below, self.values + above

    def _gains(self) -> Array:
        if self.gains is not None:
            return self.gains
        if self.unadjusted is None:
            return np.ones(len(self.values))
        spread = self.spread if self.mean_noise is None else None
        return gains_of(spread, self.uncertainty, self.unadjusted.uncertainty, None)

    def _columns(self, confidence_level: float) -> dict[str, Any]:
        low, high = self._limits(confidence_level)
        return {
            "name": list(self.names),
            "value": self.values,
            "standard_error": self.uncertainty.standard_error,
            "low": low,
            "high": high,
            "variance_reduction_factor": self._gains(),
            "r_squared": np.atleast_1d(self.r_squared),
            "degrees_of_freedom": self.uncertainty.degrees_of_freedom,
            "plain_value": self.plain.values,
            "plain_standard_error": self.plain.uncertainty.standard_error,
        }

    def _mapped(
        self, function: Callable[[Array], Array], names: tuple[str, ...], is_scalar: bool
    ) -> "Estimate":
        slopes = jacobian(function, self.values, self.uncertainty.standard_error)
        uncertainty = self.uncertainty.through(function, self.values, slopes)
        noise = None
        if self.mean_noise is not None and uncertainty.factor is not None:
            noise = np.minimum(
                self.mean_noise @ np.abs(slopes), np.hypot.reduce(uncertainty.factor)
            )
        plain = self.unadjusted
        return Estimate(
            function(self.values),
            uncertainty,
            names,
            self.n,
            is_scalar=is_scalar,
            n_groups=self.n_groups,
            unadjusted=None if plain is None else plain._mapped(function, names, is_scalar),
            controls=self.controls,
            coefficient_matrix=self.coefficient_matrix.reshape(-1, len(slopes)) @ slopes,
            fit=self.fit,
            fitted_on=self.fitted_on,
            details=self.details,
            spread=None if self.spread is None else self.spread.through(slopes),
            mean_noise=noise,
        )


def tolerance_for(values: Array, atol: float | None, rtol: float | None) -> Array:
    """The half-width that each value may have: the larger of `atol` and ``rtol·|value|``."""
    if atol is None and rtol is None:
        raise InputError("Give a tolerance: atol, rtol or both.")
    for name, given in (("atol", atol), ("rtol", rtol)):
        if given is None:
            continue
        numbers = np.asarray(given)
        if numbers.dtype.kind not in "fiu" or not np.all(numbers > 0):
            raise InputError(f"{name} is {given!r}. Give a positive number.")
        if numbers.shape not in ((), (1,), values.shape):
            raise InputError(f"{name} has shape {numbers.shape}. Give one number, or one a target.")
    relative = np.abs(values) * (0.0 if rtol is None else rtol)
    tolerance: Array = np.maximum(0.0 if atol is None else atol, relative)
    return tolerance


def strict_json(item: Any) -> Any:
    """Nested containers and NumPy values as JSON's own types, with None for NaN and infinity."""
    if isinstance(item, np.ndarray | np.generic):
        item = item.tolist()
    if isinstance(item, Mapping):
        return {str(key): strict_json(entry) for key, entry in item.items()}
    if isinstance(item, list | tuple):
        return [strict_json(entry) for entry in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
