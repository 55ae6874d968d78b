"""Feed files to an accumulator, in this process or on a Dask cluster."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
    """A copy of the accumulator, with the tables' rows added."""
    accumulator = copy.copy(empty)
    for table in (table for table in tables if table.n):
        accumulator.add(roles.rows(table))
    return accumulator


class CountingReader:
    """A reader that adds up the empty rows of all that it reads."""

    def __init__(self, read: Reader) -> None:
        self.read, self.empty_rows = read, 0

    def __call__(
        self, files: str | Sequence[str], count: bool = True, **options: object
    ) -> Iterator[Table]:
        for table in self.read(files, **options):
            self.empty_rows += table.empty_rows * count
            yield table


def feed_on_cluster(
    empty: Accumulator, files: Sequence[str], read: Reader, roles: Roles, scheduler: str
) -> tuple[Accumulator, int]:
    """The sum of the files' accumulators, in their order, and the empty rows. A file is a task."""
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

        total, empty_rows = empty, 0
        for done, task in enumerate(tasks, 1):
            part, skipped = task.result()
            total, empty_rows = part if done == 1 else total + part, empty_rows + skipped
            task.release()
            report(done, len(tasks))
        return total, empty_rows


def _feed_file(
    empty: Accumulator, path: str, read: Reader, roles: Roles
) -> tuple[Accumulator, int]:
    counting = CountingReader(read)
    return feed(empty, counting(path), roles), counting.empty_rows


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
    """Refuse a file that is given twice, whose rows would narrow the interval and add nothing."""
    seen = set()
    for file in files:
        place = file if file == "-" else Path(file).resolve()
        if place in seen:
            raise InputError(f"{file} is given twice, so its rows would count twice. Give it once.")
        seen.add(place)
