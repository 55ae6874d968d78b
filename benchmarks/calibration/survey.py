"""Coverage over repeated samples from fixed finite populations, whose values are the truth."""

import numpy as np

import cvmc
from benchmarks.calibration import Case


def population(clusters=600, strata=1):
    """Clusters of unequal size that differ in every variable."""
    rng = np.random.default_rng(5)
    cluster = np.repeat(np.arange(clusters), 3 + rng.lognormal(2.3, 0.7, clusters).astype(int))
    n = len(cluster)

    def noise(between):
        return between * rng.normal(size=clusters)[cluster] + rng.normal(size=n)

    x, z = np.exp(0.5 * noise(0.7)), noise(1.0)
    extra = rng.normal(size=(40, n))
    return {
        **{f"extra{j}": column for j, column in enumerate(extra)},
        "cluster": cluster,
        "stratum": cluster % strata,
        "x": x,
        "z": z,
        "age": np.digitize(noise(0.3), [-0.5, 0.5]),
        "area": np.digitize(noise(0.5), [-2.2, 0.0]),
        "y": 3 * x + z + np.sqrt(x) * noise(0.6),
        "skewed": x * np.exp(0.8 * noise(0.3)),
        "heavy": x + rng.standard_t(2.5, n),
        "rare": (z + noise(0.0) > 3.6).astype(float),
    }


def jackknife_weights(sample):
    """Add a column of weights without each cluster, and return the options that describe them."""
    clusters = np.unique(sample["cluster"])
    for cluster in clusters:
        kept = sample["cluster"] != cluster
        sample[f"w{cluster}"] = sample["w"] * kept * len(clusters) / (len(clusters) - 1)
    return {"replicate_weights": [f"w{cluster}" for cluster in clusters]}


def case(problem, column, *, clusters=None, rows=None, strata=1, known=("x", "z", "age"), **asked):
    """Draw `clusters` from each stratum and then `rows` from each, or only one of the two."""
    people = population(strata=strata)
    n, ids = len(people["x"]), people["cluster"]
    totals = {name: people[name].sum() for name in known if name != "age"}
    if "age" in known:
        totals["age"] = dict(enumerate(np.bincount(people["age"])))
    by, statistic = asked.pop("by", None), asked.pop("statistic", "mean")
    domains = np.zeros(n, int) if by is None else people[by]
    truth = np.bincount(domains, people[column])
    truth = truth / np.bincount(domains) if statistic == "mean" else truth
    arguments = ()
    if statistic == "quantile":
        arguments, truth = (0.9,), [np.quantile(people[column], 0.9, method="inverted_cdf")]
    elif statistic == "regression":
        arguments, truth = ("z",), [np.polyfit(people["z"], people[column], 1)[::-1]]
    is_replicated = asked.pop("replicated", False)
    members = np.split(np.arange(n), np.bincount(ids).cumsum()[:-1])

    def run(rng):
        if clusters is None:
            taken = rng.choice(n, rows, replace=False)
            drawn, weights = {"population_sizes": n}, np.full(rows, n / rows)
        else:
            each = len(members) // strata
            picks = [h + strata * rng.choice(each, clusters, replace=False) for h in range(strata)]
            parts = [rng.permutation(members[c])[:rows] for c in np.concatenate(picks)]
            taken = np.concatenate(parts)
            drawn = {"strata": "stratum", "clusters": "cluster", "population_sizes": [each, "size"]}
            sizes = np.bincount(ids)[ids[taken]]
            weights = each / clusters * sizes / np.bincount(ids[taken])[ids[taken]]
        sample = {
            name: people[name][taken]
            for name in {*known, column, "z", "area", "stratum", "cluster"}
        }
        sample |= {"w": weights, "size": np.bincount(ids)[ids[taken]]}
        if by is not None and len(set(sample[by])) < len(truth):  # a domain with no estimate
            return run(rng)
        if is_replicated:
            drawn = jackknife_weights(sample)
        design = cvmc.survey.Design(sample, weights="w", **drawn)
        calibrated = design.calibrate(totals, **asked) if known else design
        return getattr(calibrated, statistic)(column, *arguments, by=by)

    return Case("survey", problem, run, truth[0] if by is None else truth, repeats=1000)


MANY = ("x", "z", "age", *(f"extra{j}" for j in range(40)))
CASES = [
    case("15 unequal clusters, linear calibration", "y", clusters=15),
    case("8 unequal clusters, linear calibration", "y", clusters=8),
    case("15 unequal clusters, raking", "y", clusters=15, method="raking"),
    case(
        "15 clusters, ratio estimator",
        "y",
        clusters=15,
        known=("x",),
        method="ratio",
        statistic="total",
    ),
    case("15 clusters, uncalibrated total", "y", clusters=15, known=(), statistic="total"),
    case("two stages, 2 clusters in each of 10 strata", "y", clusters=2, rows=4, strata=10),
    case("two stages, half of all clusters", "y", clusters=100, rows=2, strata=3),
    case("30 clusters, domains down to 2%", "y", clusters=30, rows=10, by="area"),
    case("400 rows, domains down to 2%", "y", rows=400, by="area"),
    case("30 rows, skewed values", "skewed", rows=30),
    case("300 rows, skewed values", "skewed", rows=300),
    case("20 clusters, skewed values", "skewed", clusters=20),
    case("300 rows, t(2.5) noise", "heavy", rows=300),
    case("300 rows, a 2% proportion", "rare", rows=300),
    case("50 rows, a 2% proportion, uncalibrated", "rare", rows=50, known=()),
    case("30 clusters, a 2% proportion, uncalibrated", "rare", clusters=30, known=()),
    case("30 clusters, a 2% proportion", "rare", clusters=30),
    case("30 clusters, 90th percentile", "skewed", clusters=30, statistic="quantile"),
    case("30 clusters, regression", "y", clusters=30, statistic="regression", known=("x",)),
    case("20 replicates, recalibrated", "y", clusters=20, replicated=True, known=("x", "z")),
    case(
        "30 replicates, domains down to 2%",
        "y",
        clusters=30,
        rows=10,
        by="area",
        known=(),
        replicated=True,
    ),
    case("150 rows, 45 auxiliaries", "y", rows=150, known=MANY),
]
