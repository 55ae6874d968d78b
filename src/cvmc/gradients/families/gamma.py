"""The gamma family, with implicit derivatives of its draws."""

from cvmc.backends import Key, Tensor
from cvmc.gradients.families.base import Parametric
from cvmc.gradients.layout import Layout


class Gamma(Parametric):
    """Parameters: `log_concentration` and `log_rate`. The noise is the draw at rate one."""

    name = "gamma"

    def __init__(self, layout: Layout, *parameters: Tensor) -> None:
        super().__init__(layout, *parameters)
        self._concentration, self._log_rate = self.xp.exp(self.parameters[0]), self.parameters[1]

    def noise(self, key: Key, n_draws: int) -> Tensor:
        return self.backend.gamma(key, self.noise_shape(n_draws), self._concentration)

    def draw(self, noise: Tensor) -> Tensor:
        xp, fixed = self.xp, self.backend.stop_gradient(self._concentration)
        moving = noise + self.backend.gamma_slope(fixed, noise) * (self._concentration - fixed)
        return xp.clip(moving * xp.exp(-self._log_rate), min=xp.finfo(noise.dtype).smallest_normal)

    def log_prob(self, draws: Tensor) -> Tensor:
        xp, shape = self.xp, self._concentration
        constant = shape * self._log_rate - self.backend.log_gamma(shape)
        return constant + (shape - 1) * xp.log(draws) - xp.exp(self._log_rate) * draws

    def entropy(self) -> Tensor:
        shape, backend = self._concentration, self.backend
        at_rate_one = shape + backend.log_gamma(shape) + (1 - shape) * backend.digamma(shape)
        return self.xp.sum(at_rate_one - self._log_rate)

    def whiten(self, draws: Tensor, slopes: Tensor) -> Tensor:
        return slopes * draws
