"""A loss for NumPyro's `SVI`, and an `SVI` that lets it learn between steps."""

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial

from cvmc.core.extras import require

require("numpyro", "numpyro")

import jax
import jax.numpy as jnp
import numpyro
from jax.errors import UnexpectedTracerError
from numpyro import handlers, infer
from numpyro.ops.provenance import eval_provenance
from numpyro.util import check_model_guide_match

from cvmc.backends import Tensor, Tree
from cvmc.backends import jax as backend
from cvmc.core.inputs.options import require_choice
from cvmc.gradients import jax as estimators
from cvmc.gradients import jumps
from cvmc.gradients.arrays import centred_noise
from cvmc.gradients.methods import checked_options
from cvmc.gradients.minibatch import Minibatch, Point, first_anchor, subtracted
from cvmc.gradients.numpyro_handlers import (
    GivenNoise,
    HoldScored,
    Message,
    Subsamples,
    Trace,
    constant,
    edges,
    guide_term,
    has_covariance,
    is_built_in,
    is_continuous,
    is_discrete,
    is_mixture,
    is_point_mass,
    is_scored,
    latent_sites,
    noise_shape,
    normal_parameters,
    site_term,
    stuck_term,
)
from cvmc.gradients.problem import reported
from cvmc.gradients.programs import (
    METHODS,
    Outline,
    Particle,
    Plate,
    Program,
    Values,
    chosen_roots,
    count_jumps,
    count_numbers,
    moving_edge_error,
    particle,
    plan_for,
    require_guided,
    score_term,
)

__all__ = ["SVI", "Elbo"]

# Where `SVI` keeps the learned controls, the search's counters and the plates' anchors, among the
# mutable sites.
_STATE, _SEARCH, _ANCHORS = _CARRIED = "_cvmc_state", "_cvmc_search", "_cvmc_anchors"
# Without a state, a program that showed no jump at the start is searched once in this many steps.
_SEARCH_ODDS = 64
# Up to about this many numbers in all the draws, the overhead of a step outweighs its arithmetic.
_FREE_NUMBERS = 2048


class Elbo(infer.ELBO):  # type: ignore[misc]
    """A replacement for ``Trace_ELBO`` with quieter gradients, which also handles discrete sites.

    It chooses the number of draws from the model and the guide. Under this module's `SVI`, it also
    controls the noise of each plate that has a ``subsample_size`` and holds no latent site.

    Parameters
    ----------
    method : {"auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise"}
        A named method is applied to the guide's normal sites, and has no minibatch control.
    n_draws : int, optional
        The particles, which share one minibatch. The default is one for an amortised guide, up to
        sixteen for a small model without minibatches, and otherwise an antithetic pair.

    Notes
    -----
    The minibatch control is the batch's gradient at an anchor, whose mean comes from an occasional
    pass through the data [1]_. If `n_draws` is four or more, a model without it gets the learned
    controls of `cvmc.gradients.jax.Elbo`. NumPyro's own ``SVI`` keeps no state, and so has neither.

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

    def __init__(self, *, method: str = "auto", n_draws: int | None = None, rank: int = 8) -> None:
        require_choice("method", method, METHODS)
        self.options = checked_options("elbo", method, n_draws, None, True, rank)
        self.n_draws = n_draws
        super().__init__(num_particles=self.options.n_draws)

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
        return _Step(rng_key, _watched(param_map), model, guide, args, kwargs, self).loss()[0]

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
        step = _Step(rng_key, _watched(param_map), model, guide, args, kwargs, self)
        loss, learned = step.loss()
        return {"loss": loss, "mutable_state": (step.mutable_sites() | learned) or None}


class SVI(infer.SVI):  # type: ignore[misc]
    """NumPyro's ``SVI``, whose state also carries what an `Elbo` loss has learned.

    Notes
    -----
    The minibatch control [1]_ and the learned controls need a memory between steps, which NumPyro's
    own class does not give a loss. It is kept among the state's mutable sites, so `update` stays a
    pure function. With any other loss, this class is NumPyro's.

    References
    ----------
    .. [1] Johnson and Zhang (2013). Accelerating stochastic gradient descent using predictive
       variance reduction. Advances in Neural Information Processing Systems 26.
    """

    def init(
        self, rng_key: jax.Array, *args: object, init_params: Values | None = None, **kwargs: object
    ) -> infer.svi.SVIState:
        """NumPyro's first state, with the loss's own among its mutable sites."""
        first = super().init(rng_key, *args, init_params=init_params, **kwargs)
        if not isinstance(self.loss, Elbo):
            return first
        mutable, kwargs = first.mutable_state or {}, kwargs | self.static_kwargs

        @jax.jit
        def first_state(params: Values) -> dict[str, Tree]:
            step = _Step(rng_key, params, self.model, self.guide, args, kwargs, self.loss)
            return step.first_state()

        own = first_state(self.get_params(first) | mutable)
        return first._replace(mutable_state=(mutable | own) or None)


def _watched(params: Values) -> Values:
    """The same parameters, whose gradient is reported if it is not finite."""
    leaves, rebuild = backend.flatten({x: params[x] for x in params if x not in _CARRIED})
    traced = [(i, x) for i, x in enumerate(leaves) if not backend.is_known(x)]
    trained = [i for i, x in traced if jnp.issubdtype(x.dtype, jnp.floating)]
    try:
        watched = dict(zip(trained, _watch([leaves[i] for i in trained])))
    except TypeError:  # Forward-mode differentiation has no backward pass to watch.
        return params
    return dict(params) | dict(rebuild([watched.get(i, x) for i, x in enumerate(leaves)]))


@jax.custom_vjp
def _watch(arrays: list[Tensor]) -> list[Tensor]:
    return arrays


_watch.defvjp(lambda x: (x, x), lambda x, gradients: (reported(backend, gradients, lambda: x),))


class _Step:
    """One step's model and guide. A first run of both draws the subsamples and shows their form."""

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
        self.model, self.guide, self.args, self.kwargs, self.elbo = model, guide, args, kwargs, loss
        self.first_key, self.noise_key, self.rest_key, rows_key = jax.random.split(key, 4)
        self.given = dict(params)
        self.learned = {x: self.given.pop(x) for x in _CARRIED if x in params}
        subsamples = Subsamples(rows_key)
        with subsamples:
            self.first = self._trace(guide, self.first_key, {})
            self.first_model = self._trace(handlers.replay(model, self.first), self.rest_key, {})
        sites = self.first | self.first_model
        self.given |= {x.name: rows for x, rows in subsamples.rows.items()}
        # A handler of the user's may have replaced the rows.
        drawn = [x for x, rows in subsamples.rows.items() if sites[x.name]["value"] is rows]
        self.subsampled = {plate.name for plate in subsamples.rows}
        self.plan = plan_for(self._outline(drawn), loss.options.method, loss.n_draws, _FREE_NUMBERS)
        self.roots = self._roots() if self.plan.learns else {}
        self.is_full = any("scale_tril" in root for root in self.roots.values())

    def first_state(self) -> dict[str, Tree]:
        """What the loss carries from step to step, before the first."""
        controls = self._estimator(learns=True).init(self._family) if self.roots else {}
        counters = {"calls": backend.counter(), "jumps": backend.counter()} if self._stepped else {}
        like = jax.tree.leaves(self._variables(self._latent_values(self.first_model)))
        anchors = {x.name: first_anchor(backend, like) for x in self.plan.plates if like}
        parts = {_STATE: controls, _SEARCH: counters, _ANCHORS: anchors}
        return {name: part for name, part in parts.items() if part}

    def loss(self) -> tuple[Tensor, dict[str, Tree]]:
        """The surrogate for the loss, and the next state of whatever was carried to this step."""
        for name in self._moving([x for x, site in self._drawn.items() if is_mixture(site)]):
            raise moving_edge_error(name)
        elbo, draws, learned = self._elbo_with_search() if self._stepped else self._smooth_elbo()
        if _ANCHORS in learned:
            anchors = dict(learned[_ANCHORS])
            for plate in self.plan.plates:
                if plate.name in anchors:
                    elbo, anchors[plate.name] = self._anchored(
                        elbo, draws, plate, anchors[plate.name]
                    )
            learned = learned | {_ANCHORS: anchors}
        return -elbo, learned

    def mutable_sites(self) -> Values:
        """Running statistics, such as batch normalisation's, which come from the first run."""
        sites = self.first | self.first_model
        return {name: site["value"] for name, site in sites.items() if site["type"] == "mutable"}

    def _trace(self, program: Program, key: jax.Array, values: Values) -> Trace:
        """One run at this step's parameters and subsamples, with some sites fixed at `values`."""
        program = handlers.substitute(handlers.seed(program, key), self.given | values)
        trace: Trace = handlers.trace(program).get_trace(*self.args, **self.kwargs)
        return trace

    @property
    def _drawn(self) -> Trace:
        """The guide's latent sites in the first run, without those that only follow others."""
        return {name: x for name, x in latent_sites(self.first).items() if not is_point_mass(x)}

    def _outline(self, drawn: list[Plate]) -> Outline:
        """The form of the programs, given the plates whose rows were drawn for them."""
        observed = [x for x in self.first_model.values() if x.get("is_observed")]
        latent = [*latent_sites(self.first).values(), *latent_sites(self.first_model).values()]
        local = {frame.name for site in latent for frame in site["cond_indep_stack"]}
        trained = [self.given.get(x) for x, site in self.first.items() if site["type"] == "param"]
        scales = [x["scale"] for x in observed if x["scale"] is not None]
        return Outline(
            latent=count_numbers(x["value"] for x in self._drawn.values()),
            observed=count_numbers(x["value"] for x in observed),
            parameters=count_numbers(jax.tree.leaves(trained)),
            has_covariance=any(map(has_covariance, self._drawn.values())),
            has_scores=any(is_scored(x, ()) for x in self._drawn.values()),
            is_scaled=any(not isinstance(x, int | float) or x > 1 for x in scales),
            plates=[x for x in drawn if x.name not in local and self._selects_data(x)],
        )

    def _selects_data(self, plate: Plate) -> bool:
        """Whether a plate's rows reach its observations, and none of the guide's draws."""

        def run(for_guide: Tensor, for_model: Tensor) -> tuple[Values, list[Tensor]]:
            guide = latent_sites(self._trace(self.guide, self.first_key, {plate.name: for_guide}))
            values = {name: x["value"] for name, x in guide.items()}
            model = self._trace(self.model, self.rest_key, values | {plate.name: for_model})
            return values, [(x["fn"], x["value"]) for x in self._sites_in(model, plate)]

        rows = self.given[plate.name]
        values, sites = eval_provenance(run, for_guide=rows, for_model=rows)
        return not any(values.values()) and any("for_model" in x for x in jax.tree.leaves(sites))

    def _sites_in(self, model: Trace, plate: Plate) -> list[Message]:
        """The model's sample statements that lie in this subsampled plate and in no other."""
        return [
            site
            for site in model.values()
            if site["type"] == "sample"
            and self.subsampled & {x.name for x in site["cond_indep_stack"]} == {plate.name}
        ]

    def _latent_values(self, model: Trace) -> Values:
        """The continuous latent values outside subsampled plates, if anchors need them."""
        return {
            name: site["value"]
            for name, site in latent_sites(model).items()
            if self.plan.plates
            and not is_discrete(site)
            and not self.subsampled & {x.name for x in site["cond_indep_stack"]}
        }

    def _variables(self, latent: Values) -> dict[str, Tree]:
        """What an anchor fixes: these latent values, and the model's own parameters."""
        names = [name for name, site in self.first_model.items() if site["type"] == "param"]
        return latent | {name: self.given[name] for name in names if name in self.given}

    def _anchored(
        self, elbo: Tensor, draws: Values, plate: Plate, anchor: Tree
    ) -> tuple[Tensor, Tree]:
        """The ELBO less one plate's minibatch control, and its next anchor."""
        centre = {name: jnp.mean(x, axis=0) for name, x in draws.items()}
        point, rebuild = backend.flatten(self._variables(centre))
        if not anchor.fits(point):
            return elbo, anchor
        frozen = self._frozen()
        others = {x: jnp.arange(len(self.given[x])) for x in self.subsampled}

        def likelihood(point: Point, rows: Tensor) -> Tensor:
            values = others | rebuild(point) | {plate.name: rows}
            with numpyro.validation_enabled(False):
                model = frozen._trace(self.model, jax.random.key(0), values)
                return sum(jnp.sum(site_term(x).term) for x in self._sites_in(model, plate))

        draw = jax.tree.leaves(self._variables({name: x[0] for name, x in draws.items()}))
        batch = Minibatch(backend, likelihood, plate.size, self.given[plate.name])
        control, anchor = batch.control(anchor, point, draw)
        return subtracted(backend, elbo, control, point), anchor

    def _frozen(self) -> "_Step":
        """This step, with no derivative passing through its parameters or its arguments."""
        frozen = copy(self)
        frozen.given, frozen.args, frozen.kwargs = constant((self.given, self.args, self.kwargs))
        return frozen

    @property
    def _family(self) -> dict[str, Values]:
        """The roots' parameters, as `cvmc.gradients.jax.Elbo` takes them."""
        keys = ("loc", "scale_tril" if self.is_full else "log_scale")
        return {key: {name: root[key] for name, root in self.roots.items()} for key in keys}

    def _estimator(self, *, learns: bool) -> estimators.Elbo:
        options = self.elbo.options
        estimator = estimators.Elbo(
            lambda draws: self._particles(draws, {})[0],
            family="full-normal" if self.is_full else "normal",
            method="centred" if options.method == "auto" and not learns else options.method,
            n_draws=self.plan.n_draws,
            vectorized=True,
            rank=options.rank,
        )
        estimator.options = replace(estimator.options, is_inner=True)
        return estimator

    def _smooth_elbo(self) -> tuple[Tensor, Values, dict[str, Tree]]:
        """The ELBO of a continuous log joint, the draws that anchors need, and the next state."""
        if not self.roots:
            return self._direct_elbo(())
        learns = _STATE in self.learned
        estimator = self._estimator(learns=learns)
        state = self.learned[_STATE] if learns else estimator.init(self._family)
        loss, state = estimator.loss(self.noise_key, self._family, state)
        return -loss.astype(float), {}, self.learned | ({_STATE: state} if learns else {})

    def _direct_elbo(self, jumping: Collection[str]) -> tuple[Tensor, Values, dict[str, Tree]]:
        """The same without learned controls, and with the score function at the `jumping` sites."""
        n, noise = self.plan.n_draws, {}
        found = {name: noise_shape(x) for name, x in self._drawn.items() if name not in jumping}
        shapes = {name: shape for name, shape in found.items() if shape is not None}
        if shapes and self.elbo.options.method == "auto":
            # One call to the generator compiles and runs faster than one for each site.
            size = sum(map(math.prod, shapes.values()))
            flat = jax.random.normal(self.noise_key, (1 if n == 2 else n, size))
            if n > 1:
                flat = jnp.array([[1], [-1]]) @ flat if n == 2 else centred_noise(jnp, flat)
            for name, shape in shapes.items():
                part, flat = jnp.split(flat, [math.prod(shape)], axis=1)
                noise[name] = part.reshape(n, *shape).astype(self.first[name]["value"].dtype)
        totals, draws = self._particles({}, noise, jumping)
        return jnp.mean(totals).astype(float), draws, self.learned

    def _elbo_with_search(self) -> tuple[Tensor, Values, dict[str, Tree]]:
        """The same for a log joint that passes through a step, and so may jump."""
        moving, with_jumps = self._moving(self._stepped), partial(self._direct_elbo, self._stepped)
        counters = self.learned.get(_SEARCH)
        at_start = self._jumps_at_start() if moving or not counters else None
        if at_start and moving:
            raise moving_edge_error(moving[0])
        if at_start:
            return with_jumps()

        def refuse() -> None:
            raise moving_edge_error(moving[0])

        def search(wanted: Tensor, found: Tensor) -> Tensor:
            found = self._count_jumps(wanted, found)
            return backend.call_if(found > 0, refuse, found) if moving else found

        if counters:
            found = search(jumps.is_due(counters["calls"], counters["jumps"]), counters["jumps"])
            elbo, draws, learned = backend.cond(found > 0, with_jumps, self._smooth_elbo)
            return (
                elbo,
                draws,
                learned | {_SEARCH: {"calls": counters["calls"] + 1, "jumps": found}},
            )
        if at_start is None:
            found = search(jnp.asarray(True), backend.counter())
            return backend.cond(found > 0, with_jumps, self._smooth_elbo)
        # Nothing can be remembered. A rare search is still unbiased if what it finds counts for all
        # the steps that made none.
        elbo, draws, learned = self._smooth_elbo()
        found = search(jax.random.bernoulli(self.first_key, 1 / _SEARCH_ODDS), backend.counter())
        change = backend.cond(found > 0, lambda: with_jumps()[0] - elbo, lambda: 0 * elbo)
        return elbo + _SEARCH_ODDS * change, draws, learned

    def _jumps_at_start(self) -> bool | None:
        """Whether the log joint jumps at the initial parameters, or None if it cannot be told."""

        def search(key: jax.Array) -> Tensor:
            start = _Step(key, {}, self.model, self.guide, self.args, self.kwargs, self.elbo)
            return start._count_jumps(jnp.asarray(True), backend.counter())

        # Outside `jit` this would be compiled anew at every step.
        arguments = jax.tree.leaves((self.args, self.kwargs))
        if not backend.is_known(self.first_key) and all(map(backend.is_known, arguments)):
            # The programs may close over traced arrays, or have parameters with no initial value.
            with suppress(TypeError, ValueError, UnexpectedTracerError):
                with jax.ensure_compile_time_eval():
                    key = jax.random.key(0)
                found = jax.jit(search).lower(key).compile()(key)
                return bool(backend.to_numpy(found))
        return None

    def _moving(self, names: list[str]) -> list[str]:
        """Those of the guide's sites whose support has an edge that the parameters move."""

        def bounds(params: Values) -> dict[str, list[Tensor]]:
            trace = self._trace(self.guide, self.first_key, params)
            return {name: edges(trace[name]["fn"]) for name in names}

        if not any(edges(self.first[name]["fn"]) for name in names):
            return []
        trained = [
            x for x, site in self.first.items() if site["type"] == "param" and x in self.given
        ]
        sources = eval_provenance(bounds, params={name: self.given[name] for name in trained})
        return [name for name in names if any(sources[name])]

    def _roots(self) -> dict[str, Values]:
        """The parameters of the normal sites that depend on nothing random but the subsamples."""

        def normals(trace: Trace) -> dict[str, Values]:
            found = {name: normal_parameters(site) for name, site in latent_sites(trace).items()}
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
        latent = latent_sites(self.first)
        names = [name for name, x in latent.items() if is_continuous(x) and x["fn"].has_rsample]
        if self.elbo.options.method != "auto" or not names:
            return []

        def ingredients(*values: Tensor) -> list[object]:
            # NumPyro's own densities are continuous, though many branch for the sake of accuracy.
            return [
                (jax.tree.leaves(x["fn"]), x["value"], x["scale"])
                if is_built_in(x["fn"])
                else site_term(x).term
                for x in self._samples_at(dict(zip(names, values)))
            ]

        stepped = backend.stepped_arguments(ingredients, [latent[x]["value"] for x in names])
        return [names[i] for i in sorted(stepped)]

    def _samples_at(self, values: Values) -> list[Message]:
        """The sample statements of both programs at `values`, and else at the first run's draws."""
        # Point masses are functions of other draws, and must follow them.
        latent = latent_sites(self.first).items()
        held = {name: x["value"] for name, x in latent if not is_point_mass(x)}
        with numpyro.validation_enabled(False):
            guide = self._trace(self.guide, self.first_key, held | values)
            model = self._trace(handlers.replay(self.model, guide), self.rest_key, {})
        return [x for x in (*guide.values(), *model.values()) if x["type"] == "sample"]

    def _count_jumps(self, wanted: Tensor, found: Tensor) -> Tensor:
        """The count `found`, plus one if a search is `wanted` and finds a jump."""
        # No derivative passes through a search, so it runs on a step whose parameters are constant.
        frozen = self._frozen()
        frozen.first = frozen._trace(self.guide, self.first_key, {})

        def log_density(values: Values) -> Tensor:
            # The guide's terms are added, so that a jump shared with the model cannot cancel.
            return sum(jnp.sum(site_term(site).term) for site in frozen._samples_at(values))

        def draw(key: jax.Array) -> Values:
            trace = frozen._trace(self.guide, key, {})
            return {name: trace[name]["value"] for name in self._stepped}

        def sample(n: int) -> Values:
            return jax.vmap(draw)(jax.random.split(backend.fork(self.noise_key), n))

        like = {name: self.first[name]["value"] for name in self._stepped}
        return count_jumps(backend, like, log_density, sample, wanted, found)

    def _particles(
        self, draws: Values, noise: Values, jumping: Collection[str] = ()
    ) -> tuple[Tensor, Values]:
        """Each particle's ELBO, less the density of any roots in `draws`, and its latent values."""
        keys = jax.random.split(self.rest_key, (self.plan.n_draws, 2))
        totals, scored, latent = jax.vmap(partial(self._particle, jumping))(keys, draws, noise)
        return totals + sum(score_term(backend, *pair) for pair in scored.values()), latent

    def _particle(
        self, jumping: Collection[str], keys: jax.Array, draw: Values, noise: Values
    ) -> Particle:
        """Run the guide and the model at one draw of the roots, or at given noise."""
        with HoldScored(jumping), GivenNoise(noise):  # The outermost is the first to see a draw.
            guide = self._trace(self.guide, keys[0], draw)
        model = self._trace(handlers.replay(self.model, guide), keys[1], {})
        latent = latent_sites(model).items()
        require_guided([name for name, x in latent if name not in guide and is_discrete(x)])
        check_model_guide_match(model, guide)
        own = {}
        for name, site in guide.items():
            if name in draw:
                # The family counts this density once; a subsample's scale asks for more.
                if site["scale"] is not None:
                    frozen = jax.lax.stop_gradient(self.first[name]["fn"])
                    own[name] = site_term(site | {"fn": frozen, "scale": 1 - site["scale"]})
            elif name in noise and self.plan.n_draws > 1:
                own[name] = stuck_term(site)
            elif site["type"] == "sample":
                own[name] = guide_term(site, is_scored(site, jumping))
        sites = [site_term(x) for x in model.values() if x["type"] == "sample"]
        return particle(backend, sites, own, self._latent_values(model))
