"""Families by name, from a user's trees of parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cvmc.backends import Backend, Tensor, Tree
from cvmc.core.errors import InputError
from cvmc.gradients.arrays import widened, zeros
from cvmc.gradients.families.base import Parametric
from cvmc.gradients.families.discrete import Bernoulli, Categorical
from cvmc.gradients.families.gamma import Gamma
from cvmc.gradients.families.normal import DiagonalNormal, FullNormal
from cvmc.gradients.layout import Layout

PARAMETERS = {
    "normal": ("loc", "log_scale"),
    "full-normal": ("loc", "scale_tril"),
    "bernoulli": ("logits",),
    "categorical": ("logits",),
    "gamma": ("log_concentration", "log_rate"),
}
_ELEMENTWISE: dict[str, Callable[..., Parametric]] = {
    "normal": DiagonalNormal,
    "bernoulli": Bernoulli,
    "gamma": Gamma,
}


def require_parameters(name: str, params: object) -> None:
    """Refuse `params` unless its keys are exactly the named family's."""
    if not isinstance(params, Mapping) or set(params) != set(PARAMETERS[name]):
        given = list(params) if isinstance(params, Mapping) else f"a {type(params).__name__}"
        raise InputError(
            f"For family={name!r}, params is a dict of {list(PARAMETERS[name])}, not {given}. "
            "Name the right family, and pass a model's own parameters among the arguments."
        )


def named_family(
    backend: Backend,
    name: str,
    leaves: Mapping[str, Sequence[Tensor]],
    names: Sequence[str],
    rebuild: Callable[[list[Tensor]], Tree],
    batched: bool,
) -> Parametric:
    """`leaves` holds the leaves of each parameter. A draw has the tree of the first parameter."""
    xp, (first, *others) = backend.xp, PARAMETERS[name]
    for parameter, arrays in leaves.items():
        for array in arrays:
            if not xp.isdtype(array.dtype, "real floating"):
                raise InputError(
                    f"{parameter} has dtype {array.dtype}, which has no gradient. Give floats."
                )
    shapes = [tuple(leaf.shape) for leaf in leaves[first]]
    layout = Layout(backend, names, shapes, [x.dtype for x in leaves[first]], rebuild, batched)
    if name == "categorical":
        return _categorical(layout, leaves[first])
    if name == "full-normal":
        return _full_normal(layout, leaves[first], leaves[others[0]])
    for other in others:
        if (found := [tuple(leaf.shape) for leaf in leaves[other]]) != shapes:
            raise InputError(
                f"{first} has shapes {shapes}, but {other} has {found}. Give one entry of each "
                "for every latent number; broadcast a shared one first."
            )
    return _ELEMENTWISE[name](layout, *(layout.flatten(leaves[key]) for key in PARAMETERS[name]))


def _full_normal(layout: Layout, loc: Sequence[Tensor], scale: Sequence[Tensor]) -> FullNormal:
    """A normal family with one Cholesky factor for each row."""
    xp, size = layout.backend.xp, sum(layout.sizes)
    expected = (layout.rows, size, size) if layout.batched else (size, size)
    if (found := [tuple(leaf.shape) for leaf in scale]) != [expected]:
        raise InputError(
            f"scale_tril has shapes {found}, but loc calls for one array of shape {expected}. "
            "With batched=True, give a matrix for each row."
        )
    lower = widened(xp, xp.reshape(scale[0], (layout.rows, size, size)))
    return FullNormal(layout, layout.flatten(loc), lower)


def _categorical(layout: Layout, logits: Sequence[Tensor]) -> Categorical:
    """A categorical family, in which leaves with fewer classes are padded with forbidden ones."""
    xp = layout.backend.xp
    if not all(layout.shapes):
        raise InputError(
            f"logits has shapes {list(layout.shapes)}. Give the classes along a last axis."
        )
    whole = xp.__array_namespace_info__().default_dtypes()["indexing"]
    layout = replace(layout, shapes=[s[:-1] for s in layout.shapes], dtypes=[whole] * len(logits))
    classes, parts = max(leaf.shape[-1] for leaf in logits), []
    for leaf in logits:
        part = widened(xp, xp.reshape(leaf, (layout.rows, -1, leaf.shape[-1])))
        absent = zeros(xp, (*part.shape[:2], classes - part.shape[2]), part) - math.inf
        parts.append(xp.concat([part, absent], axis=2))
    # PyTorch hands over normalised logits, and per-parameter controls should not depend on that.
    return Categorical(layout, layout.backend.log_softmax(xp.concat(parts, axis=1)))
