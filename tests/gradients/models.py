"""Small problems with exact gradients, each written once for both frameworks."""

import math

import numpy as np
import pytest

torch = pytest.importorskip("torch")
dist = torch.distributions

PARAMS = {
    "normal": {"loc": [0.3, -0.5], "log_scale": [-0.2, -0.6]},
    "full-normal": {"loc": [0.3, -0.5], "scale_tril": [[0.8, 0.0], [-0.4, 0.5]]},
    "gamma": {"log_concentration": [1.2, 0.8], "log_rate": [0.5, 0.9]},
    "bernoulli": {"logits": [0.4, -1.0]},
    "categorical": {"logits": [[0.4, -1.0, 0.0], [1.0, 0.2, -0.5]]},
}
SCORE = ["score", "moving-average", "leave-one-out", "black-box"]
PATH = ["pathwise", "stl", "weighted-stl"]
NORMAL = ["score-delta", "centred", "delta", "quadratic"]
METHODS = {
    "normal": ["auto", *SCORE, *PATH, *NORMAL],
    "full-normal": ["auto", *SCORE, *PATH, *NORMAL],
    "gamma": ["auto", *SCORE, *PATH],
    "bernoulli": ["auto", *SCORE],
    "categorical": ["auto", *SCORE],
}


def curved(z, weight=1.0):
    """Coupled, and far from quadratic. It needs arithmetic alone, and takes any leading axes."""
    a, b = z[..., 0] * 1.0, z[..., 1] * 1.0
    return weight / (1 + 0.2 * (a + b) ** 2) - 0.5 * (a - 1) ** 2 - b * b + 0.6 * a * b - 3


def tensors(family, rows=None):
    """With `rows`, that many copies: each row's gradient is an independent replicate."""
    arrays = {name: torch.tensor(x, dtype=torch.float64) for name, x in PARAMS[family].items()}
    if rows:
        arrays = {name: x.expand(rows, *x.shape).clone() for name, x in arrays.items()}
    return {name: x.requires_grad_() for name, x in arrays.items()}


def distribution(family, params):
    first, *rest = params.values()
    if family == "full-normal":
        return dist.MultivariateNormal(first, scale_tril=rest[0].tril())
    make = {
        "normal": lambda: dist.Normal(first, rest[0].exp()),
        "gamma": lambda: dist.Gamma(first.exp(), rest[0].exp()),
        "bernoulli": lambda: dist.Bernoulli(logits=first),
        "categorical": lambda: dist.Categorical(logits=first),
    }
    return dist.Independent(make[family](), 1)


def grid(family, q, points=80):
    """Fixed nodes with differentiable weights: enumeration, or the trapezium rule."""
    if family in ("bernoulli", "categorical"):
        axis = torch.arange(2.0 if family == "bernoulli" else 3.0).double()
        widths = torch.ones_like(axis)
    else:
        axis = torch.linspace(*((-7, 3.5) if family == "gamma" else (-6, 6)), points).double()
        widths = torch.full_like(axis, float(axis[-1] - axis[0]) / (points - 1))
        if family == "gamma":
            axis, widths = axis.exp(), widths * axis.exp()
    nodes = torch.cartesian_prod(axis, axis)
    return nodes, q.log_prob(nodes).exp() * torch.outer(widths, widths).ravel()


def exact(family, objective, function=curved):
    """The loss, and its gradient for the family's parameters and for the function's weight."""
    params, weight = tensors(family), torch.ones((), dtype=torch.float64, requires_grad=True)
    q = distribution(family, params)
    nodes, masses = grid(family, q, 28 if objective == "ImportanceWeighted" else 80)
    values = function(nodes, weight)
    if objective == "Expectation":
        loss = masses @ values
    elif objective == "Elbo":
        loss = -masses @ (values - q.log_prob(nodes))
    else:  # of two draws
        logs = values - q.log_prob(nodes)
        loss = -masses @ (torch.logaddexp(logs[:, None], logs) - math.log(2)) @ masses
    return loss.item(), flat(torch.autograd.grad(loss, [*params.values(), weight]))


def flat(arrays, leading=()):
    return np.concatenate([np.reshape(np.asarray(x), (*leading, -1)) for x in arrays], axis=-1)


def replicates(estimator, family, rows, function=curved):
    """One step's mean loss, and a gradient for each of `rows` copies of the problem."""
    params = tensors(family, rows)
    weight = torch.ones(rows, dtype=torch.float64, requires_grad=True)
    loss = estimator(function, distribution(family, params), weight)
    grads = torch.autograd.grad(loss, [*params.values(), weight], materialize_grads=True)
    return loss.item() / rows, flat(grads, (rows,))


def taught(estimator, family, steps=30, function=curved):
    for _ in range(steps):
        replicates(estimator, family, 8, function)
    return estimator.eval()


def cases(families=METHODS):
    return [(family, method) for family in families for method in METHODS[family]]
