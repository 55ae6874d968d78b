import os

# Tests run one process a core, where BLAS's own threads would only compete.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture
def rng():
    """Tolerances are derived, so another CVMC_TEST_SEED should pass as well."""
    return np.random.default_rng(int(os.environ.get("CVMC_TEST_SEED", "20270102")))


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace["np"] = np
