"""A loss for Pyro's `SVI`."""

# mypy: allow-untyped-calls

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

import sys
from collections import defaultdict
from collections.abc import Callable, Collection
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
from pyro.params import user_param_name
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from pyro.util import check_model_guide_match, check_site_shape

from cvmc.backends import Tensor
from cvmc.backends import torch as backend
from cvmc.core.errors import InputError
from cvmc.core.inputs.options import require_choice
from cvmc.gradients import jumps
from cvmc.gradients import torch as estimators
from cvmc.gradients.arrays import centred_noise
from cvmc.gradients.families.distributions import support_moves
from cvmc.gradients.minibatch import Anchor, Minibatch, Point, first_anchor, subtracted
from cvmc.gradients.problem import reported
from cvmc.gradients.programs import (
    METHODS,
    Outline,
    Particle,
    Plan,
    Plate,
    Program,
    Site,
    Values,
    chosen_roots,
    count_jumps,
    count_numbers,
    log_width,
    moving_edge_error,
    particle,
    plan_for,
    require_guided,
    score_term,
)
from cvmc.gradients.pyro_handlers import (
    FirstRun,
    Fixed,
    Message,
    Normal,
    ParticleRun,
    Subsamples,
    Substituted,
    is_continuous_draw,
    is_discrete,
    is_point_mass,
    support_of,
    unmasked,
)

__all__ = ["Elbo"]

# A distribution with any other `score_parts` may be only partly reparameterised.
_PLAIN_PARTS = (None, Distribution.score_parts)
# A program with no step in it and no new sites is examined again only once in this many steps.
_EXAMINATION_PERIOD = 2048
# Up to about this many numbers in all the draws, the overhead of a step outweighs its arithmetic.
_FREE_NUMBERS = 16_384


class Elbo(pyro.infer.ELBO):
    """A replacement for ``Trace_ELBO`` with quieter gradients.

    It chooses the number of draws from the model and the guide, and controls the noise of each
    plate that has a ``subsample_size`` and holds no latent site.

    Parameters
    ----------
    method : {"auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise"}
        A named method is applied to the guide's normal sites, and has no minibatch control.
    n_draws : int, optional
        The particles, which share one minibatch. The default is one for an amortised guide, up to
        sixteen for a small model without minibatches, and otherwise an antithetic pair.
    vectorize_particles : bool
        Whether to run them together under `torch.func.vmap`, which is several times faster. The
        model need not broadcast. If it cannot be batched, as when it branches on a draw, this turns
        itself off.

    Attributes
    ----------
    estimator : cvmc.gradients.torch.Elbo
        Its `state_dict` holds the controls that have been learned for the draws.
    num_particles : int
        The draws in each step, once the first has chosen them.

    Notes
    -----
    The minibatch control is the batch's gradient at an anchor, whose mean comes from an occasional
    pass through the data [1]_. If `n_draws` is four or more, a model without it gets the learned
    controls of `cvmc.gradients.torch.Elbo`.

    Sites without a reparameterisation get the score function, summed within their plates, with a
    leave-one-out baseline [2]_. Under ``"auto"``, so do those in which the log joint is found to
    jump. Discrete sites are not enumerated, so the guide must draw each one.

    References
    ----------
    .. [1] Johnson and Zhang (2013). Accelerating stochastic gradient descent using predictive
       variance reduction. Advances in Neural Information Processing Systems 26.
    .. [2] Schulman, Heess, Weber and Abbeel (2015). Gradient estimation using stochastic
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
        n_draws: int | None = None,
        vectorize_particles: bool = True,
        rank: int = 8,
    ) -> None:
        require_choice("method", method, METHODS)
        self.estimator = estimators.Elbo(
            method=method, n_draws=n_draws, batched=False, vectorized=True, rank=rank
        )
        self.estimator.options = replace(self.estimator.options, is_inner=True)
        super().__init__(self.estimator.options.n_draws, vectorize_particles=vectorize_particles)
        self._n_draws, self._calls = n_draws, 0
        # What the last examination of the programs found.
        self._plan = Plan(1, learns=False)
        self._noise_like: Values = {}
        self._has_steps = False
        # The names of all the sites so far, and whether one has appeared since that examination.
        self._names: set[str] = set()
        self._is_stale = True
        self._anchors: dict[Plate, Anchor] = {}
        self._parameters: list[str] = []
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
        subsamples, is_training = Subsamples(), torch.is_grad_enabled()
        with subsamples:
            is_due = self._calls % _EXAMINATION_PERIOD == 0 or (
                (self._has_steps or self._is_stale) and jumps.is_due(self._calls, 0)
            )
            if (is_due and is_training) or not self._names:
                self._examine(model, guide, subsamples)
            self._calls += is_training
            if self._plan.learns:
                return self._learned_loss(model, guide)
            elbo, draws = self._direct_elbo(model, guide)
        for plate in self._plan.plates if is_training else ():
            if plate in subsamples.rows and plate.name not in subsamples.replaced:
                elbo = self._anchored(elbo, draws, model, plate, subsamples)
        return -elbo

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
            trained = list(backend.leaves_behind(loss))
            loss.backward()
            reported(backend, [x.grad for x in trained if x.grad is not None], lambda: trained)
        return float(loss.detach())

    def _examine(self, model: Program, guide: Program, subsamples: Subsamples) -> None:
        """Choose the plan from one run of the programs, and search them for jumps."""
        first, options = FirstRun(), self.estimator.options
        with first:
            guide_trace = poutine.trace(guide).get_trace()
        model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace()
        if pyro.infer.is_validation_enabled():
            check_model_guide_match(model_trace, guide_trace)
            for site in _samples(model_trace) + _samples(guide_trace):
                check_site_shape(site | {"log_prob": _site(site, 1).term}, sys.maxsize)
        self._names |= {*guide_trace.nodes, *model_trace.nodes}
        self._is_stale = False
        self._noise_like = {name: normal.loc.detach() for name, normal in first.normals.items()}
        if options.method == "auto" and torch.is_grad_enabled():
            self._has_steps, found = _jumping_sites(model, guide, first, self._jumping)
            self._jumping |= found
        outline = _outline(model, guide, model_trace, guide_trace, subsamples)
        outline = replace(outline, has_scores=outline.has_scores or bool(self._jumping))
        self._plan = plan_for(outline, options.method, self._n_draws, _FREE_NUMBERS)
        self.num_particles = self._plan.n_draws
        self.estimator.options = replace(options, n_draws=self.num_particles)
        self._parameters = [
            name
            for name, site in model_trace.nodes.items()
            # A module that `pyro.module` registers goes on using its own tensors.
            if site["type"] == "param" and user_param_name(name) == name
        ]

    def _learned_loss(self, model: Program, guide: Program) -> Tensor:
        """The loss with the estimator's controls on the roots, which a first run finds."""
        first = FirstRun()
        with first:
            guide()
        diagonal: dict[str, Normal] = {}
        full: dict[str, Normal] = {}
        for name, normal in first.normals.items():
            if name not in self._dependent and name not in self._jumping:
                (full if normal.event_shape else diagonal)[name] = normal
        roots = chosen_roots(diagonal, full)
        run = partial(self._get_trace, model, guide, first)
        if not roots:
            return -self._particles(run, {})[0].mean()
        return self.estimator(lambda draws: self._particles(run, draws)[0], roots)

    def _direct_elbo(self, model: Program, guide: Program) -> tuple[Tensor, Values]:
        """The ELBO at normal noise that sums to zero, and the draws that anchors need."""
        n, run = self.num_particles, partial(self._get_trace, model, guide, None)
        if n == 1:
            total, scored, latent = run({})
            for log_prob, signal in scored.values():
                total = total + score_term(backend, log_prob[None], signal[None])[0]
            return total, {name: value[None] for name, value in latent.items()}
        noise = {}
        for name, like in self._noise_like.items():
            if name not in self._jumping:
                part = backend.normal(None, (1 if n == 2 else n, *like.shape), like)
                noise[name] = (
                    torch.cat([part, -part]) if n == 2 else centred_noise(backend.xp, part)
                )
        totals, draws = self._particles(run, noise)
        return totals.mean(), draws

    def _anchored(
        self, elbo: Tensor, draws: Values, model: Program, plate: Plate, subsamples: Subsamples
    ) -> Tensor:
        """The ELBO less one plate's minibatch control. Its anchor moves on."""
        store = pyro.get_param_store()
        parameters = {name: store[name] for name in self._parameters if name in store}
        centre = {name: x.mean(0) for name, x in draws.items()} | parameters
        point, draw = list(centre.values()), [*(x[0] for x in draws.values()), *parameters.values()]
        if not point:
            return elbo
        if plate not in self._anchors or not self._anchors[plate].fits(point):
            self._anchors[plate] = first_anchor(backend, point)
        others = {x.name: torch.arange(x.batch).to(rows) for x, rows in subsamples.rows.items()}

        def likelihood(point: Point, rows: Tensor) -> Tensor:
            sites = _sites_in(model, others | dict(zip(centre, point)) | {plate.name: rows}, plate)
            return sum((_site(x, x["scale"]).term.sum() for x in sites), elbo.new_zeros(()))

        batch = Minibatch(backend, likelihood, plate.size, subsamples.rows[plate])
        with pyro.validation_enabled(False):
            control, self._anchors[plate] = batch.control(self._anchors[plate], point, draw)
        return subtracted(backend, elbo, control, point)

    def _particles(self, run: Callable[..., Particle], draws: Values) -> tuple[Tensor, Values]:
        """Each particle's ELBO, less the density of any roots in `draws`, and its latent values."""
        n = self.num_particles
        # The examination has created the parameters, which must not happen inside `vmap`.
        if self.vectorize_particles:
            with suppress(RuntimeError):
                mapped = torch.func.vmap(run, randomness="different")
                totals, scored, latent = mapped(draws, torch.zeros(n))
                return totals + sum(score_term(backend, *x) for x in scored.values()), latent
        runs = [run({name: z[i] for name, z in draws.items()}) for i in range(n)]
        self.vectorize_particles = False
        # With random control flow, a site's baseline comes from the runs that reached it.
        alike = defaultdict(list)
        for i, (_, scored, _) in enumerate(runs):
            for name, pair in scored.items():
                alike[name, pair[1].shape].append((i, *pair))
        totals = [total for total, *_ in runs]
        for members in alike.values():
            indices, *columns = zip(*members)
            for i, term in zip(indices, score_term(backend, *map(torch.stack, columns))):
                totals[i] = totals[i] + term
        values = [latent for *_, latent in runs]
        forms = [{name: x.shape for name, x in latent.items()} for latent in values]
        names = values[0] if all(form == forms[0] for form in forms) else {}
        return torch.stack(totals), {x: torch.stack([each[x] for each in values]) for x in names}

    def _get_trace(
        self,
        model: Program,
        guide: Program,
        first: FirstRun | None,
        draw: Values,
        zero: Tensor = None,
    ) -> Particle:
        """Run the guide and the model at one draw of the roots, or at given noise."""
        run = ParticleRun(first, draw, self._jumping, zero)
        guide_trace = poutine.trace(run(guide)).get_trace()
        model_trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace()
        latent = [site for site in _samples(model_trace) if not site["is_observed"]]
        require_guided(
            [x["name"] for x in latent if x["name"] not in guide_trace and is_discrete(x)]
        )
        self._is_stale |= not self._names.issuperset(model_trace.nodes)
        self._dependent |= run.changed
        sites = [_site(site, site["scale"]) for site in _samples(model_trace)]
        own = {}
        for site in _samples(guide_trace):
            if site["name"] in run.stuck:
                own[site["name"]] = _site(site, -site["scale"], run.stuck[site["name"]])
            elif site["name"] not in run.unchanged:
                own[site["name"]] = _guide_site(site, run.is_scored(site))
            elif torch.is_tensor(site["scale"]) or site["scale"] != 1:
                # The family counts this density once; a subsample's scale asks for more.
                frozen = pyro.distributions.util.detach(site["fn"])
                own[site["name"]] = _site(site | {"fn": frozen}, 1 - site["scale"])
        wanted = [x for x in latent if self._plan.plates and not (is_discrete(x) or _batched_in(x))]
        values = {site["name"]: site["value"] for site in wanted}
        total, scored, values = particle(backend, sites, own, values)
        # The family subtracts each root's density in the first run. Where that need not be this
        # run's, it is added back, and the site is counted as any other is.
        for name, normal in first.normals.items() if first else ():
            if name in draw and name not in run.unchanged:
                total = total + normal.log_prob(draw[name]).sum()
        return total, scored, values


def _outline(
    model: Program,
    guide: Program,
    model_trace: poutine.Trace,
    guide_trace: poutine.Trace,
    subsamples: Subsamples,
) -> Outline:
    """The form of the programs in one run."""
    observed = [x for x in _samples(model_trace) if x["is_observed"]]
    latent = [x for x in _samples(guide_trace) + _samples(model_trace) if not x["is_observed"]]
    drawn = [x for x in _samples(guide_trace) if not (x["is_observed"] or is_point_mass(x))]
    values = {site["name"]: site["value"] for site in latent}
    excluded = subsamples.replaced.union(*map(_batched_in, latent))
    kinds = torch.distributions.MultivariateNormal | torch.distributions.LowRankMultivariateNormal

    def selects_data(plate: Plate) -> bool:
        """Whether a plate's rows reach its observations, and none of the guide's draws."""

        # Rounding is a step, so rows that enter as floats are followed wherever they go.
        def run(for_guide: Tensor, for_model: Tensor) -> list[Tensor]:
            trace = poutine.trace(Substituted({plate.name: for_guide.long()})(guide)).get_trace()
            sites = _sites_in(model, values | {plate.name: for_model.long()}, plate)
            return [*(x["value"] for x in _samples(trace)), *(_site(x, 1).term for x in sites)]

        with poutine.block(), pyro.validation_enabled(False):
            return backend.stepped_arguments(run, [subsamples.rows[plate].double()] * 2) == {1}

    return Outline(
        latent=count_numbers(x["value"] for x in drawn),
        observed=count_numbers(x["value"] for x in observed),
        parameters=count_numbers(guide_trace.nodes[x]["value"] for x in guide_trace.param_nodes),
        has_covariance=any(isinstance(unmasked(x["fn"]), kinds) for x in drawn),
        has_scores=not all(x["fn"].has_rsample for x in drawn),
        is_scaled=any(torch.as_tensor(x["scale"]).max() > 1 for x in observed),
        plates=[x for x in list(subsamples.rows) if x.name not in excluded and selects_data(x)],
    )


def _batched_in(site: Message) -> set[str]:
    """The subsampled plates around a site."""
    frames = site["cond_indep_stack"]
    return {x.name for x in frames if x.full_size is not None and x.size < x.full_size}


def _sites_in(model: Program, values: Values, plate: Plate) -> list[Message]:
    """The sample statements in this subsampled plate and no other, from a hidden run."""
    with poutine.block():
        trace = poutine.trace(Substituted(values)(model)).get_trace()
    return [site for site in _samples(trace) if _batched_in(site) == {plate.name}]


def _jumping_sites(
    model: Program, guide: Program, first: FirstRun, known: Collection[str]
) -> tuple[bool, set[str]]:
    """Whether any differentiable sites pass through a step; and those, if the log density jumps."""
    names = [name for name in first.differentiable if name not in known]
    if not names:
        return False, set()

    def samples(values: Values) -> list[Message]:
        guide_trace = poutine.trace(Fixed(values)(guide)).get_trace()
        # Only the model's own latent sites are left to fix.
        replayed = Fixed(values)(poutine.replay(model, trace=guide_trace))
        return _samples(guide_trace) + _samples(poutine.trace(replayed).get_trace())

    def log_density(values: Values) -> Tensor:
        # The guide's terms are added, so that a jump which it shares with the model cannot cancel.
        return sum(_site(site, site["scale"]).term.sum() for site in samples(fixed | values))

    def sample(zero: Tensor) -> Values:
        zero = zero if backend.is_batched(zero) else None
        nodes = poutine.trace(Fixed({}, zero)(guide)).get_trace().nodes
        drawn: Values = {name: nodes[name]["value"] for name in like if name in nodes}
        return like | {name: x for name, x in drawn.items() if x.shape == like[name].shape}

    reference = samples(first.differentiable)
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
    return bool(like), set(like) if found else set()


def _samples(trace: poutine.Trace) -> list[Message]:
    """A trace's sample statements, without those that only draw a subsample."""
    sites: list[Message] = list(trace.nodes.values())
    return [site for site in sites if site["type"] == "sample" and not site_is_subsample(site)]


def _site(site: Message, scale: Tensor, log_prob: Tensor = None) -> Site:
    """A site whose term is `scale` times its log density."""
    if log_prob is None:
        log_prob = site["fn"].log_prob(site["value"], *site["args"], **site["kwargs"])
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
            raise moving_edge_error(site["name"])
        jacobian = log_width(backend, log_prob, value, support_of(fn))
        score, term = score + jacobian, term - jacobian
    return replace(_site(site, -site["scale"], term), score=score)
