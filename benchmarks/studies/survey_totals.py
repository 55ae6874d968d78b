"""How often calibration warns of right totals, and how often it finds a wrong one.

Run with ``python -m benchmarks.studies.survey_totals``. The samples come from fixed populations
whose clusters differ in size and in every variable.
"""

import warnings
from dataclasses import dataclass

import numpy as np

import cvmc

CLUSTERS, REPEATS = 900, 500
# The spread of the clusters' log sizes, the correlation within clusters, the standard deviation of
# log x, and the cumulative shares of the groups.
POPULATIONS = {
    "mild": (0.2, 0.05, 0.4, [0.25, 0.5, 0.75]),
    "unequal clusters": (0.8, 0.15, 0.5, [0.4]),
    "alike within clusters": (0.3, 0.5, 0.6, [0.1, 0.45]),
    "skewed": (0.4, 0.25, 1.1, [0.2, 0.6, 0.9]),
}
# Clusters in each stratum, strata, and rows taken from each cluster.
DESIGNS = [(5, 1, None), (12, 1, None), (2, 8, 5), (8, 3, 8), (25, 4, 5)]


@dataclass(frozen=True)
class Population:
    columns: dict
    members: list

    @classmethod
    def of(cls, rng, size_spread, correlation, skew, cuts):
        sizes = 3 + rng.lognormal(2.3, size_spread, CLUSTERS).astype(int)
        cluster = np.repeat(np.arange(CLUSTERS), sizes)

        def normal():
            between, within = rng.normal(size=CLUSTERS)[cluster], rng.normal(size=len(cluster))
            return correlation**0.5 * between + (1 - correlation) ** 0.5 * within

        rank = normal()
        columns = {
            "cluster": cluster,
            "x": np.exp(skew * normal()),
            "z": 3 + normal(),
            "group": np.digitize(rank, np.quantile(rank, cuts)),
        }
        return cls(columns, np.split(np.arange(len(cluster)), sizes.cumsum()[:-1]))

    def totals(self, names):
        counts = {"group": dict(enumerate(np.bincount(self.columns["group"])))}
        return {name: counts.get(name) or self.columns[name].sum() for name in names}

    def draw(self, rng, clusters, strata=1, rows=None):
        each = CLUSTERS // strata
        picks = [h + strata * rng.choice(each, clusters, replace=False) for h in range(strata)]
        whole = [self.members[pick] for pick in np.concatenate(picks)]
        parts = [rng.permutation(members)[:rows] for members in whole]
        weights = [each / clusters * len(members) / len(p) for members, p in zip(whole, parts)]
        frame = {name: column[np.concatenate(parts)] for name, column in self.columns.items()}
        frame["w"] = np.repeat(weights, [len(part) for part in parts])
        frame["stratum"] = frame["cluster"] % strata
        return cvmc.survey.Design(frame, weights="w", strata="stratum", clusters="cluster")


def is_warned(design, totals):
    """None if the sample cannot be calibrated, as when it lacks a group."""
    try:
        return any(found.code == "doubtful-total" for found in design.calibrate(totals).findings)
    except cvmc.InputError:
        return None


def main():
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    rng = np.random.default_rng(1)
    print("| Population | Clusters | False warnings | Found 6 errors off | 10 errors off |")
    print("|---|---|---|---|---|")
    for name, parameters in POPULATIONS.items():
        population = Population.of(rng, *parameters)
        totals, size = population.totals(("x", "z", "group")), len(population.columns["x"])
        for clusters, strata, rows in DESIGNS:
            outcomes = []
            for _ in range(REPEATS):
                design = population.draw(rng, clusters, strata, rows)
                mean = design.mean("z")
                wrong = [size * (mean.value + k * mean.standard_error) for k in (6, 10)]
                outcomes.append(
                    [is_warned(design, totals | {"z": z}) for z in (totals["z"], *wrong)]
                )
            rates = np.nanmean(np.array(outcomes, float), axis=0)
            cells = " | ".join(f"{rate:.1%}" for rate in rates)
            print(f"| {name} | {clusters * strata} | {cells} |")


if __name__ == "__main__":
    main()
