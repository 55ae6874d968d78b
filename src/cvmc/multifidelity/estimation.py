"""From the runs to an `Estimate`: solve, jackknife, check."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.draft import Adjustment, Context, Draft
from cvmc.core.findings import Finding
from cvmc.core.floors import Scatter
from cvmc.core.jackknife import Replicates
from cvmc.core.records import ControlTable
from cvmc.core.uncertainty import jackknife
from cvmc.multifidelity.checks import check_alike, check_count, check_reach
from cvmc.multifidelity.ensemble import runs_per_model
from cvmc.multifidelity.equations import Solution, solve_means
from cvmc.multifidelity.moments import BLOCKS, Runs
from cvmc.multifidelity.probes import Probes


def estimate_runs(
    runs: Runs, plain_draws: float | None = None, probes: Probes | None = None
) -> Draft:
    """The target's mean, with findings recorded but not warned of.

    The gain is over `plain_draws` draws of the target alone; by default, over those that it had.
    """
    shift, scale, name = runs.units.shift, runs.units.scale, runs.names[:1]
    count, _, square = runs.summary(0)
    n, variance = round(count), square / (count - 1)
    solution = solve_means(runs)
    equation, means = solution.target_equation, solution.means[:, :1]
    value, coefficients = means[0] * scale[0] + shift[0], 0.0 - equation.rows[0, 1:]
    widening, unreached = check_reach(runs, np.flatnonzero(coefficients) + 1)
    deviations = (means[0] - means[1:]) * scale[0] * widening
    error = jackknife(Replicates(deviations, np.full(BLOCKS, 1 - 1 / BLOCKS), False, n - 1))
    # Blocks without a draw of the target are not expected to carry as much of the error.
    is_judged = n >= 10 and error.tail_degrees[0] < min(n, BLOCKS) / 4
    gain = variance / (plain_draws or n) / max(solution.variances[0], TINY)
    gain /= widening**2 if unreached else 1
    plain, draws = _plain(runs), runs.draws
    assert plain.scatter is not None
    residual = 0.0 if equation.is_exact else (equation.variances[0] * (n - 1) / n) ** 0.5
    controls = _controls(runs, solution, coefficients != 0)
    beyond = None
    if probes is not None:
        residuals = (probes.values - shift) / scale @ equation.rows[0] - equation.sides[0]
        beyond = probes.margins(residuals * scale[0])[:, None]
        unreached = unreached or _check_probes(name[0], beyond, error.standard_error[0])
    return Draft(
        value,
        error.plus_unshared(EPS * np.abs(value)),
        name,
        n,
        is_scalar=True,
        plain=plain,
        known_gains=np.array([gain if variance else np.nan]),
        beyond=beyond,
        scatter=replace(plain.scatter, residual=residual * scale[:1]),
        adjustment=Adjustment(
            controls, (coefficients * scale[0] / scale[1:])[:, None], "best linear unbiased"
        ),
        findings=(*check_alike(runs), *unreached, *check_count(name[0], n)),
        context=Context(skipped=("no-gain",) if is_judged else ("no-gain", "few-rows")),
        details={
            "draws": dict(zip(runs.names, runs_per_model(draws, len(runs.names)).tolist())),
            "model_sets": [
                {"models": [runs.names[model] for model in models], "draws": count}
                for models, count in sorted(draws.items())
            ],
        },
    )


def side_by_side(drafts: Sequence[Draft], names: tuple[str, ...]) -> Draft:
    """The drafts of several outputs of the same runs as one, with their covariance.

    The controls are each output of each cheaper model; an output uses only its own.
    """
    from scipy.linalg import block_diag

    first, scatters = drafts[0], [draft.scatter for draft in drafts if draft.scatter]
    replicates = [draft.error.replicates for draft in drafts if draft.error.replicates]
    deviations = np.hstack([each.deviations for each in replicates])
    values = np.concatenate([draft.values for draft in drafts])
    error = jackknife(replicates[0]._replace(deviations=deviations))
    mean, deviation, residual = np.hstack([(s.mean, s.deviation, s.residual) for s in scatters])
    scatter = Scatter(mean, deviation, residual, 0 * mean, scatters[0].units)
    joint = Draft(
        values, error.plus_unshared(EPS * np.abs(values)), names, first.n, scatter=scatter
    )
    if first.plain is None:
        return joint
    controls = [
        replace(control, name=f"{control.name}: {name}")
        for draft, name in zip(drafts, names)
        for control in draft.adjustment.controls
    ]
    coefficients = block_diag(*(draft.coefficients for draft in drafts))
    return replace(
        joint,
        plain=side_by_side([draft.plain or draft for draft in drafts], names),
        known_gains=np.concatenate([draft.gains for draft in drafts]),
        beyond=np.hstack([np.zeros((2, 1)) if d.beyond is None else d.beyond for d in drafts]),
        adjustment=first.adjustment._replace(controls=controls, coefficients=coefficients),
        findings=tuple(
            replace(finding, message=f"For {name!r}: {finding.message}", targets=(name,))
            for draft, name in zip(drafts, names)
            for finding in draft.findings
        ),
        context=min((draft.context for draft in drafts), key=lambda each: len(each.skipped)),
    )


def _check_probes(target: str, beyond: Array, standard_error: float) -> list[Finding]:
    """A finding if the allowance for the tails is the greater part of the margin."""
    if beyond.max() <= 2 * standard_error:
        return []
    message = (
        f"On inputs more extreme than its own draws, {target!r} departs from what the cheaper "
        f"models predict. The interval allows {beyond.max():.2g} for that, which is more than its "
        "sampling error. A larger budget narrows it."
    )
    return [Finding("missed-tail", message)]


def _plain(runs: Runs) -> Draft:
    """The mean of the target's own runs."""
    shift, scale = runs.units.shift[:1], runs.units.scale[:1]
    count, mean, square = runs.summary(0)
    blocks = runs.pooled((0,))[:, 0]
    sizes, sums = blocks[blocks[:, 0] > 0].T
    deviations = ((sums - sizes * mean) / (count - sizes))[:, None] * scale
    error = jackknife(Replicates(deviations, 1 - sizes / count, False, count - 1))
    value = mean * scale + shift
    deviation = (square / count) ** 0.5 * scale
    scatter = Scatter(value, deviation, deviation, 0 * deviation, count)
    error = error.plus_unshared(EPS * np.abs(value))
    return Draft(value, error, runs.names[:1], round(count), is_scalar=True, scatter=scatter)


def _controls(runs: Runs, solution: Solution, is_used: Array) -> ControlTable:
    """The other models, as controls whose means were estimated along with the target's."""
    shift, scale = runs.units.shift[1:], runs.units.scale[1:]
    others, variances = range(1, len(runs.names)), solution.variances[1:]
    shared = np.array([runs.summary(model, beside=0) for model in others]).reshape(-1, 3)
    untested = np.full(len(others), np.nan)
    return ControlTable(
        runs.names[1:],
        np.where(variances > 0, solution.means[0, 1:] * scale + shift, np.nan),
        np.sqrt(variances) * scale,
        [f"estimated from {runs.summary(model)[0]:,.0f} runs" for model in others],
        np.where(shared[:, 0] > 0, shared[:, 1] * scale + shift, np.nan),
        untested,
        untested,
        is_used,
    )
