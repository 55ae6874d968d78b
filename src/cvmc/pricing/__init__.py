"""Option prices under Black-Scholes, as thin clients of the simulation driver."""

from cvmc.pricing.asian_option import asian, geometric_asian

__all__ = ["asian", "geometric_asian"]
