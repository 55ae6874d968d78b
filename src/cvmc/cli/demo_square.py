"""The mean of U² for a uniform U: one good control, and four ways to be disappointed."""

import time
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

import cvmc
from cvmc.cli.demo_result import Case, Demo
from cvmc.views.page import Picture
from cvmc.views.plot import canvas

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DRAWS, _PICTURED_DRAWS = 100_000, 20
_TRUTH, _WRONG_MEAN = 1 / 3, 0.6
_MEAN = cvmc.Mean(0.5, reason="uniform on (0, 1)")
_SYMMETRIC = (0.1, 0.3, 0.7, 0.9)


def uniform_square(seed: int) -> Demo:
    began, rng = time.perf_counter(), np.random.default_rng(seed)
    u, other = rng.random((2, _DRAWS))
    values, control = u**2, {"U": u}
    fitted = cvmc.estimate(values, control, _MEAN)
    fixed = partial(cvmc.estimate, values, coefficients=1)
    wrong = fixed(control, _WRONG_MEAN, check_means=False)
    cases = [
        Case("plain mean", fitted.plain, _variance(0)),
        Case("control U", fitted, _variance(1)),
        Case("wrong sign", fixed(control, _MEAN, coefficients=-1), _variance(-1)),
        Case("independent control", fixed(other, _MEAN), _variance(1, covariance=0)),
        Case("wrong mean", wrong, _variance(1)),
    ]
    shift, refusal = wrong.value - fixed(control, _MEAN).value, None
    try:
        fixed(control, _WRONG_MEAN)
    except cvmc.ControlMeanError as error:
        refusal = str(error)
    four = cvmc.estimate(np.square(_SYMMETRIC), _SYMMETRIC, _MEAN, coefficients=1)
    few = rng.random(_PICTURED_DRAWS)
    sample = cvmc.estimate({"U²": few**2}, {"U": few}, _MEAN)
    introduction = (
        "U is uniform on (0, 1). What is the mean of U^2? It is 1/3, and one draw has variance "
        "4/45. The control is U, whose mean is 1/2; its best coefficient is 1, which leaves a "
        f"variance of 1/180. From {_DRAWS:,} draws:"
    )
    lessons = [
        f"Four symmetric points: at U = {', '.join(map(str, _SYMMETRIC))} the plain mean is "
        f"{four.plain.value:.4g} and the adjusted mean is {four.value:.4g}. A control corrects "
        "only the error that its own sample mean reveals, and here that is exactly 1/2.",
        "Wrong sign: a coefficient of -1 adds the noise that it should remove, for a variance of "
        "61/180. Independent control: a coefficient of 1 on an unrelated uniform adds noise too, "
        "for 31/180. Both are still unbiased, and fitting the coefficient avoids both.",
        f"Wrong mean: declaring {_WRONG_MEAN} for U adds {shift:.4g} to the estimate, inside an "
        "interval as narrow as ever. That row needed check_means=False; by default cvmc refuses:",
        f"ControlMeanError: {refusal}",
    ]
    pictures = [
        Picture(
            "Read the line at the known mean",
            f"{_PICTURED_DRAWS} draws, and the move from their plain mean to the estimate.",
            partial(cvmc.plot.mechanism, sample),
        ),
        Picture(
            "Only a wrong mean misses",
            "Each case's 95% interval, beside the truth.",
            partial(_draw_cases, cases),
        ),
    ]
    more = {
        "symmetric_points": {"u": _SYMMETRIC, "plain_value": four.plain.value, "value": four.value},
        "wrong_mean": {"declared": _WRONG_MEAN, "shift": shift, "refusal": refusal},
    }
    details = {"seed": seed, "seconds": time.perf_counter() - began}
    title = "Uniform square: how controls go wrong"
    return Demo(title, introduction, _TRUTH, cases, fitted, lessons, pictures, more, details)


def _variance(coefficient: float, covariance: float = 1 / 12) -> float:
    """Of U² less a multiple of a uniform control, whose covariance with U² is given."""
    return 4 / 45 - 2 * coefficient * covariance + coefficient**2 / 12


def _draw_cases(cases: list[Case], ax: "Axes") -> None:
    """The wrong mean is so far off that, to scale, it would hide the others' widths."""
    canvas.axes_for(ax)
    *near, far = (case.estimate for case in cases)
    table = np.array([(each.value, *each.confidence_interval()) for each in near]).T
    canvas.intervals(ax, table, np.arange(len(near)), canvas.ADJUSTED)
    arrow = {"arrowstyle": "-|>", "color": canvas.PLAIN["color"], "linewidth": 1.8}
    at = ax.get_yaxis_transform()
    ax.annotate(
        f"{far.value:.4f}", (1, len(near)), (0.7, len(near)), at, va="center", arrowprops=arrow
    )
    ax.axvline(_TRUTH, color="black", linestyle=":")
    canvas.label_rows(ax, [case.name for case in cases])
    canvas.label_axes(ax, "95% interval; the dotted line is 1/3")
    ax.locator_params(axis="x", nbins=4)
