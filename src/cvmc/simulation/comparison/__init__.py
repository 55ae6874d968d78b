"""`cvmc.compare`: timed repeats, their scores, and the result that holds both."""

from cvmc.simulation.comparison.contest import compare
from cvmc.simulation.comparison.result import Comparison
from cvmc.simulation.comparison.scores import Score

__all__ = ["Comparison", "Score", "compare"]
