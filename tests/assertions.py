"""Statistical assertions whose tolerances are derived, so that almost any seed passes."""

import numpy as np
from scipy import stats

FALSE_ALARM = 1e-4


def codes(result):
    return {finding.code for finding in result.findings}


def covers(result, truth, level=0.95):
    low, high = result.confidence_interval(level)
    return (low <= truth) & (truth <= high)


def assert_near(result, truth, most_error=None):
    """The truth lies inside the result's own very wide interval, and that error is small.

    An inflated error would cover anything. So it may be at most `most_error`, by default 3% of the
    largest truth, and at most the plain estimate's error with a margin for the noise in both.
    """
    assert np.all(covers(result, truth, 1 - FALSE_ALARM / np.size(result.value))), (result, truth)
    most_error = most_error or 0.03 * (np.max(np.abs(truth)) or 1)
    assert not np.any(result.standard_error > most_error), (result, most_error)
    if most_error < np.inf:
        assert not np.any(result.standard_error > 2 * result.plain.standard_error), result


def assert_rate_at_least(hits, rate):
    """A binomial test that independent `hits` have at least this chance."""
    count, trials = int(np.sum(hits)), np.size(hits)
    assert stats.binom.cdf(count, trials, rate) > FALSE_ALARM, f"{count} of {trials}, for {rate}"


def assert_rate_at_most(hits, rate):
    assert_rate_at_least(~np.asarray(hits, bool), 1 - rate)


def assert_mean(samples, expected):
    """A t-test, for each column, that independent `samples` have this mean."""
    samples = np.asarray(samples, float)
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    limit = stats.t.isf(FALSE_ALARM / 2 / np.size(error), len(samples) - 1)
    offset = np.abs(samples.mean(axis=0) - expected)
    assert np.all(offset <= limit * error), (samples.mean(axis=0), expected, error)
