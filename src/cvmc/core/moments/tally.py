"""Block products of all the rows so far: a value that grows by chunks and merges."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.basis import Basis
from cvmc.core.moments.geometry import Geometry, fitted_to, settle
from cvmc.core.moments.layout import Consecutive, Dealt
from cvmc.core.moments.products import TILE_SIZE, Products, block_products, empty_products

# Rows that are dealt to blocks are sorted in slabs of about this many numbers.
_SLAB_SIZE = 1 << 21
_MOST_SLAB_ROWS = 1 << 18


@dataclass(frozen=True)
class Tally:
    """Row counts and products for each block, in the basis that `geometry` describes."""

    layout: Consecutive | Dealt
    counts: Array
    products: Products
    geometry: Geometry
    precision: Array

    @property
    def magnitudes(self) -> Array:
        """The root mean square of each column, in its own units."""
        geometry, basis = self.geometry, self.geometry.basis
        spread = np.sqrt(geometry.squares / geometry.weight)
        return np.hypot(geometry.raw_means, spread / basis.scale)

    @property
    def mean_weight(self) -> float:
        return self.geometry.weight / self.layout.rows / self.geometry.basis.weight_scale

    def products_in(self, basis: Basis) -> Products:
        own = self.geometry.basis
        return self.products if basis is own else self.products.changed(own.change_to(basis))

    def __add__(self, other: "Tally") -> "Tally":
        layout = self.layout.joined(other.layout)  # type: ignore[arg-type]
        precision = np.maximum(self.precision, other.precision)
        basis = self.geometry.basis
        products = self.products

        def total_in(basis: Basis) -> Products:
            nonlocal products
            products = empty_products(
                layout.blocks, basis.width, self.products.xy.shape[2], self.products.yy.ndim == 2
            )
            for side, targets in sides:
                side.products_in(basis).add_into(products, targets)
            return products.total()

        def rescaled(basis: Basis) -> Basis:
            heaviest = max(self.mean_weight, other.mean_weight)
            return fitted_to(basis, [self.magnitudes, other.magnitudes], heaviest)

        sides = [(self, _blocks_in(self, layout, False)), (other, _blocks_in(other, layout, True))]
        if (basis.scale != other.geometry.basis.scale).any():
            basis = rescaled(basis)
        geometry = settle(basis, precision, total_in, rescaled)
        counts = sum(np.bincount(targets, side.counts, layout.blocks) for side, targets in sides)
        return Tally(layout, np.asarray(counts, np.int64), products, geometry, precision)


def tally_rows(
    earlier: Tally | Consecutive | Dealt, rows: Rows, precision: Array, all_pairs: bool
) -> Tally:
    """Add `rows` to a tally, or start one with an empty layout. NaN raises `InputError`."""
    layout = earlier.layout if isinstance(earlier, Tally) else earlier
    step = rows.n
    if isinstance(layout, Dealt):
        step = min(max(_SLAB_SIZE // rows.width, 64 * rows.width), _MOST_SLAB_ROWS)
    tally = _extended(
        earlier, rows if step >= rows.n else rows.sliced(slice(step)), precision, all_pairs
    )
    for start in range(step, rows.n, step):
        tally = _extended(tally, rows.sliced(slice(start, start + step)), precision, all_pairs)
    return tally


def rescaled_for(rows: Rows, basis: Basis, earlier: Tally | None = None) -> Basis:
    """Report NaN or infinity, or else find scales that keep every product in range."""
    rows.require_finite(earlier.layout.rows if earlier else 0)
    step = max(TILE_SIZE // rows.width, 1)
    magnitudes = [
        np.abs(rows.take(slice(start, start + step))).max(axis=0)
        for start in range(0, rows.n, step)
    ]
    heaviest = 1.0 if rows.weights is None else float(rows.weights.max())
    if earlier is not None:
        magnitudes.append(earlier.magnitudes)
        heaviest = max(heaviest, earlier.mean_weight)
    return fitted_to(basis, magnitudes, heaviest)


def _extended(
    earlier: Tally | Consecutive | Dealt, rows: Rows, precision: Array, all_pairs: bool
) -> Tally:
    old = earlier if isinstance(earlier, Tally) else None
    layout, (order, counts) = (earlier.layout if isinstance(earlier, Tally) else earlier).extended(
        rows
    )
    targets = None if old is None else _blocks_in(old, layout, False)
    products: Products

    def total_in(basis: Basis) -> Products:
        nonlocal products
        products = block_products(rows, order, counts, basis, all_pairs)
        if old is not None and targets is not None:
            old.products_in(basis).add_into(products, targets)
        return products.total()

    basis = _first_basis(rows, precision) if old is None else old.geometry.basis
    geometry = settle(basis, precision, total_in, lambda basis: rescaled_for(rows, basis, old))
    if old is not None and targets is not None:
        counts = counts + np.bincount(targets, old.counts, layout.blocks).astype(np.int64)
    return Tally(layout, counts, products, geometry, precision)


def _first_basis(rows: Rows, precision: Array) -> Basis:
    """Settle on a spread-out probe first, so that a large input is seldom read twice."""
    identity = Basis.identity(rows.controls.width, rows.values.width)
    stride = rows.n // max(8 * rows.controls.width, 256)
    if stride < 16 or rows.n * rows.width < 8 * TILE_SIZE:
        return identity
    probe = replace(rows.sliced(slice(None, None, stride)), labels=None)
    if not np.isfinite(probe.take(slice(None))).all():
        rows.require_finite()
    return _extended(Consecutive(capacity=1), probe, precision, False).geometry.basis


def _blocks_in(tally: Tally, layout: Any, is_last: bool) -> Array:
    return tally.layout.blocks_in(layout, is_last=is_last)
