"""What is known about a control's mean."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any


from cvmc.core.arrays import Array


@dataclass(frozen=True, eq=False)
class Mean:
    """The mean of a control, with why it is known or how noisy it is.

    Parameters
    ----------
    value : float, sequence or mapping
        One mean, or one for each control.
    standard_error : float, sequence or mapping, optional
        The error of a mean that was itself estimated, independently of the sample and of the
        other means. The coefficient then shrinks, and the interval includes that noise.
    reason : str, optional
        Why the mean holds. It is kept in the result, for whoever checks the work.

    Examples
    --------
    >>> import cvmc
    >>> draws = np.random.default_rng(1).random(1000)
    >>> half = cvmc.Mean(0.5, reason="uniform on [0, 1]")
    >>> cvmc.estimate(draws**2, draws, half).controls[0].reason
    'uniform on [0, 1]'
    """

    value: float | Sequence[float] | Mapping[str, float] | Array
    _: KW_ONLY
    standard_error: float | Sequence[float] | Mapping[str, float] | Array = 0.0
    reason: str | None = None
    draws: Any = field(default=None, repr=False)
