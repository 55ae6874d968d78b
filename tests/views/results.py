"""One result of every kind and awkward shape."""

from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

import cvmc

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ["<script>alert(1)</script>", r"$x_1$ $\bad{$", "_hidden", '平均 & "q"', "a\x1b[2J\n\ud800"]


def softplus(rng, n=5000, **options):
    z = rng.normal(0.5, 1.5, n)
    controls = {"z": z, "square": (z - 0.5) ** 2}
    means = {"z": cvmc.Mean(0.5, reason="as drawn"), "square": 2.25}
    return cvmc.estimate(np.logaddexp(0, z), controls, means, **options)


def wide(rng, targets, controls, n=1500):
    g = rng.normal(size=(n, controls))
    values = g @ (rng.normal(size=(controls, targets)) / np.arange(1, controls + 1)[:, None])
    return cvmc.estimate(values + rng.normal(size=(n, targets)) * rng.random(targets), g, 0)


def named(rng, names=NAMES):
    g = rng.normal(size=(len(names), 400))
    means = {name: cvmc.Mean(0, reason=f"since {name}") for name in names}
    values = np.sin(g) + g[::-1] / 2
    return cvmc.estimate(dict(zip(names, values)), dict(zip(names, g)), means)


def survey(by=None):
    frame = pl.read_csv(EXAMPLES / "households.csv")
    design = cvmc.survey.Design(frame, weights="weight", strata="region", clusters="village")
    totals = {"income": 3.6e5, "age": {"young": 2150, "middle": 3000, "old": 2250}}
    return design.calibrate(totals=totals).mean("spend", by=by)


def summary(rng, **options):
    draws = {"x": rng.logistic(size=(2, 300, 3))}
    return cvmc.mcmc.summary(
        draws,
        model=lambda draw: {"x": -np.tanh(draw["x"] / 2)},
        derived={"constant": np.ones((2, 300))},
        support="real",
        **options,
    )


def square(rng, size):
    u = rng.random(size)
    return u**2, u


def scaled(rng, scale, offset=0.0):
    values, u = square(rng, 300)
    return cvmc.estimate(values * scale + offset, u * scale + offset, 0.5 * scale + offset)


def chain(rng):
    x = rng.logistic(size=(2, 300, 2))
    return cvmc.mcmc.estimate(x[..., 0] ** 2, x, -np.tanh(x / 2), support="real")


def estimated_mean(rng):
    return cvmc.estimate(*square(rng, 500), cvmc.Mean.from_draws(rng.random(5000)))


def compared(rng, names=("plain", "linear", "wrong mean", "refused")):
    runs = [
        lambda rng, n: square(rng, n)[0].mean(),
        lambda rng, n: np.mean(np.subtract(*square(rng, n))) + 0.5,
        lambda rng, n: np.mean(np.subtract(*square(rng, n))) + 0.6,
        lambda rng, n: cvmc.estimate(*square(rng, n + 1000), 0.9),
    ]
    return cvmc.compare(dict(zip(names, runs)), seconds=0.001, repeats=8, reference=1 / 3, rng=rng)


def audited(rng):
    import jax.numpy as jnp

    def log_joint(z):
        return -jnp.logaddexp(z, -z).sum()

    params = {"loc": jnp.ones(2), "log_scale": jnp.zeros(2)}
    methods = ["stl", "same-sample-black-box"]
    return cvmc.gradients.audit(log_joint, params, methods=methods, n_draws=4, rng=rng)


def planned(models=5):
    levels = 2.0 ** -np.arange(models)[::-1]
    covariance = 1 + np.minimum.outer(levels, levels) ** 2
    return cvmc.multifidelity.allocate(covariance, 0.25 ** np.arange(models), 1000)


def several_models(rng, names=("fine", "coarse", "crude")):
    models = dict(zip(names, [np.exp, lambda x: 1 + x + x**2 / 2, lambda x: x]))
    costs = [1, 0.02, 0.001]
    return cvmc.multifidelity.simulate(
        models, lambda rng, size: rng.random(size), costs=costs, budget=300, rng=rng
    )


def table_of_runs(rng):
    x = rng.random(500)
    fine, unrun = np.where(np.arange(500) < 20, np.exp(x), np.nan), np.full(500, np.nan)
    return cvmc.multifidelity.estimate({"fine": fine, "coarse": x, "unrun": unrun})


def asian(rng, times, **options):
    market = {"spot": 100, "strike": 100, "rate": 0.05, "volatility": 0.3}
    return cvmc.pricing.asian(**market, fixing_times=times, n=8192, rng=rng, **options)


RESULTS = {
    "two controls": softplus,
    "no controls": lambda rng: cvmc.estimate(rng.random(100)),
    "two rows": lambda rng: cvmc.estimate([1.0, 2.0], [0.2, 0.7], 0.5),
    "withheld": lambda rng: cvmc.estimate(np.zeros(100), rng.random(100), 0.5),
    "exact": lambda rng: cvmc.estimate(2 * (u := rng.random(100)), u, 0.5),
    "constant control": lambda rng: cvmc.estimate(rng.random(100), np.zeros(100), 0.01),
    "weights": lambda rng: softplus(rng, weights=rng.exponential(size=5000).round(1)),
    "groups": lambda rng: softplus(rng, groups=rng.integers(12, size=5000)),
    "textbook": lambda rng: softplus(rng, error="textbook", check_means=False),
    "unbiased": lambda rng: softplus(rng, 40, fit="unbiased"),
    "estimated mean": estimated_mean,
    "tiny": lambda rng: scaled(rng, 1e-200),
    "huge": lambda rng: scaled(rng, 1e200),
    "offset": lambda rng: scaled(rng, 1, 1e9),
    "many targets": lambda rng: wide(rng, 300, 2),
    "many controls": lambda rng: wide(rng, 1, 300),
    "applied": lambda rng: wide(rng, 2, 3).apply(lambda m: np.exp(m[0] - m[1])),
    "names": named,
    "simulated": lambda rng: cvmc.simulate(square, 0.5, atol=1e-3, pilot=500, rng=rng),
    "expected": lambda rng: cvmc.expect(np.cos, stats.norm(), n=4096, rng=rng),
    "survey": lambda rng: survey(),
    "survey domains": lambda rng: survey("village"),
    "chain": chain,
    "summary": summary,
    "polynomial summary": lambda rng: summary(rng, method=cvmc.mcmc.Polynomial(2)),
    "comparison": compared,
    "audit": audited,
    "prediction": lambda rng: cvmc.latent.expect(np.tanh, np.ones((90, 3)), 0.5, rng=rng),
    "allocation": lambda rng: planned(),
    "several models": several_models,
    "table of runs": table_of_runs,
    "asian": lambda rng: asian(rng, [0.25, 0.5, 0.75, 1]),
    "closed form": lambda rng: asian(rng, [1]),
}
