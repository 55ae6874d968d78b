"""The kinds of control that `cvmc.expect` can build for a distribution."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from cvmc.controls.orthogonal import MOST_ORDER
from cvmc.controls.stein_gradients import require_order
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice

Derivatives = Literal["differences", "jax", "torch"]


@dataclass(frozen=True)
class Polynomials:
    """The distribution's orthogonal polynomials: Hermite for a normal, Legendre for a uniform.

    A coordinate stops at the last degree that has a finite variance. One with no variance at all,
    such as a Cauchy, gets Legendre polynomials of its distribution function, which are bounded.

    Parameters
    ----------
    order : int
        The highest total degree, up to 10.
    interactions : bool
        Whether to include products of different coordinates.

    Examples
    --------
    >>> import cvmc
    >>> from scipy import stats
    >>> cubics, law = cvmc.controls.Polynomials(3), stats.gamma(5)
    >>> result = cvmc.expect(np.sqrt, law, controls=cubics, points="random", n=1000, rng=1)
    >>> [control.name for control in result.controls]
    ['P1(x)', 'P2(x)', 'P3(x)']
    """

    order: int = 2
    _: KW_ONLY
    interactions: bool = True

    def __post_init__(self) -> None:
        require_order("order", self.order, least=1, most=MOST_ORDER)


@dataclass(frozen=True)
class Taylor:
    """The linear and quadratic terms of the function's expansion about the distribution's mean.

    They cost two columns an output in any dimension, where `Polynomials` of order 2 cost
    d(d + 3)/2. A poor derivative loses variance reduction, but never adds bias.

    Parameters
    ----------
    order : {1, 2}
    gradient, hessian : array or callable, optional
        The derivatives at the mean, or functions of one point that give them: shapes (d,) and
        (d, d), with a leading axis for several outputs. Any that is missing is computed.
    derivatives : {"differences", "jax", "torch"}
        How to compute them. With a framework, the function receives that framework's arrays.
    coefficients : {"fitted", "taylor"}
        Whether each term is scaled by regression, or enters as it is.

    Examples
    --------
    >>> import cvmc
    >>> from scipy import stats
    >>> tangent = cvmc.controls.Taylor(1, gradient=np.exp, coefficients="taylor")
    >>> law = stats.norm(0, 0.1)
    >>> result = cvmc.expect(np.exp, law, controls=tangent, points="random", n=4000, rng=1)
    >>> 150 < result.variance_reduction_factor < 250
    True
    """

    order: int = 2
    _: KW_ONLY
    gradient: Any = None
    hessian: Any = None
    derivatives: Derivatives = "differences"
    coefficients: Literal["fitted", "taylor"] = "fitted"

    def __post_init__(self) -> None:
        require_order("order", self.order, least=1, most=2)
        require_choice("derivatives", self.derivatives, get_args(Derivatives))
        require_choice("coefficients", self.coefficients, ("fitted", "taylor"))


@dataclass(frozen=True)
class SteinField:
    """The Stein control ``div h + h·s`` of your own field h, with s from the distribution.

    `h` times the density must vanish at the edge of the support, and the density must be
    continuous inside it.

    Parameters
    ----------
    h : callable
        Takes the draws as the function does. Returns their shape for one field; for k fields,
        (n, k) with a univariate distribution and (n, k, d) otherwise.
    divergence, score : callable, optional
        Functions of the draws, for the sum of ∂h_i/∂x_i and the gradient of the log density. Any
        that is missing is found by differences.

    Examples
    --------
    >>> import cvmc
    >>> from scipy import stats
    >>> field = cvmc.controls.SteinField(np.sin, divergence=np.cos)
    >>> result = cvmc.expect(np.cos, stats.norm(), controls=field, points="random", n=1000, rng=1)
    >>> result.variance_reduction_factor > 3
    True
    """

    h: Callable[[Any], Any]
    divergence: Callable[[Any], Any] | None = None
    _: KW_ONLY
    score: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            if not callable(given) and (name == "h" or given is not None):
                raise InputError(
                    f"{name} is {given!r:.60}. Give a function of the draws; for values at draws "
                    "that you already have, use cvmc.controls.stein."
                )
