"""`compare`: was the control worth it?"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cvmc.core.devices import to_host
from cvmc.core.errors import ControlMeanError, EstimateWarning, InputError
from cvmc.core.findings import warn_of
from cvmc.core.result import Estimate
from cvmc.core.rng import Seed, seed_of
from cvmc.core.uncertainty import from_factor
from cvmc.simulation.comparison.repeats import Contestant, Outcome, Repeats
from cvmc.simulation.comparison.result import Comparison
from cvmc.simulation.comparison.scores import Reference, score
from cvmc.simulation.progress import ProgressOption, reporting
from cvmc.simulation.repetition import REMEDY
from cvmc.simulation.stopping import positive, whole_number

# Without a reference, one is made from as many runs again, each with this many times the draws.
_REFERENCE_GROWTH = 3
# To supply it, an estimator must agree with the baseline at this level.
_AGREEMENT = 0.02


def compare(
    estimators: Mapping[str, Callable[[np.random.Generator, int], Any]],
    *,
    seconds: float,
    repeats: int,
    reference: Any = None,
    rng: Seed = None,
    progress: ProgressOption = None,
) -> Comparison:
    """Run estimators again and again at equal wall-clock time, and compare their actual errors.

    Each estimator is given as many draws as it can finish in `seconds`, with its pilot and its
    fitting on the clock. The draws therefore depend on the machine, whatever the seed.

    Parameters
    ----------
    estimators : mapping of name to callable
        ``run(rng, n)`` makes one estimate from `n` draws: a number, an array, or an `Estimate`,
        whose coverage is then measured too. The first is the baseline, usually plain Monte Carlo.
    seconds : float
        The time for one run of one estimator.
    repeats : int
        The independent runs of each. With 50, an efficiency is known to within a factor of 1.8.
    reference : float, array or Estimate, optional
        The true value. By default it is the mean of further, longer runs of the most efficient
        estimator that agrees with the baseline, which must then be unbiased.
    rng : int, Generator or None
    progress : bool or callable, optional
        As in `simulate`.

    Returns
    -------
    Comparison
        ``result[name]`` has the estimator's `bias`, `variance`, `rmse`, `coverage`, `efficiency`
        and `verdict`, and `findings` explains what went wrong.

    Examples
    --------
    >>> import cvmc
    >>> def plain(rng, n):
    ...     return np.mean(rng.random(n) ** 2)
    >>> def wrong_mean(rng, n):
    ...     u = rng.random(n)
    ...     return np.mean(u**2 - (u - 0.6))
    >>> runs = {"plain": plain, "wrong mean": wrong_mean}
    >>> result = cvmc.compare(runs, seconds=0.002, repeats=20, reference=1 / 3, rng=1)
    >>> result["wrong mean"].verdict, round(result["wrong mean"].bias, 1)
    ('biased', 0.1)
    """
    is_named = isinstance(estimators, Mapping) and all(isinstance(name, str) for name in estimators)
    if not (is_named and estimators and all(map(callable, estimators.values()))):
        raise InputError(f'estimators is {estimators!r:.60}. Give {{"name": run(rng, n), ...}}.')
    seconds, seed = positive("seconds", seconds, is_scalar=True), seed_of(rng)
    repeats = whole_number("repeats", repeats, least=2)
    truth = None if reference is None else _given(reference)
    contest = _Contest(
        {
            name: Contestant(name, run, (seed, j))
            for j, (name, run) in enumerate(estimators.items())
        },
        None if truth is None else len(truth.values),
    )
    with reporting(progress, "repeats") as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", EstimateWarning)  # the repeats show what is really wrong
        total = repeats * (2 if truth is None else 1)
        runs = contest.play(seconds, repeats, lambda done: report(done, total))
        for j, own in enumerate(runs):
            _require_independent(own, is_reference=truth is None and j == 0)
        truth = truth or contest.long_run(runs, lambda done: report(repeats + done, total))
    firsts = [outcomes[0] for outcomes in contest.outcomes.values()]
    is_scalar = all(first.is_scalar for first in firsts)
    numbered = ("value",) if is_scalar else tuple(f"value[{j}]" for j in range(len(truth.values)))
    names = next((first.names for first in firsts if first.names), numbered)
    result = Comparison(runs, contest.refusals, truth, names, is_scalar, seconds, seed)
    warn_of(result.findings)
    return result


@dataclass
class _Contest:
    """`targets` is how many numbers each run must return, once that is known."""

    contestants: dict[str, Contestant]
    targets: int | None
    draws: dict[str, int] = field(default_factory=dict)
    outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    def play(
        self, seconds: float, repeats: int, report: Callable[[int], object]
    ) -> tuple[Repeats, ...]:
        # Taking turns gives every estimator the same share of the machine's moods.
        for repeat in range(repeats):
            for name, contestant in self.contestants.items():
                if name in self.refusals:
                    continue
                try:
                    if not repeat:
                        self.draws[name] = contestant.draws_for(seconds)
                    outcome = self._checked(name, contestant.timed(self.draws[name]))
                    self.outcomes.setdefault(name, []).append(outcome)
                except ControlMeanError as error:
                    self.refusals[name] = str(error)
                    self.outcomes.pop(name, None)
                    if len(self.refusals) == len(self.contestants):
                        raise
            report(repeat + 1)
        return tuple(Repeats.of(name, self.draws[name], o) for name, o in self.outcomes.items())

    def long_run(self, runs: tuple[Repeats, ...], report: Callable[[int], object]) -> Reference:
        baseline = Reference.mean_of(runs[0].values, "")

        def cost(own: Repeats) -> float:
            against = score(own, runs[0], baseline, 0.95)
            if against.bias_p_value.min() < _AGREEMENT / len(against.bias) or (
                own.is_constant and own is not runs[0]
            ):
                return np.inf
            return float(-np.median(against.gain_per_draw) * own.draws / against.seconds)

        best = min(runs, key=cost)
        values, draws = [], _REFERENCE_GROWTH * best.draws
        for done in range(len(best.values)):
            values.append(self._checked(best.name, self.contestants[best.name].timed(draws)).values)
            report(done + 1)
        source = f"{len(values):,} further runs of {best.name!r} with {draws:,} draws each"
        return Reference.mean_of(np.array(values), source)

    def _checked(self, name: str, outcome: Outcome) -> Outcome:
        self.targets = self.targets or len(outcome.values)
        if len(outcome.values) != self.targets:
            raise InputError(
                f"The run {name!r} returned {len(outcome.values):,} numbers, where the reference "
                f"or the other runs have {self.targets:,}. Return the estimates, not the draws."
            )
        return outcome


def _require_independent(runs: Repeats, is_reference: bool) -> None:
    """Refuse identical repeats that claim a sampling error, or that would stand for the truth.

    Other constant runs may be exact or deterministic, and their score shows any bias.
    """
    is_random = any(
        (error.standard_error > 1e-9 * np.abs(runs.values[0])).any() for error in runs.errors
    )
    if runs.is_constant and runs.ignores_rng and runs.values.any() and (is_random or is_reference):
        raise InputError(
            f"The run {runs.name!r} returned the same estimate in every repeat, and never used its "
            f"generator. {REMEDY}"
        )


def _given(reference: Any) -> Reference:
    if isinstance(reference, Estimate):
        values, error = reference.draft.values, reference.draft.floored_error
    else:
        values = to_host(reference).ravel()
        error = from_factor(np.zeros((0, len(values))), np.inf)
    is_numeric = values.dtype.kind in "fiu" and values.size
    if not (is_numeric and np.isfinite(values + error.standard_error).all()):
        raise InputError(
            f"reference is {reference!r:.60}. Give the true value as finite numbers, or an "
            "Estimate that has a standard error."
        )
    return Reference(values.astype(float), error, "given")
