"""The data generators of the two papers. All work under `jit`, `vmap` and `simulate`."""

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, ArrayLike, KeyLike, get_namespace
from jboot._core.random import wrap_key
from jboot._core.status import require, set_nan_if_invalid
from jboot._core.validation import as_count, as_key_data, as_scalar, check_choice

__all__ = ["bimodal", "contaminated_regression", "kim_curve", "sine"]


def _normal(key: Array, *shape: int) -> Array:
    # Drawn in float32, so that the data are the same with x64 on.
    return jax.random.normal(key, shape, np.float32).astype(float)


def contaminated_regression(
    key: KeyLike, n: int = 100, p: int = 5, contamination: ArrayLike = 0.2, exact: bool = False
) -> tuple[Array, Array]:
    """Skuhrovec's model (1): all p coefficients are 1, but -1 for the contaminating rows.

    Regressors and errors are standard normal. `p` counts the intercept.

    Args:
        key: A JAX random key or an integer seed.
        n: The number of rows.
        p: The number of coefficients.
        contamination: The probability that a row is contaminating.
        exact: Contaminate exactly `round(contamination * n)` rows, the first ones.

    Returns:
        X, of shape (n, p - 1), and y.
    """
    n, p, share = as_count(n, "n"), as_count(p, "p"), as_scalar(contamination, "contamination")
    status = require((share >= 0) & (share <= 1), "contamination must be between 0 and 1")
    for_x, for_noise, for_rows = jax.random.split(wrap_key(as_key_data(key)), 3)
    X = _normal(for_x, n, p - 1)
    place = (jnp.arange(n, dtype=float) + 0.5) / n
    if not exact:
        place = jax.random.uniform(for_rows, (n,), np.float32).astype(float)
    y = jnp.where(place < share, -1.0, 1.0) * (1 + X.sum(axis=1)) + _normal(for_noise, n)
    return X, set_nan_if_invalid(y, status)


def sine(x: Array) -> Array:
    """Kim's first test function, sin(4πx)."""
    return get_namespace(x).sin(4 * np.pi * x)


def bimodal(x: Array) -> Array:
    """Kim's second test function: the densities of N(0.25, 0.05²) and N(0.5, 0.1²), added."""
    narrow, wide = (
        get_namespace(x).exp(-0.5 * ((x - mean) / sd) ** 2) / (sd * (2 * np.pi) ** 0.5)
        for mean, sd in ((0.25, 0.05), (0.5, 0.1))
    )
    return narrow + wide


KIM_CURVES = {"sine": (sine, 0.1), "bimodal": (bimodal, 0.8)}


def kim_curve(key: KeyLike, name: str = "sine", n: int = 100) -> tuple[Array, Array]:
    """x = (i - ½)/n and y from Kim's study: "sine" with noise 0.1, or "bimodal" with noise 0.8."""
    check_choice(name, "name", KIM_CURVES)
    curve, noise = KIM_CURVES[name]
    x = (np.arange(as_count(n, "n")) + 0.5) / n
    return x, curve(x) + noise * _normal(wrap_key(as_key_data(key)), n)
