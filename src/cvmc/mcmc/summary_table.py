"""The table of posterior means and standard deviations."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.findings import Finding
from cvmc.core.result import Estimate
from cvmc.core.tabular import Tabular, strict_json
from cvmc.core.text import as_factor, to_precision

_COLUMNS = ("mean", "sd", "mcse_mean", "mcse_sd", "plain_mcse", "gain")
_MORE_COLUMNS = ("plain_mean", "plain_sd", "plain_mcse_sd", "gain_sd")


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Tabular):
    """Posterior means and standard deviations, with their Monte Carlo errors.

    Each array has one entry for each of `names`. An error that the draws cannot measure is NaN.

    Attributes
    ----------
    names : tuple of str
        ArviZ's labels.
    mean, sd, mcse_mean, mcse_sd : array
        The estimates with controls, and their standard errors.
    plain_mean, plain_sd, plain_mcse, plain_mcse_sd : array
        The same without controls.
    gain, gain_sd : array
        How many times longer the chains would have to be for this accuracy without controls.
    estimate : Estimate
        The means of the quantities that vary and are finite, whose positions in `names` are
        `estimated`. Its `apply` gives functions of them, and its `details` the controls chosen.
    divergences : int or None
        None if the sampler does not record them.
    findings : tuple of Finding
    """

    names: tuple[str, ...]
    mean: Array
    sd: Array
    mcse_mean: Array
    mcse_sd: Array
    gain: Array
    gain_sd: Array
    plain_mean: Array
    plain_sd: Array
    plain_mcse: Array
    plain_mcse_sd: Array
    estimate: Estimate
    estimated: Array
    sampler: str
    chains: int
    divergences: int | None
    findings: tuple[Finding, ...]

    @property
    def n(self) -> int:
        """The draws of all the chains."""
        return self.estimate.n

    def confidence_interval(self, confidence_level: float = 0.95) -> tuple[Array, Array]:
        """Where the exact posterior means lie: (low, high). It is not a credible interval."""
        limits = np.full((2, len(self.names)), np.nan)
        limits[:, self.estimated] = self.estimate.confidence_interval(confidence_level)
        return limits[0], limits[1]

    def to_dict(self, confidence_level: float = 0.95) -> dict[str, Any]:
        """Plain JSON values. The means have the keys that `Estimate.to_dict` gives them."""
        keys = {
            "mean": "value",
            "mcse_mean": "standard_error",
            "gain": "variance_reduction_factor",
            "plain_mean": "plain_value",
            "plain_mcse": "plain_standard_error",
        }
        table = self._columns(confidence_level)
        record = {
            "n": self.n,
            "chains": self.chains,
            "sampler": self.sampler,
            "divergences": self.divergences,
            "method": self.estimate.details.get("method"),
            "confidence_level": confidence_level,
            "estimates": [
                {keys.get(key, key): entry for key, entry in zip(table, row)}
                for row in zip(*table.values())
            ],
            "findings": [asdict(finding) for finding in self.findings],
        }
        return dict(strict_json(record))

    def to_pandas(self, confidence_level: float = 0.95) -> Any:
        """A pandas dataframe indexed by label, as ArviZ's summary is."""
        return super().to_pandas(confidence_level).set_index("name")

    def cells(
        self, confidence_level: float = 0.95, most_rows: int | None = None
    ) -> list[list[str]]:
        """A header, then one row of formatted cells for each quantity."""
        low, high = self.confidence_interval(confidence_level)
        table = [["", *_COLUMNS, f"mean, {100 * confidence_level:g}% interval"]]
        for j, name in enumerate(self.names[:most_rows]):
            errors = self.mcse_mean[j], self.mcse_sd[j], self.plain_mcse[j]
            step = max(errors[0], (high[j] - low[j]) / 8)  # an exact fit has a wider interval
            interval = f"[{to_precision(low[j], step)}, {to_precision(high[j], step)}]"
            table.append(
                [
                    name,
                    to_precision(self.mean[j], step),
                    to_precision(self.sd[j], max(errors[1], 1e-7 * self.sd[j])),
                    *("-" if math.isnan(error) else to_precision(error, error) for error in errors),
                    as_factor(self.gain[j]),
                    "-" if math.isnan(low[j]) else interval,
                ]
            )
        return table

    def notes(self) -> list[str]:
        text = f"{self.chains:,} chain{'s' * (self.chains > 1)} of {self.n // self.chains:,} draws"
        return [f"{text} from {self.sampler}; method: {self.estimate.details.get('method')}."]

    def _columns(self, confidence_level: float) -> Mapping[str, Any]:
        low, high = self.confidence_interval(confidence_level)
        first, more = ({key: getattr(self, key) for key in k} for k in (_COLUMNS, _MORE_COLUMNS))
        return {"name": list(self.names), **first, "low": low, "high": high, **more}
