"""A loss for Pyro's `SVI`."""

# mypy: allow-untyped-calls

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from cvmc.core.extras import require

require("pyro", "pyro")

import pyro
import torch
from pyro import poutine
from pyro.distributions import Distribution, MixtureSameFamily, TorchDistribution
from pyro.distributions.util import is_identically_zero, scale_and_mask, sum_rightmost
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_model_guide_match, check_site_shape
from torch._C._functorch import is_batchedtensor

from cvmc.backends import Tensor
from cvmc.backends import torch as backend
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice
from cvmc.gradients import jumps
from cvmc.gradients import torch as estimators
from cvmc.gradients.families.distributions import support_moves
from cvmc.gradients.programs import (
    METHODS,
    Particle,
    Program,
    Site,
    Values,
    chosen_roots,
    count_jumps,
    log_width,
    particle,
    require_guided,
    score_term,
)
from cvmc.gradients.pyro_handlers import (
    FirstRun,
    Fixed,
    Message,
    Normal,
    ParticleRun,
    is_continuous_draw,
    is_discrete,
    is_point_mass,
    support_of,
    unmasked,
)

__all__ = ["Elbo"]

# A distribution with any other `score_parts` may be only partly reparameterised.
_PLAIN_PARTS = (None, Distribution.score_parts)


class Elbo(pyro.infer.ELBO):
    """A replacement for ``Trace_ELBO`` with quieter gradients.

    The guide's normal sites get the controls of `cvmc.gradients.torch.Elbo`, unless their
    parameters depend on something random. Sites without a reparameterisation get the score
    function, summed within their plates, with a leave-one-out baseline. Under ``"auto"``, so do
    those in which the log joint is found to jump. Other sites are treated as ``Trace_ELBO`` does.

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

    Notes
    -----
    Discrete sites are not enumerated, so the guide must draw each one.

    References
    ----------
    .. [1] Schulman, Heess, Weber and Abbeel (2015). Gradient estimation using stochastic
       computation graphs. Advances in Neural Information Processing Systems 28.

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
        self.estimator.options = replace(self.estimator.options, seeks_jumps=False)
        super().__init__(num_particles=n_draws, vectorize_particles=vectorize_particles)
        self._has_run, self._calls = False, 0
        # The normal sites that were seen to depend on something random, and so are not roots.
        self._dependent: set[str] = set()
        # The sites in which the log joint may jump, once a search has found that it does.
        self._jumping: set[str] = set()

    def differentiable_loss(
        self, model: Program, guide: Program, *args: object, **kwargs: object
    ) -> Tensor:
        """A surrogate for the loss, whose value and first derivatives are unbiased."""
        if isinstance(poutine.unwrap(guide), Messenger):
            raise InputError(
                f"The guide is a {type(guide).__name__}, which runs inside the model. Use a guide "
                "that is a function or a module, such as AutoNormal."
            )
        model, guide = partial(model, *args, **kwargs), partial(guide, *args, **kwargs)
        first = FirstRun()
        with first:
            guide()
        if self.estimator.options.method == "auto" and torch.is_grad_enabled():
            if jumps.is_due(self._calls, 0):
                self._jumping |= _jumping_sites(model, guide, first, self._jumping)
            self._calls += 1
        diagonal: dict[str, Normal] = {}
        full: dict[str, Normal] = {}
        for name, normal in first.normals.items():
            if name not in self._dependent and name not in self._jumping:
                (full if normal.event_shape else diagonal)[name] = normal
        roots = chosen_roots(diagonal, full)
        run = partial(self._get_trace, model, guide, first)
        if not roots:
            return -self._log_joint(run, {}).mean()
        return self.estimator(partial(self._log_joint, run), roots)

    def loss(self, model: Program, guide: Program, *args: object, **kwargs: object) -> float:
        """An unbiased estimate of the loss, from which nothing is learned."""
        with torch.no_grad():
            return float(self.differentiable_loss(model, guide, *args, **kwargs))

    def loss_and_grads(
        self, model: Program, guide: Program, *args: object, **kwargs: object
    ) -> float:
        """An unbiased estimate of the loss, whose gradient is added to the parameters' `grad`."""
        loss = self.differentiable_loss(model, guide, *args, **kwargs)
        if loss.requires_grad:
            loss.backward()
        return float(loss.detach())

    def _log_joint(self, run: Callable[..., Particle], draws: Values) -> Tensor:
        """For each draw of the roots, the ELBO's other terms, with their score functions."""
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

    def _get_trace(
        self, model: Program, guide: Program, first: FirstRun, draw: Values, zero: Tensor = None
    ) -> Particle:
        """Run the guide and the model at one draw of the roots."""
        run = ParticleRun(first, draw, self._jumping, zero)
        guide_trace = poutine.trace(run(guide)).get_trace()
        model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace()
        latent = [site for site in _samples(model_trace) if not site["is_observed"]]
        require_guided(
            [x["name"] for x in latent if x["name"] not in guide_trace and is_discrete(x)]
        )
        if pyro.infer.is_validation_enabled():
            check_model_guide_match(model_trace, guide_trace)
        self._dependent |= run.changed
        sites = [_site(site, site["scale"]) for site in _samples(model_trace)]
        # The family subtracts each root's density in the first run. Where that need not be this
        # run's, it is added back, and the site is counted as any other is.
        moved = [name for name in draw if name not in run.unchanged]
        restored = sum(first.normals[name].log_prob(draw[name]).sum() for name in moved)
        own = {}
        for site in _samples(guide_trace):
            if site["name"] not in run.unchanged:
                own[site["name"]] = _guide_site(site, run.is_scored(site))
            elif torch.is_tensor(site["scale"]) or site["scale"] != 1:
                # The family counts this density once; a subsample's scale asks for more.
                frozen = pyro.distributions.util.detach(site["fn"])
                own[site["name"]] = _site(site | {"fn": frozen}, 1 - site["scale"])
        total, scored = particle(backend, sites, own)
        return total + restored, scored


def _jumping_sites(model: Program, guide: Program, first: FirstRun, known: set[str]) -> set[str]:
    """The differentiable sites that pass through a step, if the log density jumps in them."""
    names = [name for name in first.differentiable if name not in known]
    if not names:
        return set()
    subsamples = {name: site["value"] for name, site in first.subsamples.items()}

    def samples(values: Values) -> list[Message]:
        guide_trace = poutine.trace(Fixed(values)(guide)).get_trace()
        # Only the model's own subsamples and latent sites are left to fix.
        replayed = Fixed(values)(poutine.replay(model, trace=guide_trace))
        traces = guide_trace, poutine.trace(replayed).get_trace()
        return [x for trace in traces for x in trace.nodes.values() if x["type"] == "sample"]

    def log_density(values: Values) -> Tensor:
        # The guide's terms are added, so that a jump which it shares with the model cannot cancel.
        sites = [site for site in samples(fixed | values) if not site_is_subsample(site)]
        return sum(_site(site, site["scale"]).term.sum() for site in sites)

    def sample(zero: Tensor) -> Values:
        zero = zero if is_batchedtensor(zero) else None
        nodes = poutine.trace(Fixed(subsamples, zero)(guide)).get_trace().nodes
        drawn: Values = {name: nodes[name]["value"] for name in like if name in nodes}
        return like | {name: x for name, x in drawn.items() if x.shape == like[name].shape}

    # Parameters that the model creates here must be trainable, so this run records gradients.
    reference = samples(subsamples | first.differentiable)
    # Point masses are functions of other draws, and must follow them.
    masses = {site["name"] for site in reference if is_point_mass(site)}
    held = [site for site in reference if not (site["is_observed"] or site["name"] in masses)]
    fixed = {site["name"]: site["value"].detach() for site in held}
    names = [name for name in names if name in fixed]
    with pyro.validation_enabled(False):
        stepped = backend.stepped_arguments(
            lambda *values: log_density(dict(zip(names, values))), [fixed[name] for name in names]
        )
        like = {names[i]: fixed[names[i]] for i in sorted(stepped)}
        found = like and count_jumps(
            backend, like, log_density, lambda n: backend.vmap(sample)(torch.zeros(n)), True, 0
        )
    return set(like) if found else set()


def _samples(trace: poutine.Trace) -> list[Message]:
    """A trace's sample statements, without those that only draw a subsample."""
    sites: list[Message] = list(trace.nodes.values())
    return [site for site in sites if site["type"] == "sample" and not site_is_subsample(site)]


def _site(site: Message, scale: Tensor, log_prob: Tensor = None) -> Site:
    """A site whose term is `scale` times its log density."""
    if log_prob is None:
        log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
    if pyro.infer.is_validation_enabled():
        check_site_shape(site | {"log_prob": log_prob}, sys.maxsize)
    plates = {frame.name: frame.dim for frame in site["cond_indep_stack"] if frame.vectorized}
    return Site(scale_and_mask(log_prob, scale, site["mask"]), plates)


def _guide_site(site: Message, is_scored: bool) -> Site:
    """A site of the guide, with the score function that its gradient needs, if any."""
    fn, value, arguments = site["fn"], site["value"], site["args"]
    base = cast(TorchDistribution, unmasked(fn))

    def by_site(array: Tensor) -> Tensor:
        return sum_rightmost(array, fn.event_dim - base.event_dim) if base is not fn else array

    if not is_scored:
        if site["is_observed"] or getattr(type(base), "score_parts", None) in _PLAIN_PARTS:
            return _site(site, -site["scale"])
        # A rejection sampler's draws are differentiable, but its acceptance needs a score.
        own, score = _site(site, -site["scale"]), base.score_parts(value).score_function
        return own if is_identically_zero(score) else replace(own, score=by_site(score))
    log_prob = fn.log_prob(value, *arguments, **site["kwargs"])
    # A mask hides a density from the ELBO, but the draw is still made from it.
    score = log_prob if base is fn else by_site(base.log_prob(value))
    # The gradient of the site's own term is a score, whose mean is zero.
    term = log_prob.detach()
    if is_continuous_draw(site):
        # A mixture has edges within its support, and a site that has a path is here for a jump.
        if (fn.has_rsample or isinstance(base, MixtureSameFamily)) and support_moves(base):
            raise InputError(
                f"The parameters of the guide's site {site['name']!r} move the edge of a support, "
                "and it is a mixture or the log joint jumps in it. That leaves no unbiased "
                "gradient. Use a distribution whose support is fixed."
            )
        jacobian = log_width(backend, log_prob, value, support_of(fn))
        score, term = score + jacobian, term - jacobian
    return replace(_site(site, -site["scale"], term), score=score)
