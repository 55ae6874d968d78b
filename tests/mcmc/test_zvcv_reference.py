"""Agreement with the output of the R package ZVCV 2.1.3 on 200 fixed draws."""

import json
from pathlib import Path

import numpy as np
import pytest

from cvmc import mcmc

pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")

FOLDER = Path(__file__).parent / "zvcv"
DRAWS, SCORES, VALUES, LOG_WEIGHTS = (
    np.loadtxt(FOLDER / f"{name}.csv", delimiter=",", skiprows=1)
    for name in ("draws", "scores", "integrands", "log_weights")
)
CASES = [
    case
    for case in json.loads((FOLDER / "expected.json").read_text())["cases"]
    if case.get("kernel", "gaussian") in ("gaussian", "RQ")
    and not {"est_first", "one_in_denom"} & set(case)
]


def method_of(case):
    if case["method"] == "zvcv":
        coordinates = [j - 1 for j in case["apriori"]] if "apriori" in case else None
        return mcmc.Polynomial(case["polyorder"], coordinates=coordinates)
    return mcmc.ControlFunctional(
        case["kernel"].lower(),
        length_scale=case["sigma"][0],
        stein_order=case["steinOrder"],
        polynomial_order=case.get("polyorder", 0),
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: repr(method_of(case)))
def test_matches(case):
    weights = np.exp(LOG_WEIGHTS) if case.get("weighted") else None
    method = method_of(case)
    result = mcmc.estimate(VALUES, DRAWS, SCORES, support="real", method=method, weights=weights)
    np.testing.assert_allclose(result.value, case["expectation"], rtol=1e-6)


@pytest.mark.parametrize("case", [case for case in CASES if "kernel" in case][:3])
def test_kernels_drop_repeated_draws(case, rng):
    rows = np.repeat(np.arange(200), rng.integers(1, 4, 200))
    method = method_of(case)
    result = mcmc.estimate(VALUES[rows], DRAWS[rows], SCORES[rows], support="real", method=method)
    np.testing.assert_allclose(result.value, case["expectation"], rtol=1e-6)
    assert result.details["distinct_draws"] == 200
