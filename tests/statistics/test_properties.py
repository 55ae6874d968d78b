"""What every statistic must satisfy, however its rows arrive."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cvmc
from cvmc.core import accumulator
from cvmc.statistics import Quantile, Regression, Shortfall, StandardDeviation

STATISTICS = [
    Quantile([0.1, 0.95]),
    Shortfall(0.95),
    Shortfall([0.05, 0.2], lower=True),
    StandardDeviation(),
    Regression("x"),
    Regression("x", "binomial"),
]
N = 3000


@pytest.fixture(params=STATISTICS, ids=repr)
def statistic(request):
    return request.param


@pytest.fixture
def table(rng):
    """Values that suit every statistic, and controls of mean zero."""
    x, e = rng.standard_normal((2, N))
    return {"y": 1 / (1 + np.exp(-x - e / 2)), "x": x}, np.c_[x, e, np.cos(x) - np.exp(-0.5), x * e]


def numbers(result):
    return np.vstack([result.value, result.standard_error, *result.confidence_interval()])


def assert_same(result, other, share=1e-6):
    """They agree to this share of a standard error."""
    assert result.names == other.names
    assert_allclose((numbers(result) - numbers(other)) / other.standard_error, 0, atol=share)


def part(table, rows):
    return {name: column[rows] for name, column in table[0].items()}, table[1][rows]


@pytest.mark.parametrize(("shift", "scale"), [(1e6, 1), (0, 1e-100), (0, 1e100)])
def test_errors_follow_the_units(statistic, table, shift, scale):
    values, controls = table
    moved = values | {"x": shift + scale * values["x"]}
    result, other = (cvmc.estimate(v, controls, 0, statistic=statistic) for v in (values, moved))
    is_slope = isinstance(statistic, Regression)
    factor, offset = 1 / scale if is_slope else scale, shift * hasattr(statistic, "q")
    last = result.names[-1]
    restored = (numbers(other[last]) - np.array([[offset], [0], [offset], [offset]])) / factor
    assert_allclose(restored, numbers(result[last]), atol=0.01 * result[last].standard_error)


def test_the_order_and_repeats_of_controls_do_not_matter(statistic, table):
    values, controls = table
    result, other = (
        cvmc.estimate(values, c, 0, statistic=statistic, fit="ols")
        for c in (controls, np.c_[controls[:, ::-1], controls.sum(axis=1)])
    )
    assert_allclose(other.value, result.value, atol=1e-6 * result.standard_error.min())


def test_plain_is_the_estimate_without_controls(statistic, table):
    result = cvmc.estimate(*table, 0, statistic=statistic)
    assert_same(result.plain, cvmc.estimate(table[0], statistic=statistic))


def test_whole_weights_are_repeated_rows(statistic, table, rng):
    counts = rng.integers(0, 4, N)
    rows = np.repeat(np.arange(N), counts)
    weighted = cvmc.estimate(table[0], weights=counts, statistic=statistic)
    repeated = cvmc.estimate(part(table, rows)[0], weights=np.ones(len(rows)), statistic=statistic)
    assert_allclose(weighted.value, repeated.value, rtol=1e-8)


def test_copies_within_a_group_add_nothing(statistic, table):
    rows = np.repeat(np.arange(N), 9)
    copied = cvmc.estimate(part(table, rows)[0], groups=rows, statistic=statistic)
    alone = cvmc.estimate(table[0], statistic=statistic, row_order="arbitrary")
    ratio = copied.standard_error / alone.standard_error
    assert_allclose(np.log(ratio), 0, atol=np.log(3) / 2)  # nearer to 1 than to 1/√9


def test_chunks_and_workers_agree_with_one_call(statistic, table):
    first = cvmc.Accumulator(0, statistic=statistic)
    for start in range(0, 2400, 60):
        first = pickle.loads(pickle.dumps(first.update(*part(table, slice(start, start + 60)))))
    total = first + first.emptied().update(*part(table, slice(2400, None)))
    whole = cvmc.estimate(*table, 0, statistic=statistic)
    assert total.n == N
    # Other knots move a quantile by a part of its error.
    assert_allclose((total.estimate().value - whole.value) / whole.standard_error, 0, atol=1)


def test_rows_that_are_still_held_give_what_one_call_does(statistic, table):
    total = cvmc.Accumulator(0, statistic=statistic)
    for row in range(0, 600, 3):
        total.update(*part(table, slice(row, row + 3)))
    if statistic.anchor_draws > 600:
        whole = cvmc.estimate(*part(table, slice(600)), 0, statistic=statistic)
        assert_same(total.estimate(), whole)
    assert total.estimate().n == 600


def test_pieces_give_what_one_table_of_columns_does(statistic, table, rng, monkeypatch):
    options = {"statistic": statistic, "weights": rng.random(N)}
    whole = cvmc.estimate(*table, 0, **options)
    monkeypatch.setattr(accumulator, "_PIECE_SIZE", 9000)
    assert_same(cvmc.estimate(*table, 0, **options), whole, 1e-4)


def test_an_entry_keeps_its_numbers_when_picked_or_pickled(statistic, table):
    result = cvmc.estimate(*table, 0, statistic=statistic)
    picked = pickle.loads(pickle.dumps(result))[result.names[-1]]
    assert_allclose(numbers(picked)[:, 0], numbers(result)[:, -1])
    assert_allclose(result.covariance.diagonal(), result.standard_error**2)


def test_a_missing_value_is_refused_with_its_row(statistic, table):
    total = cvmc.Accumulator(0, statistic=statistic).update(*part(table, slice(500)))
    table[0]["y"][507] = np.nan
    with pytest.raises(cvmc.InputError, match="row 507"):
        cvmc.estimate(*table, 0, statistic=statistic)
    with pytest.raises(cvmc.InputError, match="row 507"):
        total.update(*part(table, slice(500, 600)))
    assert total.n == 500


def test_a_pilot_is_refused_with_the_remedy(statistic, table):
    pilot = cvmc.estimate(*table, 0, statistic=statistic)
    with pytest.raises(cvmc.InputError, match="fit='unbiased'"):
        cvmc.estimate(*table, 0, statistic=statistic, coefficients=pilot)
