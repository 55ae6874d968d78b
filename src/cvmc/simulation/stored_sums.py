"""An accumulator's rows as the record that version 1 of the checkpoint format defines.

Every field is named here, so that a change to the core's classes cannot silently change the format.
Whatever can be computed from the rest is left out.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cvmc.core.inputs.columns import Columns
from cvmc.core.inputs.rows import Rows
from cvmc.core.sums.basis import Basis, Rotation
from cvmc.core.sums.batches import Batches
from cvmc.core.sums.geometry import describe
from cvmc.core.sums.layout import Consecutive, Dealt
from cvmc.core.sums.products import Products
from cvmc.core.sums.sample import RowSample
from cvmc.core.sums.shape import Shape
from cvmc.core.sums.stream import Folded, Recipe, Stream, WeightSums
from cvmc.core.sums.tally import Tally

_FIELDS: dict[type, tuple[str, ...]] = {
    Consecutive: ("rows", "capacity"),
    Dealt: ("rows", "smallest_keys", "ascending", "first_label", "last_label"),
    Products: ("xx", "xy", "yy"),
    Basis: ("controls", "shift", "scale", "weight_scale"),
    Rotation: ("mix", "unmix", "carry"),
    WeightSums: ("total", "norm"),
    RowSample: ("seen", "positions", "table", "weights"),
    Shape: ("n", "unit", "mean", "second", "third", "fourth"),
    Batches: ("origin", "weights", "sums"),
}


def record_of(stream: Stream) -> dict[str, Any]:
    queue, everything = stream.queue, slice(None)
    return {
        "precision": stream.precision,
        "summed": stream.folded and _record_of_folded(stream.folded),
        "waiting": queue
        and {
            "values": queue.values.take(everything),
            "controls": queue.controls.take(everything),
            "weights": queue.weights,
            "groups": queue.labels,
            "log_scale": queue.log_scale,
        },
    }


def stream_from(record: Mapping[str, Any], recipe: Recipe) -> Stream:
    waiting, summed = record["waiting"], record["summed"]
    queue = waiting and Rows(
        Columns("values", waiting["values"]),
        Columns("controls", waiting["controls"]),
        waiting["weights"],
        waiting["groups"],
        waiting.get("log_scale", 0.0),
    )
    folded = summed and _folded_from(summed, recipe)
    rows = (folded.tally.layout.rows if folded else 0) + (queue.n if queue else 0)
    return Stream(recipe, record["precision"], rows, folded, queue)


def _record_of_folded(folded: Folded) -> dict[str, Any]:
    tally, basis = folded.tally, folded.tally.geometry.basis
    parts = {
        "layout": tally.layout,
        "products": tally.products,
        "basis": basis,
        "rotation": basis.rotation,
        "weights": folded.weights,
        "sample": folded.sample,
        "moments": folded.shape,
        "runs": folded.batches,
        "run_layout": folded.batches and folded.batches.layout,
    }
    records = {
        name: part and {field: getattr(part, field) for field in _FIELDS[type(part)]}
        for name, part in parts.items()
    }
    return {
        **records,
        "counts": tally.counts,
        "precision": tally.precision,
        "log_scale": folded.log_scale,
    }


def _folded_from(record: Mapping[str, Any], recipe: Recipe) -> Folded:
    rotation = record["rotation"] and Rotation(**record["rotation"])
    basis, products = Basis(**record["basis"], rotation=rotation), Products(**record["products"])
    geometry = describe(products.total(), basis, record["precision"])
    layout = replace(recipe.layout, **record["layout"])
    return Folded(
        Tally(layout, record["counts"], products, geometry, record["precision"]),
        WeightSums(**record["weights"]),
        RowSample(**record["sample"]),
        record["moments"] and Shape(**record["moments"]),
        record["runs"] and Batches(Consecutive(**record["run_layout"]), **record["runs"]),
        record.get("log_scale", 0.0),
    )
