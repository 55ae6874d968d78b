"""Write a file whole or not at all, and never over a file of another kind."""

import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple
from uuid import uuid4

from cvmc.core.errors import InputError

_SIGNATURE_BYTES = 1 << 16
# No write pauses for this long, so an older draft belongs to a process that was killed.
_ABANDONED_SECONDS = 600


class FileKind(NamedTuple):
    """A kind of output, and a regular expression for the bytes that such a file begins with."""

    name: str
    signature: bytes


REPORT = FileKind(
    "a cvmc report", rb"(?s)\s*<!DOCTYPE html>.{,300}default-src 'none'; img-src data:;"
)
FIGURE = FileKind("a PNG image", rb"\x89PNG")
WEIGHTS = FileKind(
    "a table of exported weights", rb"\xef\xbb\xbfrow,(.*,)?design_weight,calibrated_weight\n"
)


def require_replaceable(path: str | os.PathLike[str], kind: FileKind) -> None:
    """Refuse a path that holds anything but an earlier output of this kind."""
    if Path(path).is_file() and _standard_stream(path) is None:
        with Path(path).open("rb") as file:
            start = file.read(_SIGNATURE_BYTES)
        if start and not re.match(kind.signature, start):
            raise InputError(
                f"{os.fspath(path)} exists and is not {kind.name}, so writing there would replace "
                "other data. Give another name, or delete that file first."
            )


@contextmanager
def replacing(path: str | os.PathLike[str], kind: FileKind | None = None) -> Iterator[IO[bytes]]:
    """Open a new file that takes the place of `path` only once it is completely on disk.

    A pipe, a device, or the file that standard output goes to is written to, and not replaced.
    Without a `kind`, the caller must have checked what is at `path`.
    """
    if kind is not None:
        require_replaceable(path, kind)
    descriptor = _standard_stream(path)
    if descriptor is not None or (Path(path).exists() and not Path(path).is_file()):
        print(end="", flush=True)
        with (
            Path(path).open("wb")
            if descriptor is None
            else os.fdopen(os.dup(descriptor), "wb") as file
        ):
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".cvmc-{uuid4().hex}.part")
    try:
        unnamed = _unnamed_file(target.parent)
        if unnamed is None:
            _remove_abandoned_drafts(target.parent)
        with unnamed or draft.open("xb") as file:
            if target.exists():
                os.chmod(file.name, stat.S_IMODE(target.stat().st_mode))  # noqa: PTH101
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # A directory descriptor makes Python call linkat, which can follow this link.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        if draft.exists():
            draft.unlink()


def _standard_stream(path: str | os.PathLike[str]) -> int | None:
    """The descriptor of standard output or standard error, if it leads to `path`."""
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), Path(path).stat()):
                return descriptor
    return None


def _unnamed_file(folder: Path) -> IO[bytes] | None:
    """A file that vanishes if the process is killed, where the file system offers one."""
    if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f".cvmc-{'[0-9a-f]' * 32}.part"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
