"""Coverage of the Greeks and of ladders, against an option on two fixings priced by quadrature."""

import numpy as np

import cvmc
from benchmarks.calibration import Case
from tests.pricing.test_asian import two_fixings
from tests.pricing.test_ladder import SEASONED, differences

STRIKES = [80, 95, 110, 150]
TERMS = SEASONED | {"kind": "call"}
TRUTHS = np.array([differences(two_fixings, TERMS | {"strike": each}) for each in STRIKES]).T


def case(problem, truth, **options):
    def run(rng):
        return cvmc.pricing.asian(**TERMS, strike=STRIKES, rng=rng, **options)

    return Case("pricing.asian", problem, run, truth, repeats=200)


CASES = [
    case("four strikes with Greeks", TRUTHS.ravel(), greeks=True, n=512),
    case("four strikes, geometric control", TRUTHS[0], method="geometric", n=4096),
]
