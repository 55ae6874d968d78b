"""Average a frozen decoder over each row's Gaussian posterior."""

from cvmc.latent.averaging import expect
from cvmc.latent.prediction import Prediction

__all__ = ["Prediction", "expect"]
