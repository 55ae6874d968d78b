"""`python -m benchmarks.option_book`: books of options with a delta-gamma control."""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtr

import cvmc
from benchmarks.harness import heading
from cvmc.statistics import Quantile, Shortfall

SPOT, RATE, VOLATILITY, LEVEL = 100.0, 0.05, 0.3, 0.99
DRAWS, REPEATS = 20_000, 100


@dataclass(frozen=True)
class Book:
    """At-the-money calls and puts on each of some assets, whose prices move by normal amounts."""

    assets: int
    calls: float
    puts: float
    maturity: float
    horizon: float
    correlation: float = 0.0

    def worth(self, spots, left):
        """The value of one asset's options, by Black and Scholes."""
        spread, strike = VOLATILITY * np.sqrt(left), SPOT * np.exp(-RATE * left)
        d1 = np.log(spots / strike) / spread + spread / 2
        call = spots * ndtr(d1) - strike * ndtr(d1 - spread)
        return self.calls * call + self.puts * (call - spots + strike)

    @cached_property
    def covariance(self):
        correlations = np.where(np.eye(self.assets), 1.0, self.correlation)
        return (SPOT * VOLATILITY) ** 2 * self.horizon * correlations

    def loss(self, moves):
        later = self.worth(SPOT + moves, self.maturity - self.horizon)
        return (self.worth(SPOT, self.maturity) - later).sum(axis=-1)

    @cached_property
    def greeks(self):
        """One asset's loss at no move, and its first and second derivatives there."""
        down, flat, up = self.loss(np.array([[-0.01], [0], [0.01]]))
        return flat, (up - down) / 0.02, (up - 2 * flat + down) / 1e-4

    @cached_property
    def law(self):
        flat, delta, gamma = self.greeks
        ones = np.ones(self.assets)
        return cvmc.delta_gamma(delta * ones, gamma * ones, self.covariance, flat * self.assets)

    def moves(self, rng, n):
        return rng.standard_normal((n, self.assets)) @ np.linalg.cholesky(self.covariance).T

    def draw(self, rng, n):
        """Losses, and their delta-gamma approximations."""
        moves = self.moves(rng, n)
        flat, delta, gamma = self.greeks
        return self.loss(moves), (flat + delta * moves + gamma * moves**2 / 2).sum(axis=1)


BOOKS = {
    "10 assets, short options, half a year, 10 days": Book(10, -10, -5, 0.5, 0.04),
    "the same, long": Book(10, 10, 5, 0.5, 0.04),
    "5 assets correlated 0.5, short, a quarter, 10 days": Book(5, -10, -5, 0.25, 0.04, 0.5),
    "10 assets, short, five weeks, 10 days": Book(10, -10, -5, 0.1, 0.04),
    "1 asset, short straddle, half a year, 1 day": Book(1, -10, -10, 0.5, 0.004),
}


def squared_errors(book, rng, repeats):
    """The plain estimates' mean squared error over ours, for each statistic.

    The truth is our own estimate from all the repeats' draws together.
    """
    samples = [book.draw(rng, DRAWS) for _ in range(repeats)]
    for statistic in Quantile(LEVEL), Shortfall(LEVEL):
        whole = map(np.concatenate, zip(*samples))
        truth = cvmc.estimate(*whole, distribution=book.law, statistic=statistic).value
        results = [cvmc.estimate(*x, distribution=book.law, statistic=statistic) for x in samples]
        errors = np.array([(result.plain.value, result.value) for result in results]) - truth
        plain, ours = np.mean(errors**2, axis=0)
        low, high = np.array([result.confidence_interval() for result in results]).T
        warned = np.mean([any(f.doubt for f in result.findings) for result in results])
        covered = np.mean((low <= truth) & (truth <= high))
        yield f"{plain / ours:.0f}x | {100 * covered:.0f} | {100 * warned:.0f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore", cvmc.EstimateWarning)
    heading("Book", "Value at risk", "Covered", "Warned", "Shortfall", "Covered", "Warned")
    for name, book in BOOKS.items():
        cells = squared_errors(book, np.random.default_rng(1), REPEATS)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
