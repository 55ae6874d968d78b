"""A loss for Pyro's `SVI`."""

# mypy: allow-untyped-calls

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cvmc.core.extras import require

require("pyro", "pyro")

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from pyro.util import check_model_guide_match, check_site_shape

from cvmc.backends import Tensor
from cvmc.backends import torch as backend
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice
from cvmc.gradients import torch as estimators
from cvmc.gradients.programs import METHODS, Site, chosen_roots, particle, score_term
from cvmc.gradients.pyro_handlers import Given, Survey, Untraceable

__all__ = ["Elbo"]


class Elbo(pyro.infer.ELBO):
    """A replacement for ``Trace_ELBO`` with quieter gradients.

    The guide's normal sites get the controls of `cvmc.gradients.torch.Elbo`, unless their
    parameters depend on another draw. Sites without a reparameterisation get the score function,
    summed within their plates, with a leave-one-out baseline. Other sites are treated as
    ``Trace_ELBO`` does.

    Parameters
    ----------
    method : {"auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise"}
    n_draws : int
        The particles. They share the subsamples that the guide's plates draw.
    vectorize_particles : bool
        Whether to run them together under `torch.func.vmap` from the second step on, which is
        several times faster. The model need not broadcast. If it cannot be batched, as when it
        branches on a draw, this turns itself off.

    Attributes
    ----------
    estimator : cvmc.gradients.torch.Elbo
        Its `state_dict` holds what has been learned.

    Examples
    --------
    >>> import pyro, cvmc
    >>> def model():
    ...     pyro.sample("z", pyro.distributions.Normal(3.0, 1.0))
    >>> guide = pyro.infer.autoguide.AutoNormal(model)
    >>> loss = cvmc.gradients.pyro.Elbo()
    >>> with pyro.get_param_store().scope():
    ...     svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), loss)
    ...     losses = [svi.step() for _ in range(200)]
    >>> round(guide.median()["z"].item(), 2)
    3.0
    """

    def __init__(
        self,
        *,
        method: str = "auto",
        n_draws: int = 16,
        vectorize_particles: bool = True,
        rank: int = 8,
    ) -> None:
        require_choice("method", method, METHODS)
        self.estimator = estimators.Elbo(
            method=method, n_draws=n_draws, batched=False, vectorized=True, rank=rank
        )
        super().__init__(num_particles=n_draws, vectorize_particles=vectorize_particles)
        self._has_run = False

    def differentiable_loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(poutine.unwrap(guide), Messenger):
            raise InputError(
                f"The guide is a {type(guide).__name__}, which runs inside the model. Use a guide "
                "that is a function or a module, such as AutoNormal."
            )
        model, guide = partial(model, *args, **kwargs), partial(guide, *args, **kwargs)
        survey = Survey()
        # Validation would read the draws' values, and so end the survey early.
        with suppress(Untraceable), pyro.validation_enabled(False), survey:
            guide()
        roots = chosen_roots(survey.diagonal, survey.full)
        run = partial(self._get_trace, model, guide, survey.subsamples, roots)
        if not roots:
            return -self._log_joint(run, {}).mean()
        return self.estimator(partial(self._log_joint, run), roots)

    def loss(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, *args, **kwargs))

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward()
        return float(loss.detach())

    def _log_joint(self, run: Callable[..., Any], draws: dict[str, Tensor]) -> Tensor:
        n = self.num_particles
        # The first run creates the parameters, which must not happen inside `vmap`.
        if self.vectorize_particles and self._has_run:
            with suppress(RuntimeError):
                totals, scored = torch.func.vmap(run, randomness="different")(draws, torch.zeros(n))
                return totals + sum(score_term(backend, *pair) for pair in scored.values())
        runs = [run({name: z[i] for name, z in draws.items()}) for i in range(n)]
        self.vectorize_particles &= not self._has_run
        self._has_run = True
        # With random control flow, a site's baseline comes from the runs that reached it.
        alike = defaultdict(list)
        for i, (_, scored) in enumerate(runs):
            for name, pair in scored.items():
                alike[name, pair[1].shape].append((i, *pair))
        totals = [total for total, _ in runs]
        for members in alike.values():
            indices, *columns = zip(*members)
            for i, term in zip(indices, score_term(backend, *map(torch.stack, columns))):
                totals[i] = totals[i] + term
        return torch.stack(totals)

    def _get_trace(  # type: ignore[override]
        self, model: Any, guide: Any, subsamples: Any, roots: Any, draw: Any, zero: Tensor = None
    ) -> Any:
        guide_trace = poutine.trace(Given(subsamples | draw, zero)(guide)).get_trace()
        model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace()
        if pyro.infer.is_validation_enabled():
            check_model_guide_match(model_trace, guide_trace)
        sites = [_site(site, site["scale"]) for site in _samples(model_trace)]
        for site in _samples(guide_trace):
            if site["name"] not in roots:
                scored = not (site["is_observed"] or site["fn"].has_rsample)
                sites.append(_site(site, -site["scale"], scored))
            elif torch.is_tensor(site["scale"]) or site["scale"] != 1:
                # The family counts this density once; a subsample's scale asks for more.
                frozen = pyro.distributions.util.detach(site["fn"])
                sites.append(_site(site | {"fn": frozen}, 1 - site["scale"]))
        return particle(backend, sites)


def _samples(trace: Any) -> list[Any]:
    return [x for x in prune_subsample_sites(trace).nodes.values() if x["type"] == "sample"]


def _site(site: Any, scale: Any, scored: bool = False) -> Site:
    log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
    if pyro.infer.is_validation_enabled():
        check_site_shape(site | {"log_prob": log_prob}, sys.maxsize)
    plates = {frame.name: frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}
    term = scale_and_mask(log_prob, scale, site["mask"])
    return Site(site["name"], term, plates, log_prob if scored else None)
