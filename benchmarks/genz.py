"""Genz's six families of integrands on the unit cube, with exact integrals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import integrate, special, stats

# The sum of the coefficients, which sets how hard each family is.
DIFFICULTY = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "continuous": 20.4,
    "discontinuous": 4.3,
}


@dataclass(frozen=True)
class Problem:
    """`f` maps (n, dimension) to (n,), and `spread` is about its standard deviation."""

    family: str
    dimension: int
    f: Callable
    truth: float
    spread: float


def problem(family, dimension, seed=0):
    rng = np.random.default_rng([seed, dimension, list(DIFFICULTY).index(family)])
    a, w = rng.random(dimension), rng.uniform(0.1, 0.9, dimension)
    a *= DIFFICULTY[family] / a.sum()
    f, truth = _MAKERS[family](a, w)
    return Problem(family, dimension, f, truth, f(rng.random((1 << 14, dimension))).std())


def _oscillatory(a, w):
    truth = np.cos(2 * np.pi * w[0] + a.sum() / 2) * np.prod(np.sinc(a / (2 * np.pi)))
    return lambda x: np.cos(2 * np.pi * w[0] + x @ a), truth


def _product_peak(a, w):
    truth = np.prod((np.arctan(a * (1 - w)) + np.arctan(a * w)) / a)
    return lambda x: 1 / (1 + (a * (x - w)) ** 2).prod(axis=1), truth


def _corner_peak(a, w):
    # (1 + s)^-(d+1) is the mean of exp(-T·s) for T ~ Gamma(d + 1).
    mixing = stats.gamma(len(a) + 1)
    truth = integrate.quad(
        lambda t: mixing.pdf(t) * special.exprel(-t * a).prod(),
        0,
        mixing.isf(1e-18),
        epsabs=0,
        epsrel=1e-13,
    )[0]
    return lambda x: (1 + x @ a) ** -(len(a) + 1.0), truth


def _gaussian(a, w):
    truth = np.prod(np.sqrt(np.pi) / (2 * a) * (special.erf(a * (1 - w)) + special.erf(a * w)))
    return lambda x: np.exp(-((x - w) ** 2 @ a**2)), truth


def _continuous(a, w):
    truth = np.prod(-(np.expm1(-a * w) + np.expm1(-a * (1 - w))) / a)
    return lambda x: np.exp(-(np.abs(x - w) @ a)), truth


def _discontinuous(a, w):
    ends = np.r_[w[:2], np.ones(len(a) - 2)]
    truth = np.prod(np.expm1(a * ends) / a)
    return lambda x: np.exp(x @ a) * ((x[:, 0] < w[0]) & (x[:, 1] < w[1])), truth


_MAKERS = dict(
    zip(
        DIFFICULTY,
        [_oscillatory, _product_peak, _corner_peak, _gaussian, _continuous, _discontinuous],
    )
)
