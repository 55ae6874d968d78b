"""Effect handlers for the runs of a NumPyro program within one step, and facts about its sites."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import Messenger

from cvmc.backends import Tensor
from cvmc.backends import jax as backend
from cvmc.gradients.families.base import bounds_of
from cvmc.gradients.programs import Plate, Site, Values, held_in_support, log_width

# NumPyro's record of one statement, whose entries have many types, and those of one run by name.
Message: TypeAlias = dict[str, Any]
Trace: TypeAlias = dict[str, Message]
Tree = TypeVar("Tree")


class Subsamples(Messenger):  # type: ignore[misc]
    """Draws the rows of each subsampled plate that was not given any, and keeps them in `rows`.

    NumPyro's own shuffle takes longer than the gradient of many a model.
    """

    def __init__(self, key: jax.Array) -> None:
        super().__init__()
        self._key = key
        self.rows: dict[Plate, Tensor] = {}

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["value"] is None and msg["args"][1] < msg["args"][0]:
            plate = Plate(msg["name"], *map(int, msg["args"]))
            if plate not in self.rows:
                key = jax.random.fold_in(self._key, len(self.rows)) if self.rows else self._key
                self.rows[plate] = backend.subsample(key, plate.size, plate.batch)
            msg["value"] = self.rows[plate]


class GivenNoise(Messenger):  # type: ignore[misc]
    """Makes the draws of some normal sites from given standard noise."""

    def __init__(self, noise: Values) -> None:
        super().__init__()
        self._noise = noise

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["value"] is None and msg["name"] in self._noise:
            msg["value"], msg["intermediates"] = _draw(msg["fn"], self._noise[msg["name"]])


def noise_shape(site: Message) -> tuple[int, ...] | None:
    """The shape of the standard noise behind a site that is a transformed normal, or else None."""
    fn = site["fn"]
    if site["kwargs"].get("sample_shape") or not fn.has_rsample:
        return None
    base = _unwrapped(fn)
    if _only_transforms(base) and base.shape() == fn.shape():
        fn = base.base_dist
        base = _unwrapped(fn)
    return fn.shape() if type(base) in (dist.Normal, dist.MultivariateNormal) else None


def _only_transforms(fn: dist.Distribution) -> bool:
    """Whether a distribution is drawn by passing its base's draw through its transforms."""
    return type(fn) in (dist.TransformedDistribution, dist.LogNormal)


def _draw(fn: dist.Distribution, noise: Tensor) -> tuple[Tensor, list[list[Tensor]]]:
    """The draw at this noise, and the steps on the way that spare `log_prob` an inversion."""
    base = _unwrapped(fn)
    if not _only_transforms(base):
        if type(base) is dist.Normal:
            return base.loc + base.scale * noise, []
        return base.loc + (base.scale_tril @ noise[..., None])[..., 0], []
    value, steps = _draw(base.base_dist, noise)[0], []
    for transform in base.transforms:
        before, (value, extra) = value, transform.call_with_intermediates(value)
        steps.append([before, extra])
    return value, steps if base is fn else []


def stuck_term(site: Message) -> Site:
    """A guide's site without the score in its gradient, which sticks the landing."""
    # Only the normal is held fixed. A transform may be trained, and keeps its whole gradient.
    base = _unwrapped(site["fn"])
    if _only_transforms(base):
        if not site["intermediates"]:
            return guide_term(site, is_scored=False)
        frozen = dist.TransformedDistribution(constant(base.base_dist), base.transforms)
    else:
        frozen = constant(site["fn"])
    return guide_term(site | {"fn": frozen}, is_scored=False)


def edges(fn: dist.Distribution) -> list[Tensor]:
    """The arrays that place the edges of a support, or those of a mixture's components."""
    base = _unmasked(fn)
    if isinstance(base, dist.MixtureSameFamily):
        return edges(base.component_distribution)
    if isinstance(base, dist.MixtureGeneral):
        return [x for component in base.component_distributions for x in edges(component)]
    if type(base) is dist.TransformedDistribution and (inner := edges(base.base_dist)):
        return [*inner, *jax.tree.leaves(base.transforms)]
    return [x for x in bounds_of(base.support) if x is not None]


def is_mixture(site: Message) -> bool:
    return isinstance(_unmasked(site["fn"]), dist.MixtureSameFamily | dist.MixtureGeneral)


def has_covariance(site: Message) -> bool:
    kinds = dist.MultivariateNormal | dist.LowRankMultivariateNormal
    return isinstance(_unmasked(site["fn"]), kinds)


class HoldScored(Messenger):  # type: ignore[misc]
    """Removes the derivative from each draw that gets the score function, which would repeat it."""

    def __init__(self, jumping: Collection[str]) -> None:
        super().__init__()
        self._jumping = jumping

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and is_scored(msg, self._jumping):
            msg["value"], msg["intermediates"] = jax.lax.stop_gradient(msg["value"]), []
            if is_continuous(msg):
                msg["value"] = held_in_support(backend, msg["value"], msg["fn"].support)


def site_term(site: Message, log_prob: Tensor = None) -> Site:
    """A site whose term is its scaled log density."""
    if log_prob is None:
        intermediates = [site["intermediates"]] if site["intermediates"] else []
        log_prob = jnp.asarray(site["fn"].log_prob(site["value"], *intermediates))
    plates = {frame.name: frame.dim for frame in site["cond_indep_stack"]}
    return Site(log_prob if site["scale"] is None else log_prob * site["scale"], plates)


def guide_term(site: Message, is_scored: bool) -> Site:
    """A site of the guide, with the score function that its gradient needs, if any."""
    if not is_scored:
        own = site_term(site)
        return replace(own, term=-own.term)
    fn, value = site["fn"], site["value"]
    # The gradient of the site's own term is a score, whose mean is zero.
    term, base = jax.lax.stop_gradient(fn.log_prob(value)), _unmasked(fn)
    # A mask hides a density from the ELBO, but the draw is still made from it.
    score = sum_rightmost(base.log_prob(value), fn.event_dim - base.event_dim)
    if is_continuous(site):
        jacobian = log_width(backend, score, value, fn.support)
        score, term = score + jacobian, term - jacobian
    return replace(site_term(site, -term), score=score)


def constant(tree: Tree) -> Tree:
    """The same tree, through whose arrays no derivative passes."""
    held: Tree = jax.tree.map(
        lambda x: x if backend.is_known(x) else jax.lax.stop_gradient(x), tree
    )
    return held


def latent_sites(trace: Trace) -> Trace:
    return {name: x for name, x in trace.items() if x["type"] == "sample" and not x["is_observed"]}


def is_scored(site: Message, jumping: Collection[str]) -> bool:
    """Whether a site of the guide gets the score function."""
    if site["is_observed"] or is_point_mass(site):
        return False
    return site["name"] in jumping or is_discrete(site) or not site["fn"].has_rsample


def is_discrete(site: Message) -> bool:
    """Whether a site's support is discrete, as its dtype or its distribution declares."""
    if not jnp.issubdtype(jnp.result_type(site["value"]), jnp.inexact):
        return True
    try:
        return bool(site["fn"].support.is_discrete)
    except (AttributeError, NotImplementedError):
        return False


def is_point_mass(site: Message) -> bool:
    return isinstance(_unmasked(site["fn"]), dist.Delta)


def is_continuous(site: Message) -> bool:
    return not (is_discrete(site) or is_point_mass(site))


def is_built_in(fn: dist.Distribution) -> bool:
    """Whether NumPyro wrote all of a density. A mixture may jump at its components' edges."""
    base = _unmasked(fn)
    if isinstance(base, dist.TransformedDistribution) and not is_built_in(base.base_dist):
        return False
    return type(base).__module__.startswith("numpyro.") and not isinstance(
        base, dist.MixtureGeneral
    )


def _unwrapped(fn: dist.Distribution) -> dist.Distribution:
    """The distribution within any expansions and regroupings of axes."""
    while isinstance(fn, dist.Independent | dist.ExpandedDistribution):
        fn = fn.base_dist
    return fn


def _unmasked(fn: dist.Distribution) -> dist.Distribution:
    """The distribution within any masks too."""
    fn = _unwrapped(fn)
    return _unmasked(fn.base_dist) if isinstance(fn, dist.MaskedDistribution) else fn


def normal_parameters(site: Message) -> Values:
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
