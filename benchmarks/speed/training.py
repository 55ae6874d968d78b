"""Time to come near the best ELBO with minibatches: one task of `benchmarks.studies.training`."""

from benchmarks.harness import Row
from benchmarks.studies.training import races


def rows():
    for race in races("logistic"):
        ours, theirs = race.totals
        peer = race.peer if race.counts[1][1] else f"{race.peer}, stopped short of the gap"
        yield Row(
            f"to within 2 nats of the best ELBO; minibatch {race.task}", ours, peer, theirs, 10
        )
