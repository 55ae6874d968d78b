"""Things to estimate in place of the mean. Pass one as `statistic` to any estimator."""

from cvmc.core.statistic import Statistic
from cvmc.statistics.standard_deviation import StandardDeviation

__all__ = ["StandardDeviation", "Statistic"]
