"""The `cvmc` command: parse, call, print."""

from cvmc.cli.app import main

__all__ = ["main"]
