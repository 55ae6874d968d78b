"""CmdStan's diagnostic files hold the unconstrained draws, and the negative of their scores."""

import re
from collections import defaultdict
from collections.abc import Sequence
from glob import glob
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from cvmc.core.arrays import Array
from cvmc.core.errors import InputError
from cvmc.core.findings import Finding
from cvmc.mcmc.adapters.posterior import Posterior

# In "a.2:1.3", dots lead an array's indices and the colon a tuple's member.
_INDEX = re.compile(r"\.([1-9][0-9]{0,8}|real|imag)(?=[.:]|$)")


def from_cmdstan(paths: Sequence[Any]) -> Posterior:
    """Read sample and diagnostic files, given by path, wildcard or folder."""
    from cvmc.tables.stan import read_stan_chains

    samples, diagnostics = zip(*read_stan_chains([f for path in paths for f in _expanded(path)]))
    variables, ticks = _variables(samples[0].names, np.stack([file.rows for file in samples]))
    dynamics, names = np.stack([file.rows for file in diagnostics]), diagnostics[0].names
    count = len(names) // 3
    draws, scores = (
        _variables(names[:count], table)[0]
        for table in (dynamics[..., :count], -dynamics[..., 2 * count :])
    )
    diverging = np.concatenate([file.statistics.get("divergent__", []) for file in samples]) > 0
    findings, rows, planned = [], len(samples[0].rows), samples[0].planned_rows
    if planned is not None and rows < planned:
        message = (
            f"Each chain has {rows:,} of the {planned:,} draws that its comments promise. The run "
            "was stopped or the files were cut; the draws that are there were used."
        )
        findings.append(Finding("short-files", message))
    flags = diverging if diverging.size else None
    return Posterior("CmdStan", variables, draws, scores, ticks, flags, tuple(findings))


def _expanded(path: Any) -> list[Path]:
    given = Path(path)
    if given.is_file() or not (given.is_dir() or set("*?[") & set(str(path))):
        return [given]
    found = given.glob("*.csv") if given.is_dir() else map(Path, glob(str(path)))  # noqa: PTH207
    if not (files := sorted(found)):
        raise InputError(f"There are no CSV files at {path}. Check the path.")
    return files


def _variables(
    names: Sequence[str], table: Array
) -> tuple[dict[str, Array], dict[str, list[list[Any]]]]:
    """Columns gathered into arrays, and their ticks. Stan counts from 1, and ArviZ from 0."""
    elements: dict[str, dict[tuple[str, ...], int]] = defaultdict(dict)
    for column, name in enumerate(names):
        elements[_INDEX.sub("", name)][tuple(_INDEX.findall(name))] = column
    variables, ticks = {}, {}
    for name, columns in elements.items():
        axes = [list(dict.fromkeys(axis)) for axis in zip(*columns)]
        if len(set(map(len, columns))) > 1 or prod(map(len, axes)) != len(columns):
            raise InputError(
                f"The {len(columns):,} columns of {name!r} do not fill an array. Give the files as "
                "Stan wrote them, and choose quantities by name instead."
            )
        order = [columns[index] for index in product(*axes)]
        variables[name] = table[..., order].reshape(*table.shape[:2], *map(len, axes))
        ticks[name] = [[int(i) - 1 if i.isdigit() else i for i in axis] for axis in axes]
    return variables, ticks
