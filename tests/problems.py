"""Problems with exact answers. Each function gives (values, controls, means)."""

import numpy as np
from scipy.signal import lfilter
from scipy.special import eval_hermitenorm

SOFTPLUS_MEAN, SOFTPLUS_VARIANCE = 1.197046487946, 0.8539082174


def softplus(rng, n):
    z = rng.normal(0.5, 1.5, n)
    return np.logaddexp(0, z), np.c_[z, (z - 0.5) ** 2], [0.5, 2.25]


def uniform_square(rng, n):
    u = rng.random(n)
    return u**2, u, 0.5


def exponential(rng, n):
    """The mean is √e."""
    z = rng.standard_normal(n)
    return np.exp(z), eval_hermitenorm(np.arange(1, 5), z[:, None]), 0


def linear(rng, n, controls=3, targets=2):
    """The mean of each target is 1."""
    x = rng.standard_normal((n, controls))
    slopes = np.cos(np.arange(controls * targets)).reshape(controls, targets)
    return 1 + x @ slopes + 0.3 * rng.standard_normal((n, targets)), x + 2, np.full(controls, 2.0)


def autoregression(rng, n, correlation):
    """A stationary AR(1) chain of unit variance."""
    steps = rng.standard_normal(n) * np.sqrt(1 - correlation**2)
    steps[0] = rng.standard_normal()
    return lfilter([1], [1, -correlation], steps)
