import os

import jax
import matplotlib
import numpy as np
import pytest
from hypothesis import settings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU
matplotlib.use("Agg")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: _compilations.append(event) if "backend_compile" in event else None
)


@pytest.fixture
def random():
    return np.random.default_rng(7)


@pytest.fixture
def compilations():
    """A function that gives the number of compilations so far."""
    return _compilations.__len__


@pytest.fixture(scope="session")
def mixture():
    """Skuhrovec's model: coefficients of 1, and of -1 in the first rows."""

    def draw(n=60, p=3, share=0.2, seed=0):
        random = np.random.default_rng(seed)
        X = random.normal(size=(n, p - 1))
        signs = np.where(np.arange(n) < share * n, -1, 1)
        return X, signs * (1 + X.sum(axis=1)) + random.normal(size=n)

    return draw


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """JAX's own caches would exhaust the process's memory maps. But clearing them costs time."""
    yield
    if len(_compilations) > 1000:
        _compilations.clear()
        jax.clear_caches()
