import os

import numpy as np
import pytest

import cvmc
from cvmc.mcmc import summary
from tests.adapters.truth import SCALE, assert_moments, assert_same_table
from tests.assertions import codes

blackjax = pytest.importorskip("blackjax")
jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("ignore::cvmc.EstimateWarning")

LOGISTIC = {f"w.b[{j}]": (j, np.pi / 3**0.5) for j in range(2)}
START = {"log_s": jnp.zeros(()), "w": {"b": jnp.zeros(2)}}


def log_density(position):
    logistic = jax.scipy.stats.logistic.logpdf(position["w"]["b"], jnp.arange(2))
    return 3 * position["log_s"] - 2 * jnp.exp(position["log_s"]) + logistic.sum()


def constrained(draws):
    return {"s": np.exp(draws["log_s"])}


def sample(algorithm, start, chains, draws):
    """States and infos with axes (chain, draw), after 100 steps of warm-up."""

    def chain(key):
        run = blackjax.util.run_inference_algorithm
        return run(key, algorithm, 100 + draws, initial_state=algorithm.init(start))[1]

    keys = jax.random.split(jax.random.key(int(os.environ.get("CVMC_TEST_SEED", "1"))), chains)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, 100:], jax.jit(jax.vmap(chain))(keys))


@pytest.fixture(scope="module")
def history():
    return sample(blackjax.nuts(log_density, 0.4, jnp.array([0.4, 3.0, 3.0])), START, 64, 500)


def select(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def test_states_and_infos(history):
    states, infos = select(history, slice(4))
    table = summary((states, infos), derived=constrained)
    assert table.names == ("log_s", "w.b[0]", "w.b[1]", "s")
    assert_moments(table, {**SCALE, **LOGISTIC}, least_gain=3)
    assert table.divergences == infos.is_divergent.sum()


@pytest.mark.parametrize(("chains", "draws"), [(3, 400), (64, 40)])
def test_the_axis_of_time_is_found_on_either_side(history, chains, draws):
    states = select(history[0], np.s_[:chains, :draws])
    swapped = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states)
    one, other = summary(states), summary(swapped)
    assert one.chains == other.chains == chains
    assert np.array_equal(one.mean, other.mean)


def test_the_shapes_that_inference_loops_return(history):
    chain = select(history, 0)
    last, expected = select(chain[0], -1), summary(chain[0])
    steps = [select(chain[0], j) for j in range(500)]
    for output in ((last, chain), (last, chain[0]), steps, [chain[0]]):
        assert_same_table(expected, summary(output))
    assert summary([select(history, j) for j in range(2)]).chains == 2
    with pytest.raises(cvmc.InputError, match="states of every step"):
        summary(last)


def test_a_random_walk_takes_its_scores_from_the_log_density():
    walk = blackjax.additive_step_random_walk.normal_random_walk
    states, _ = sample(walk(log_density, jnp.array([0.8, 2.5, 2.5])), START, 2, 4000)
    with pytest.raises(cvmc.InputError, match="model=logdensity_fn"):
        summary(states)
    table = summary(states, model=log_density, derived=constrained)
    assert_moments(table, {**SCALE, **LOGISTIC}, least_gain=3)


def test_a_bound_inside_the_density_must_be_declared():
    def half_normal(x):
        return jnp.where(x > 0, -(x**2) / 2, -jnp.inf)

    states, _ = sample(blackjax.mala(half_normal, 0.5), jnp.ones(()), 2, 4000)
    with pytest.raises(cvmc.InputError, match="support"):
        summary(states)
    truth = {"x": ((2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5)}
    assert_moments(summary(states, support=(0, None)), truth, least_gain=3)


def test_another_model_than_the_one_sampled_is_refused():
    def tilted(rate):
        return lambda x: jnp.sum(rate * x - jnp.exp(x))

    walk = blackjax.additive_step_random_walk.normal_random_walk
    states, _ = sample(walk(tilted(2), 1.5), jnp.zeros(1), 4, 1000)
    with pytest.raises(cvmc.InputError, match=r"differs.*from the one recorded"):
        summary(states, model=tilted(2.08))
    assert_moments(summary(states, model=tilted(2)), {"x[0]": (0.422784, 0.803078)}, least_gain=10)


def test_a_jump_shows_in_the_states_alone():
    def stepped(x):
        return -(x**2) / 2 + jnp.where(x >= 0, 0, np.log(0.85))

    table = summary(sample(blackjax.mala(stepped, 0.8), jnp.ones(()), 4, 1000))
    assert "wrong-scores" in codes(table)
    assert_moments(table, {"x": (0.0647, 0.9979)})


def test_a_kernel_that_records_only_the_likelihood():
    def likelihood(x):
        return -jnp.sum((x - 1) ** 2) / 2

    kernel = blackjax.elliptical_slice(likelihood, mean=jnp.zeros(1), cov=jnp.ones(1))
    states, _ = sample(kernel, jnp.zeros(1), 2, 500)
    table = summary(states, model=lambda x: likelihood(x) - jnp.sum(x**2) / 2)
    assert_moments(table, {"x[0]": (0.5, 0.5**0.5)}, least_gain=10)
    assert "untested-scores" in codes(table)


def test_divergences_reveal_a_bound_across_coordinates():
    def ordered(x):
        return jnp.where(x[0] - x[1] < 3.2, -jnp.sum(x**2) / 2, -jnp.inf)

    history = sample(blackjax.nuts(ordered, 0.7, jnp.ones(3)), jnp.zeros(3), 4, 1000)
    for table in (summary(history), summary(history[0], model=ordered)):
        assert "wrong-scores" in codes(table)
        assert np.array_equal(table.mean, table.plain_mean)
