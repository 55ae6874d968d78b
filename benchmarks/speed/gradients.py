"""Gradient estimators against BlackJAX, NumPyro and Pyro, all with 16 draws."""

import jax
import numpy as np
import numpyro
import pyro
import torch
from jax.flatten_util import ravel_pytree
from scipy import optimize

import cvmc
from benchmarks.harness import Row, best_times
from benchmarks.speed import _gradient_models as models
from benchmarks.speed._gradient_runs import (
    DRAWS,
    Runner,
    blackjax_stl,
    ours,
    step_seconds,
    steps_to_reach,
)

COST = "variance x s"


def rows():
    torch.set_num_threads(1)
    model = models.breast_cancer()
    runners = Runner(model, ours(model)), Runner(model, blackjax_stl(model))
    middle = runners[0].stages["middle"][0]
    yield from noise_rows(model, runners, "BlackJAX", ["start", "middle", "end"], 4)
    yield training_row(model, runners)
    first, second = (runner.compile_seconds for runner in runners)
    yield Row(f"compiling a training loop; {model.name}", first, "BlackJAX", second, None)
    yield from pyro_rows(model, middle)
    yield numpyro_row(model, middle)
    for model, peer, theirs in [
        (models.wide_logistic(), "BlackJAX", blackjax_stl),
        (models.amortised(), "BlackJAX", blackjax_stl),
        (models.variable_selection(), "leave-one-out", lambda m: ours(m, "leave-one-out")),
    ]:
        runners = Runner(model, ours(model)), Runner(model, theirs(model))
        yield from noise_rows(model, runners, peer, ["end"], 2)


def noise_rows(model, runners, peer, stages, target):
    times = step_seconds(*runners)
    for stage in stages:
        first, second = (r.variance(stage, runners[0]) * took for r, took in zip(runners, times))
        yield Row(f"gradient at the {stage}; {model.name}", first, peer, second, target, COST)


def training_row(model, runners):
    x, y = (array.astype(float) for array in models.breast_cancer_data())
    signed, (nodes, weights) = x * (2 * y[:, None] - 1), np.polynomial.hermite_e.hermegauss(24)

    def loss(flat):
        """The exact −ELBO: each row's margin is normal, so quadrature serves."""
        loc, log_scale = flat.reshape(2, -1)
        variance = (2 * log_scale).exp()
        rows = torch.tensor(signed)
        margins = (rows @ loc)[:, None] + (rows**2 @ variance).sqrt()[:, None] * torch.tensor(nodes)
        fit = torch.nn.functional.logsigmoid(margins).sum(0) @ torch.tensor(weights / weights.sum())
        return 0.5 * (loc @ loc + variance.sum()) - log_scale.sum() - fit

    def with_gradient(flat):
        return [x.numpy() for x in torch.func.grad_and_value(loss)(torch.tensor(flat))[::-1]]

    least = optimize.minimize(with_gradient, np.zeros(2 * x.shape[1]), jac=True).fun

    def is_close(params):
        flat = np.concatenate([params["loc"], params["log_scale"]], dtype=float)
        return loss(torch.tensor(flat)) < least + 0.01

    times = step_seconds(*runners)
    first, second = (steps_to_reach(r, is_close) * took for r, took in zip(runners, times))
    return Row(f"to within 0.01 nat of the best ELBO; {model.name}", first, "BlackJAX", second, 3)


def regression(ppl, x, y, read):
    """The model and a mean-field guide, in Pyro or NumPyro."""
    dist = ppl.distributions

    def model():
        w = ppl.sample("w", dist.Normal(0 * x[0], 1.0).to_event(1))
        ppl.sample("y", dist.Bernoulli(logits=w @ x.T).to_event(1), obs=y)

    return model, lambda: ppl.sample("w", dist.Normal(*read()).to_event(1))


def pyro_rows(problem, params):
    x, y = map(torch.tensor, models.breast_cancer_data())
    loc, log_scale = leaves = [torch.tensor(np.array(p)).requires_grad_() for p in params.values()]
    model, guide = regression(pyro, x, y, lambda: (loc, log_scale.exp()))
    signed, elbo = x * (2 * y[:, None] - 1), cvmc.gradients.torch.Elbo(n_draws=DRAWS)
    drop_in = cvmc.gradients.pyro.Elbo(n_draws=DRAWS)
    trace = pyro.infer.Trace_ELBO(DRAWS, max_plate_nesting=0, vectorize_particles=True)

    def log_joint(w):
        return torch.nn.functional.logsigmoid(signed @ w).sum() - 0.5 * w @ w

    def gradients(loss, count):
        return torch.stack([torch.cat(torch.autograd.grad(loss(), leaves)) for _ in range(count)])

    losses = {
        "PyTorch": lambda: elbo(log_joint, torch.distributions.Normal(loc, log_scale.exp())),
        "Pyro loss": lambda: drop_in.differentiable_loss(model, guide),
        "peer": lambda: trace.differentiable_loss(model, guide),
    }
    torch.manual_seed(0)
    variances = [float(gradients(loss, 400)[100:].var(0).sum()) for loss in losses.values()]
    times = best_times(*(lambda loss=loss: gradients(loss, 20) for loss in losses.values()))
    *costs, theirs = np.multiply(variances, times) / 20
    for name, cost in zip(losses, costs):
        work = f"{name} gradient at the middle; {problem.name}"
        yield Row(work, cost, "Pyro's vectorised Trace_ELBO", theirs, 20, COST)


def numpyro_row(problem, params):
    def read():
        loc, log_scale = (numpyro.param(name, value) for name, value in params.items())
        return loc, jax.numpy.exp(log_scale)

    program = regression(numpyro, *map(jax.numpy.asarray, models.breast_cancer_data()), read)

    def gradients(kind, loss):
        """Each step of unit gradient descent starts from the same parameters."""
        svi = kind(*program, numpyro.optim.SGD(1.0), loss)
        first = svi.init(jax.random.key(0))

        def step(state, _):
            state, _ = svi.update(state._replace(optim_state=first.optim_state))
            return state, ravel_pytree(svi.get_params(state))[0]

        run = jax.jit(lambda state: jax.lax.scan(step, state, length=600)[1])
        return lambda: np.asarray(run(first), float)

    calls = [
        gradients(cvmc.gradients.numpyro.SVI, cvmc.gradients.numpyro.Elbo(n_draws=DRAWS)),
        gradients(numpyro.infer.SVI, numpyro.infer.Trace_ELBO(DRAWS)),
    ]
    variances = [call()[100:].var(axis=0).sum() for call in calls]
    first, second = np.multiply(variances, best_times(*calls)) / 600
    work = f"NumPyro loss gradient at the middle; {problem.name}"
    return Row(work, first, "NumPyro's Trace_ELBO", second, 2, COST)
