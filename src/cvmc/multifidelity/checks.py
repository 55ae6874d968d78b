"""What the cheaper models' many runs show about the fewer ones."""

from cvmc.core.arrays import EPS, TINY, Array
from cvmc.core.findings import Finding, listing
from cvmc.multifidelity.moments import Runs, centred

# Standard errors between a set's mean of a model and that model's mean on all its draws. Chance
# does not reach this even among thousands of comparisons of skewed values.
MOST_STANDARD_ERRORS = 6.0
# With fewer draws, a mean's standard error is too rough to judge anything by.
_LEAST_COMPARED = 10
# The chance that the target's draws of Gaussian models are called too narrow.
_FALSE_ALARM = 0.01
# An error that is too small by this factor turns a 95% interval into an 88% one.
_DOUBTFUL_WIDENING = 1.25


def check_alike(runs: Runs) -> list[Finding]:
    """A finding if a model's mean differs between sets, whose inputs should be alike."""
    overall = [runs.summary(model) for model in range(len(runs.names))]
    for members, blocks in runs.products.items():
        count, means, products = centred(blocks.sum(axis=0))
        for model, mean, square in zip(members, means, products.diagonal()):
            total, grand_mean, grand_square = overall[model]
            others, gap = total - count, mean - grand_mean
            if min(count, others) < _LEAST_COMPARED:
                continue
            # The larger variance keeps a rare value in a small set from raising the alarm.
            rest = grand_square - square - gap**2 * count * total / others
            variance = max(square / count, rest / others, EPS * grand_square / total, TINY)
            distance = abs(gap) / (variance * (1 / count - 1 / total)) ** 0.5
            if distance > MOST_STANDARD_ERRORS:
                message = (
                    f"Where {listing(runs.names, members)} ran, the mean of {runs.names[model]!r} "
                    f"is {distance:.2g} standard errors from its mean on all its runs. The "
                    "estimate needs the inputs of all runs to be random draws from one "
                    "distribution; runs that were picked, or that failed for some inputs, can "
                    "bias it."
                )
                return [Finding("unlike-runs", message, doubt=True)]
    return []


def check_count(target: str, draws: int) -> list[Finding]:
    """A finding if the target has too few draws to show a skew."""
    if draws >= _LEAST_COMPARED:
        return []
    message = (
        f"The error rests on {draws} draws of {target!r}. If its values are skewed, the interval "
        f"may be far too narrow. Run it at least {_LEAST_COMPARED} times."
    )
    return [Finding("few-rows", message, doubt=True)]


def check_reach(runs: Runs, predictors: Array) -> tuple[float, list[Finding]]:
    """Whether the target's draws missed a tail that its predictors have, and how to widen for it.

    Its residuals are then too small in the same measure, and no jackknife of them can tell.
    """
    from scipy.special import chdtri

    widening, findings = 1.0, []
    for model in predictors.tolist():
        total, _, whole = runs.summary(model)
        count, _, seen = runs.summary(model, beside=0)
        variance = whole / (total - 1)
        shortfall = (variance * (count - 1) / seen) ** 0.5
        if shortfall <= widening:
            continue
        widening = shortfall
        if seen < variance * chdtri(count - 1, 1 - _FALSE_ALARM / len(predictors)):
            message = (
                f"{runs.names[model]!r} varies {shortfall:.2g} times as widely on all its runs "
                f"as on the {count:,.0f} that it shares with the target, so these have missed "
                "part of the range. The error is widened by that factor, but may still be too "
                "small. Run the target more often."
            )
            findings = [Finding("missed-tail", message, doubt=shortfall > _DOUBTFUL_WIDENING)]
    return widening, findings
