"""Bernoulli and categorical families."""

from abc import abstractmethod

from cvmc.backends import Key, Tensor
from cvmc.gradients.arrays import arange
from cvmc.gradients.families.base import Parametric
from cvmc.gradients.layout import Layout


class Discrete(Parametric):
    """Each variable takes one of a few classes. The noise is uniform, and inverts the CDF.

    Attributes
    ----------
    probabilities : (rows, variables, classes) array
        The mean of `indicators`.
    log_odds : (rows, variables, classes) array
        What each indicator adds to the log density.
    """

    has_path = False
    probabilities: Tensor
    log_odds: Tensor

    def noise(self, key: Key, n_draws: int) -> Tensor:
        return self.backend.uniform(key, self.noise_shape(n_draws), self.like)

    @abstractmethod
    def indicators(self, draws: Tensor) -> Tensor:
        """Of shape (draws, rows, variables, classes). Bernoulli needs only the class of ones."""


class Bernoulli(Discrete):
    """Parameter: `logits`."""

    name = "bernoulli"

    def __init__(self, layout: Layout, *parameters: Tensor) -> None:
        super().__init__(layout, *parameters)
        xp = self.xp
        # Infinite logits are certain outcomes; the largest finite ones give the same numbers.
        largest = xp.finfo(self.like.dtype).max
        logits = xp.clip(self.like, min=-largest, max=largest)
        zero = xp.zeros_like(logits)
        self._log_one, self._log_zero = -xp.logaddexp(zero, -logits), -xp.logaddexp(zero, logits)
        self.probabilities, self.log_odds = xp.exp(self._log_one)[..., None], logits[..., None]

    def draw(self, noise: Tensor) -> Tensor:
        return self.xp.astype(noise < self.probabilities[..., 0], self.like.dtype)

    def log_prob(self, draws: Tensor) -> Tensor:
        return draws * self._log_one + (1 - draws) * self._log_zero

    def entropy(self) -> Tensor:
        ones, zeros = self.probabilities[..., 0], self.xp.exp(self._log_zero)
        return -self.xp.sum(ones * self._log_one + zeros * self._log_zero)

    def indicators(self, draws: Tensor) -> Tensor:
        return draws[..., None]


class Categorical(Discrete):
    """Parameter: `logits`, with the classes last. A logit of minus infinity forbids its class."""

    name = "categorical"

    def __init__(self, layout: Layout, *parameters: Tensor) -> None:
        super().__init__(layout, *parameters)
        logs = self.backend.log_softmax(self.like)
        self.probabilities = self.xp.exp(logs)
        self.log_odds = self.xp.where(self.probabilities == 0, 0.0, logs)

    def draw(self, noise: Tensor) -> Tensor:
        xp = self.xp
        totals = xp.cumulative_sum(self.backend.stop_gradient(self.probabilities), axis=-1)
        passed = noise[..., None] * totals[..., -1:] >= totals[..., :-1]
        return xp.sum(xp.astype(passed, self.like.dtype), axis=-1)

    def log_prob(self, draws: Tensor) -> Tensor:
        return self.xp.sum(self.indicators(draws) * self.log_odds, axis=-1)

    def entropy(self) -> Tensor:
        return -self.xp.sum(self.probabilities * self.log_odds)

    def indicators(self, draws: Tensor) -> Tensor:
        classes = arange(self.xp, self.like.shape[-1], self.like)
        return self.xp.astype(draws[..., None] == classes, self.like.dtype)
