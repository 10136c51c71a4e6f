"""Clustered errors in a linear fit: the jackknife, what it identifies, and two-way variances.

`basis` (n, p) is the orthonormalised weighted design, and H_g its Gram matrix in cluster g.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    compute_safe_sqrt,
    dot,
    get_padded_size,
    pad_rows,
    stop_gradient,
    take,
)
from jboot._core.compilation import jit_with_cache
from jboot._core.linalg import invert_cholesky_factor, normalize_rows, sum_products
from jboot._resampling.groups import Groups
from jboot._robust.m_estimation import compute_whitener

# A cluster determines a direction if it holds all but this fraction of its leverage.
_LEVERAGE_TOLERANCE = 1e-3
_MAX_HIDDEN_VARIANCE = 0.01  # the fraction of an output's variance that may be in such directions


class ClusterCodes(NamedTuple):
    """Each padded row's cluster, and for each padded cluster 1 if it exists."""

    codes: Array
    is_present: Array

    @staticmethod
    def from_groups(groups: Groups) -> ClusterCodes:
        n, count = len(groups.codes), len(groups.sizes)
        codes = np.pad(groups.codes, (0, get_padded_size(n) - n))
        return ClusterCodes(codes, pad_rows(np.ones(count), get_padded_size(count)))

    def sum_rows(self, values: Array) -> Array:
        return jax.ops.segment_sum(values, self.codes, len(self.is_present))


def compute_jackknife_residuals(basis: Array, residuals: Array, clusters: ClusterCodes) -> Array:
    """Return each row's residual from the fit without its cluster, as in the CR3 variance."""

    def apply_residual_maker(errors: Array) -> Array:
        shifts = take(clusters.sum_rows(basis * errors[:, None]), clusters.codes)
        return (1 + _LEVERAGE_TOLERANCE) * errors - (basis * shifts).sum(axis=1)

    # The eigenvalues sum to the row count minus p, so few differ much from 1.
    return jax.scipy.sparse.linalg.cg(apply_residual_maker, residuals, tol=1e-6, maxiter=200)[0]


@jit_with_cache()
def find_cluster_specific(
    columns: Array, weights: Array, dimensions: tuple[ClusterCodes, ...], linear_map: Array
) -> Array:
    """Return whether each output (k, p) of a weighted fit depends on what one cluster determines.

    The residuals say nothing about the variance of those directions, the null space of I - Σ H_g².
    """
    columns, weights, linear_map = stop_gradient((columns, weights, linear_map))
    whitener, ridge = compute_whitener(columns, weights), _LEVERAGE_TOLERANCE / 10
    basis = dot(whitener, columns * compute_safe_sqrt(weights)[None]).T
    directions = dot(whitener, normalize_rows(linear_map)[0].T)

    def compute_hidden_variance(clusters: ClusterCodes) -> Array:
        def subtract_squares(total: jax.Array, column: Array) -> tuple[jax.Array, None]:
            sums = clusters.sum_rows(basis * column[:, None]).T
            return total - sum_products(sums, sums), None

        total, _ = jax.lax.scan(subtract_squares, (1 + ridge) * jnp.eye(len(columns)), basis.T)
        factor = invert_cholesky_factor(total)
        return ((ridge * dot(factor.T, dot(factor, directions))) ** 2).sum(axis=0)

    hidden = jnp.stack([compute_hidden_variance(clusters) for clusters in dimensions]).max(axis=0)
    return hidden > _MAX_HIDDEN_VARIANCE * (directions**2).sum(axis=0)


def combine_two_way(first: Array, second: Array, cells: Array) -> Array:
    """Stack two dimensions' contributions (clusters, p), with the covariance V₁ + V₂ - V₁₂.

    That is Cameron, Gelbach and Miller's, which can be negative. The true one is at least V₁ and
    V₂, so its eigenvalues relative to V₁ + V₂ are raised to 1/2.
    """
    stacked = jnp.concatenate([first, second])
    total = sum_products(stacked.T, stacked.T)
    ridge = 1e-6 * stop_gradient(jnp.trace(total)) / len(total) + 1e-20
    total += ridge * jnp.eye(len(total))
    whitener = invert_cholesky_factor(total)
    whitened_cells = dot(whitener, cells.T)
    overlap = sum_products(whitened_cells, whitened_cells)
    values, vectors = jnp.linalg.eigh(stop_gradient(overlap))
    roots = jnp.sqrt(jnp.maximum(1 - values, 0.5))
    # Daleckii and Krein's derivative, since that of `eigh` is NaN at repeated eigenvalues.
    excess = values - 0.5
    magnitudes = jnp.abs(excess)[:, None] + jnp.abs(excess)[None] + 1e-20
    slopes = (jnp.minimum(excess, 0)[:, None] + jnp.minimum(excess, 0)[None]) / magnitudes
    tangent = dot(dot(vectors.T, overlap - stop_gradient(overlap)), vectors)
    root = jnp.diag(roots) + tangent * slopes / (roots[:, None] + roots[None])
    rotation = dot(vectors.T, whitener)
    return dot(stacked, dot(dot(rotation.T, root), dot(rotation, total)))
