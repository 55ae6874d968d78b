"""A loss for NumPyro's `SVI`, and an `SVI` that lets it learn between steps."""

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

from cvmc.core.extras import require

require("numpyro", "numpyro")

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro import handlers, infer
from numpyro.distributions.util import sum_rightmost
from numpyro.ops.provenance import eval_provenance
from numpyro.util import check_model_guide_match

from cvmc.backends import Tensor
from cvmc.backends import jax as backend
from cvmc.core.inputs.options import require_choice
from cvmc.gradients import jax as estimators
from cvmc.gradients import jumps
from cvmc.gradients.methods import checked_options
from cvmc.gradients.problem import State
from cvmc.gradients.programs import (
    METHODS,
    Particle,
    Program,
    Site,
    Values,
    chosen_roots,
    count_jumps,
    held_in_support,
    log_width,
    particle,
    require_guided,
    score_term,
)

__all__ = ["SVI", "Elbo"]

# NumPyro's record of one statement, whose entries have many types, and those of one run by name.
Message: TypeAlias = dict[str, Any]
Trace: TypeAlias = dict[str, Message]
Tree = TypeVar("Tree")

# Where `SVI` keeps the controls' state and the search's counters, among the mutable sites.
_STATE, _SEARCH = "_cvmc_state", "_cvmc_search"


class Elbo(infer.ELBO):  # type: ignore[misc]
    """A replacement for ``Trace_ELBO`` with quieter gradients, which also handles discrete sites.

    The guide's normal sites get the controls of `cvmc.gradients.jax.Elbo`, unless their parameters
    depend on something random. Sites without a reparameterisation get the score function, summed
    within their plates, with a leave-one-out baseline. Under ``"auto"``, so do those in which the
    log joint is found to jump. Other sites are treated as ``Trace_ELBO`` does.

    Parameters
    ----------
    method : {"auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise"}
    n_draws : int
        The particles. They share the subsamples that the guide's plates draw.

    Notes
    -----
    NumPyro's own ``SVI`` keeps no state for a loss. There ``"auto"`` can only centre the noise and
    stick the landing, and if the program compares or rounds a draw, it searches for a jump at every
    step. With this module's `SVI` it learns its controls too, and searches rarely.

    Discrete sites are not enumerated, so the guide must draw each one.

    References
    ----------
    .. [1] Schulman, Heess, Weber and Abbeel (2015). Gradient estimation using stochastic
       computation graphs. Advances in Neural Information Processing Systems 28.

    Examples
    --------
    >>> import jax, numpyro, cvmc
    >>> def model():
    ...     numpyro.sample("z", numpyro.distributions.Normal(3.0, 1.0))
    >>> guide = numpyro.infer.autoguide.AutoNormal(model)
    >>> loss = cvmc.gradients.numpyro.Elbo()
    >>> svi = numpyro.infer.SVI(model, guide, numpyro.optim.Adam(0.1), loss)
    >>> round(float(svi.run(jax.random.key(0), 300, progress_bar=False).params["z_auto_loc"]), 3)
    3.0
    """

    can_infer_discrete = True

    def __init__(self, *, method: str = "auto", n_draws: int = 16, rank: int = 8) -> None:
        require_choice("method", method, METHODS)
        self.options = checked_options("elbo", method, n_draws, None, True, rank)
        super().__init__(num_particles=n_draws)

    def loss(
        self,
        rng_key: jax.Array,
        param_map: Values,
        model: Program,
        guide: Program,
        *args: object,
        **kwargs: object,
    ) -> Tensor:
        """A surrogate for the loss, whose value and first derivatives are unbiased."""
        return _Step(rng_key, param_map, model, guide, args, kwargs, self).loss()[0]

    def loss_with_mutable_state(
        self,
        rng_key: jax.Array,
        param_map: Values,
        model: Program,
        guide: Program,
        *args: object,
        **kwargs: object,
    ) -> dict[str, Tensor]:
        """The `loss`, with the programs' mutable sites and whatever this step has learned."""
        step = _Step(rng_key, param_map, model, guide, args, kwargs, self)
        loss, learned = step.loss()
        return {"loss": loss, "mutable_state": (step.mutable_sites() | learned) or None}


class SVI(infer.SVI):  # type: ignore[misc]
    """NumPyro's ``SVI``, whose state also carries what an `Elbo` loss has learned."""

    def init(
        self, rng_key: jax.Array, *args: object, init_params: Values | None = None, **kwargs: object
    ) -> infer.svi.SVIState:
        """NumPyro's first state, with the loss's own among its mutable sites."""
        first = super().init(rng_key, *args, init_params=init_params, **kwargs)
        if not isinstance(self.loss, Elbo):
            return first
        mutable, kwargs = first.mutable_state or {}, kwargs | self.static_kwargs
        params = self.get_params(first) | mutable
        step = _Step(rng_key, params, self.model, self.guide, args, kwargs, self.loss)
        return first._replace(mutable_state=(mutable | step.first_state()) or None)


class _Step:
    """One step's model and guide. A first run of the guide finds its roots and its subsamples."""

    def __init__(
        self,
        key: jax.Array,
        params: Values,
        model: Program,
        guide: Program,
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
        loss: Elbo,
    ) -> None:
        self.model, self.guide, self.args, self.kwargs = model, guide, args, kwargs
        self.first_key, self.noise_key, self.rest_key = jax.random.split(key, 3)
        self.options, self.given = loss.options, dict(params)
        self.learned = {name: params[name] for name in (_STATE, _SEARCH) if name in params}
        self.first = self._trace(guide, self.first_key, {})
        self.given |= {name: x["value"] for name, x in self.first.items() if x["type"] == "plate"}
        self.roots = self._roots()
        self.is_full = any("scale_tril" in root for root in self.roots.values())

    def first_state(self) -> dict[str, State]:
        """What the loss carries from step to step, before the first."""
        controls = self._estimator(learns=True).init(self._family) if self.roots else {}
        counters = {"calls": backend.counter(), "jumps": backend.counter()} if self._stepped else {}
        return {name: x for name, x in ((_STATE, controls), (_SEARCH, counters)) if x}

    def loss(self) -> tuple[Tensor, dict[str, State]]:
        """The surrogate for the loss, and the next state of whatever was carried to this step."""
        if not self._stepped:
            return self._controlled_loss()
        counters = self.learned.get(_SEARCH, {"calls": 0, "jumps": backend.counter()})
        found = self._count_jumps(
            jumps.is_due(counters["calls"], counters["jumps"]), counters["jumps"]
        )
        loss, learned = backend.cond(found > 0, self._loss_with_jumps, self._controlled_loss)
        if _SEARCH in learned:
            learned = learned | {_SEARCH: {"calls": counters["calls"] + 1, "jumps": found}}
        return loss, learned

    def mutable_sites(self) -> Values:
        """Running statistics, such as batch normalisation's, which come from the first run."""
        model = self._trace(handlers.replay(self.model, self.first), self.rest_key, {})
        sites = self.first | model
        return {name: site["value"] for name, site in sites.items() if site["type"] == "mutable"}

    def _trace(self, program: Program, key: jax.Array, values: Values) -> Trace:
        """One run at this step's parameters and subsamples, with some sites fixed at `values`."""
        program = handlers.substitute(handlers.seed(program, key), self.given | values)
        trace: Trace = handlers.trace(program).get_trace(*self.args, **self.kwargs)
        return trace

    @property
    def _family(self) -> dict[str, Values]:
        """The roots' parameters, as `cvmc.gradients.jax.Elbo` takes them."""
        keys = ("loc", "scale_tril" if self.is_full else "log_scale")
        return {key: {name: root[key] for name, root in self.roots.items()} for key in keys}

    def _estimator(self, *, learns: bool) -> estimators.Elbo:
        options = self.options
        estimator = estimators.Elbo(
            self._log_joint,
            family="full-normal" if self.is_full else "normal",
            method="centred" if options.method == "auto" and not learns else options.method,
            n_draws=options.n_draws,
            vectorized=True,
            rank=options.rank,
        )
        estimator.options = replace(estimator.options, seeks_jumps=False)
        return estimator

    def _controlled_loss(self) -> tuple[Tensor, dict[str, State]]:
        """The loss of a continuous log joint, with controls on the roots."""
        if not self.roots:
            return -jnp.mean(self._log_joint({})), self.learned
        learns = _STATE in self.learned
        estimator = self._estimator(learns=learns)
        state = self.learned[_STATE] if learns else estimator.init(self._family)
        loss, state = estimator.loss(self.noise_key, self._family, state)
        return loss.astype(float), self.learned | ({_STATE: state} if learns else {})

    def _loss_with_jumps(self) -> tuple[Tensor, dict[str, State]]:
        """The loss with the score function at each site that passes through a step."""
        return -jnp.mean(self._log_joint({}, self._stepped)).astype(float), self.learned

    def _roots(self) -> dict[str, Values]:
        """The parameters of the normal sites that depend on nothing random but the subsamples."""

        def normals(trace: Trace) -> dict[str, Values]:
            found = {name: _normal(site) for name, site in _latent(trace).items()}
            return {name: parameters for name, parameters in found.items() if parameters}

        free = normals(self.first)
        if free:
            sources = eval_provenance(
                lambda key: normals(self._trace(self.guide, key, {})), key=self.first_key
            )
            free = {name: root for name, root in free.items() if not any(sources[name].values())}
        full = {name: root for name, root in free.items() if "scale_tril" in root}
        return chosen_roots({name: free[name] for name in free if name not in full}, full)

    @cached_property
    def _stepped(self) -> list[str]:
        """The differentiable sites in which the log joint may jump, if the method seeks jumps."""
        latent = _latent(self.first)
        names = [name for name, x in latent.items() if _is_continuous(x) and x["fn"].has_rsample]
        if self.options.method != "auto" or not names:
            return []

        def ingredients(*values: Tensor) -> list[object]:
            # NumPyro's own densities are continuous, though many branch for the sake of accuracy.
            return [
                (jax.tree.leaves(x["fn"]), x["value"], x["scale"])
                if _is_built_in(x["fn"])
                else _site(x).term
                for x in self._samples_at(dict(zip(names, values)))
            ]

        stepped = backend.stepped_arguments(ingredients, [latent[x]["value"] for x in names])
        return [names[i] for i in sorted(stepped)]

    def _samples_at(self, values: Values) -> list[Message]:
        """The sample statements of both programs at `values`, and else at the first run's draws."""
        # Point masses are functions of other draws, and must follow them.
        latent = _latent(self.first).items()
        held = {name: x["value"] for name, x in latent if not _is_point_mass(x)}
        with numpyro.validation_enabled(False):
            guide = self._trace(self.guide, self.first_key, held | values)
            model = self._trace(handlers.replay(self.model, guide), self.rest_key, {})
        return [x for x in (*guide.values(), *model.values()) if x["type"] == "sample"]

    def _count_jumps(self, wanted: Tensor, found: Tensor) -> Tensor:
        """The count `found`, plus one if a search is `wanted` and finds a jump."""
        # No derivative passes through a search, so it runs on a step whose parameters are constant.
        frozen = copy(self)
        frozen.given, frozen.args, frozen.kwargs = _constant((self.given, self.args, self.kwargs))
        frozen.first = frozen._trace(self.guide, self.first_key, {})

        def log_density(values: Values) -> Tensor:
            # The guide's terms are added, so that a jump shared with the model cannot cancel.
            return sum(jnp.sum(_site(site).term) for site in frozen._samples_at(values))

        def draw(key: jax.Array) -> Values:
            trace = frozen._trace(self.guide, key, {})
            return {name: trace[name]["value"] for name in self._stepped}

        def sample(n: int) -> Values:
            return jax.vmap(draw)(jax.random.split(backend.fork(self.noise_key), n))

        like = {name: self.first[name]["value"] for name in self._stepped}
        return count_jumps(backend, like, log_density, sample, wanted, found)

    def _log_joint(self, draws: Values, jumping: Collection[str] = ()) -> Tensor:
        """For each draw of the roots, the ELBO's other terms, with their score functions."""
        keys = jax.random.split(self.rest_key, (self.options.n_draws, 2))
        totals, scored = jax.vmap(partial(self._particle, jumping))(keys, draws)
        return totals + sum(score_term(backend, *pair) for pair in scored.values())

    def _particle(self, jumping: Collection[str], keys: jax.Array, draw: Values) -> Particle:
        """Run the guide and the model at one draw of the roots."""
        with _HoldScored(jumping):  # The outermost handler is the first to see each draw.
            guide = self._trace(self.guide, keys[0], draw)
        model = self._trace(handlers.replay(self.model, guide), keys[1], {})
        latent = _latent(model).items()
        require_guided([name for name, x in latent if name not in guide and _is_discrete(x)])
        check_model_guide_match(model, guide)
        own = {}
        for name, site in guide.items():
            if name in draw:
                # The family counts this density once; a subsample's scale asks for more.
                if site["scale"] is not None:
                    frozen = jax.lax.stop_gradient(self.first[name]["fn"])
                    own[name] = _site(site | {"fn": frozen, "scale": 1 - site["scale"]})
            elif site["type"] == "sample":
                own[name] = _guide_site(site, _is_scored(site, jumping))
        return particle(backend, [_site(x) for x in model.values() if x["type"] == "sample"], own)


class _HoldScored(numpyro.primitives.Messenger):  # type: ignore[misc]
    """Removes the derivative from each draw that gets the score function, which would repeat it."""

    def __init__(self, jumping: Collection[str]) -> None:
        super().__init__()
        self._jumping = jumping

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and _is_scored(msg, self._jumping):
            msg["value"], msg["intermediates"] = jax.lax.stop_gradient(msg["value"]), []
            if _is_continuous(msg):
                msg["value"] = held_in_support(backend, msg["value"], msg["fn"].support)


def _site(site: Message, log_prob: Tensor = None) -> Site:
    """A site whose term is its scaled log density."""
    if log_prob is None:
        intermediates = [site["intermediates"]] if site["intermediates"] else []
        log_prob = jnp.asarray(site["fn"].log_prob(site["value"], *intermediates))
    plates = {frame.name: frame.dim for frame in site["cond_indep_stack"]}
    return Site(log_prob if site["scale"] is None else log_prob * site["scale"], plates)


def _guide_site(site: Message, is_scored: bool) -> Site:
    """A site of the guide, with the score function that its gradient needs, if any."""
    if not is_scored:
        own = _site(site)
        return replace(own, term=-own.term)
    fn, value = site["fn"], site["value"]
    # The gradient of the site's own term is a score, whose mean is zero.
    term, base = jax.lax.stop_gradient(fn.log_prob(value)), _unmasked(fn)
    # A mask hides a density from the ELBO, but the draw is still made from it.
    score = sum_rightmost(base.log_prob(value), fn.event_dim - base.event_dim)
    if _is_continuous(site):
        jacobian = log_width(backend, score, value, fn.support)
        score, term = score + jacobian, term - jacobian
    return replace(_site(site, -term), score=score)


def _constant(tree: Tree) -> Tree:
    """The same tree, through whose arrays no derivative passes."""
    constant: Tree = jax.tree.map(
        lambda x: x if backend.is_known(x) else jax.lax.stop_gradient(x), tree
    )
    return constant


def _latent(trace: Trace) -> Trace:
    return {name: x for name, x in trace.items() if x["type"] == "sample" and not x["is_observed"]}


def _is_scored(site: Message, jumping: Collection[str]) -> bool:
    """Whether a site of the guide gets the score function."""
    if site["is_observed"] or _is_point_mass(site):
        return False
    return site["name"] in jumping or _is_discrete(site) or not site["fn"].has_rsample


def _is_discrete(site: Message) -> bool:
    """Whether a site's support is discrete, as its dtype or its distribution declares."""
    if not jnp.issubdtype(jnp.result_type(site["value"]), jnp.inexact):
        return True
    try:
        return bool(site["fn"].support.is_discrete)
    except (AttributeError, NotImplementedError):
        return False


def _is_point_mass(site: Message) -> bool:
    return isinstance(_unmasked(site["fn"]), dist.Delta)


def _is_continuous(site: Message) -> bool:
    return not (_is_discrete(site) or _is_point_mass(site))


def _is_built_in(fn: dist.Distribution) -> bool:
    """Whether NumPyro wrote all of a density. A mixture may jump at its components' edges."""
    base = _unmasked(fn)
    if isinstance(base, dist.TransformedDistribution) and not _is_built_in(base.base_dist):
        return False
    is_mixture = isinstance(base, dist.MixtureGeneral)
    return type(base).__module__.startswith("numpyro.") and not is_mixture


def _unwrapped(fn: dist.Distribution) -> dist.Distribution:
    """The distribution within any expansions and regroupings of axes."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _unmasked(fn: dist.Distribution) -> dist.Distribution:
    """The distribution within any masks too."""
    fn = _unwrapped(fn)
    return _unmasked(fn.base_dist) if isinstance(fn, dist.MaskedDistribution) else fn


def _normal(site: Message) -> Values:
    """The site's parameters as a family takes them; none unless it is normal."""
    base, value = _unwrapped(site["fn"]), site["value"]
    if type(base) is dist.Normal and value.size:
        loc, scale = (
            jnp.broadcast_to(x, value.shape).astype(value.dtype) for x in (base.loc, base.scale)
        )
        return {"loc": loc, "log_scale": jnp.log(scale)}
    if type(base) is dist.MultivariateNormal and value.ndim == 1:
        return {"loc": jnp.broadcast_to(base.loc, value.shape), "scale_tril": base.scale_tril}
    return {}
