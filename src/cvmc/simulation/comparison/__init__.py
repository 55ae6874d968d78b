"""The parts of `cvmc.compare`: timed repeats, their scores, and the result that holds both."""

from cvmc.simulation.comparison.repeats import Repeats
from cvmc.simulation.comparison.result import Comparison
from cvmc.simulation.comparison.scores import Score

__all__ = ["Comparison", "Repeats", "Score"]
