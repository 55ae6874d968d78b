"""Draw rows: stopping, executors, checkpoints and comparisons."""

from cvmc.simulation.comparison import Comparison, Score, compare
from cvmc.simulation.entry import simulate

__all__ = ["Comparison", "Score", "compare", "simulate"]
