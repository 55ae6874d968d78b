"""Side-by-side timing. Each module in `speed/` has a `rows()` that yields `Row`s."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass

# BLAS's threads spin for about a tenth of a second after one side's call, on the other's cores.
SLOW, SETTLE = 0.01, 0.12


@dataclass(frozen=True)
class Row:
    """One piece of work. `ours` and `theirs` are costs in `unit`, where less is better."""

    work: str
    ours: float
    peer: str
    theirs: float | None
    target: float | None = 2.0
    unit: str = "s"
    peak_megabytes: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / self.ours


def best_times(*calls: Callable[[], object], seconds: float = 1.0, rounds: int = 3) -> list[float]:
    """The least time of each call, run in turn so that all meet the same noise.

    There are at least `rounds` rounds, the first of which warms up, and more within `seconds`.
    """
    best, done, deadline = [float("inf")] * len(calls), 0, time.perf_counter() + seconds
    while done < rounds or time.perf_counter() < deadline:
        for index, call in enumerate(calls):
            if SLOW < best[index] < float("inf"):
                time.sleep(SETTLE)
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
        done += 1
    return best


def peak_megabytes(call: Callable[[], object]) -> float:
    """The most memory that Python and NumPy hold during the call, beyond what they held before."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def race(
    work: str,
    ours: Callable[[], object],
    peer: str,
    theirs: Callable[[], object] | None,
    *,
    target: float | None = 2.0,
    rounds: int = 3,
) -> Row:
    """Time both, and measure our peak memory. `theirs` is None if the peer is not installed."""
    times = best_times(*([ours] if theirs is None else [ours, theirs]), rounds=rounds)
    their_time = None if theirs is None else times[1]
    return Row(work, times[0], peer, their_time, target, peak_megabytes=peak_megabytes(ours))


def heading(*names: str) -> None:
    """Begin a Markdown table."""
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")
