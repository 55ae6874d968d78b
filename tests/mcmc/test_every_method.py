"""Properties that all the methods share."""

import json

import numpy as np
import pytest

from benchmarks.studies.densities import half_normal, log_gamma, metropolis
from cvmc import mcmc
from tests.assertions import assert_near, assert_rate_at_least, codes, covers

METHODS = [
    "auto",
    mcmc.Polynomial(3),
    mcmc.Polynomial(2, fit="long-run"),
    mcmc.Polynomial(2, fit="ridge"),
    mcmc.Polynomial(2, fit="unbiased"),
    mcmc.ControlFunctional(polynomial_order=2),
    mcmc.ControlFunctional("rq", stein_order=2, polynomial_order=2, rank=40),
]
DENSITY = log_gamma(2)
pytestmark = pytest.mark.parametrize("method", METHODS, ids=repr)


def run(method, values, draws, scores, support="real", **options):
    return mcmc.estimate(values, draws, scores, support=support, method=method, **options)


def assert_same(result, values, errors):
    """Equal but for rounding, which an ill-conditioned fit may raise to a share of the error."""
    np.testing.assert_array_less(np.abs(result.value - values), errors / 10)
    np.testing.assert_allclose(result.standard_error, errors, rtol=0.1)


def test_quadratics_are_exact_under_a_normal(method, rng):
    x = rng.normal(size=(300, 2))
    result = run(method, 3 + x[:, 0] * x[:, 1] + x[:, 0] ** 2, x, -x)
    assert result.value == pytest.approx(4, abs=1e-6)


def test_declared_bounds_give_the_right_mean(method, rng):
    density = half_normal(2)
    x = density.sample(rng, 500)
    result = run(method, x, x, -x, density.support)
    assert_near(result, density.mean)
    assert np.all(result.standard_error < result.plain.standard_error)


def test_weights_move_the_estimate_to_their_target(method, rng):
    x = rng.normal(0.5, 1.5, 500)
    weights = np.exp(((x - 0.5) / 1.5) ** 2 / 2 - x * x / 2)
    assert_near(run(method, np.cos(x), x, -x, weights=weights), np.exp(-0.5))


def test_units_and_offsets_change_nothing(method, rng):
    x = DENSITY.sample(rng, 300)
    # Which fields are gradients depends on the coordinates' relative units.
    units = np.array([1e-6, 1e5]) if method == "auto" else 1e-6
    values, scores = np.abs(x), DENSITY.score(x)
    result = run(method, values, x, scores)
    moved = run(method, 1e9 * (values + 1e3), (x + 1e4) * units, scores / units)
    assert_same(moved, 1e9 * (result.value + 1e3), 1e9 * result.standard_error)


def test_chains_are_their_rows_end_to_end(method, rng):
    x = DENSITY.sample(rng, 300)
    tables = np.abs(x), x, DENSITY.score(x)
    result = run(method, *tables)
    chained = run(method, *(table.reshape(3, 100, 2) for table in tables))
    assert_same(chained, result.value, result.standard_error)


def test_constant_and_repeated_columns_are_set_aside(method, rng):
    x = DENSITY.sample(rng, 300)
    scores, ones = DENSITY.score(x), np.ones(300)
    alone = run(method, np.abs(x[:, 0]), x, scores)
    values = {"size": np.abs(x[:, 0]), "one": ones}
    result = run(method, values, np.c_[x, x[:, 0], ones], np.c_[scores, scores[:, 0], 0 * ones])
    assert result.value == pytest.approx([alone.value, 1], abs=alone.standard_error / 10)
    assert np.isnan(result.standard_error[1])
    assert {"idle-coordinate", "constant-values"} <= codes(result)
    json.dumps(result.to_dict(), allow_nan=False)


def test_intervals_cover_on_random_walks(method, rng):
    paths = metropolis(DENSITY, rng, 160, 250).reshape(40, 4, 250, 2)
    hits = [covers(run(method, x[..., 0], x, DENSITY.score(x)), DENSITY.mean[0]) for x in paths]
    assert_rate_at_least(hits, 0.92)
