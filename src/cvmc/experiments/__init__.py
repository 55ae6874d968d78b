"""Randomised experiments, and studies in which a model's predictions stand in for most labels."""

from cvmc.experiments.effects import Effects
from cvmc.experiments.label_estimate import LabelEstimate
from cvmc.experiments.labels import prediction_powered
from cvmc.experiments.randomised import experiment

__all__ = ["Effects", "LabelEstimate", "experiment", "prediction_powered"]
