"""The public Stein columns, against closed forms and their mean of zero."""

import numpy as np
import pytest

import cvmc
from cvmc.controls import stein, stein_polynomials
from tests.assertions import assert_mean, assert_near


def test_two_fields_give_the_softplus_controls(rng):
    z = rng.normal(0.5, 1.5, 5000)
    columns = stein(np.c_[np.ones_like(z), z - 0.5], [0, 1], -(z - 0.5) / 2.25)
    np.testing.assert_allclose(-2.25 * columns, np.c_[z - 0.5, (z - 0.5) ** 2 - 2.25], atol=1e-12)
    assert_near(cvmc.estimate(np.logaddexp(0, z), columns, 0), 1.197046487946)


def test_a_field_sums_over_coordinates_and_keeps_the_chains(rng):
    x = rng.normal(size=(2, 30, 3))
    expected = 3 - (x * x).sum(axis=-1)
    np.testing.assert_allclose(stein(x, 3, -x), expected)
    both = stein(np.stack([x, 2 * x], axis=-2), [3, 6], -x)
    np.testing.assert_allclose(both, expected[..., None] * [1, 2])
    np.testing.assert_allclose(stein([1, 0, 0], 0, -x), -x[..., 0])


def test_polynomial_columns_are_the_operator_on_each_monomial(rng):
    (a, b), (s, t) = x, scores = rng.normal(size=(2, 2, 50))
    expected = [
        *(s, t),
        *(2 + 2 * a * s, b * s + a * t, 2 + 2 * b * t),
        *(6 * a + 3 * a * a * s, 2 * b + 2 * a * b * s + a * a * t),
        *(2 * a + b * b * s + 2 * a * b * t, 6 * b + 3 * b * b * t),
    ]
    columns = stein_polynomials(x.T + 7, scores.T, support="real", order=3, centre=7)
    np.testing.assert_allclose(columns.T, expected, atol=1e-10)
    second = stein_polynomials(x.T, scores.T, support="real", coordinates=[1])
    np.testing.assert_allclose(second.T, [t, 2 + 2 * b * t])


def test_columns_have_mean_zero_where_the_density_does_not_vanish_at_its_bounds(rng):
    n = 50_000
    x = np.c_[rng.random(n), -np.abs(rng.normal(size=n)), rng.normal(size=n)]
    support = ([0, None, None], [1, 0, None])
    assert_mean(stein_polynomials(x, x * [0, -1, -1], support=support, order=3), 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: stein(np.sin, 0, x), "function"),
        (lambda x: stein(x[:, :2], 0, x), "shape"),
        (lambda x: stein(x, np.ones(7), x), "shape"),
        (lambda x: stein(x, 0, x * np.nan), "scores"),
        (lambda x: stein_polynomials(x, x, support="real", order=0), "order"),
        (lambda x: stein_polynomials(x, x, support="real", centre=[1, 2]), "centre"),
        (lambda x: stein_polynomials(x, x, support="real", coordinates=[3]), "coordinates"),
        (lambda x: stein_polynomials(x, x, support=(0, 1)), "outside its support"),
        (lambda x: stein_polynomials(*[np.tile(x, 30)] * 2, support="real", order=6), "limit"),
    ],
)
def test_bad_input_names_its_cause(call, message, rng):
    with pytest.raises(cvmc.InputError, match=message):
        call(rng.normal(size=(100, 3)))
