"""Ordinary statistics against NumPy on the same resamples, which shows a miscompiling JAX."""

import jax.numpy as jnp
import numpy as np
import pytest

import jboot


def compute_statistics(xp, data):
    x, y = data
    design = xp.stack([xp.ones_like(x), x, x * x], axis=1)
    return {
        "share": (x > 0).mean(),
        "count": xp.sum((x > 0) & (y < 0)),
        "mean": x.mean(),
        "deviation": x.std(ddof=1),
        "median": xp.median(x),
        "range": x.max() - x.min(),
        "ratio": xp.abs(y).sum() / xp.abs(x).sum(),
        "correlation": xp.corrcoef(x, y)[0, 1],
        "conditional mean": xp.where(x > -1, y, 0).sum() / (x > -1).sum(),
        "skewness": ((x - x.mean()) ** 3).mean() / x.std() ** 3,
        "log mean exp": xp.log(xp.exp(y).mean()),
        "least squares": xp.linalg.solve(design.T @ design, design.T @ y),
    }


def compute_in_jax(data):
    return compute_statistics(jnp, data)


@pytest.mark.parametrize("n", [37, 100, 1001])
def test_common_statistics_match_numpy(n, random):
    x, y = random.normal(size=(2, n))
    rows = jboot.bootstrap(0, jnp.asarray, np.arange(n), 199).replicates.astype(int)
    expected = [compute_statistics(np, (x[drawn], y[drawn])) for drawn in rows]
    for name, actual in jboot.bootstrap(0, compute_in_jax, (x, y), 199).replicates.items():
        np.testing.assert_allclose(actual, [e[name] for e in expected], 2e-3, 2e-4, err_msg=name)


def test_fused_comparison_compiles_correctly():
    """On its own, a comparison is fused with the gather; jaxlib 0.10 gets that wrong."""
    x = np.random.default_rng(0).normal(size=100)
    interval = jboot.bootstrap(0, lambda d: (d > 0).mean(), x).interval()
    np.testing.assert_allclose(interval, [0.43, 0.62], atol=0.011)
