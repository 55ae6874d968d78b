"""Plots and the HTML report. matplotlib and jinja2 load when something is drawn."""

from cvmc.views import plot
from cvmc.views.writing import report

__all__ = ["plot", "report"]
