"""The search finds jumps, and does not mistake kinks, noise or rounding for them."""

import pytest

import cvmc
from tests.assertions import assert_rate_at_least
from tests.gradients.models import dist, torch

NORMAL, WIDE = dist.Normal(torch.zeros(1), 1.0), dist.Normal(torch.zeros(200), 1.0)
GAMMA = dist.Gamma(torch.full((1,), 0.2), 1.0)


def searches(function, q):
    def finds():
        mean = cvmc.gradients.torch.Expectation(vectorized=True)
        mean(lambda z: function(z).sum(-1), q)
        return bool(mean.state["jumps"])

    return [finds() for _ in range(20)]


@pytest.mark.parametrize(
    ("function", "q"),
    [
        (lambda z: z * z + 0.1 * (z > 0.5), NORMAL),
        (lambda z: z.exp() * (z > 2), NORMAL),
        (lambda z: z - z.floor(), WIDE),
        (lambda z: z * (z < 1), GAMMA),
        (lambda z: z * (z < 1), dist.Laplace(torch.zeros(1), 1.0)),
    ],
    ids=["small", "rare", "many", "gamma", "laplace"],
)
def test_jumps_are_found_at_the_first_step(function, q):
    assert_rate_at_least(searches(function, q), 0.95)


@pytest.mark.parametrize(
    ("function", "q"),
    [
        (lambda z: torch.where(z > 1, z - 1, 0), NORMAL),
        (lambda z: z.abs(), WIDE),
        (lambda z: torch.sigmoid(30 * z), NORMAL),
        (lambda z: torch.sin(40 * z), NORMAL),
        (lambda z: torch.exp(6 * z), NORMAL),
        (lambda z: z + 1e4, NORMAL),
        (lambda z: (z * z).bfloat16(), NORMAL),
        (lambda z: torch.dropout(z, 0.3, True), WIDE),
        (torch.log, GAMMA),
    ],
    ids=["hinge", "kinks", "steep", "wavy", "huge", "offset", "half", "dropout", "singular"],
)
def test_continuous_functions_keep_the_path(function, q):
    assert not any(searches(function, q))
