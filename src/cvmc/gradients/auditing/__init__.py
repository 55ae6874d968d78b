"""Checking estimators against one another on a user's own model."""

from cvmc.gradients.auditing.result import Audit
from cvmc.gradients.auditing.run import audit

__all__ = ["Audit", "audit"]
