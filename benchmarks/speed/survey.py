"""Design, calibration and estimate together, beside the svy package."""

from importlib.util import find_spec

import numpy as np
import polars as pl

import cvmc
from benchmarks.harness import race

MARGINS = {"age": 8, "region": 12, "school": 4}


def sample_of(rows, auxiliaries, rows_per_cluster):
    """A shuffled stratified sample, with its numeric totals and its counts."""
    rng = np.random.default_rng(rows)
    cluster = rng.permutation(rows) // rows_per_cluster
    x = rng.gamma(4, size=(auxiliaries, rows))
    columns = {f"x{j}": column for j, column in enumerate(x)}
    weights = rng.uniform(20, 60, rows)
    totals = dict.fromkeys(columns, 4 * 40.0 * rows)
    counts = {}
    for name, levels in {**MARGINS, "domain": 20, "district": 500}.items():
        labels = pl.Series([f"{name} {level}" for level in range(levels)])
        columns[name] = labels.gather(rng.integers(levels, size=rows))
        counts[name] = dict.fromkeys(labels, 40.0 * rows / levels)
    frame = pl.DataFrame(
        {
            **columns,
            "y": x.sum(axis=0) + rng.normal(size=rows),
            "w": weights,
            "one": np.ones(rows),
            "cluster": cluster,
            "stratum": cluster % min(50, rows // rows_per_cluster // 10),
        }
    )
    return frame, totals, {name: counts[name] for name in MARGINS}


def row(rows, auxiliaries, rows_per_cluster, *, by=None, rake=False, pandas=False, target=2.0):
    frame, totals, counts = sample_of(rows, auxiliaries, rows_per_cluster)
    clusters, size = "cluster" if rows_per_cluster > 1 else None, 40.0 * rows
    table = frame.to_pandas() if pandas else frame

    def ours():
        design = cvmc.survey.Design(table, weights="w", strata="stratum", clusters=clusters)
        known = {"totals": counts, "method": "raking"} if rake else {"totals": totals}
        return design.calibrate(size=size, **known).mean("y", by=by).confidence_interval()

    def theirs():
        import svy

        data = pl.from_pandas(table) if pandas else table
        sample = svy.Sample(data, svy.Design(stratum="stratum", psu=clusters, wgt="w"))
        if rake:
            return sample.weighting.rake(controls=counts).estimation.mean("y", by=by)
        calibrated = sample.weighting.calibrate(controls={"one": size, **totals})
        return calibrated.estimation.mean("y", by=by)

    work = (
        f"survey mean: {rows:,} rows"
        + (f" in {rows // rows_per_cluster:,} clusters, " if clusters else ", ")
        + ("raked to 3 margins" if rake else f"{auxiliaries} auxiliaries")
        + (f", {frame[by].n_unique()} domains" if by else "")
        + ", pandas" * pandas
    )
    peer = theirs if find_spec("svy") else None
    return race(work, ours, "svy", peer, target=target)


def replicate_row(rows, replicates=80):
    """Successive-difference weights, as in census files."""
    frame, rng = sample_of(rows, 1, 1)[0].select("y", "w"), np.random.default_rng(replicates)
    names = [f"rep{j + 1}" for j in range(replicates)]
    factors = 1 + 0.5**0.5 * np.array([-1, 0, 0, 1])
    frame = frame.with_columns(
        (frame["w"] * factors[rng.integers(4, size=rows)]).alias(name) for name in names
    )

    def ours():
        options = {"replicate_weights": names, "replicate_method": "sdr"}
        return cvmc.survey.Design(frame, weights="w", **options).mean("y").confidence_interval()

    def theirs():
        import svy

        weights = svy.RepWeights(method="sdr", prefix="rep", n_reps=replicates)
        sample = svy.Sample(frame, svy.Design(wgt="w", rep_wgts=weights))
        return sample.estimation.mean("y", method="replication")

    work = f"survey mean: {rows:,} rows, {replicates} replicate weights"
    return race(work, ours, "svy", theirs if find_spec("svy") else None, target=3.0)


def rows():
    yield replicate_row(20_000)
    yield replicate_row(1_000_000)
    yield row(300, 3, 10)
    yield row(200, 3, 1)
    yield row(10_000, 10, 100, by="domain", pandas=True)
    yield row(20_000, 3, 1, by="district")
    yield row(100_000, 10, 20)
    yield row(100_000, 1, 1, rake=True)
    yield row(1_000_000, 10, 200, target=3.0)
    yield row(1_000_000, 10, 10_000, target=3.0)
    yield row(1_000_000, 10, 200, by="domain", target=10.0)
    yield row(1_000_000, 10, 1, by="domain", target=10.0)
