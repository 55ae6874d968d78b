"""Draw rows: stopping, executors, checkpoints and comparisons."""

from cvmc.simulation.driver import simulate
from cvmc.simulation.expect import expect

__all__ = ["expect", "simulate"]
