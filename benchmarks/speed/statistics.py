"""Tail risk: the time to equal accuracy on a book of options, and the cost of each row."""

from functools import partial

import numpy as np
from scipy import stats

import cvmc
from benchmarks.harness import Row, best_times, race
from benchmarks.option_book import BOOKS, DRAWS, LEVEL
from cvmc.statistics import Quantile, Shortfall


def plain_quantile(losses):
    return stats.quantile_test(losses, p=LEVEL).confidence_interval()


def plain_shortfall(losses):
    point = np.quantile(losses, LEVEL)
    excess = np.maximum(losses - point, 0) / (1 - LEVEL)
    return point + excess.mean(), excess.std() / np.sqrt(len(losses))


def rows():
    book, rng = next(iter(BOOKS.values())), np.random.default_rng(1)
    peers = [
        ("value at risk", Quantile(LEVEL), "scipy.stats.quantile_test", plain_quantile),
        ("shortfall", Shortfall(LEVEL), "np.quantile, mean excess", plain_shortfall),
    ]
    for name, statistic, peer, plain in peers:

        def ours(statistic=statistic):
            return cvmc.estimate(*book.draw(rng, DRAWS), distribution=book.law, statistic=statistic)

        # The peer needs as many times the draws as the gain, whose median is steadiest.
        gain = np.median([ours().variance_reduction_factor for _ in range(9)])
        own, theirs = best_times(ours, lambda plain=plain: plain(book.loss(book.moves(rng, DRAWS))))
        yield Row(f"99% {name} of a book of options, to equal error", own, peer, theirs * gain)
    losses = rng.lognormal(size=1_000_000)
    for name, statistic, peer, plain in peers:
        ours = partial(cvmc.estimate, losses, statistic=statistic)
        work = f"99% {name} of 1,000,000 rows, without controls"
        yield race(work, ours, peer, partial(plain, losses), target=None)
