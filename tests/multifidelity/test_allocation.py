import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

import cvmc
from cvmc.multifidelity import allocate

ENSEMBLES = json.loads((Path(__file__).parent / "ensembles.json").read_text())
METHODS = ("blue", "mlmc", "mfmc")


def random_ensemble(seed, models):
    rng = np.random.default_rng(seed)
    steps = rng.normal(size=(models, models + 2)) * 10 ** rng.uniform(-2, 0, (models, 1))
    loadings = rng.normal(size=models + 2) + steps.cumsum(axis=0)
    loadings *= rng.choice([-1, 1], (models, 1), p=[0.2, 0.8])
    return loadings @ loadings.T, np.r_[1, 10 ** -np.sort(rng.uniform(0, 4, models - 1))]


def assert_valid(plan, covariance):
    """Whole draws within the budget, no bias, and the variance that the coefficients imply."""
    covariance = np.asarray(covariance, float)
    totals, variance = np.zeros(len(covariance)), 0.0
    for models, draws in plan.model_sets.items():
        assert isinstance(draws, int)
        assert draws > 0
        row = plan.coefficients[models]
        totals[list(models)] += row
        variance += row @ covariance[np.ix_(models, models)] @ row / draws
    scale = np.sqrt(covariance.diagonal() / covariance[0, 0])
    np.testing.assert_allclose(totals * scale, np.eye(len(totals))[0], atol=1e-8)
    assert plan.variance == pytest.approx(variance, rel=1e-6, abs=1e-14 * covariance[0, 0])
    assert plan.cost <= plan.budget
    assert plan.draws[0] >= 5


@pytest.mark.parametrize("name", ENSEMBLES)
def test_within_one_percent_of_the_reference_optimum(name):
    case = ENSEMBLES[name]
    plan = allocate(case["covariance"], case["costs"], case["budget"])
    assert_valid(plan, case["covariance"])
    assert 0.9999 < plan.variance / case["variance"]["blue_lower_bound"] < 1.01
    assert plan.plain_variance == pytest.approx(case["variance"]["plain"])


@pytest.mark.parametrize("name", ENSEMBLES)
@pytest.mark.parametrize("method", ["mlmc", "mfmc"])
def test_classical_methods_agree_with_mxmcpy(name, method):
    case = ENSEMBLES[name]
    plan = allocate(case["covariance"], case["costs"], case["budget"], method=method)
    assert_valid(plan, case["covariance"])
    # MXMCPy rounds every count down, and so leaves a little of the budget.
    assert plan.variance == pytest.approx(case["variance"][method], rel=0.03)


@pytest.mark.parametrize("models", [3, 4, 7])
def test_the_dual_problem_bounds_the_variance_closely(models, rng):
    """Any y gives a lower bound: y₀² / (budget · the largest yᵀC⁻¹y / cost over sets)."""
    covariance, costs = random_ensemble(rng, models)
    sets = [list(s) for size in range(models) for s in combinations(range(models), size + 1)]
    inverses = [np.linalg.inv(covariance[np.ix_(s, s)]) / costs[s].sum() for s in sets]
    plan = allocate(covariance, costs, 1e6)
    information = np.zeros((models, models))
    for members, draws in plan.model_sets.items():
        inside = np.ix_(members, members)
        information[inside] += draws * np.linalg.inv(covariance[inside])
    start = np.linalg.pinv(information)[0]

    def merits(y):
        return np.array([y[s] @ inverse @ y[s] for s, inverse in zip(sets, inverses)])

    start /= merits(start).max() ** 0.5
    limits = {"type": "ineq", "fun": lambda y: 1 - merits(y)}
    y = optimize.minimize(lambda y: -y[0] / start[0], start, constraints=limits, tol=1e-12).x
    bound = max(x[0] ** 2 / merits(x).max() for x in (y, start)) / 1e6
    assert bound * (1 - 1e-6) <= plan.variance <= 1.01 * bound


@given(st.integers(0, 10**6), st.integers(1, 8), st.floats(5, 1e6))
def test_every_plan_is_valid_and_blue_is_best(seed, models, budget):
    covariance, costs = random_ensemble(seed, models)
    plans = [allocate(covariance, costs, budget, method=method) for method in METHODS]
    for plan in plans:
        assert_valid(plan, covariance)
    # A whole draw of the target is a large part of a small budget.
    rounding = 1.01 + 2 / budget
    assert plans[0].variance <= rounding * min(plan.variance for plan in plans)
    assert plans[0].variance <= covariance[0, 0] / int(budget) * (1 + 1e-9)


def test_units_and_order_of_the_cheaper_models_change_nothing(rng):
    covariance, costs = random_ensemble(rng, 5)
    order, scale = [0, 3, 1, 4, 2], np.array([1e-40, 1e60, -1, 1e-70, 7])
    changed = (covariance * scale * scale[:, None])[np.ix_(order, order)]
    plan = allocate(changed, 1e-9 * costs[order], 1e-9 * 1e4)
    assert plan.variance / 1e-80 == pytest.approx(allocate(covariance, costs, 1e4).variance, 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_useless_models_are_left_out(method):
    covariance = np.diag([1.0, 1, 1, 0, 1])
    covariance[0, 1] = covariance[1, 0] = covariance[0, 4] = covariance[4, 0] = 0.99
    covariance[1, 4] = covariance[4, 1] = 0.98
    plan = allocate(covariance, [1, 0.01, 0.001, 0.001, 2], 100, method=method)
    assert_valid(plan, covariance)
    assert list(plan.draws > 0) == [True, True, False, False, False]


def test_a_singular_covariance_gets_the_right_answer():
    """A cheap copy of the target takes all but the target's few draws."""
    plan = allocate(np.ones((3, 3)), [1, 0.1, 0.01], 100)
    assert_valid(plan, np.ones((3, 3)))
    assert plan.variance == pytest.approx(0.01 / 95, rel=1e-3)


def test_twelve_models(rng):
    covariance, costs = random_ensemble(rng, 12)
    plan = allocate(covariance, costs, 1e4)
    assert_valid(plan, covariance)
    assert plan.variance <= 1.001 * allocate(covariance[:6, :6], costs[:6], 1e4).variance


def test_conversions():
    plan = allocate([[1, 0.99], [0.99, 1]], [1, 0.01], 100)
    record = json.loads(json.dumps(plan.to_dict(), allow_nan=False))
    assert sum(entry["cost"] for entry in record["model_sets"]) == pytest.approx(plan.cost)
    assert list(plan.to_pandas()["draws"]) == list(plan.to_polars()["draws"]) == [59, 4040]
    assert "4,040" in repr(plan)


@pytest.mark.parametrize(
    ("covariance", "costs", "budget", "cause"),
    [
        (np.eye(2), [1, 0], 100, "costs"),
        (np.eye(2), [1, -1], 100, "costs"),
        (np.eye(2), [1], 100, "1 entries for 2"),
        (np.eye(2), [1, 0.1], 4, "too small"),
        (np.eye(2), [1, 0.1], np.nan, "budget"),
        (np.eye(2), [1, 1e-20], 100, "known mean"),
        ([[1, 2], [2, 1]], [1, 0.1], 100, "semi-definite"),
        ([[1, 0.5], [0, 1]], [1, 0.1], 100, "symmetric"),
        ([[1, np.nan], [np.nan, 1]], [1, 0.1], 100, "not finite"),
        (np.eye(30), np.ones(30), 100, "limit of 20"),
    ],
)
def test_refusals(covariance, costs, budget, cause):
    with pytest.raises(cvmc.InputError, match=cause):
        allocate(covariance, costs, budget)
