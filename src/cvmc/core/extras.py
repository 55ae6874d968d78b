"""Optional dependencies, and how to get them."""

from importlib import import_module
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or name the command that installs the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise  # it is installed, but broken
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with cvmc's {extra!r} extra. "
            f'In a clone of cvmc, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
