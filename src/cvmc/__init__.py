"""Control variates: the same Monte Carlo accuracy from far fewer draws."""

from importlib import import_module
from typing import TYPE_CHECKING

from cvmc._version import __version__
from cvmc.core.accumulator import Accumulator
from cvmc.core.errors import ControlMeanError, EstimateWarning, InputError
from cvmc.core.findings import Finding
from cvmc.core.means import Mean
from cvmc.core.result import Estimate
from cvmc.estimation import estimate

if TYPE_CHECKING:
    from cvmc import (
        controls,
        gradients,
        latent,
        mcmc,
        multifidelity,
        points,
        pricing,
        statistics,
        survey,
    )
    from cvmc.distributions.delta_gamma import delta_gamma
    from cvmc.experiments import experiment, prediction_powered
    from cvmc.integration import expect
    from cvmc.simulation import compare, simulate
    from cvmc.views import plot, report

__all__ = [
    "Accumulator",
    "ControlMeanError",
    "Estimate",
    "EstimateWarning",
    "Finding",
    "InputError",
    "Mean",
    "__version__",
    "compare",
    "controls",
    "delta_gamma",
    "estimate",
    "expect",
    "experiment",
    "gradients",
    "latent",
    "mcmc",
    "multifidelity",
    "plot",
    "points",
    "prediction_powered",
    "pricing",
    "report",
    "simulate",
    "statistics",
    "survey",
]

# Everything above the core loads on first use, so that `import cvmc` costs little more than NumPy.
_HOMES = {
    "compare": "simulation",
    "delta_gamma": "distributions.delta_gamma",
    "expect": "integration",
    "experiment": "experiments",
    "prediction_powered": "experiments",
    "simulate": "simulation",
    "plot": "views",
    "report": "views",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'cvmc' has no attribute {name!r}")
        if name in _HOMES:
            return getattr(import_module(f"cvmc.{_HOMES[name]}"), name)
        return import_module(f"cvmc.{name}")

    def __dir__() -> list[str]:
        return __all__
