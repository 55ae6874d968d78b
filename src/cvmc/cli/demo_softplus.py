"""The mean of log(1 + e^Z) for a normal Z, by quadrature and by simulation."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

import cvmc
from cvmc.cli.demo_result import Case, Demo
from cvmc.core.arrays import Array
from cvmc.views.page import Picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOC, _SCALE = 0.5, 1.5
_DRAWS, _PICTURED_DRAWS = 1_000_000, 30
_LENGTHS, _REPEATS = (300, 1000, 3000, 10_000), 200
_MEANS = {
    "Z - 0.5": cvmc.Mean(0.0, reason="Z has mean 0.5"),
    "(Z - 0.5)^2 - 2.25": cvmc.Mean(0.0, reason="Z has variance 2.25"),
}
_NAMES = ("plain mean", "one control", "two controls", "Taylor coefficients")


def softplus(seed: int) -> Demo:
    began, rng = time.perf_counter(), np.random.default_rng(seed)
    truth, best, taylor, variances = _by_quadrature()
    z = rng.normal(_LOC, _SCALE, _DRAWS)
    estimates = [*_estimates(z), _estimate(z, 2, coefficients=taylor)]
    errors = _error_curves(rng, truth)
    logs = np.log([list(curve.values()) for curve in errors.values()])
    slopes = np.polyfit(np.log(_LENGTHS), logs.T, 1)[0]
    apart = np.exp((logs[0] - logs).mean(axis=1))
    exact_apart = np.sqrt(variances[0] / variances)
    z = rng.normal(_LOC, _SCALE, _PICTURED_DRAWS)
    sample = cvmc.estimate({"log(1 + exp Z)": np.logaddexp(0, z)}, {"Z": z}, _LOC)
    introduction = (
        f"Z is normal with mean {_LOC} and standard deviation {_SCALE}. What is the mean of "
        f"log(1 + exp Z)? By quadrature it is {truth:.12f}. The controls are "
        f"{' and '.join(_MEANS)}, which have mean zero. From {_DRAWS:,} draws:"
    )
    lessons = [
        f"The best coefficients are {best[0]:.6f} and {best[1]:.6f}; the fit found "
        f"{' and '.join(f'{b:.4f}' for b in estimates[2].coefficients)}. Taylor's, "
        f"{taylor[0]:.6f} and {taylor[1]:.6f}, suit only the centre, and gain far less.",
        f"Controls lower the error curve and leave its slope at -1/2. Over {_REPEATS} runs of each "
        f"length, the slopes were {', '.join(f'{slope:.2f}' for slope in slopes)}, and the error "
        f"fell {apart[1]:.1f}x with one control and {apart[2]:.1f}x with two. In theory it falls "
        f"by the square roots of the gains: {exact_apart[1]:.1f}x and {exact_apart[2]:.1f}x.",
    ]
    pictures = [
        Picture(
            "Read the line at the known mean",
            f"The Z of these {_PICTURED_DRAWS} draws missed its mean, and the line says by how "
            "much the values missed theirs.",
            partial(cvmc.plot.mechanism, sample),
        ),
        Picture(
            "The same slope, a lower error",
            f"Each dot is the root mean square error of {_REPEATS} runs. The dotted lines are "
            "the theory, by quadrature.",
            partial(_draw_errors, errors, variances),
        ),
    ]
    more = {
        "exact_coefficients": best,
        "error_curves": [
            {"name": name, "n": _LENGTHS, "rmse": np.exp(log), "slope": slope, "below_plain": ratio}
            for name, log, slope, ratio in zip(errors, logs, slopes, apart)
        ],
    }
    cases = list(map(Case, _NAMES, estimates, variances))
    details = {"seed": seed, "seconds": time.perf_counter() - began}
    title = "Softplus: why controls work"
    return Demo(title, introduction, truth, cases, estimates[2], lessons, pictures, more, details)


def _controls(z: Array | float) -> Array:
    return np.array([z - _LOC, (z - _LOC) ** 2 - _SCALE**2])


def _by_quadrature() -> tuple[float, Array, Array, Array]:
    """The mean; the best and the Taylor coefficients; and the variance of each estimator."""
    from scipy.integrate import quad_vec

    def mean_of(function: Callable[[float], Array]) -> Array:
        def weighted(x: float) -> Array:
            return np.asarray(function(_LOC + _SCALE * x) * np.exp(-x * x / 2) / np.sqrt(2 * np.pi))

        return quad_vec(weighted, -np.inf, np.inf, epsrel=1e-13)[0]

    truth = float(mean_of(lambda z: np.logaddexp(0, z)))
    covariance = mean_of(
        lambda z: np.outer(*[np.append(np.logaddexp(0, z) - truth, _controls(z))] * 2)
    )
    best = np.linalg.solve(covariance[1:, 1:], covariance[1:, 0])
    slope = 1 / (1 + np.exp(-_LOC))
    taylor = np.array([slope, slope * (1 - slope) / 2])
    # The controls are uncorrelated, so the first keeps its coefficient when it is alone.
    mixes = np.c_[np.ones(4), -np.array([(0, 0), (best[0], 0), best, taylor])]
    return truth, best, taylor, np.diag(mixes @ covariance @ mixes.T)


def _estimate(z: Array, count: int, coefficients: Array | None = None) -> cvmc.Estimate:
    controls = dict(zip(list(_MEANS)[:count], _controls(z)))
    means = {name: _MEANS[name] for name in controls}
    return cvmc.estimate(np.logaddexp(0, z), controls, means, coefficients=coefficients)


def _estimates(z: Array) -> list[cvmc.Estimate]:
    linear = _estimate(z, 1)
    return [linear.plain, linear, _estimate(z, 2)]


def _error_curves(rng: np.random.Generator, truth: float) -> dict[str, dict[int, float]]:
    curves: dict[str, dict[int, float]] = {name: {} for name in _NAMES[:3]}
    for n in _LENGTHS:
        runs = (_estimates(rng.normal(_LOC, _SCALE, n)) for _ in range(_REPEATS))
        misses = np.array([[each.value - truth for each in run] for run in runs])
        for curve, error in zip(curves.values(), np.sqrt((misses**2).mean(axis=0))):
            curve[n] = error
    return curves


def _draw_errors(errors: dict[str, dict[int, float]], variances: Array, ax: "Axes") -> None:
    cvmc.plot.convergence(errors, ax)
    ends = np.array([_LENGTHS[0] / 1.5, _LENGTHS[-1] * 1.5])
    for curve, variance in zip(list(ax.lines), variances):
        ax.plot(ends, np.sqrt(variance / ends), color=curve.get_color(), linestyle=":")
    n = np.sqrt(_LENGTHS[0] * _LENGTHS[1])
    for variance, at in zip(variances[1:3], (n, 3.2 * n)):
        top, bottom = np.sqrt(variances[0] / at), np.sqrt(variance / at)
        ax.annotate("", (at, bottom), (at, top), arrowprops={"arrowstyle": "->"})
        ax.text(at * 1.05, bottom * 1.5, f"√{variances[0] / variance:.0f}")
    ax.set_ylabel("root mean square error")
