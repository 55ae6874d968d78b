"""Design-based estimates from survey samples, with weights calibrated to known totals."""

from cvmc.survey.design import CalibratedDesign, Design

__all__ = ["CalibratedDesign", "Design"]
