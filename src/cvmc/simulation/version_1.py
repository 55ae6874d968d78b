"""Checkpoints of format version 1, which release 0.1.0 wrote, in the form of version 2."""

import re
from ast import literal_eval
from collections.abc import Mapping
from typing import Any

import numpy as np

from cvmc.core.sums.layout import Consecutive

# What version 1 did not have.
_ABSENT = {"extreme_calls": (), "held_calls": (), "anchor": None, "generator": None}


def upgraded(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """A whole file's contents. Every draw is kept."""
    settings = {name: entry for name, entry in record["settings"].items() if name != "min_n"}
    state = record["state"]
    if settings["run"] == "simulate":
        state = {"stages": {name: _stage(stage) for name, stage in state["stages"].items()}}
    if settings["run"] == "expect":
        state = {"stages": {"replicates": _replicates(state)}}
    return {**record, "settings": settings, "state": state}


def _stage(old: Mapping[str, Any]) -> Mapping[str, Any]:
    kept = "batches", "draws", "leg_end", "batch_size", "goal", "first_batch"
    state = {name: old[name] for name in kept}
    return {
        "committed_draws": old["committed"],
        "draws_per_second": old["draws_per_second"],
        "state": {**state, **_ABSENT, "sums": _sums(old["sums"])},
    }


def _sums(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 1 kept no batches, so its blocks serve as the batches until the run outgrows them."""
    old, waiting = record["summed"], record["waiting"]
    sums = None
    if old:
        layout, products, rotation = old["layout"], old["products"], old["rotation"]
        is_dealt = "smallest_keys" in layout
        sums = {
            "block_rows": old["counts"],
            "control_products": products["xx"],
            "cross_products": products["xy"],
            "value_products": products["yy"],
            "batch_sums": np.hstack([products["xx"][:, 0], products["xy"][:, 0]]),
            "least_batch_rows": None if is_dealt else Consecutive(layout["rows"]).length,
            "units": {
                "least_hashes": layout["smallest_keys"],
                "ascending_count": layout["ascending"],
                "first_label": layout["first_label"],
                "last_label": layout["last_label"],
            }
            if is_dealt
            else None,
            "shift": old["basis"]["shift"],
            "scale": old["basis"]["scale"],
            "rotation": rotation
            and {
                "forward": rotation["mix"],
                "back": rotation["unmix"],
                "slopes": rotation["carry"],
            },
            "weight_scale": old["basis"]["weight_scale"],
            "log_weight_scale": 0.0,
            "weight_sum": old["weights"]["total"],
            "weight_norm": old["weights"]["norm"],
            "sample_positions": old["sample"]["positions"],
            "sample_rows": old["sample"]["table"],
            "sample_weights": old["sample"]["weights"],
        }
    rows = waiting and {**waiting, "log_weight_scale": 0.0}
    return {"precision": record["precision"], "sums": sums, "rows": rows}


def _replicates(old: Mapping[str, Any]) -> Mapping[str, Any]:
    """Version 1 described an `expect` design in one string, and kept no coefficients."""
    described = re.fullmatch(r"(\w+)\((.*?)\) \(\d+, \d+, (\d+)\) (.*)", old["design"])
    if described is None:
        raise ValueError("its points are unknown")
    kind, options, stream, names = described.groups()
    fields = re.findall(r"(\w+)=(True|False|\(.*?\))", options)
    budgets = [search[0] for search in old["searches"]]
    state = {
        **old,
        "rule": {"kind": kind.lower(), **{name: literal_eval(text) for name, text in fields}},
        "stream": int(stream),
        "controls": {"names": list(literal_eval(names)), "budget": budgets[-1] if budgets else 0},
        "budgets": budgets,
    }
    return {"committed_draws": old["committed"], "draws_per_second": 0.0, "state": state}
