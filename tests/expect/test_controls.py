import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import cvmc
from benchmarks import genz
from cvmc.controls import Polynomials, SteinField, Taylor
from tests.assertions import assert_mean, assert_near, codes

NORMAL, UNIFORM = stats.norm(), stats.uniform()
SOFTPLUS, SOFTPLUS_MEAN = stats.norm(0.5, 1.5), 1.197046487946
SLOPES = np.array([0.3, -0.2, 0.1])
CORRELATED = stats.multivariate_normal([1.0, 0.0, 2.0], 0.5 + 0.5 * np.eye(3))
RIDGE_MEAN = np.exp(SLOPES @ CORRELATED.mean + SLOPES @ CORRELATED.cov @ SLOPES / 2)
POINTS = [
    "random",
    "antithetic",
    "sobol",
    "sobol-antithetic",
    "sobol-tails",
    "sobol-antithetic-tails",
    "spherical-radial",
]
CONTROLS = {
    "auto": {},
    "none": {"controls": None},
    "few polynomials": {"controls": Polynomials(2, interactions=False)},
    "many polynomials": {"controls": Polynomials(3)},
    "taylor": {"controls": "taylor"},
    "taylor as it is": {"controls": Taylor(1, coefficients="taylor")},
    "stein": {"controls": SteinField(lambda x: np.tanh(x))},
    "own": {"controls": lambda x: x @ SLOPES, "means": 0.5},
}


def softplus(z):
    return np.logaddexp(0, z)


def ridge(x):
    return np.exp(x @ SLOPES)


@pytest.mark.parametrize("controls", CONTROLS)
@pytest.mark.parametrize("points", POINTS)
def test_all_controls_combine_with_all_points(points, controls, rng):
    result = cvmc.expect(ridge, CORRELATED, points=points, n=4096, rng=rng, **CONTROLS[controls])
    assert result.details["points"] == points
    assert_near(result, RIDGE_MEAN)


@pytest.mark.parametrize(
    ("controls", "gain"),
    [
        (Polynomials(1), 11.08),
        (Polynomials(2), 418.8),
        (Taylor(2), 418.8),
        (Taylor(2, coefficients="taylor"), 57.80),
        (SteinField(lambda z: 1 + 0 * z), 11.08),
    ],
)
def test_the_gains_on_softplus_are_those_of_theory(controls, gain, rng):
    options = {"controls": controls, "points": "random", "n": 100_000, "rng": rng}
    runs = [cvmc.expect(softplus, SOFTPLUS, **options) for _ in range(12)]
    assert_mean([1 / run.variance_reduction_factor for run in runs], 1 / gain)
    assert_mean([run.value for run in runs], SOFTPLUS_MEAN)


@pytest.mark.parametrize("source", ["given", "jax", "torch"])
def test_every_source_of_derivatives_agrees_with_differences(source):
    f, request = ridge, Taylor(2, coefficients="taylor")
    options = {"points": "random", "n": 2000, "rng": 1}
    differenced = cvmc.expect(f, CORRELATED, controls=request, **options)
    if source == "given":
        derivatives = {
            "gradient": lambda x: ridge(x) * SLOPES,
            "hessian": np.exp(0.5) * np.outer(SLOPES, SLOPES),
        }
    else:
        xp = pytest.importorskip({"jax": "jax.numpy", "torch": "torch"}[source])
        derivatives = {"derivatives": source}

        def f(x):
            return xp.exp(0.3 * x[:, 0] - 0.2 * x[:, 1] + 0.1 * x[:, 2])

    request = Taylor(2, coefficients="taylor", **derivatives)
    result = cvmc.expect(f, CORRELATED, controls=request, **options)
    assert result.value == pytest.approx(differenced.value, abs=differenced.standard_error / 100)


def test_a_wrong_derivative_adds_no_bias(rng):
    wrong = Taylor(2, gradient=-3.0, hessian=5.0, coefficients="taylor")
    assert_near(cvmc.expect(softplus, SOFTPLUS, controls=wrong, rng=rng), SOFTPLUS_MEAN)


def test_a_stein_field_serves_a_bounded_support_only_if_it_vanishes_there(rng):
    field = SteinField(lambda x: x * (1 - x))
    result = cvmc.expect(np.square, stats.beta(2, 3), controls=field, points="random", rng=rng)
    assert_near(result, 0.2)
    with pytest.raises(cvmc.ControlMeanError):
        cvmc.expect(np.exp, UNIFORM, controls=SteinField(np.exp), rng=rng)


@pytest.mark.parametrize("points", ["auto", "random"])
def test_a_wrong_mean_is_refused(points, rng):
    with pytest.raises(cvmc.ControlMeanError, match=r"0\.6"):
        cvmc.expect(np.square, UNIFORM, controls=lambda u: u, means=0.6, points=points, rng=rng)


def test_a_mean_that_only_even_points_can_fault_is_set_aside(rng):
    result = cvmc.expect(np.square, UNIFORM, controls=lambda u: u, means=0.5001, rng=rng)
    assert "doubtful-mean" in codes(result)
    assert_near(result, 1 / 3)


def test_the_function_may_return_its_own_controls():
    apart = cvmc.expect(np.exp, NORMAL, controls=np.square, means=1, rng=1)
    together = cvmc.expect(lambda z: (np.exp(z), z**2), NORMAL, means=1, rng=1)
    assert apart.value == together.value


@pytest.mark.parametrize("family", ["oscillatory", "corner peak", "continuous"])
def test_the_pilot_finds_controls_that_beat_sobol_points_alone(family, rng):
    made, cube = genz.problem(family, 10), [UNIFORM] * 10
    chosen, bare = (
        cvmc.expect(made.f, cube, controls=controls, n=2**17, rng=rng)
        for controls in ("auto", None)
    )
    assert_near(chosen, made.truth)
    assert chosen.standard_error < bare.standard_error / 2


def test_the_pilot_mirrors_a_function_that_is_nearly_odd(rng):
    def f(x):
        return np.sin(3 * x.sum(axis=1)) + x[:, 0] ** 2 / 1000

    result = cvmc.expect(f, [stats.uniform(-1, 2)] * 6, controls=None, rng=rng)
    assert result.details["points"] == "sobol-antithetic"
    assert_near(result, 1e-3 / 3)


@given(st.integers(-400, 400), st.floats(-1e3, 1e3), st.sampled_from(["auto", *POINTS]))
def test_shifting_and_scaling_the_function_does_the_same_to_the_result(power, shift, points):
    options = {"points": points, "controls": "polynomial", "n": 1024, "rng": 1}
    base = cvmc.expect(softplus, SOFTPLUS, **options)
    moved = cvmc.expect(lambda z: (softplus(z) + shift) * 2.0**power, SOFTPLUS, **options)
    error = base.standard_error
    assert moved.value / 2.0**power - shift == pytest.approx(base.value, abs=error / 100)
    assert moved.standard_error / 2.0**power == pytest.approx(error, rel=0.01)
