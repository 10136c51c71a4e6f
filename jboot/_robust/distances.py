"""Robust distances of the regressors, by the reweighted minimum covariance determinant (MCD)."""

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, compute_safe_sqrt, dot, take
from jboot._core.compilation import jit_with_cache
from jboot._core.distributions import compute_chi_square_quantile
from jboot._core.linalg import compute_gram
from jboot._core.random import draw_integers
from jboot._core.sorting import find_order_statistic, select_order_statistic

_START_COUNT, _STEP_COUNT, _SAMPLE_ROWS = 96, 12, 1024


@jit_with_cache()
def find_varied_columns(points: Array, n: Scalar) -> Array:
    """Return whether under half of the first `n` padded `points` (rows, k) tie, by column."""
    is_row = jnp.arange(len(points), dtype=np.int32)[:, None] < n
    half, points = (n - 1) // 2, jnp.where(is_row, points, jnp.inf)
    tie_counts = (points == find_order_statistic(points, half)[None]).sum(axis=0, dtype=np.int32)
    return tie_counts <= half


def _measure_distances(sample: Array, weights: Array, points: Array) -> tuple[Array, Array]:
    """Return the squared distances of `points` from `sample`, and its scatter's log determinant."""
    fractions = weights / weights.sum()
    centre = dot(fractions, sample)[None]
    scatter = compute_gram((sample - centre).T, fractions)
    factor = jnp.linalg.cholesky(scatter + jnp.diag(1e-5 * jnp.diag(scatter) + 1e-8))
    whitened = jax.scipy.linalg.solve_triangular(factor, (points - centre).T, lower=True)
    return (whitened**2).sum(axis=0), 2 * jnp.log(jnp.diag(factor)).sum()


@jit_with_cache()
def compute_robust_distances(points: Array, n: Scalar, counts: Array) -> Array:
    """Return the distances of padded `points` (rows, k), which occur `counts` times each."""
    is_varied = find_varied_columns(points, n)
    points = jnp.where(is_varied[None], points, 0.0)
    k, key = points.shape[1], jax.random.key(0, impl="threefry2x32")
    dof = jnp.maximum(is_varied.astype(float).sum(), 1)
    sample: Array = points
    weights = counts
    if len(points) > _SAMPLE_ROWS:
        rows = draw_integers(key, _SAMPLE_ROWS, n, stream=1)
        sample, weights = take(points, rows), take(counts, rows)
    half = (weights.sum() + dof + 1) // 2

    def take_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        squares, log_determinant = _measure_distances(sample, state[0], sample)
        is_central = squares <= find_order_statistic(squares, half - 1, weights)
        return jnp.where(is_central, weights, 0.0), log_determinant

    def concentrate(rows: Array) -> tuple[Array, Array]:
        initial = jnp.zeros_like(weights).at[rows].set(1.0) * weights
        return jax.lax.fori_loop(0, _STEP_COUNT, take_step, (initial, jnp.zeros(())))

    def calibrate_squares(squares: Array) -> Array:
        median = select_order_statistic(squares, counts.sum() // 2, counts)
        return squares * compute_chi_square_quantile(0.5, dof) / jnp.maximum(median, 1e-30)

    starts = draw_integers(key, _START_COUNT * (k + 2), jnp.minimum(n, len(sample)))
    subsets, objectives = jax.lax.map(concentrate, starts.reshape(_START_COUNT, -1), batch_size=16)
    best_subset = subsets[jnp.nan_to_num(objectives, nan=jnp.inf).argmin()]
    squares = calibrate_squares(_measure_distances(sample, best_subset, points)[0])
    inliers = jnp.where(squares <= compute_chi_square_quantile(0.975, dof), counts, 0.0)
    return compute_safe_sqrt(calibrate_squares(_measure_distances(points, inliers, points)[0]))
