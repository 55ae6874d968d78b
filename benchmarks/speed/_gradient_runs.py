"""How a gradient estimator's noise and time are measured."""

import time
from functools import cached_property

import blackjax
import jax
import numpy as np
import optax
from jax import numpy as jnp
from jax.flatten_util import ravel_pytree

import cvmc
from benchmarks.harness import best_times

DRAWS = 16
# The likeliest come first, so that the others can be abandoned sooner.
RATES = (0.003, 0.014, 0.01, 0.002, 0.0014, 0.02, 0.005)


def ours(model, method="auto"):
    """The first state, and a map of (key, params, state) to the gradient and the next state."""
    elbo = cvmc.gradients.jax.Elbo(model.log_joint, method=method, n_draws=DRAWS, **model.options)
    return elbo.init(model.start), lambda *arguments: elbo.loss_and_grad(*arguments)[1:]


def blackjax_stl(model):
    """BlackJAX's own step, with an optimiser that only hands back the gradient."""
    reveal = optax.GradientTransformation(
        lambda _: None, lambda grads, *_: (jax.tree.map(jnp.zeros_like, grads), grads)
    )

    def gradient(key, params, state):
        before = blackjax.vi.meanfield_vi.MFVIState(params["loc"], params["log_scale"], None)
        after, _ = blackjax.vi.meanfield_vi.step(key, before, model.log_joint, reveal, DRAWS)
        return dict(zip(("loc", "log_scale"), after.opt_state)), state

    return {}, gradient


class Runner:
    """One compiled loop of Adam steps. At a learning rate of zero it measures the noise."""

    def __init__(self, model, estimator, length=100):
        self.length, (self.fresh, gradient), adam = length, estimator, optax.scale_by_adam()
        self.first = model.start, self.fresh, adam.init(model.start)

        def run(carry, key, rate):
            def step(carry, key):
                params, state, moments = carry
                grads, state = gradient(key, params, state)
                moves, moments = adam.update(grads, moments)
                params = jax.tree.map(lambda p, move: p - rate * move, params, moves)
                return (params, state, moments), ravel_pytree(grads)[0]

            return jax.lax.scan(step, carry, jax.random.split(key, length))

        began = time.perf_counter()
        self.run = jax.jit(run).lower(self.first, jax.random.key(0), 0.0).compile()
        self.compile_seconds = time.perf_counter() - began
        self.warm, _ = self.run(self.first, jax.random.key(0), 0.01)

    @cached_property
    def stages(self):
        """The parameters and the state at the start, and after 200 and 2,000 Adam steps."""
        path = [self.first]
        for key in jax.random.split(jax.random.key(0), 2000 // self.length):
            path.append(self.run(path[-1], key, 0.01)[0])
        return {"start": path[0], "middle": path[200 // self.length], "end": path[-1]}

    def variance(self, stage, guide, loops=5):
        """Summed over the coordinates, at the parameters that `guide` has at this stage.

        The state is this runner's own at that stage, after one more loop of learning there.
        """
        state = self.stages[stage][1] if self.fresh else self.fresh
        carry, grads = (guide.stages[stage][0], state, self.first[2]), []
        for key in jax.random.split(jax.random.key(1), loops + 1):
            carry, some = self.run(carry, key, 0.0)
            grads.append(np.asarray(some, float))
        return float(np.concatenate(grads[1:]).var(axis=0, ddof=1).sum())


def step_seconds(*runners, seconds=0.5):
    key = jax.random.key(2)
    calls = [lambda r=r: jax.block_until_ready(r.run(r.warm, key, 0.01)) for r in runners]
    return [took / r.length for took, r in zip(best_times(*calls, seconds=seconds), runners)]


def steps_to_reach(runner, is_close):
    """The median of three seeds' steps until `is_close(params)`, at the best constant rate."""
    best = 15_000
    for rate in RATES:
        carries, done = dict.fromkeys(range(3), runner.first), 0
        while len(carries) > 1 and done < best:
            done += runner.length
            for seed, carry in list(carries.items()):
                carries[seed], _ = runner.run(carry, jax.random.key(3 * done + seed), rate)
                if is_close(carries[seed][0]):
                    del carries[seed]
        best = done
    return best
