"""Draw rows: stopping, executors, checkpoints and comparisons."""

from cvmc.simulation.compare import compare
from cvmc.simulation.comparison import Comparison, Score
from cvmc.simulation.driver import simulate
from cvmc.simulation.expect import expect

__all__ = ["Comparison", "Score", "compare", "expect", "simulate"]
