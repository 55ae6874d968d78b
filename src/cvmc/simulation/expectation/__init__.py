"""The parts of `cvmc.expect`.

A `Law` is the distribution, a `Rule` a point set, and a `ControlSet` zero-mean columns. With the
user's `Integrand` they make a `Design`, whose sums grow in a `Tally` until the run can stop.
"""

from cvmc.simulation.expectation.entry import expect
from cvmc.simulation.expectation.integration import integrate
from cvmc.simulation.expectation.laws import standard_normal
from cvmc.simulation.expectation.settings import Settings

__all__ = ["Settings", "expect", "integrate", "standard_normal"]
