"""Spread array work over the cores without competing with BLAS's own threads."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

# The pass is bound by memory bandwidth well before it runs out of cores.
_MOST_WORKERS = 8


class _BlasLimit:
    """Holds BLAS to one thread while anyone asks. The setting is per process, so it is counted."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.restore = ExitStack()


_limit = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_limit, "lock", threading.Lock()))


@cache
def _controller() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Run NumPy's BLAS on one thread; the last caller to leave restores the setting."""
    with _limit.lock:
        if _limit.holders == 0:
            _limit.restore.enter_context(_controller().limit(limits=1))
        _limit.holders += 1
    try:
        yield
    finally:
        with _limit.lock:
            _limit.holders -= 1
            if _limit.holders == 0:
                _limit.restore.close()


def core_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_over_cores(work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Apply `work`, which should spend its time in NumPy, to each task; results stay in order."""
    workers = min(core_count(), len(tasks), _MOST_WORKERS)
    with serial_blas():
        if workers < 2:
            return [work(task) for task in tasks]
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(work, tasks))
