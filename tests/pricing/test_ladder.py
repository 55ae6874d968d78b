"""Ladders of strikes, and the Greeks."""

import json

import numpy as np
import pytest

import cvmc
from cvmc.cli import main
from cvmc.pricing import asian
from tests.assertions import FALSE_ALARM, assert_near, assert_rate_at_least, codes, covers
from tests.pricing.test_asian import COMMAND, METHODS, MONTHLY, REFERENCES, terms_of, two_fixings

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")
SEASONED = {"spot": 100, "rate": 0.05, "volatility": 0.3, "fixing_times": [0.3, 1.7]}
SEASONED |= {"dividend": 0.03, "payment_time": 2.0, "past": [90, 104, 97]}


def differences(price, terms):
    """The price, and its delta, gamma and vega by five-point differences."""
    first, second = np.array([[1, -8, 0, 8, -1], [-1, 16, -30, 16, -1]]) / 12
    by_spot, by_volatility = (
        np.array([price(**terms | {name: terms[name] + j * step}) for j in range(-2, 3)])
        for name, step in (("spot", 0.125), ("volatility", 0.0005))
    )
    return np.array(
        [by_spot[2], first @ by_spot * 8, second @ by_spot * 64, first @ by_volatility * 2000]
    )


@pytest.mark.parametrize(("kind", "strike"), [("call", 95), ("put", 130)])
def test_greeks_cover_the_differences_of_a_price_by_quadrature(kind, strike, rng):
    terms = SEASONED | {"kind": kind, "strike": strike}
    truth = differences(two_fixings, terms)
    runs = [asian(**terms, greeks=True, n=512, rng=rng) for _ in range(40)]
    assert runs[0].names == ("price", "delta", "gamma", "vega")
    assert_rate_at_least([covers(run, truth)[j % 4] for j, run in enumerate(runs)], 0.93)
    assert_near(runs[0], truth)
    assert (runs[0].standard_error < 1e-3 * np.abs(truth)).all()


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"fixing_times": np.arange(53) / 52, "strike": 110, "kind": "put", "past": [80]},
        {"fixing_times": [0, 1]},
        {"fixing_times": [0, 1], "strike": 30},
        {"volatility": 2.5},
    ],
)
def test_greeks_are_the_derivatives_of_the_price(change):
    terms = MONTHLY | change | {"n": 8192, "rng": 1}
    truth = differences(lambda **own: asian(**own).value, terms)
    result = asian(**terms, greeks=True)
    low, high = result.confidence_interval(1 - FALSE_ALARM)
    # The differences have a sampling error of their own, of about the same size.
    assert (np.abs(result.value - truth) <= high - low + 1e-7).all()
    assert result["delta"].value == result.value[1]


def test_a_ladder_meets_the_reference_prices(rng):
    cases = [case for case in REFERENCES if (case["fixings"], case["volatility"]) == (52, 0.2)]
    assert len(cases) > 1
    terms = terms_of(cases[0]) | {"strike": [case["strike"] for case in cases]}
    result = asian(**terms, atol=1e-7, rng=rng)
    assert result.converged
    assert_near(result, [case["arithmetic_call"] for case in cases])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["call", "put"])
def test_a_ladder_with_a_strike_that_is_certain(method, kind, rng):
    strikes, terms = [120, 50, 85, 97.5], SEASONED | {"kind": kind}
    result = asian(**terms, strike=strikes, method=method, n=20_000, rng=rng)
    truth = np.array([two_fixings(**terms, strike=strike) for strike in strikes])
    assert result.value[1] == pytest.approx(truth[1], abs=1e-9)
    for name, own in zip(result.names, truth):
        if name != "price[strike=50]":
            assert_near(result[name], own, most_error=0.1 * own)
    assert result.to_pandas()["strike"].tolist() == strikes
    assert "closed-form" in codes(result) - codes(result["price[strike=97.5]"])


def test_a_wide_ladder_is_as_good_far_from_the_money_as_single_calls(rng):
    strikes = [400, 20, 100, 250, 45]
    result = asian(**MONTHLY | {"strike": strikes}, greeks=True, max_n=20_000, rng=rng)
    assert result.converged
    for strike in strikes:
        alone = asian(**MONTHLY | {"strike": strike}, greeks=True, n=1 << 14, rng=rng)
        assert result[f"gamma[strike={strike}]"].value == pytest.approx(
            alone["gamma"].value, 3e-3, 0
        )


def test_strikes_share_their_paths(rng):
    result = asian(**MONTHLY | {"strike": [100, 101]}, method="plain", n=10_000, rng=rng)
    assert result.apply(np.diff).standard_error < result.standard_error[0] / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strike": []}, "0 entries"),
        ({"strike": [90, 90]}, "90 twice"),
        ({"strike": [90, -1]}, "strike is -1"),
        ({"strike": np.arange(251)}, "limit"),
        ({"greeks": True, "method": "plain"}, "method='auto'"),
        ({"greeks": True, "volatility": 0}, "positive volatility"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(cvmc.InputError, match=message):
        asian(**MONTHLY | change)


def test_the_command_takes_a_ladder_and_gives_greeks(capsys):
    words = "--strike 90,110 --maturity 1 --fixings 12 --greeks --seed 1 --json"
    assert main([*COMMAND, *words.split()]) == 0
    printed = json.loads(capsys.readouterr().out)["estimates"]
    result = asian(**MONTHLY | {"strike": [100, 90, 110]}, greeks=True, rng=1)
    assert [entry["value"] for entry in printed] == result.value.tolist()
    assert (printed[4]["quantity"], printed[4]["strike"]) == ("delta", 90)
