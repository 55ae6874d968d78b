"""The coordinates in which products are summed.

Sums of products lose half the digits of whatever cancels in them. So where columns have a large
offset, an extreme scale or a near dependence, the pass sums products of shifted, scaled and
orthogonalised columns. That gives the accuracy of a QR factorisation, and ordinary data pay
nothing: their basis is the identity, and they are never copied. A basis changes only the rounding.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from cvmc.core.arrays import Array, lazy
from cvmc.core.devices import DeviceArray, to_device_of
from cvmc.core.inputs.rows import Rows
from cvmc.core.sums.products import LinearMap


@dataclass(frozen=True)
class Rotation:
    """x = u·mix and y = v − x·carry, for scaled controls u and values v. Also u = x·unmix."""

    mix: Array
    unmix: Array
    carry: Array


@dataclass(frozen=True)
class Basis:
    """Scaled columns are (column − shift)·scale, controls first; a rotation may follow."""

    controls: int
    shift: Array
    scale: Array
    rotation: Rotation | None = None
    weight_scale: float = 1.0

    @staticmethod
    @lru_cache(maxsize=4)
    def identity(controls: int, targets: int) -> "Basis":
        return Basis(controls, np.zeros(controls + targets), np.ones(controls + targets))

    @property
    def width(self) -> int:
        """The number of x columns, which a rotation into the rows' space can reduce."""
        return self.controls if self.rotation is None else int(self.rotation.mix.shape[1])

    @lazy
    def matrices(self) -> Rotation:
        """The rotation, or the identity in its place."""
        if self.rotation is not None:
            return self.rotation
        identity = np.eye(self.controls)
        carry = np.zeros((self.controls, len(self.shift) - self.controls))
        return Rotation(identity, identity, carry)

    @lazy
    def _moves(self) -> bool:
        return bool(self.shift.any() or (self.scale != 1).any())

    def read(
        self, rows: Rows, chosen: slice | Array
    ) -> tuple[DeviceArray | None, DeviceArray, DeviceArray]:
        """The root of the weights (None if there are none), and x and y multiplied by it.

        They are on the device of the rows, if those are on one.
        """
        k, x, y = self.controls, rows.controls.tile(chosen), rows.values.tile(chosen)
        if type(x) is not type(y):
            x, y = to_device_of(y, x), to_device_of(x, y)
        if self._moves:
            x = _scaled(x, self.shift[:k], self.scale[:k])
            y = _scaled(y, self.shift[k:], self.scale[k:])
        if self.rotation is not None:
            x = x @ to_device_of(x, self.rotation.mix)
            y = y - x @ to_device_of(x, self.rotation.carry)
        if rows.weights is None:
            return None, x, y
        root = to_device_of(x, np.sqrt(rows.weights[chosen] * self.weight_scale)[:, None])
        return root, x * root, y * root

    def unrotated(self, table: Array) -> Array:
        """Rows of x followed by y, as rows of the scaled controls and values."""
        if self.rotation is None:
            return table
        x, y = table[..., : self.width], table[..., self.width :]
        return np.concatenate([x @ self.rotation.unmix, y + x @ self.rotation.carry], axis=-1)

    def map_to(self, other: "Basis") -> LinearMap:
        """The linear map from these coordinates to those of `other`."""
        k, old, new = self.controls, self.matrices, other.matrices
        stretch = other.scale / self.scale
        offset = (self.shift - other.shift) * other.scale
        to_x = np.vstack([offset[:k], old.unmix * stretch[:k]]) @ new.mix
        lift = np.vstack([offset[k:], old.carry * stretch[k:]]) - to_x @ new.carry
        mix = np.hstack([np.eye(len(to_x), 1), to_x])
        return LinearMap(mix, lift, stretch[k:], other.weight_scale / self.weight_scale)


def _scaled(tile: DeviceArray, shift: Array, scale: Array) -> DeviceArray:
    if (scale != 1).any():
        tile, shift = tile * to_device_of(tile, scale), shift * scale
    return tile - to_device_of(tile, shift) if shift.any() else tile
