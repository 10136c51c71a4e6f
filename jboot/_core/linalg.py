"""Sums of products over many rows, and batched solvers for small symmetric systems.

None of this calls LAPACK, whose batched calls can deadlock on CPUs.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    divide_or_zero,
    dot,
    einsum,
    get_namespace,
    stop_gradient,
    take,
)
from jboot._core.devices import dispatch_by_backend

MAX_UNROLLED_UNKNOWNS = 6  # a larger unrolled elimination compiles too slowly
# By the dtype's size in bytes: a pivot below this fraction of its diagonal entry is rounding error.
_PIVOT_TOLERANCE = {4: 3e-5, 8: 1e-10}
_BLOCK_ROWS = 1024


def sum_products(left: Array, right: Array) -> Array:
    """Return `left @ right.T` for `left` (a, n) and `right` (b, n).

    cuBLAS does not split a long contracted axis, so it is split here. That also limits rounding.
    """
    n = left.shape[1]
    if n <= 4 * _BLOCK_ROWS or get_namespace(left, right) is np:
        return dot(left, right.T)
    block_count = -(-n // _BLOCK_ROWS)
    blocks = (
        jnp.pad(x, ((0, 0), (0, -n % _BLOCK_ROWS))).reshape(len(x), block_count, _BLOCK_ROWS)
        for x in (left, right)
    )
    return einsum("ikn,jkn->kij", *blocks).sum(axis=0)


def compute_gram(columns: Array, weights: Array) -> Array:
    """Return X'WX for `columns` (p, n) and `weights` (n,)."""
    return sum_products(columns * weights[None], columns)


def normalize_rows(matrix: Array) -> tuple[Array, Array]:
    """Divide each row by its largest entry, so that float32 can square it. Also return those."""
    units = stop_gradient(get_namespace(matrix).abs(matrix).max(axis=1, keepdims=True))
    return divide_or_zero(matrix, units), units


class SweepResult(NamedTuple):
    """Solutions (p, problems). An unknown that its system does not determine is left at 0."""

    solution: Array
    skipped: Array
    reduced: Array

    def compute_null_vector(self, coefficients: Array | None = None) -> Array:
        """Combine the null vectors by `coefficients`; by default so that none cancel."""
        if coefficients is None:
            coefficients = jnp.sqrt(2 + jnp.arange(len(self.skipped), dtype=float))[:, None]
        coefficients = jnp.where(self.skipped, coefficients, 0.0)
        return jnp.where(
            self.skipped, coefficients, -(self.reduced * coefficients[None]).sum(axis=1)
        )


@jax.jit
def solve_symmetric(matrices: Array, rhs: Array) -> SweepResult:
    """Solve positive semi-definite `matrices` (p, p, problems) against `rhs` (p, problems).

    Goodnight's sweep operator as a loop of whole-batch updates, so compile time does not grow with
    p. The table stays symmetric, so a sweep needs only the pivot's row.
    """
    p = len(rhs)
    index, diagonal = np.arange(p + 1, dtype=np.int32)[:, None], (np.arange(p),) * 2
    tolerances = matrices[diagonal] * _PIVOT_TOLERANCE[rhs.dtype.itemsize]

    def sweep_pivot(k: Array, table: Array) -> Array:
        row = jax.lax.dynamic_index_in_dim(table, k, keepdims=False)
        pivot, tolerance = (jax.lax.dynamic_index_in_dim(part, k) for part in (row, tolerances))
        k = jnp.asarray(k).astype(np.int32)
        pivot_sqrt = jnp.sqrt(jnp.where(pivot > tolerance, pivot, np.inf))
        factors = jnp.where(index == k, -1.0, row) / pivot_sqrt
        # Not read from the table, so that XLA can overwrite that in place.
        swept = jax.lax.dynamic_index_in_dim(factors, k) < 0
        # A skipped unknown keeps its regression on the earlier ones, which is its null vector.
        earlier, later = (end(index[:p, None], index[None]) for end in (jnp.minimum, jnp.maximum))
        replaced = (earlier == k) | ((later == k) & swept[None])
        return jnp.where(replaced, 0.0, table) - factors[:p, None] * factors[None]

    table = jax.lax.fori_loop(0, p, sweep_pivot, jnp.concatenate([matrices, rhs[:, None]], axis=1))
    return SweepResult(table[:, p], table[diagonal] == 0, table[:, :p])


def unpack_symmetric(upper: Array, p: int) -> Array:
    """Expand row-major upper triangles to symmetric matrices (p, p, problems)."""
    first, second = np.triu_indices(p)
    entry = np.zeros((p, p), np.int32)
    entry[first, second] = entry[second, first] = np.arange(len(first))
    return take(upper, entry)


def _compute_ridge(diagonal: Array) -> Array:
    return 3 * _PIVOT_TOLERANCE[diagonal.dtype.itemsize] * (diagonal + 1)


def _solve_by_sweeping(upper: Array, rhs: Array, initial: Array) -> Array:
    p = len(rhs)
    matrices = unpack_symmetric(upper, p)
    ridge = _compute_ridge(matrices[np.arange(p), np.arange(p)])
    return solve_symmetric(
        matrices + jnp.eye(p)[:, :, None] * ridge[None], rhs + ridge * initial
    ).solution


def _solve_unrolled(upper: Array, rhs: Array, initial: Array) -> Array:
    """Eliminate in registers; on a GPU, storing the table would cost more than the products."""
    p = len(rhs)
    pairs = itertools.combinations_with_replacement(range(p), 2)
    entry = dict(zip(pairs, upper, strict=True))
    for k in range(p):
        ridge = _compute_ridge(entry[k, k])
        entry[k, k], entry[k, p] = entry[k, k] + ridge, rhs[k] + ridge * initial[k]
    for k in range(p):
        inverse = 1 / entry[k, k]
        scaled = {j: entry[k, j] * inverse for j in range(k + 1, p + 1)}
        for i in range(k + 1, p):
            for j in range(i, p + 1):
                entry[i, j] -= entry[k, i] * scaled[j]
        entry |= {(k, j): value for j, value in scaled.items()}
    for k in reversed(range(p)):
        for i in range(k):
            entry[i, p] -= entry[i, k] * entry[k, p]
    return jnp.stack([entry[k, p] for k in range(p)])


def solve_regularized(upper: Array, rhs: Array, initial: Array) -> Array:
    """Solve packed systems; along null directions the solution equals `initial` (p, problems)."""
    if len(rhs) > MAX_UNROLLED_UNKNOWNS:
        return _solve_by_sweeping(upper, rhs, initial)
    return dispatch_by_backend(_solve_by_sweeping, _solve_unrolled, upper, rhs, initial)


def invert_cholesky_factor(gram: Array) -> Array:
    """Invert the Cholesky factor of `gram`. A ridge at rounding level keeps it finite."""
    p = len(gram)
    unknown = jnp.arange(p, dtype=np.int32)[:, None]
    ridge = 8 * jnp.finfo(gram.dtype).eps * jnp.diag(gram) + 1e-20

    def eliminate_column(k: Array, table: Array) -> Array:
        row, column = (jax.lax.dynamic_index_in_dim(table, k, axis) for axis in (0, 1))
        pivot = jnp.maximum(jax.lax.dynamic_index_in_dim(row, k, 1), ridge[k])
        k = jnp.asarray(k).astype(np.int32)
        below = jnp.where(unknown > k, table - column * row / pivot, table)
        return jnp.where(unknown == k, row * jax.lax.rsqrt(pivot), below)

    start = jnp.concatenate([gram + jnp.diag(ridge), jnp.eye(p)], axis=1)
    return jax.lax.fori_loop(0, p, eliminate_column, start)[:, p:]
