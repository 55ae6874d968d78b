"""Tables of every kind are read alike, and bad input names its cause."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import cvmc
from tests import problems

ROWS = np.linspace(0, 1, 10)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table, dict])
def test_frames_match_means_and_pilots_by_name(rng, frame):
    f, g, means = problems.softplus(rng, 500)
    expected = cvmc.estimate(f, g, means)
    values, controls = frame({"f": f}), frame({"square": g[:, 1], "z": g[:, 0]})
    named = {"z": cvmc.Mean(0.5, reason="by design"), "square": 2.25}
    result = cvmc.estimate(values, controls, named)
    assert result.names == ("f",)
    assert result.value == pytest.approx([expected.value])
    assert [(c.name, c.reason) for c in result.controls] == [("square", None), ("z", "by design")]
    reordered = frame({"z": g[:, 0], "square": g[:, 1]})
    frozen = cvmc.estimate(values, reordered, named, coefficients=result)
    assert frozen.value == pytest.approx(result.value)
    assert frozen.fitted_on == "from a pilot of 500 rows"
    accumulator = cvmc.Accumulator(named).update(values, controls).update(values, reordered)
    assert accumulator.estimate().value == pytest.approx(result.value)


@pytest.mark.parametrize("series", [list, pd.Series, pl.Series, pa.array, np.int8, np.bool_])
def test_vectors_of_any_type_give_floats(series):
    result = cvmc.estimate(series([0, 1, 1, 0, 1, 1]))
    assert isinstance(result.value, float)
    assert result.value == pytest.approx(2 / 3)


def test_labels_of_any_type_group_alike(rng):
    y, u, _ = problems.uniform_square(rng, 300)
    labels = rng.integers(20, size=300)
    errors = [
        cvmc.estimate(y, u, 0.5, groups=groups).standard_error
        for groups in (labels, labels / 4, labels.astype(str), pd.Categorical(labels))
    ]
    assert errors == pytest.approx([errors[0]] * 4)


@pytest.mark.parametrize("n", [10, 400_000])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_number_that_is_not_finite_is_named(rng, n, bad):
    controls = pd.DataFrame({"a": rng.random(n), "b": rng.random(n)})
    controls.loc[n - 3, "b"] = bad
    with pytest.raises(cvmc.InputError, match=f"'b' is .* at row {n - 3}"):
        cvmc.estimate(rng.random(n), controls, 0.5)
    accumulator = cvmc.Accumulator(0.5).update(rng.random(5), controls[:5])
    with pytest.raises(cvmc.InputError, match=f"'b' is .* at row {n + 2}"):
        accumulator.update(rng.random(n), controls)
    assert accumulator.n == 5


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        (([],), {}, "empty"),
        (([1.0],), {}, "one row"),
        ((np.zeros((3, 3, 3)),), {}, "shape"),
        (([[1, 2], [3]],), {}, "rectangular"),
        ((ROWS + 1j,), {}, "complex"),
        ((np.ma.masked_greater(ROWS, 0.95),), {}, "missing at row 9"),
        ((pl.Series("a", [1, None, 3]),), {}, "'a' is NaN or missing at row 1"),
        ((pd.DataFrame({"a": [1, "x", 3]}),), {}, "'a' holds 'x' .* row 1"),
        ((ROWS, ROWS[:9], 0.5), {}, "10 rows, but controls has 9"),
        ((ROWS, np.array([ROWS, ROWS]), 0.5), {}, "Transpose"),
        ((ROWS, ROWS), {}, "means is missing"),
        ((ROWS, None, 0.5), {}, "without controls"),
        ((ROWS, ROWS, [0.5, 1]), {}, "2 entries for 1"),
        ((ROWS, ROWS, np.nan), {}, "finite"),
        ((ROWS, {"a": ROWS}, {"b": 0.5}), {}, "no entry for the control 'a'"),
        ((ROWS, ROWS, cvmc.Mean(0.5, standard_error=-1)), {}, "negative"),
        ((pd.Series(ROWS), pd.Series(ROWS)[::-1], 0.5), {}, "different order"),
        ((ROWS,), {"weights": -ROWS}, "negative .* row 1"),
        ((ROWS,), {"weights": 0 * ROWS}, "any weight"),
        ((ROWS,), {"groups": np.zeros(10)}, "two independent"),
        ((ROWS,), {"groups": [None, *range(9)]}, "no label at row 0"),
        ((ROWS,), {"fit": "lasso"}, "Choose from"),
        ((ROWS, ROWS, 0.5), {"fit": "ols", "coefficients": 1}, "one or the other"),
        ((ROWS, np.eye(10), 0.1), {"fit": "ols"}, "two more rows"),
        ((ROWS, np.broadcast_to(0.0, (10, 100_000)), 0), {}, "100,000 controls"),
    ],
)
def test_bad_input_names_its_cause(arguments, options, cause):
    with pytest.raises(cvmc.InputError, match=cause):
        cvmc.estimate(*arguments, **options)


def test_accumulators_that_differ_do_not_merge():
    first = cvmc.Accumulator(0.5).update(ROWS, ROWS)
    with pytest.raises(cvmc.InputError, match="differ in 'means'"):
        first + cvmc.Accumulator(0.6).update(ROWS, ROWS)
    with pytest.raises(cvmc.InputError, match="weights"):
        first.update(ROWS, ROWS, weights=ROWS)


def test_means_may_be_any_ordered_iterable(rng):
    f, g, means = problems.softplus(rng, 500)
    for given in (dict(zip("ab", means)).values(), iter(means)):
        assert cvmc.estimate(f, g, given).value == cvmc.estimate(f, g, means).value
    with pytest.raises(cvmc.InputError, match="no order"):
        cvmc.estimate(f, g, set(means))
    with pytest.raises(cvmc.InputError, match="without controls"):
        cvmc.estimate(f, means=np.array(means))


@pytest.mark.parametrize(
    "groups", [pd.Series([[1]] * 10), [[1, 2]] + [[1]] * 9, np.ma.masked_equal(np.arange(10), 3)]
)
def test_groups_that_are_not_labels_are_refused(groups):
    with pytest.raises(cvmc.InputError, match="groups"):
        cvmc.estimate(ROWS, groups=groups)
