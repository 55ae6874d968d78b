"""Controls for the score function that need no derivative of f.

One is log q, whose mean is minus the entropy. For Bernoulli and categorical variables, the other is
a learned effect of each class on the signal. Taking those effects out stops each variable's draw
from adding noise to every other variable's gradient.
"""

from cvmc.backends import Tensor
from cvmc.gradients.arrays import centred, zeros
from cvmc.gradients.estimators import score
from cvmc.gradients.estimators.memory import eagerness
from cvmc.gradients.families import Discrete, Family
from cvmc.gradients.problem import Options, Problem, State


def start(family: Family, options: Options) -> State:
    assert isinstance(family, Discrete)
    effects = zeros(family.xp, tuple(family.probabilities.shape[1:]), family.like)
    return score.start_controlled(family, options, 2) | {"effects": effects}


def predict(problem: Problem, noise: Tensor, draws: Tensor, state: State) -> score.Controls:
    family, xp, effects = problem.family, problem.xp, state["effects"]
    assert isinstance(family, Discrete)
    frozen = family.frozen
    features = frozen.indicators(draws) - frozen.probabilities
    variances = frozen.probabilities * (1 - frozen.probabilities)
    additive = xp.sum(features * effects, axis=3)
    # The value of log q is additive too, and its effects are known.
    own = xp.sum(features * frozen.log_odds, axis=3)
    means = [xp.sum(family.probabilities * slopes) for slopes in (frozen.log_odds, effects)]

    def learn(signals: Tensor, damping: Tensor) -> State:
        fitted = problem.pooled(additive, signals)
        errors = signals - (centred(xp, fitted) if problem.n > 1 else fitted)
        # Each effect's own least-squares step, which a rare class cannot inflate.
        squares = xp.sum(features * features, axis=(0, 1)) + problem.n * xp.sum(variances, axis=0)
        steps = xp.sum(errors[..., None] * features, axis=(0, 1)) / (0.5 * squares + 0.1)
        # The effects that share one signal all try to explain it at once.
        sharing = xp.sum(xp.astype(variances > 0.01, draws.dtype))
        numbers = errors.shape[0] * errors.shape[1] * errors.shape[2]
        rate = damping * eagerness(xp, state) * numbers / (numbers + sharing / len(variances))
        return {"effects": effects + rate * steps}

    return score.Controls([own, additive], means, learn)
