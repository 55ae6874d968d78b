"""Plots of results. Each takes a result and, optionally, matplotlib `Axes`, and returns the axes."""

from cvmc.views.plot.progress import convergence, running
from cvmc.views.plot.regression import contributions, mechanism, residuals
from cvmc.views.plot.targets import gains, intervals

__all__ = [
    "contributions",
    "convergence",
    "gains",
    "intervals",
    "mechanism",
    "residuals",
    "running",
]
