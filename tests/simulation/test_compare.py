import json
import time

import numpy as np
import pytest

import cvmc
from tests.assertions import assert_rate_at_least, assert_rate_at_most, codes

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")
SECONDS = 2000


@pytest.fixture
def costing(monkeypatch):
    """Give a run a cost a draw and a fixed cost, on a clock that nothing else moves."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def costed(run, cost=1, fixed=0):
        def timed(rng, n):
            now[0] += fixed + cost * n
            return run(rng, n)

        return timed

    return costed


def plain(rng, n):
    return np.mean(rng.random(n) ** 2)


def adjusted(coefficient=1, mean=0.5, is_independent=False):
    def run(rng, n):
        u, other = rng.random((2, n))
        return np.mean(u**2 - coefficient * ((other if is_independent else u) - mean))

    return run


def fitted(mean=0.5, is_independent=False, **options):
    def run(rng, n):
        u, other = rng.random((2, n))
        return cvmc.estimate(u**2, other if is_independent else u, mean, **options)

    return run


@pytest.mark.parametrize("reference", [1 / 3, None])
def test_the_uniform_square_exposes_each_mistake(reference, costing, rng):
    runs = {
        "plain": costing(plain),
        "right": costing(adjusted(), 2),
        "wrong sign": costing(adjusted(-1)),
        "independent": costing(adjusted(is_independent=True)),
        "declared 0.6": costing(adjusted(mean=0.6)),
        "costly": costing(adjusted(), 50),
    }
    with pytest.warns(cvmc.EstimateWarning, match="'declared 0.6' is off by 0.1"):
        result = cvmc.compare(runs, seconds=SECONDS, repeats=600, reference=reference, rng=rng)
    verdicts = ["baseline", "better", "adds-variance", "adds-variance", "biased"]
    assert [result[name].verdict for name in runs] == [*verdicts, "not-worth-its-cost"]
    assert "costs more than it saves" in result.findings[-1].message
    wide = result.scores(1 - 1e-5)
    for name, truth in (
        ("right", 8), ("wrong sign", 16 / 61), ("independent", 16 / 31), ("costly", 16 / 50)
    ):  # fmt: skip
        assert wide[name].efficiency_low < truth < wide[name].efficiency_high
    biased = result["declared 0.6"]
    assert abs(biased.bias - 0.1) < 5 * biased.bias_standard_error
    assert biased.rmse == pytest.approx(biased.bias, rel=1e-3)
    assert (result["costly"].repeats, result["costly"].draws) == (600, 40)


def test_estimates_are_scored_on_their_intervals_and_their_own_gain(costing, rng):
    def overconfident(rng, n):
        return cvmc.estimate(np.repeat(rng.random(n // 8) ** 2, 8), error="textbook")

    runs = {
        "plain": plain,
        "right": fitted(),
        "wrong sign": fitted(coefficients=-1),
        "independent": fitted(is_independent=True),
        "refused": fitted(0.6),
        "overconfident": overconfident,
    }
    runs = {name: costing(run, 1 if name == "plain" else 2) for name, run in runs.items()}
    result = cvmc.compare(runs, seconds=SECONDS, repeats=50, reference=1 / 3, rng=rng)
    verdicts = {row["name"]: row["verdict"] for row in result.to_dict()["scores"]}
    assert [verdicts[name] for name in list(runs)[1:5]] == [
        "better", "adds-variance", "no-gain", "refused"
    ]  # fmt: skip
    assert "declared to have mean 0.6" in result.refusals["refused"]
    assert_rate_at_least(np.arange(50) < 50 * result["right"].coverage, 0.94)
    assert result.scores(0.5)["right"].coverage < result["right"].coverage
    assert np.isnan(result["plain"].coverage)
    assert "low-coverage" in codes(result)


def test_the_efficiencys_interval_covers_and_bias_is_seldom_alleged(costing, rng):
    runs = {"plain": costing(plain), "right": costing(adjusted(), 2)}
    scores = [
        cvmc.compare(runs, seconds=200, repeats=12, reference=reference, rng=rng)["right"]
        for reference in (1 / 3, None)
        for _ in range(100)
    ]
    assert_rate_at_least([s.efficiency_low < 8 < s.efficiency_high for s in scores], 0.94)
    assert_rate_at_most([s.bias_p_value < 0.05 for s in scores], 0.05)


def test_a_pilot_is_paid_for_out_of_the_same_time(costing, rng):
    def needs_100(rng, n):
        if n < 100:
            raise ValueError("too few")
        return plain(rng, n)

    runs = {"plain": costing(needs_100), "pilot": costing(plain, fixed=SECONDS / 2)}
    runs["slow"] = costing(plain, fixed=3 * SECONDS)
    result = cvmc.compare(runs, seconds=SECONDS, repeats=5, reference=1 / 3, rng=rng)
    for name in ("plain", "pilot"):
        assert result[name].seconds == pytest.approx(SECONDS, rel=0.05)
    assert result["pilot"].draws < 0.55 * result["plain"].draws
    assert "unequal-time" in codes(result)


def test_many_targets_an_exact_estimator_and_every_format(costing, rng):
    truth = np.array([1 / 2, 1 / 3])

    def moments(rng, n):
        u = rng.random(n)
        return cvmc.estimate({"<u>": u, "u2": u**2})

    runs = {"plain": costing(moments), "\x1b[2Jexact": costing(lambda rng, n: truth)}
    result = cvmc.compare(runs, seconds=SECONDS, repeats=10, reference=truth, rng=rng)
    assert result.names == ("<u>", "u2")
    assert result["\x1b[2Jexact"].verdict.tolist() == ["better", "better"]
    assert len(json.loads(json.dumps(result.to_dict(), allow_nan=False))["scores"]) == 4
    assert result.to_pandas().shape == result.to_polars().shape == (4, 17)
    assert "\x1b" not in str(result)
    assert "<u>" not in result._repr_html_()


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        (3, {}, "estimators is"),
        (lambda rng, n: rng.random(n), {}, "not the draws"),
        (lambda rng, n: (0.3, 0.01), {}, "the estimate itself"),
        (lambda rng, n: np.nan, {}, "returned nan"),
        (fitted(0.6), {}, "declared to have mean"),
        (plain, {"repeats": 1}, "repeats is 1"),
        (plain, {"seconds": 0}, "seconds is 0"),
        (plain, {"reference": "plain"}, "reference is"),
    ],
)
def test_bad_input_is_named(run, options, message, costing):
    runs = {"run": costing(run) if callable(run) else run}
    with pytest.raises(cvmc.InputError, match=message):
        cvmc.compare(runs, **{"seconds": SECONDS, "repeats": 3, "reference": 1 / 3, **options})


def test_a_run_that_ignores_its_size_is_named(costing):
    with pytest.raises(cvmc.InputError, match="second argument"):
        cvmc.compare({"run": costing(lambda rng, n: 1, 0, 1)}, seconds=SECONDS, repeats=3)


def test_tensors_that_require_a_gradient_or_are_bfloat16():
    torch = pytest.importorskip("torch")
    runs = {
        "gradient": lambda rng, n: torch.tensor(rng.random(n), requires_grad=True).mean(),
        "bfloat16": lambda rng, n: torch.tensor(rng.random(n).mean()).bfloat16(),
    }
    reference = torch.tensor(0.5, requires_grad=True)
    comparison = cvmc.compare(runs, seconds=0.002, repeats=5, reference=reference, rng=1)
    assert all(abs(comparison[name].bias) < 0.3 for name in runs)
