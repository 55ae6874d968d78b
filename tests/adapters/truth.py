"""Exact means and standard deviations of the models that every sampler is given."""

from pathlib import Path

import numpy as np
from scipy import stats

from tests.assertions import FALSE_ALARM

DATA = Path(__file__).parent / "data"
SCHOOLS = Path(__file__).parents[2] / "examples" / "cmdstan"

# p ~ Dirichlet(2, 3, 5); s ~ Gamma(3, rate 2); u ~ Uniform(0, s), whose bound moves with s.
SHARES = {f"p[{j}]": (a / 10, (a * (10 - a) / 1100) ** 0.5) for j, a in enumerate((2, 3, 5))}
SCALE = {"s": (1.5, 0.75**0.5)}
NESTED = {**SHARES, **SCALE, "u": (0.75, 0.4375**0.5)}
# k ~ Bernoulli(0.3); x ~ Normal(k, 1).
MIXTURE = {"k": (0.3, 0.21**0.5), "x": (0.3, 1.1)}


def assert_moments(table, truth, least_gain=None):
    """Each true mean and sd is within the table's own very wide interval."""
    rows = [table.names.index(name) for name in truth]
    means, sds = np.array(list(truth.values())).T
    alarm = FALSE_ALARM / len(rows)
    low, high = table.confidence_interval(1 - alarm)
    assert np.all((low[rows] <= means) & (means <= high[rows])), table
    # A squared deviation is skewed, and its error may rest on as few as four degrees of freedom.
    limit = stats.t.isf(alarm / 2, 4) * table.mcse_sd[rows]
    assert np.all(np.abs(table.sd[rows] - sds) <= limit), table
    if least_gain is not None:
        assert np.all(table.gain[rows] > least_gain), table


def assert_same_table(one, other, names=None):
    """Equal up to rounding, which a choice among controls can turn into a share of the error."""
    names = names or one.names
    assert set(names) <= set(other.names)
    left, right = ([table.names.index(name) for name in names] for table in (one, other))
    assert np.all(np.abs(one.mean[left] - other.mean[right]) <= one.mcse_mean[left])
    assert np.all(np.abs(one.sd[left] - other.sd[right]) <= one.mcse_sd[left])
