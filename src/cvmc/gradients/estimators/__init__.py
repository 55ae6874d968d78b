"""Gradient estimators. Each maps a problem, noise and a state to a surrogate and a new state."""
