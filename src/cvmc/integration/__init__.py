"""The parts of `cvmc.expect`.

A `Law` is the distribution, a `Rule` a point set, and a `ControlSet` zero-mean columns. With the
user's `Integrand` they make a `Design`, whose sums grow in a `Tally` until the run can stop.
"""

from cvmc.integration.entry import expect
from cvmc.integration.integration import integrate
from cvmc.integration.settings import Settings

__all__ = ["Settings", "expect", "integrate"]
