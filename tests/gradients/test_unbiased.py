"""Every estimator's mean against quadrature or enumeration."""

import numpy as np
import pytest
from scipy import stats

import cvmc
from tests.assertions import FALSE_ALARM, assert_mean
from tests.gradients.models import (
    METHODS,
    cases,
    curved,
    dist,
    exact,
    flat,
    replicates,
    taught,
    torch,
)

ROWS = 20_000


def estimator_of(objective, **options):
    return getattr(cvmc.gradients.torch, objective)(**options)


def assert_unbiased(estimator, family, objective, function=curved):
    loss, gradient = exact(family, objective, function)
    losses, grads = zip(*(replicates(estimator, family, ROWS // 10, function) for _ in range(10)))
    assert_mean(losses, loss)
    assert_gradient(np.concatenate(grads), gradient)


def assert_gradient(grads, expected):
    """Some coordinates have no noise, so the quadrature's own error is allowed for."""
    limit = stats.norm.isf(FALSE_ALARM / 20 / grads.shape[1]) * stats.sem(grads) + 1e-4
    np.testing.assert_array_less(np.abs(grads.mean(axis=0) - expected), limit)


@pytest.mark.parametrize(("family", "method"), cases())
def test_elbo_from_a_fresh_state_with_four_draws_and_after_learning(family, method):
    elbo = estimator_of("Elbo", method=method, n_draws=4)
    assert_unbiased(elbo.eval(), family, "Elbo")
    if taught(elbo.train(), family, steps=10).state:
        assert_unbiased(elbo, family, "Elbo")


@pytest.mark.parametrize(
    ("family", "method"), [case for case in cases(["normal", "bernoulli"]) if case[1] != "stl"]
)
def test_expectation(family, method):
    mean = taught(estimator_of("Expectation", method=method, n_draws=4), family, steps=10)
    assert_unbiased(mean, family, "Expectation")


@pytest.mark.parametrize("n_draws", [1, 2])
@pytest.mark.parametrize("family", METHODS)
def test_auto_with_very_few_draws(family, n_draws):
    assert_unbiased(taught(estimator_of("Elbo", n_draws=n_draws), family), family, "Elbo")


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *[("normal", method) for method in ("dreg", "pathwise", "leave-one-out")],
        ("full-normal", "auto"),
        ("bernoulli", "auto"),
        ("categorical", "auto"),
    ],
)
def test_importance_weighted_bound(family, method):
    bound = estimator_of("ImportanceWeighted", method=method, n_draws=2)
    assert_unbiased(bound, family, "ImportanceWeighted")


@pytest.mark.parametrize("method", ["auto", "quadratic"])
def test_low_rank_control_in_many_dimensions(method):
    size, rows = 130, 600
    direction = torch.randn(size).double() / size**0.5

    def gradients(mean, rows):
        loc, log_scale = (torch.zeros(rows, size).double().requires_grad_() for _ in range(2))
        q = dist.Independent(dist.Normal(loc, log_scale.exp()), 1)
        loss = mean(lambda z: torch.cos(z @ direction + 0.5), q)
        return flat(torch.autograd.grad(loss, [loc, log_scale]), (rows,))

    mean = estimator_of("Expectation", method=method, n_draws=4)
    fresh = gradients(mean, rows)
    for _ in range(40):
        gradients(mean, 8)
    grads, damping = gradients(mean, rows), np.exp(-float(direction @ direction) / 2)
    exact = -damping * flat([np.sin(0.5) * direction, np.cos(0.5) * direction**2])
    assert_gradient(grads, exact)
    assert grads.var(axis=0).sum() < fresh.var(axis=0).sum()


@pytest.mark.parametrize("method", ["auto", "leave-one-out", "black-box", "moving-average"])
def test_declared_factors_keep_the_mean_and_cut_the_noise(method):
    def terms(z, weight):
        return torch.stack([weight * z[..., 0], 8 * z[..., 1], z[..., 0] * z[..., 1]], -1)

    def total(z, weight):
        return terms(z, weight).sum(-1)

    apart = estimator_of("Elbo", method=method, n_draws=4, factors=[[0], [1], [0, 1]])
    _, grads = replicates(taught(apart, "bernoulli", function=terms), "bernoulli", ROWS, terms)
    assert_gradient(grads, exact("bernoulli", "Elbo", total)[1])
    _, whole = replicates(
        estimator_of("Elbo", method="leave-one-out", n_draws=4), "bernoulli", ROWS, total
    )
    assert grads[:, 0].var() < whole[:, 0].var()


@pytest.mark.parametrize(
    "step", [lambda z: (z > 0).double(), lambda z: (z.sign() + 1) / 2], ids=["compared", "sign"]
)
def test_auto_differentiates_a_step_function(step):
    loc = torch.full((ROWS, 1), 0.3, dtype=torch.float64, requires_grad=True)
    q = dist.Independent(dist.Normal(loc, 1.0), 1)
    estimator_of("Expectation")(lambda z: step(z[:, 0]), q).backward()
    assert_mean(loc.grad, stats.norm.pdf(0.3))


@pytest.mark.parametrize(
    ("make", "function", "slope", "methods"),
    [
        (dist.Poisson, lambda z: z * z, 5.0, ["auto", "black-box"]),
        (lambda x: dist.Beta(x, 3.0), lambda z: z, 3 / 25, ["auto", "leave-one-out", "black-box"]),
        (lambda x: dist.Laplace(0.0, x), lambda z: z * z, 8.0, ["auto", "pathwise"]),
        (lambda x: dist.Uniform(0.0, x), lambda z: z * z, 4 / 3, ["auto"]),
        (lambda x: dist.LogNormal(x, 0.5), torch.log, 1.0, ["auto", "moving-average"]),
    ],
    ids=["poisson", "beta", "laplace", "uniform", "log-normal"],
)
def test_any_torch_distribution(make, function, slope, methods):
    for method in methods:
        mean = estimator_of("Expectation", method=method, n_draws=4, batched=True)
        for rows in (50, 50, 50, ROWS):
            x = torch.full((rows,), 2.0, dtype=torch.float64, requires_grad=True)
            mean(function, make(x)).backward()
        assert_gradient(x.grad.numpy()[:, None], slope)
