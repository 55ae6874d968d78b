"""Samples, and the textbook formulas written out with dense matrices and loops."""

import numpy as np

from cvmc.survey import Design


def clustered(rng, clusters=24, strata=3, rows=(3, 12)):
    """A shuffled sample whose cluster labels restart in each stratum, and plausible totals."""
    cluster = rng.permutation(np.repeat(np.arange(clusters), rng.integers(*rows, clusters)))
    n = len(cluster)
    x = rng.gamma(6, size=n) + rng.random(clusters)[cluster]
    frame = {
        "stratum": cluster % strata,
        "cluster": cluster // strata,
        "w": rng.uniform(10, 20, n),
        "x": x,
        "z": rng.normal(size=n),
        "y": 2 * x + rng.normal(size=clusters)[cluster] + rng.normal(size=n),
        "age": rng.permutation(np.resize(["old", "young", "middle"], n)),
        "owner": rng.permutation(np.resize(["yes", "no"], n)),
    }
    true = frame["w"] * rng.uniform(0.8, 1.3, n)
    totals = {name: true @ frame[name] for name in ("x", "z")}
    for name in ("age", "owner"):
        totals[name] = {str(v): true[frame[name] == v].sum() for v in np.unique(frame[name])}
    return frame, totals


def dense(frame, totals):
    columns, targets = [], []
    for name, known in totals.items():
        for level, total in known.items() if isinstance(known, dict) else [(None, known)]:
            columns.append(frame[name] if level is None else frame[name] == level)
            targets.append(total)
    return np.array(columns, float).T, np.array(targets)


def regression_weights(d, x, targets):
    return d * (1 + x @ np.linalg.pinv(x.T @ (d[:, None] * x), 1e-12) @ (targets - d @ x))


def linearised_covariance(frame, d, w, x, scores):
    """Of the totals of the columns of `scores`, for clusters drawn with replacement."""
    root = np.sqrt(d)[:, None]
    residuals = w[:, None] * (scores - x @ np.linalg.lstsq(root * x, root * scores)[0])
    covariance = 0
    for stratum in np.unique(frame["stratum"]):
        inside = frame["stratum"] == stratum
        sums = [
            residuals[inside & (frame["cluster"] == cluster)].sum(axis=0)
            for cluster in np.unique(frame["cluster"][inside])
        ]
        covariance += len(sums) * np.atleast_2d(np.cov(sums, rowvar=False))
    return covariance


def design_of(frame, **options):
    return Design(frame, weights="w", strata="stratum", clusters="cluster", **options)
