"""Between a user's tree of arrays and the flat (rows, coordinates) array that estimators use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cvmc.backends import Backend, Tensor, Tree
from cvmc.core.errors import InputError
from cvmc.gradients.arrays import widened


@dataclass(frozen=True)
class Layout:
    """The shape of one draw.

    Attributes
    ----------
    names, shapes, dtypes : sequences
        One entry for each leaf of the draw.
    rebuild : callable
        Makes the user's tree from a list of leaves.
    batched : bool
        Whether the first axis of every leaf counts independent rows. Otherwise there is one row.
    """

    backend: Backend
    names: Sequence[str]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[object]
    rebuild: Callable[[list[Tensor]], Tree]
    batched: bool

    def __post_init__(self) -> None:
        if not sum(map(math.prod, self.shapes)):
            raise InputError(f"A draw has shapes {list(self.shapes)}: there is nothing to draw.")
        if self.batched and (not all(self.shapes) or len({s[0] for s in self.shapes}) > 1):
            raise InputError(
                f"With batched=True, the first axis of every latent array counts the same rows, "
                f"but their shapes are {list(self.shapes)}. Use batched=False if some are shared."
            )

    @property
    def rows(self) -> int:
        return self.shapes[0][0] if self.batched else 1

    @property
    def sizes(self) -> list[int]:
        """The coordinates that each leaf has in one row."""
        return [math.prod(shape) // self.rows for shape in self.shapes]

    def flatten(self, leaves: Sequence[Tensor], leading: tuple[int, ...] = ()) -> Tensor:
        """Leaves with these `leading` axes, as one (*leading, rows, coordinates) array."""
        xp = self.backend.xp
        parts = [xp.reshape(leaf, (*leading, self.rows, -1)) for leaf in leaves]
        return widened(xp, parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1))

    def split(self, draws: Tensor) -> list[Tensor]:
        """The leaves of (draws, rows, coordinates), each with the draws as its first axis."""
        xp, leaves, start = self.backend.xp, [], 0
        for shape, dtype, size in zip(self.shapes, self.dtypes, self.sizes):
            part = draws if size == draws.shape[-1] else draws[..., start : start + size]
            leaves.append(xp.astype(xp.reshape(part, (len(draws), *shape)), dtype, copy=False))
            start += size
        return leaves

    def unflatten(self, draws: Tensor) -> Tree:
        """The user's tree of (draws, rows, coordinates), with the draws first in each leaf."""
        return self.rebuild(self.split(draws))
