"""Normal families: a draw is ``loc + L @ noise``."""

import math
from abc import abstractmethod

from cvmc.backends import Key, Tensor
from cvmc.gradients.arrays import identity
from cvmc.gradients.families.base import Parametric
from cvmc.gradients.layout import Layout

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Normal(Parametric):
    """The gradient of E f follows from two moments of g = Lᵀ∇f, the slope in the noise ε.

    They are the mean, E g, and the part of E g εᵀ that the scale can feel: the diagonal if `L` is
    diagonal, and otherwise the whole.
    """

    is_diagonal: bool

    def noise(self, key: Key, n_draws: int) -> Tensor:
        return self.backend.normal(key, self.noise_shape(n_draws), self.like)

    def entropy(self) -> Tensor:
        logs = self._log_scales()
        return self.xp.sum(logs) + math.prod(logs.shape) * (0.5 + LOG_ROOT_TWO_PI)

    @abstractmethod
    def moment(self, slopes: Tensor, noise: Tensor) -> Tensor:
        """The sum over the draws of that part of g εᵀ."""

    @abstractmethod
    def gradients(self, mean: Tensor, moment: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each parameter, with its gradient."""

    def part_of(self, matrix: Tensor) -> Tensor:
        """That part of a (..., coordinates, coordinates) matrix."""
        return self.xp.linalg.diagonal(matrix) if self.is_diagonal else matrix

    def identity(self) -> Tensor:
        """That part of the identity."""
        size = self.like.shape[-1]
        return 1.0 if self.is_diagonal else identity(self.xp, size, self.like)

    def trace(self, moment: Tensor) -> Tensor:
        """The sum of all the rows' diagonals."""
        return self.xp.sum(moment if self.is_diagonal else self.xp.linalg.diagonal(moment))

    @abstractmethod
    def _log_scales(self) -> Tensor: ...

    def _coordinate_densities(self, noise: Tensor) -> Tensor:
        return -0.5 * noise * noise - (self._log_scales() + LOG_ROOT_TWO_PI)


class DiagonalNormal(Normal):
    """Parameters: `loc` and `log_scale`."""

    name, is_diagonal = "normal", True

    def __init__(self, layout: Layout, *parameters: Tensor) -> None:
        super().__init__(layout, *parameters)
        self._scale = self.xp.exp(self.parameters[1])

    def draw(self, noise: Tensor) -> Tensor:
        return self.parameters[0] + self._scale * noise

    def log_prob(self, draws: Tensor) -> Tensor:
        return self._coordinate_densities((draws - self.parameters[0]) / self._scale)

    def whiten(self, draws: Tensor, slopes: Tensor) -> Tensor:
        return slopes * self.frozen._scale

    def moment(self, slopes: Tensor, noise: Tensor) -> Tensor:
        return self.xp.sum(slopes * noise, axis=0)

    def gradients(self, mean: Tensor, moment: Tensor) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.parameters, (mean / self.frozen._scale, moment)))

    def _log_scales(self) -> Tensor:
        return self.parameters[1]


class FullNormal(Normal):
    """Parameters: `loc`, and a square matrix for each row whose lower triangle is `L`."""

    name, is_diagonal = "full-normal", False

    def __init__(self, layout: Layout, *parameters: Tensor) -> None:
        super().__init__(layout, *parameters)
        self.variables, self._lower = [1], self.xp.tril(self.parameters[1])

    def draw(self, noise: Tensor) -> Tensor:
        return self.parameters[0] + self._draws_first(self._lower @ self._draws_last(noise))

    def log_prob(self, draws: Tensor) -> Tensor:
        offsets = self._draws_last(draws - self.parameters[0])
        noise = self._draws_first(self.backend.solve_triangular(self._lower, offsets, lower=True))
        return self.xp.sum(self._coordinate_densities(noise), axis=-1, keepdims=True)

    def whiten(self, draws: Tensor, slopes: Tensor) -> Tensor:
        return self._draws_first(self.frozen._lower.mT @ self._draws_last(slopes))

    def moment(self, slopes: Tensor, noise: Tensor) -> Tensor:
        return self._draws_last(slopes) @ self._draws_last(noise).mT

    def gradients(self, mean: Tensor, moment: Tensor) -> list[tuple[Tensor, Tensor]]:
        both = self.xp.concat([mean[..., None], moment], axis=-1)
        both = self.backend.solve_triangular(self.frozen._lower.mT, both, lower=False)
        return list(zip(self.parameters, (both[..., 0], self.xp.tril(both[..., 1:]))))

    def _log_scales(self) -> Tensor:
        return self.xp.log(self.xp.abs(self.xp.linalg.diagonal(self._lower)))

    def _draws_last(self, array: Tensor) -> Tensor:
        return self.xp.permute_dims(array, (1, 2, 0))

    def _draws_first(self, array: Tensor) -> Tensor:
        return self.xp.permute_dims(array, (2, 0, 1))
