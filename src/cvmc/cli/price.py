"""`cvmc price`: an Asian option under Black-Scholes."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from cvmc.cli.output import DEFAULT_OUTPUT, Output
from cvmc.core.errors import InputError

_Numbers = Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())]


def run(
    *,
    spot: float,
    strike: Annotated[list[str], Parameter(consume_multiple=True, negative=())],
    rate: float,
    volatility: float,
    maturity: float | None = None,
    fixings: int | None = None,
    fixing_times: _Numbers = None,
    kind: Literal["call", "put"] = "call",
    dividend: float = 0.0,
    payment_time: float | None = None,
    past: _Numbers = None,
    greeks: Annotated[bool, Parameter(negative=())] = False,
    method: Literal["auto", "geometric", "plain"] = "auto",
    n: Annotated[int | None, Parameter(name=["--n", "-n"])] = None,
    atol: float | None = None,
    rtol: float | None = None,
    seconds: float | None = None,
    max_n: int | None = None,
    seed: int | None = None,
    checkpoint: Path | None = None,
    output: Output = DEFAULT_OUTPUT,
) -> None:
    """Price an arithmetic Asian option under Black-Scholes.

    Parameters
    ----------
    spot
        Today's price of the asset.
    strike
        The fixed strike that the average is set against, or several, separated by spaces or commas.
    rate
        The interest rate, continuously compounded: 0.05 for 5%.
    volatility
        The yearly volatility: 0.2 for 20%.
    maturity
        Years to the last fixing.
    fixings
        How many evenly spaced fixings end at the maturity. Today is not one of them.
    fixing_times
        In place of those two: each fixing's time in years, separated by spaces or commas.
    kind
        Whether it pays on an average above the strike, or below it.
    dividend
        The continuous dividend yield.
    payment_time
        Years to the payment, if it is later than the last fixing.
    past
        The prices already fixed, separated by spaces or commas.
    greeks
        Add delta, gamma and vega.
    method
        Conditioning with Sobol points, paths with the geometric control, or plain paths.
    n
        Stop after this many paths.
    atol
        Stop when the interval is within this distance of each value.
    rtol
        The same, as a fraction of each value. Without any other goal it is 0.001.
    seconds
        Stop after this much time.
    max_n
        The most paths to spend on a tolerance.
    seed
        Makes the run repeatable.
    checkpoint
        Save the run in this file, and resume from it.
    """
    from cvmc.pricing import asian

    if checkpoint is not None and output.writes_to(checkpoint):
        raise InputError(f"--report would replace the checkpoint {checkpoint}. Give another name.")
    strikes = _numbers("--strike", strike)
    result = asian(
        spot=spot,
        strike=strikes[0] if len(strikes) == 1 else strikes,
        rate=rate,
        volatility=volatility,
        fixing_times=_times(maturity, fixings, fixing_times, is_seasoned=past is not None),
        kind=kind,
        dividend=dividend,
        payment_time=payment_time,
        past=_numbers("--past", past),
        greeks=greeks,
        method=method,
        n=n,
        atol=atol,
        rtol=rtol,
        seconds=seconds,
        max_n=max_n,
        confidence_level=output.confidence_level,
        rng=seed,
        checkpoint=checkpoint,
    )
    output.show(result)


def _times(
    maturity: float | None, fixings: int | None, listed: list[str] | None, is_seasoned: bool
) -> list[float]:
    from cvmc.pricing.asian_option import MOST_FIXINGS

    if maturity is None and fixings is None and (listed or is_seasoned):
        return _numbers("--fixing-times", listed)
    if listed or maturity is None or fixings is None:
        raise InputError("Give either --maturity and --fixings, or --fixing-times.")
    if not (maturity > 0 and 0 < fixings <= MOST_FIXINGS):
        raise InputError(
            f"--maturity is {maturity:g} and --fixings is {fixings:,}. Give a positive time, and "
            f"from 1 to {MOST_FIXINGS:,} fixings."
        )
    return [maturity * (count / fixings) for count in range(1, fixings + 1)]


def _numbers(option: str, words: list[str] | None) -> list[float]:
    try:
        return [float(number) for word in words or () for number in word.split(",") if number]
    except ValueError as error:
        raise InputError(f"{option}: {error}. Give numbers, such as 0.25,0.5.") from None
