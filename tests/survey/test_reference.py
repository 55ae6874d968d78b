"""Agreement with the R package survey 4.5 on a stratified two-stage sample."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from cvmc.survey import Design, stages

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "expected.json").read_text())["cases"]


def design_of(case):
    drawn = case["design"]
    design = Design(
        pl.read_csv(DATA / case["data"]),
        weights=drawn["weights"],
        strata=drawn["strata"],
        clusters=drawn["ids"],
        population_sizes=drawn["fpc"] or None,
    )
    if case["calibration"] == "none":
        return design
    totals = dict(zip(case["terms"], case["totals"]))
    if case["calibration"] == "ratio":
        return design.calibrate(totals, method="ratio")
    size = totals.pop("(Intercept)")
    totals["grp"] = {"B": totals.pop("grpB"), "C": totals.pop("grpC")}
    return design.calibrate(
        totals,
        size=size,
        method=case.get("calfun", "linear"),
        weight_ratio_bounds=case.get("bounds"),
    )


@pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "case", CASES, ids=lambda c: f"{c['calibration']}-{c['design']['ids'][-1]}"
)
def test_every_estimate_and_standard_error(case, is_sparse, monkeypatch):
    if is_sparse:
        monkeypatch.setattr(stages, "_MOST_DENSE_CELLS", 0)
    design = design_of(case)
    np.testing.assert_allclose(design.weights[:5], case["weights_head"], rtol=1e-8)
    for expected in case["results"]:
        statistic = getattr(design, expected["stat"])
        overall, domains = statistic(expected["y"]), statistic(expected["y"], by=case["domain"])
        assert overall.degrees_of_freedom == pytest.approx(case["degf"])
        assert domains.names == tuple(level["level"] for level in expected["by"])
        for field, key in (("value", "estimate"), ("standard_error", "se")):
            assert getattr(overall, field) == pytest.approx(expected[key], rel=1e-8)
            wanted = [level[key] for level in expected["by"]]
            np.testing.assert_allclose(getattr(domains, field), wanted, rtol=1e-8)
