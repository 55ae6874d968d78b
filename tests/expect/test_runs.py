import json
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from scipy import stats

import cvmc
from benchmarks import genz
from cvmc.controls import Polynomials, SteinField, Taylor
from tests.assertions import assert_near, assert_rate_at_least, assert_rate_at_most, codes, covers

NORMAL, UNIFORM = stats.norm(), stats.uniform()
PEAK, CUBE = genz.problem("continuous", 6), [UNIFORM] * 6
GOALS = {
    "n": {"n": 100_000},
    "tolerance": {"atol": 1e-4 * PEAK.spread},
    "random": {"n": 50_000, "points": "random"},
}


class Counted:
    """A function that counts its draws, and is interrupted once there have been `most`."""

    def __init__(self, f, most=np.inf):
        self.f, self.most, self.draws = f, most, 0

    def __call__(self, x):
        self.draws += len(x)
        if self.draws > self.most:
            raise KeyboardInterrupt
        return self.f(x)


def same(first, second):
    return all(getattr(first, a) == getattr(second, a) for a in ("value", "standard_error", "n"))


@pytest.mark.parametrize("dimension", [2, 10, 50])
def test_intervals_cover_on_genzs_families(dimension, rng):
    hits = []
    for seed in rng.integers(10**6, size=20):
        for family in genz.DIFFICULTY:
            made = genz.problem(family, dimension, seed)
            result = cvmc.expect(made.f, [UNIFORM] * dimension, atol=made.spread / 1e3, rng=rng)
            assert result.converged
            hits.append(covers(result, made.truth))
    assert_rate_at_least(hits, 0.92)


@pytest.mark.parametrize(
    ("f", "distribution", "truth", "atol"),
    [
        (lambda x: (x < 0.0002 ** (1 / 3)).all(axis=1), [UNIFORM] * 3, 2e-4, 5e-5),
        (lambda x: x[:, 0] + (x < 0.0002 ** (1 / 3)).all(axis=1), [UNIFORM] * 3, 0.5002, 5e-5),
        (lambda z: np.minimum(z, 3.5), NORMAL, 3.5 * NORMAL.sf(3.5) - NORMAL.pdf(3.5), 1e-5),
        (lambda x: np.exp(x.sum(axis=1) / 2), [NORMAL] * 6, np.exp(0.75), 3e-3),
    ],
    ids=["rare payoff", "rare jump", "rare residual", "skewed"],
)
def test_stopping_keeps_to_the_tolerance(f, distribution, truth, atol, rng):
    runs = [cvmc.expect(f, distribution, atol=atol, rng=rng) for _ in range(100)]
    assert all(run.converged for run in runs)
    assert_rate_at_most([abs(run.value - truth) > atol for run in runs], 0.07)


def test_each_output_meets_its_own_tolerance_and_keeps_its_name(rng):
    result = cvmc.expect(lambda z: {"up": np.exp(z), "cos": np.cos(z)}, NORMAL, rtol=1e-4, rng=rng)
    low, high = result.confidence_interval()
    assert result.names == ("up", "cos")
    assert (np.maximum(high - result.value, result.value - low) <= 1e-4 * result.value).all()
    assert_near(result.apply(lambda m: m[0] / m[1]), np.e)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["converged"] is True


def test_the_plain_error_is_that_of_independent_draws(rng):
    result = cvmc.expect(np.square, UNIFORM, rng=rng)
    assert result.plain.standard_error == pytest.approx((4 / 45 / result.n) ** 0.5, rel=1e-3)


@pytest.mark.parametrize("goal", GOALS)
def test_every_evaluation_is_accounted_for(goal, rng):
    f = Counted(PEAK.f)
    result = cvmc.expect(f, CUBE, rng=rng, **GOALS[goal])
    assert f.draws == result.n + result.details["pilot_draws"]


@pytest.mark.parametrize("n", [2, 33, 1000, 12_345])
def test_n_is_met_to_three_percent(n, rng):
    assert 0.968 * n <= cvmc.expect(np.exp, NORMAL, n=n, rng=rng).n <= n


@pytest.mark.parametrize("limit", [{"max_n": 20_000}, {"seconds": 0.02}])
def test_a_limit_ends_the_run_with_its_reason(limit, rng):
    with pytest.warns(cvmc.EstimateWarning, match="not-converged"):
        result = cvmc.expect(PEAK.f, CUBE, atol=1e-15, rng=rng, **limit)
    assert result.converged is False
    assert result.n <= limit.get("max_n", np.inf)


def test_a_function_that_never_varies_has_its_error_withheld(rng):
    result = cvmc.expect(lambda z: z > 20, NORMAL, rng=rng)
    assert np.isnan(result.standard_error)
    assert "constant-values" in codes(result)


def test_memory_does_not_grow_with_the_draws():
    peaks = []
    for n in (2**18, 2**18, 2**22):
        tracemalloc.start()
        cvmc.expect(PEAK.f, CUBE, points="sobol", controls=None, n=n, rng=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


def test_one_seed_gives_one_answer_on_any_executor():
    with ThreadPoolExecutor(3) as threads, ProcessPoolExecutor(1, get_context("spawn")) as others:
        for goal in GOALS.values():
            serial = cvmc.expect(PEAK.f, CUBE, **goal)
            for executor in (threads, others):
                seed = serial.details["seed"]
                assert same(cvmc.expect(PEAK.f, CUBE, rng=seed, executor=executor, **goal), serial)


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
@pytest.mark.parametrize("goal", GOALS)
def test_an_interrupted_run_resumes_to_the_same_answer(goal, share, tmp_path):
    options, whole = {**GOALS[goal], "rng": 1}, Counted(PEAK.f)
    expected = cvmc.expect(whole, CUBE, **options)
    options["checkpoint"] = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        cvmc.expect(Counted(PEAK.f, share * whole.draws), CUBE, **options)
    rest = Counted(PEAK.f)
    assert same(cvmc.expect(rest, CUBE, **options), expected)
    assert share < 0.9 or rest.draws < whole.draws


def test_a_formula_that_fails_only_far_out_gets_plain_points_and_resumes(tmp_path):
    def f(z):
        return np.where(np.abs(z) < 5.6, np.cos(z), np.nan)

    options = {"n": 2**15, "controls": None, "rng": 1, "checkpoint": tmp_path / "run"}
    result = cvmc.expect(f, NORMAL, **options)
    assert "tails" not in result.details["points"]
    assert_near(result, np.exp(-0.5))
    assert same(cvmc.expect(f, NORMAL, **options), result)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"f": np.sin}, "another function"),
        ({"distribution": stats.norm(0, 2)}, "another distribution"),
        ({"n": 5000}, "other settings"),
        ({"controls": Polynomials(3)}, "other points or controls"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, message, tmp_path):
    path = tmp_path / "run"
    options = {"f": np.cos, "distribution": NORMAL, "n": 4096, "controls": Polynomials(2)}
    cvmc.expect(**options, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.expect(**options | change, checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("f", "distribution", "options", "message"),
    [
        (3, NORMAL, {}, "f is 3"),
        (np.exp, "normal", {}, "scipy.stats"),
        (np.exp, [], {}, "empty"),
        (np.exp, stats.gamma, {}, "Freeze it"),
        (np.exp, stats.gamma(-1), {}, "invalid parameters"),
        (np.exp, [NORMAL, stats.norm(0, 0)], {}, r"distribution\[1\]"),
        (np.exp, stats.dirichlet([1, 2]), {}, "cvmc.simulate"),
        (np.log, NORMAL, {}, "nan at x = -"),
        (np.sum, CUBE, {}, "axis=1"),
        (lambda x: x[0], [NORMAL] * 15, {}, r"x\[:, 0\]"),
        (lambda z: (z, z), NORMAL, {}, "tuple"),
        (np.exp, NORMAL, {"controls": np.square}, "true mean"),
        (np.exp, NORMAL, {"controls": Polynomials}, "controls is"),
        (np.exp, NORMAL, {"controls": "taylor", "means": 0}, "Leave means out"),
        (np.exp, NORMAL, {"controls": Taylor(1, gradient=[1, 2])}, "gradient is"),
        (np.exp, NORMAL, {"coefficients": 1.0}, "Name the controls"),
        (np.exp, stats.poisson(2), {"controls": SteinField(np.sin)}, "need a density"),
        (np.exp, NORMAL, {"points": "halton"}, "points is 'halton'"),
        (np.exp, UNIFORM, {"points": "spherical-radial"}, "not normal"),
        (np.exp, [NORMAL] * 9, {"points": "sobol-tails"}, "there are 9"),
        (np.exp, [NORMAL] * 100, {"controls": Polynomials(6)}, "1,705,904,745"),
        (lambda x: x[:, 0], [NORMAL] * 501, {"controls": "taylor"}, "limit of 500"),
        (np.exp, NORMAL, {"replicates": 1}, "replicates is 1"),
        (np.exp, NORMAL, {"cost": -1}, "cost is -1"),
    ],
)
def test_bad_input_is_refused(f, distribution, options, message):
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.expect(f, distribution, rng=1, **options)


def test_a_function_of_one_draw_is_told_how_it_was_called():
    with pytest.raises(ValueError, match="vectorize"):
        cvmc.expect(lambda z: max(z, 0), NORMAL)


def test_a_loose_tolerance_is_kept_under_very_heavy_tails(rng):
    peak = genz.problem("corner peak", 50)
    atol, cube = 0.01 * peak.spread, [UNIFORM] * 50
    errors = [cvmc.expect(peak.f, cube, atol=atol, rng=rng).value - peak.truth for _ in range(200)]
    assert_rate_at_most(np.abs(errors) > atol, 0.07)
