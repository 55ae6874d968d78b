"""Draw rows: stopping, executors, checkpoints and comparisons."""

from cvmc.simulation.comparison import Comparison, Score, compare
from cvmc.simulation.driver import simulate
from cvmc.simulation.expectation import expect

__all__ = ["Comparison", "Score", "compare", "expect", "simulate"]
