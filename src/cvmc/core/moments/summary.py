"""Everything that a fit needs to know about the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cvmc.core.arrays import TINY, Array, power_of_two_below
from cvmc.core.errors import InputError
from cvmc.core.inputs.rows import Rows
from cvmc.core.moments.basis import Basis, Rotation
from cvmc.core.moments.blocks import Blocks, ProductBlocks, RowBlocks
from cvmc.core.moments.geometry import Geometry, settle
from cvmc.core.moments.layout import Consecutive, Dealt
from cvmc.core.moments.products import Products
from cvmc.core.moments.tally import Tally, rescaled_for, tally_rows
from cvmc.core.uncertainty import Replicates, Uncertainty, jackknife

# Below this many controls, products are the quicker form however few the rows.
_FEW_CONTROLS = 24
# With more targets, only each one's own square is summed; their pairs would dominate the pass.
_MOST_PAIRED_TARGETS = 32


@dataclass(frozen=True)
class Summary:
    """The blocks that hold any weight, and the geometry of their total.

    `effective_rows` is Kish's (Σw)²/Σw², which is the row count when there are no weights.
    """

    blocks: Blocks
    geometry: Geometry
    precision: Array
    serial: bool
    effective_rows: float

    def __post_init__(self) -> None:
        if len(self.blocks.counts) < 2:
            raise InputError(
                "Fewer than two independent rows or groups have any weight, so there is no way to "
                "measure the error. Give more draws, and check the weights and the groups."
            )

    @cached_property
    def rows(self) -> int:
        return int(self.blocks.counts.sum())

    @cached_property
    def factors(self) -> Array:
        return 1 - self.blocks.counts / self.rows

    @cached_property
    def shares(self) -> Array:
        """Each block's share of the weight."""
        return self.blocks.x_sums[:, 0] / self.geometry.weight

    @cached_property
    def odds(self) -> Array:
        """Deleting a block moves a mean by this times the block's offset from that mean."""
        odds: Array = self.shares / np.maximum(1 - self.shares, 1e-8)
        return odds

    @cached_property
    def block_offsets(self) -> Array:
        """Each block's mean less the overall mean, for the scaled controls and values."""
        sums, geometry = self.blocks.x_sums, self.geometry
        x = sums[:, 1:] / sums[:, :1] - geometry.x_mean
        return geometry.basis.unrotated(x, self.blocks.y_sums / sums[:, :1] - geometry.y_mean)

    @cached_property
    def mean_deviations(self) -> Array:
        return self.block_offsets * self.odds[:, None]

    @cached_property
    def mean_error(self) -> Uncertainty:
        """The jackknife error of the plain mean of each column, in its own units."""
        return self.error_of(self.mean_deviations / self.geometry.basis.scale, np.inf)

    @cached_property
    def row_variance(self) -> Array:
        """The variance of each scaled column's mean, were the rows independent."""
        return self.geometry.squares / (
            self.geometry.weight * max(self.effective_rows - 1, TINY**0.1)
        )

    def variance_of(self, deviations: Array) -> Array:
        variance: Array = self.factors @ (deviations * deviations)
        return variance

    def error_of(self, deviations: Array, most_degrees: float) -> Uncertainty:
        return jackknife(Replicates(deviations, self.factors, self.serial, most_degrees))


def keeps_all_pairs(targets: int) -> bool:
    return targets <= _MOST_PAIRED_TARGETS


def rows_worth_keeping(controls: int) -> int:
    """Up to this many rows take no more room than their blocks' products, or little room."""
    return max(32 * controls, 512)


def summarise_tally(tally: Tally, effective_rows: float) -> Summary:
    counts, products = tally.counts, tally.products
    has_weight = products.xx[:, 0, 0] > 0
    if not has_weight.all():
        counts = counts[has_weight]
        products = Products(products.xx[has_weight], products.xy[has_weight], products.yy)
    serial = isinstance(tally.layout, Consecutive)
    blocks = ProductBlocks(counts, products)
    return Summary(blocks, tally.geometry, tally.precision, serial, effective_rows)


def summarise_rows(
    rows: Rows, layout: Consecutive | Dealt, precision: Array, effective_rows: float
) -> Summary:
    """Summarise rows that are all in memory, in whichever form is quicker to jackknife."""
    k, all_pairs = rows.controls.width, keeps_all_pairs(rows.values.width)
    if k <= _FEW_CONTROLS or rows.n >= rows_worth_keeping(k):
        return summarise_tally(tally_rows(layout, rows, precision, all_pairs), effective_rows)
    rows.require_finite()
    _, (order, counts) = layout.extended(rows)
    order = np.arange(rows.n) if order is None else order
    if rows.weights is not None:
        blocks_of_rows = np.repeat(np.arange(len(counts)), counts)
        has_weight = np.bincount(blocks_of_rows, rows.weights[order], len(counts)) > 0
        order, counts = order[has_weight[blocks_of_rows]], counts[has_weight]
    blocks: RowBlocks

    def total_in(basis: Basis) -> Products:
        nonlocal blocks
        root, x, y = basis.read(rows, order)
        lead = np.ones((len(x), 1)) if root is None else root
        blocks = RowBlocks(counts[counts > 0], np.hstack([lead, x]), y, all_pairs)
        return blocks.total

    basis = rescaled_for(rows, Basis.identity(k, rows.values.width))
    if k >= rows.n:
        basis = _in_row_space(rows, basis)
    geometry = settle(basis, precision, total_in, lambda basis: basis)
    return Summary(blocks, geometry, precision, isinstance(layout, Consecutive), effective_rows)


def _in_row_space(rows: Rows, basis: Basis) -> Basis:
    """With more controls than rows, n rotated columns hold all that the rows can say."""
    k, table = rows.controls.width, rows.take(slice(None))
    reach = np.abs(table - table[0]).max(axis=0)
    scale = 1 / power_of_two_below(np.where(reach > 0, reach, np.abs(table[0])))
    axes = np.linalg.qr(((table[1:, :k] - table[0, :k]) * scale[:k]).T)[0]
    rotation = Rotation(axes, axes.T, np.zeros((axes.shape[1], rows.values.width)))
    return Basis(k, table[0], scale, rotation, basis.weight_scale)
