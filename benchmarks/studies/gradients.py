"""`python -m benchmarks.studies.gradients [methods|models|discrete|audit]...`: Markdown tables."""

import sys
import warnings

import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid

import cvmc
from benchmarks.harness import heading
from benchmarks.speed import _gradient_models as models
from benchmarks.speed._gradient_runs import Runner, blackjax_stl, ours, step_seconds


def short(number):
    return f"{float(f'{number:.2g}'):,.10g}"


def gains(label, runner, peer, loops=5):
    """The peer's variance x time over the runner's, with the ratio of variances in brackets."""
    took, peer_took = step_seconds(runner, peer, seconds=1.5)
    ratios = [peer.variance(x, peer, loops) / runner.variance(x, peer, loops) for x in peer.stages]
    cells = [f"{short(ratio * peer_took / took)} ({short(ratio)})" for ratio in ratios]
    cells += [short(took / peer_took), f"{runner.compile_seconds:.1f} / {peer.compile_seconds:.1f}"]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


COLUMNS = "Start", "Middle", "End", "Step time", "Compile (s), ours / theirs"


def methods():
    model = models.breast_cancer()
    peer = Runner(model, blackjax_stl(model))
    heading("Method", *COLUMNS)
    names = "leave-one-out black-box score-delta pathwise weighted-stl centred delta quadratic"
    for name in names.split():
        gains(f"`{name}`", Runner(model, ours(model, name)), peer)


def other_models():
    heading("Model", *COLUMNS)
    for model, loops in [
        (models.wide_logistic(), 2),
        (models.random_effects(), 5),
        (models.amortised(), 3),
        (models.funnel(), 200),
    ]:
        runner = Runner(model, ours(model))
        gains(model.name, runner, Runner(model, blackjax_stl(model)), loops)


def discrete():
    heading("Model", *COLUMNS)
    for model in models.variable_selection(), models.belief_network(), models.rough():
        runner = Runner(model, ours(model))
        gains(model.name, runner, Runner(model, ours(model, "leave-one-out")))


def audits(runs=10):
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    model = models.breast_cancer()
    points = {stage: carry[0] for stage, carry in Runner(model, ours(model)).stages.items()}
    names = ["stl", "black-box", "auto", "same-sample-black-box"]
    results = [
        cvmc.gradients.audit(model.log_joint, points["start"], methods=names, rng=seed)
        for seed in range(runs)
    ]
    heading("Method", f"Flagged, of {runs} audits")
    flagged = np.sum([~result.agrees.all(axis=1) for result in results], axis=0)
    for name, count in zip(names, flagged[1:]):
        print(f"| `{name}` | {count} |")

    x, y = models.breast_cancer_data()
    signed = x * (2 * y[:, None] - 1)
    batches = [(jnp.asarray(signed[rows]),) for rows in np.arange(544).reshape(32, 17).T]

    def log_joint(w, batch):
        return len(x) / len(batch) * jnp.sum(log_sigmoid(batch @ w)) - 0.5 * jnp.sum(w * w)

    heading("Minibatches of 32", "Variance of `stl` over `auto`'s", "With the minibatch noise")
    for stage, params in points.items():
        result = cvmc.gradients.audit(
            log_joint, params, batches=batches, methods=["stl", "auto"], rng=0
        )
        (theirs, own), between = result.variance[1:].sum(axis=1), result.minibatch_variance.sum()
        print(f"| {stage} | {short(theirs / own)} | {(theirs + between) / (own + between):.2f} |")


if __name__ == "__main__":
    parts = {"methods": methods, "models": other_models, "discrete": discrete, "audit": audits}
    for part in sys.argv[1:] or parts:
        parts[part]()
