"""Draw rows: stopping, executors, checkpoints and comparisons."""

from cvmc.simulation.driver import simulate

__all__ = ["simulate"]
