"""Bambi changes its draws after sampling: it uncentres intercepts and drops the group offsets."""

from typing import Any

from cvmc.core.errors import InputError


def as_sampled(model: Any, posterior: Any) -> tuple[Any, Any]:
    """A Bambi model's PyMC model, and the posterior in that model's own variables."""
    if model.backend is None:
        model.build()
    # Bambi undoes its changes only here, for its own log likelihoods and log priors.
    if not hasattr(model, "_re_center_intercept"):
        raise InputError(
            "This version of Bambi cannot restore the draws as they were sampled, so their scores "
            "are unknown. Upgrade Bambi."
        )
    return model.backend.model, model._re_center_intercept({"posterior": posterior})["posterior"]
