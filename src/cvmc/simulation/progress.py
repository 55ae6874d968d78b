"""Tell the user how far a run has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

from cvmc.core.errors import InputError

Report: TypeAlias = Callable[[float, float | None], object]
ProgressOption: TypeAlias = bool | Report | None

# By default, runs shorter than this show nothing, and do not pay for loading the bar.
_QUIET_SECONDS = 1.0


@contextmanager
def reporting(progress: ProgressOption, unit: str = "draws") -> Iterator[Report]:
    """Yield `report(done, total)`, where `total` is the present forecast or None.

    `progress` is True for a bar on standard error, False for none, None for a bar on long runs at
    a terminal, or the user's own function of the same two numbers.
    """
    if callable(progress):
        yield progress
        return
    if progress not in (None, True, False):
        raise InputError(
            f"progress is {progress!r}. Give True, False, None or a function of (done, total)."
        )
    is_wanted = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    shown_from = time.perf_counter() + (0 if progress else _QUIET_SECONDS)
    bar: Report | None = None

    def report(done: float, total: float | None) -> None:
        nonlocal bar
        if is_wanted and time.perf_counter() >= shown_from:
            bar = bar or stack.enter_context(_bar(unit, transient=progress is None))
            bar(done, total)

    with ExitStack() as stack:
        yield report


@contextmanager
def _bar(unit: str, *, transient: bool) -> Iterator[Report]:
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.completed:,.0f} {task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        transient=transient,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(unit, total=None)
        yield lambda done, total: display.update(task, completed=done, total=total)
