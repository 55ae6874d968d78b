"""The parts of `cvmc.expect`. `choice` states the rule that picks among them.

A short run keeps its `Evaluations`, and learns controls from them. In a longer one, a `Rule` is a
point set and a `ControlSet` zero-mean columns. With the user's `Integrand` they make a `Design`,
whose sums grow in a `Tally` until the run can stop.
"""

from cvmc.integration.entry import expect
from cvmc.integration.integration import integrate
from cvmc.integration.settings import Settings

__all__ = ["Settings", "expect", "integrate"]
