"""The options that every estimator shares, and the limits of size."""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, get_args

from cvmc.core.errors import InputError

FitName = Literal["auto", "ols", "ridge", "unbiased", "long-run"]
RowOrder = Literal["serial", "arbitrary"]
ErrorName = Literal["jackknife", "textbook"]

# The jackknife keeps 64 matrices of controls by controls: 2 GB at this limit.
MOST_CONTROLS = 2_000
# With few rows the fit works in the rows' own space, so more controls are affordable.
MOST_CONTROLS_ON_FEW_ROWS = 20_000


@dataclass(frozen=True)
class Options:
    """How to fit and how to measure the error; `cvmc.estimate` describes each."""

    fit: FitName = "auto"
    coefficients: Any = None
    row_order: RowOrder = "serial"
    error: ErrorName = "jackknife"
    check_means: bool = True

    def __post_init__(self) -> None:
        require_choice("fit", self.fit, get_args(FitName))
        require_choice("row_order", self.row_order, get_args(RowOrder))
        require_choice("error", self.error, get_args(ErrorName))
        if self.coefficients is not None and self.fit != "auto":
            raise InputError(
                f"fit={self.fit!r} would fit the coefficients, but coefficients fixes them. "
                "Give one or the other."
            )


def require_choice(name: str, given: object, choices: Collection[str]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise InputError(f"{name} is {given!r}. Choose from {', '.join(map(repr, choices))}.")


def require_confidence_level(level: float) -> None:
    if not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"confidence_level is {level!r}. Give a fraction, such as 0.95.")


def require_affordable(rows: int, controls: int) -> None:
    """Refuse a regression whose jackknife would not fit in memory."""
    if controls > (MOST_CONTROLS if rows > MOST_CONTROLS else MOST_CONTROLS_ON_FEW_ROWS):
        raise InputError(
            f"{controls:,} controls on {rows:,} rows is past the limit of {MOST_CONTROLS:,} "
            f"controls ({MOST_CONTROLS_ON_FEW_ROWS:,} with at most {MOST_CONTROLS:,} rows). Choose "
            "the controls that matter, or combine them into fewer columns: any fixed linear "
            "combination has a known mean too."
        )
