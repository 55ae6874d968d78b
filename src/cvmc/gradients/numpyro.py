"""A loss for NumPyro's `SVI`, and an `SVI` that lets it learn between steps."""

# The framework is required before it is imported, so that its absence names the extra.
# ruff: noqa: E402

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cvmc.core.extras import require

require("numpyro", "numpyro")

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro import handlers, infer
from numpyro.ops.provenance import eval_provenance
from numpyro.util import check_model_guide_match

from cvmc.backends import Tensor
from cvmc.backends import jax as backend
from cvmc.core.inputs.options import require_choice
from cvmc.gradients import jax as estimators
from cvmc.gradients.methods import checked_options
from cvmc.gradients.problem import State
from cvmc.gradients.programs import METHODS, Site, chosen_roots, particle, score_term

__all__ = ["SVI", "Elbo"]

_STATE = "_cvmc_state"


class Elbo(infer.ELBO):  # type: ignore[misc]
    """A replacement for ``Trace_ELBO`` with quieter gradients, which also handles discrete sites.

    The guide's normal sites get the controls of `cvmc.gradients.jax.Elbo`, unless their parameters
    depend on another draw. Sites without a reparameterisation get the score function, summed within
    their plates, with a leave-one-out baseline. Other sites are treated as ``Trace_ELBO`` does.

    NumPyro's own ``SVI`` keeps no state for a loss, so there ``"auto"`` can only centre the noise
    and stick the landing. With this module's `SVI` it learns its controls too.

    Parameters
    ----------
    method : {"auto", "centred", "quadratic", "weighted-stl", "stl", "pathwise"}
    n_draws : int
        The particles. They share the subsamples that the guide's plates draw.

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
        self, rng_key: Any, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        return _Run(rng_key, param_map, model, guide, args, kwargs, self).loss()[0]

    def loss_with_mutable_state(
        self, rng_key: Any, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        run = _Run(rng_key, param_map, model, guide, args, kwargs, self)
        loss, state = run.loss()
        mutable = run.mutable_sites() | ({_STATE: state} if _STATE in param_map else {})
        return {"loss": loss, "mutable_state": mutable or None}


class SVI(infer.SVI):  # type: ignore[misc]
    """NumPyro's ``SVI``, whose state also carries what an `Elbo` loss has learned."""

    def init(self, rng_key: Any, *args: Any, init_params: Any = None, **kwargs: Any) -> Any:
        first = super().init(rng_key, *args, init_params=init_params, **kwargs)
        if not isinstance(self.loss, Elbo):
            return first
        mutable, kwargs = first.mutable_state or {}, kwargs | self.static_kwargs
        params = self.get_params(first) | mutable
        run = _Run(rng_key, params, self.model, self.guide, args, kwargs, self.loss)
        state = run.estimator(learns=True).init(run.family) if run.roots else {}
        return first._replace(mutable_state=mutable | {_STATE: state}) if state else first


class _Run:
    """One step's model and guide. A first run of the guide finds its roots and its subsamples."""

    def __init__(
        self, key: Any, params: Any, model: Any, guide: Any, args: Any, kwargs: Any, loss: Elbo
    ) -> None:
        self.model, self.guide, self.args, self.kwargs = model, guide, args, kwargs
        self.first_key, self.noise_key, self.rest_key = jax.random.split(key, 3)
        self.options, self.state, self.given = loss.options, params.get(_STATE), dict(params)
        self.first = self.trace(guide, self.first_key, {})
        self.given |= {name: x["value"] for name, x in self.first.items() if x["type"] == "plate"}
        self.roots = self._roots()
        self.is_full = any("scale_tril" in root for root in self.roots.values())

    def trace(self, program: Callable[..., Any], key: Any, values: dict[str, Tensor]) -> Any:
        program = handlers.substitute(handlers.seed(program, key), self.given | values)
        return handlers.trace(program).get_trace(*self.args, **self.kwargs)

    @property
    def family(self) -> dict[str, Any]:
        keys = ("loc", "scale_tril" if self.is_full else "log_scale")
        return {key: {name: root[key] for name, root in self.roots.items()} for key in keys}

    def estimator(self, *, learns: bool) -> estimators.Elbo:
        options = self.options
        return estimators.Elbo(
            self._log_joint,
            family="full-normal" if self.is_full else "normal",
            method="centred" if options.method == "auto" and not learns else options.method,
            n_draws=options.n_draws,
            vectorized=True,
            rank=options.rank,
        )

    def loss(self) -> tuple[Tensor, State | None]:
        if not self.roots:
            return -jnp.mean(self._log_joint({})), self.state
        estimator = self.estimator(learns=self.state is not None)
        state = estimator.init(self.family) if self.state is None else self.state
        return estimator.loss(self.noise_key, self.family, state)

    def mutable_sites(self) -> dict[str, Any]:
        """Running statistics, such as batch normalisation's, come from the first run."""
        model = self.trace(handlers.replay(self.model, self.first), self.rest_key, {})
        sites = self.first | model
        return {name: site["value"] for name, site in sites.items() if site["type"] == "mutable"}

    def _roots(self) -> dict[str, Any]:
        def normals(trace: Any) -> dict[str, Any]:
            found = {name: _normal(site) for name, site in _latent(trace).items()}
            return {name: parameters for name, parameters in found.items() if parameters}

        free = normals(self.first)
        drawn = {
            name: site["value"]
            for name, site in _latent(self.first).items()
            if not isinstance(_unwrapped(site["fn"]), dist.Delta)
        }
        if free:
            sources = eval_provenance(
                lambda **values: normals(self.trace(self.guide, self.first_key, values)), **drawn
            )
            free = {name: root for name, root in free.items() if not any(sources[name].values())}
        full = {name: root for name, root in free.items() if "scale_tril" in root}
        return chosen_roots({name: free[name] for name in free if name not in full}, full)

    def _log_joint(self, draws: dict[str, Tensor]) -> Tensor:
        keys = jax.random.split(self.rest_key, (self.options.n_draws, 2))
        totals, scored = jax.vmap(self._particle)(keys, draws)
        return totals + sum(score_term(backend, *pair) for pair in scored.values())

    def _particle(self, keys: Any, draw: dict[str, Tensor]) -> Any:
        guide = self.trace(self.guide, keys[0], draw)
        model = self.trace(handlers.replay(self.model, guide), keys[1], {})
        check_model_guide_match(model, guide)
        sites = [_site(name, x) for name, x in model.items() if x["type"] == "sample"]
        for name, site in guide.items():
            if name in self.roots:
                # The family counts this density once; a subsample's scale asks for more.
                if site["scale"] is not None:
                    frozen = jax.lax.stop_gradient(self.first[name]["fn"])
                    sites.append(_site(name, site | {"fn": frozen, "scale": 1 - site["scale"]}))
            elif site["type"] == "sample":
                own = _site(name, site)
                scored = not (site["is_observed"] or site["fn"].has_rsample)
                log_prob = site["fn"].log_prob(site["value"]) if scored else None
                sites.append(replace(own, term=-own.term, log_prob=log_prob))
        return particle(backend, sites)


def _site(name: str, site: dict[str, Any]) -> Site:
    intermediates = [site["intermediates"]] if site["intermediates"] else []
    term = jnp.asarray(site["fn"].log_prob(site["value"], *intermediates))
    plates = {frame.name: frame.dim for frame in site["cond_indep_stack"]}
    return Site(name, term if site["scale"] is None else term * site["scale"], plates)


def _latent(trace: Any) -> dict[str, Any]:
    return {name: x for name, x in trace.items() if x["type"] == "sample" and not x["is_observed"]}


def _unwrapped(distribution: Any) -> Any:
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _normal(site: dict[str, Any]) -> dict[str, Tensor]:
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
