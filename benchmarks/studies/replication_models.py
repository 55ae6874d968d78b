"""Six models as their users would write them, each one replication a call.

None of them was used to choose the features or the thresholds of the controls from the generator.
"""

import numpy as np
import simpy


def call_centre(rng):
    """The mean wait for one of 13 operators; two callers in five then need one of 9 nurses."""
    env, waits = simpy.Environment(), []
    operators, nurses = simpy.Resource(env, 13), simpy.Resource(env, 9)

    def caller():
        arrived = env.now
        with operators.request() as request:
            yield request
            waits.append(env.now - arrived)
            yield env.timeout(rng.triangular(5, 7, 10))
        if rng.random() < 0.4:
            with nurses.request() as request:
                yield request
                yield env.timeout(rng.uniform(10, 20))

    def arrivals():
        while True:
            yield env.timeout(rng.exponential(0.6))
            env.process(caller())

    env.process(arrivals())
    env.run(until=120)
    return float(np.mean(waits))


def tandem_line(rng, means=(0.7, 0.85, 0.8)):
    """The mean time that 100 jobs take through three machines."""
    arrival, free, total = 0.0, [0.0] * len(means), 0.0
    for _ in range(100):
        time = arrival = arrival + rng.exponential(1.0)
        for machine, mean in enumerate(means):
            time = free[machine] = max(time, free[machine]) + rng.gamma(2, mean / 2)
        total += time - arrival
    return total / 100


def inventory(rng, reorder_at=20, up_to=60):
    """The weekly cost of an (s, S) policy with random demand and lead times."""
    stock, due, cost = up_to, {}, 0.0
    for week in range(52):
        stock += due.pop(week, 0) - rng.poisson(10)
        cost += max(stock, 0) + 5 * max(-stock, 0)
        if (position := stock + sum(due.values())) < reorder_at:
            arrives = week + rng.integers(1, 4)
            due[arrives] = due.get(arrives, 0) + up_to - position
            cost += 32 + 3 * (up_to - position)
    return cost / 52


def epidemic(rng):
    """The final size of a chain-binomial outbreak among 1,000 people."""
    susceptible, infected = 990, 10
    while infected:
        new = rng.binomial(susceptible, 1 - np.exp(-0.3 * infected / 1000))
        susceptible, infected = susceptible - new, infected + new - rng.binomial(infected, 0.2)
    return 990 - susceptible


ACTIVITIES = {
    "design": ((), 4, 6, 12),
    "permits": ((), 3, 7, 15),
    "order": (("design",), 2, 3, 8),
    "ground": (("design", "permits"), 5, 7, 11),
    "frame": (("order", "ground"), 6, 9, 16),
    "wiring": (("frame",), 3, 5, 9),
    "pipes": (("frame",), 2, 5, 11),
    "roof": (("frame",), 4, 5, 8),
    "garden": (("ground",), 8, 14, 26),
    "finish": (("wiring", "pipes", "roof"), 3, 4, 7),
}


def project_network(rng):
    """The time to complete ten activities."""
    done = {}
    for name, (earlier, *times) in ACTIVITIES.items():
        done[name] = max((done[other] for other in earlier), default=0) + rng.triangular(*times)
    return max(done.values())


def insurers_reserve(rng):
    """The reserve after ten years of claims, each reinsured above 15, and of investment."""
    reserve = 100.0
    for _ in range(10):
        claims = rng.lognormal(0.5, 1.0, rng.poisson(30))
        reserve = reserve * (1 + rng.normal(0.03, 0.06)) + 85 - np.minimum(claims, 15).sum()
    return reserve


MODELS = [call_centre, tandem_line, inventory, epidemic, project_network, insurers_reserve]
