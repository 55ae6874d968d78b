"""Pathwise gradients under a normal family, with controls that model the slope.

Write g(ε) for the slope of f in the noise, plus ε for a bound, which sticks the landing. The
gradient follows from E g and E g εᵀ. A control is a field with those two moments known: Aε has 0
and A, and a field of higher Hermite polynomials has 0 and 0, whatever its coefficients.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from cvmc.backends import Tensor
from cvmc.gradients.arrays import centred, identity, zeros
from cvmc.gradients.estimators.memory import no_memory, reweigh
from cvmc.gradients.families import Family, Normal
from cvmc.gradients.problem import Options, Outcome, Problem, State

# Centring multiplies the variance of even terms by n / (n − 1), which is noticeable below this.
_FEWEST_TO_CENTRE = 4
_MOST_BY_PRODUCT = 64
_CONSTANT_RATE = 0.1


@dataclass(frozen=True)
class Prediction:
    """A model's controls at this step's noise.

    Attributes
    ----------
    fields : list of (draws, rows, coordinates) arrays
        The first is linear, with `moment` as its second moment. The others have none.
    learn : callable
        Maps the slopes, less their constant, and a factor on the step to the model's new state.
    trusted : bool
        Whether the linear field's weight starts at one, rather than zero.
    """

    fields: list[Tensor]
    moment: Tensor
    learn: Callable[[Tensor, Tensor], State]
    trusted: bool = False


Model: TypeAlias = Callable[[Problem, Normal, Tensor, State], Prediction]


def no_model(*_: object) -> Prediction:
    return Prediction([], None, lambda *_: {})


def start(family: Family, options: Options, fields: int = 0) -> State:
    state = no_memory(family, fields + 1)
    if options.n_draws == 1:
        state["constant"] = zeros(family.xp, (sum(family.layout.sizes),), family.like)
    return state


def controlled(
    problem: Problem, noise: Tensor, state: State, *, model: Model, centre: bool = False
) -> Outcome:
    family, xp, n = problem.family, problem.xp, problem.n
    assert isinstance(family, Normal)
    centre = centre and n >= _FEWEST_TO_CENTRE
    if centre:
        # Each draw is still standard normal, but they sum to zero. That removes the linear part
        # of every average exactly: the loss's, the location's and the model parameters'.
        noise = _centred_noise(xp, noise)
    draws = family.frozen.draw(noise)
    value, slopes = problem.slopes(draws)
    slopes = family.whiten(draws, slopes)
    prediction = model(problem, family, noise, state)

    # ε is minus the slope of log q, so the first weight is the one on the score term.
    own, *weights = xp.unstack(state["weights"])
    own = own - int(problem.has_entropy)
    control, known = own * noise, own * family.identity()
    if prediction.fields:
        weights[0] = weights[0] + int(prediction.trusted)
        known = known + weights[0] * prediction.moment
    for weight, field in zip(weights, prediction.fields):
        control = control + weight * field
    residuals = slopes - control
    mean = xp.mean(residuals, axis=0)
    # Without centred noise, dividing by n − 1 makes `mean` a baseline that leaves each draw out.
    baseline = state["constant"] if n == 1 else mean
    moment = family.moment(residuals - baseline, noise) / (n if centre else max(n - 1, 1)) + known

    # The field Aε is the slope of εᵀAε / 2, which makes a control for the value as well.
    known = xp.broadcast_to(known, moment.shape)
    value = value - 0.5 * (problem.mean(control * noise) - family.trace(known))
    if problem.has_entropy:
        value, moment = value + family.frozen.entropy(), moment + family.identity()

    def learn() -> State:
        target = slopes + noise if problem.has_entropy else slopes
        target = target - baseline if n == 1 else centred(xp, target)
        varying = [x if n == 1 else centred(xp, x) for x in (noise, *prediction.fields)]
        last = target - varying[1] if prediction.trusted else target
        learned, damping = reweigh(family, state, [*varying, last])
        if n == 1:
            rate = damping * xp.clip(1 / learned["steps"], min=_CONSTANT_RATE)
            learned["constant"] = baseline + rate * xp.mean(mean - baseline, axis=0)
        return learned | prediction.learn(target, damping)

    return problem.backend.with_gradients(value, family.gradients(mean, moment)), learn


def _centred_noise(xp: Any, noise: Tensor) -> Tensor:
    n = len(noise)
    scale = math.sqrt(n / (n - 1))
    if n > _MOST_BY_PRODUCT:
        return centred(xp, noise) * scale
    # XLA stores a product, whereas it would generate the noise again for each of its users.
    projection = identity(xp, n, noise) - 1 / n
    return xp.reshape(projection @ xp.reshape(noise, (n, -1)), noise.shape) * scale
