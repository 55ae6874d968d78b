import pytest


@pytest.fixture(autouse=True)
def _seeded_torch(rng):
    torch = pytest.importorskip("torch")
    with torch.random.fork_rng():
        torch.manual_seed(int(rng.integers(2**31)))
        yield
