"""The search finds jumps, and does not mistake kinks, noise or rounding for them."""

import pytest
from scipy import stats

import cvmc
from tests.assertions import assert_mean, assert_rate_at_least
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


def test_rounding_errors_of_a_continuous_function_are_not_jumps():
    count = torch.tensor(1e6)
    q = dist.Normal(count.log()[None], 1e-3)
    assert not any(searches(lambda z: dist.Poisson(z.exp()).log_prob(count), q))


def scripted_step(z: torch.Tensor):
    return z + (z > 0).float()


def written_in_place(z):
    out = torch.zeros(2)
    out[:1] = z.floor()
    return out


@pytest.mark.parametrize(
    ("function", "has_step"),
    [
        (lambda z: torch.jit.script(scripted_step)(z), True),
        (written_in_place, True),
        (lambda z: z if z > 0 else z + 1, True),
        (lambda z: z + (z.tolist()[0] > 0), True),
        (lambda z: torch.arange(9.0)[z.long()], True),
        (lambda z: z.relu().abs().clamp(max=3).max(0).values, False),
        (lambda z: dist.Normal(z, z.exp()).log_prob(z), False),
    ],
    ids=["script", "in-place", "branch", "list", "index", "kinks", "validation"],
)
def test_steps_are_followed_in_pytorch(function, has_step):
    from cvmc.backends.torch import stepped_arguments

    found = stepped_arguments(lambda x, z: x + function(z), [torch.ones(1), torch.ones(1)])
    assert found == ({1} if has_step else set())


def test_steps_are_followed_in_jax():
    jax = pytest.importorskip("jax")
    from cvmc.backends.jax import stepped_arguments

    def function(compared, indexed, looped, branched, smooth):
        total = jax.jit(jax.numpy.where)(compared > 0, smooth, 0.0)
        total += jax.numpy.arange(9.0)[indexed.astype(int)]
        total += jax.lax.fori_loop(0, 3, lambda _, x: x + jax.numpy.floor(x), looped)
        total += jax.lax.cond(branched > 0, lambda: 1.0, lambda: 0.0)
        return total + jax.nn.softplus(jax.nn.leaky_relu(jax.nn.elu(jax.nn.relu(smooth))))

    assert stepped_arguments(function, list(jax.numpy.ones(5))) == {0, 1, 2, 3}


def bonus(z):
    return 3.0 * (z > 0) - 0.5 * z**2


def test_the_elbo_feels_a_jump():
    loc, elbo = (
        torch.full((4000,), 0.3, requires_grad=True),
        cvmc.gradients.torch.Elbo(batched=True),
    )
    elbo(bonus, dist.Normal(loc, 1.0)).backward()
    assert_mean(loc.grad, 0.3 - 3 * stats.norm.pdf(0.3))


def test_the_importance_weighted_bound_feels_a_jump_in_jax(rng):
    jax = pytest.importorskip("jax")
    params = {"loc": jax.numpy.full(4000, 0.3), "log_scale": jax.numpy.zeros(4000)}

    def gradient(method):
        bound = cvmc.gradients.jax.ImportanceWeighted(bonus, method=method, n_draws=2, batched=True)
        key = jax.random.key(int(rng.integers(2**31)))
        return jax.jit(bound.loss_and_grad)(key, params, bound.init(params))[1]["loc"]

    assert_mean(gradient("auto") - gradient("leave-one-out"), 0)


def test_a_jump_under_a_support_that_moves_is_refused():
    q = dist.Uniform(-1.0, torch.ones(()).requires_grad_())
    with pytest.raises(cvmc.InputError, match="support is fixed"):
        cvmc.gradients.torch.Elbo()(bonus, q)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_audit_blames_the_path_for_a_jump(dtype):
    q = dist.Normal(torch.tensor(0.3, dtype=dtype, requires_grad=True), 1.0)
    result = cvmc.gradients.audit(
        bonus, q, methods=["pathwise", "auto"], repeats=128, warmup=2, rng=1
    )
    assert result.methods == ("leave-one-out", "pathwise", "auto")
    if dtype == torch.float32:
        assert result.agrees.all(axis=1).tolist() == [True, False, True]
