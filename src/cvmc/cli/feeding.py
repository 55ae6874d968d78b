"""Feed files to an accumulator, in this process or on a Dask cluster."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import add
from pathlib import Path

from cvmc.cli.roles import Roles
from cvmc.core.accumulator import Accumulator
from cvmc.core.errors import InputError
from cvmc.core.extras import require
from cvmc.simulation.progress import reporting
from cvmc.tables import Table

Reader = Callable[..., Iterator[Table]]

_CONNECT_SECONDS = 10


def feed(empty: Accumulator, tables: Iterable[Table], roles: Roles) -> Accumulator:
    accumulator = copy.copy(empty)
    for table in tables:
        accumulator.update(*roles.arguments(table))
    return accumulator


def feed_on_cluster(
    empty: Accumulator, files: Sequence[str], read: Reader, roles: Roles, scheduler: str
) -> Accumulator:
    """One task a file. Only accumulators come back, and they are added in the files' order."""
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). Give the address that "
            "`dask scheduler` printed."
        ) from error
    with client, reporting(None, "files") as report:
        paths = [str(Path(file).absolute()) for file in files]
        tasks = [client.submit(_feed_file, empty, path, read, roles, pure=False) for path in paths]

        def results() -> Iterator[Accumulator]:
            for done, task in enumerate(tasks, 1):
                yield task.result()
                task.release()
                report(done, len(tasks))

        return reduce(add, results())


def _feed_file(empty: Accumulator, path: str, read: Reader, roles: Roles) -> Accumulator:
    return feed(empty, read(path), roles)


@contextmanager
def reading_progress(files: Sequence[str]) -> Iterator[Callable[[int, int], None]]:
    """A bar of rows, whose end is forecast from the bytes that they took."""
    size = sum(Path(file).stat().st_size for file in files if Path(file).is_file())
    rows_so_far = bytes_so_far = 0

    def advance(rows: int, bytes_read: int) -> None:
        nonlocal rows_so_far, bytes_so_far
        rows_so_far, bytes_so_far = rows_so_far + rows, bytes_so_far + bytes_read
        is_known = 0 < bytes_so_far < size
        report(rows_so_far, rows_so_far * size / bytes_so_far if is_known else None)

    with reporting(None, "rows") as report:
        yield advance


def require_distinct(files: Sequence[str]) -> None:
    """Rows that are read twice would narrow the interval, and add nothing."""
    seen = set()
    for file in files:
        place = file if file == "-" else Path(file).resolve()
        if place in seen:
            raise InputError(f"{file} is given twice, so its rows would count twice. Give it once.")
        seen.add(place)
