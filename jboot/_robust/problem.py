"""An LWS problem, and weighted least squares for many candidates at once.

Arrays are (rows, candidates) or (p, candidates). A resample is a column of sample weights, so the
residuals and Gram matrices of all resamples and starts are two matrix products.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    divide_or_zero,
    dot,
    split_slices,
    stop_gradient,
    take,
)
from jboot._core.linalg import (
    MAX_UNROLLED_UNKNOWNS,
    SweepResult,
    compute_gram,
    solve_regularized,
    solve_symmetric,
    sum_products,
    unpack_symmetric,
)
from jboot._core.random import draw_integers
from jboot._robust.design import PaddedData
from jboot._robust.standardization import MAX_ENTRY, compute_shrink_factors
from jboot._robust.weights import RankTable

_MAX_PRODUCT_TABLE_SIZE = 1 << 25  # beyond it, Gram matrices are formed one at a time


class Problem(NamedTuple):
    """Padded data. `response` and `sample_weights` have one column, or one per resample.

    With B columns, candidate m belongs to column m % B.
    """

    matrix: Array
    response: Array
    sample_weights: Array
    table: RankTable

    @staticmethod
    def from_data(data: PaddedData, table: RankTable) -> Problem:
        return Problem(data.columns.T, data.response[:, None], data.sample_weights[:, None], table)

    @property
    def total_weight(self) -> Array:
        return jnp.round(stop_gradient(self.sample_weights[:, 0].sum()))

    def replace_weights(self, sample_weights: Array) -> Problem:
        """Return the problem with other sample weights, rescaled to fill the same ranks."""
        factors = divide_or_zero(self.total_weight, sample_weights.sum(0, keepdims=True))
        return self._replace(sample_weights=sample_weights * factors)

    def draw_subsample(self, key: Array, n: Scalar, size: int, stream: Scalar) -> Problem:
        """Draw `size` of the first `n` rows to represent all, unless there are no more."""
        if len(self.matrix) <= size:
            return self
        rows = draw_integers(key, size, n, stream)
        matrix, response, sample_weights = (take(part, rows) for part in self[:3])
        return self.replace_weights(sample_weights)._replace(matrix=matrix, response=response)

    def compute_residuals(self, beta: Array) -> Array:
        residuals = tile_columns(self.response, beta.shape[1])
        if len(beta) <= MAX_UNROLLED_UNKNOWNS:  # fused with its consumer, this is never stored
            for column, row in zip(split_slices(self.matrix, 1), split_slices(beta), strict=True):
                residuals = residuals - column * row
        else:
            residuals = residuals - dot(self.matrix, beta)
        return jnp.clip(residuals, -100 * MAX_ENTRY, 100 * MAX_ENTRY)


def tile_columns(columns: Array, candidate_count: int) -> Array:
    """Repeat a problem's `columns` for its candidates."""
    count = columns.shape[1]
    return columns if count == 1 else jnp.tile(columns, (1, candidate_count // count))


def _sum_over_rows(left: Array, weights: Array) -> Array:
    """Return `left @ weights`. Blocks serve one fit's finalists, but would slow down a batch."""
    return sum_products(left, weights.T) if weights.shape[1] <= 4 else dot(left, weights)


def compute_cross_products(matrix: Array, others: Array, weights: Array) -> tuple[Array, Array]:
    """For each column of `weights`, return X'WX's upper triangle and sums of `others` (k, n)."""
    (n, p), (first, second) = matrix.shape, np.triu_indices(matrix.shape[1])
    if 4 * weights.shape[1] < p or n * p * p > _MAX_PRODUCT_TABLE_SIZE:
        upper = jax.lax.map(lambda w: compute_gram(matrix.T, w)[first, second], weights.T).T
        return upper, jnp.asarray(_sum_over_rows(others, weights))
    table = jnp.concatenate([take(matrix.T, first) * take(matrix.T, second), others])
    sums = jnp.asarray(_sum_over_rows(table, weights))
    return sums[: len(first)], sums[len(first) :]


def solve_least_squares(problem: Problem, weights: Array, initial: Array) -> tuple[Array, Array]:
    """For each column of `weights`, return (X'WX)⁻¹ X'W y and the total weight.

    Along null directions the solution equals `initial`. No residuals are formed.
    """
    matrix, response = problem.matrix, problem.response
    ones = jnp.ones((1, len(matrix)))
    if response.shape[1] == 1:  # shared, so all the sums are one product
        others = jnp.concatenate([ones, (matrix * response).T])
        upper, sums = compute_cross_products(matrix, others, weights)
        rhs = sums[1:]
    else:
        upper, sums = compute_cross_products(matrix, ones, weights)
        rhs = _sum_over_rows(matrix.T, weights * tile_columns(response, weights.shape[1]))
    return solve_regularized(upper, rhs, initial), sums[0]


class Step(NamedTuple):
    """A weighted least-squares step, the objective before it, and its predicted decrease."""

    sweep: SweepResult
    objective: Array
    decrease: Array


def compute_least_squares_step(problem: Problem, residuals: Array, weights: Array) -> Step:
    """Solve for the change in the coefficients, so that each step corrects earlier rounding."""
    matrix, scores = problem.matrix, weights * residuals
    gradient = _sum_over_rows(matrix.T, scores)
    upper, _ = compute_cross_products(matrix, matrix.T[:0], weights)
    sweep = solve_symmetric(unpack_symmetric(upper, matrix.shape[1]), gradient)
    sweep = sweep._replace(solution=jnp.nan_to_num(sweep.solution, posinf=0, neginf=0))
    objective = jnp.nan_to_num((scores * residuals).sum(axis=0), nan=jnp.inf)
    return Step(sweep, objective, (sweep.solution * gradient).sum(axis=0))


def find_null_vector(columns: Array, is_used: Array) -> Array:
    """Return a change in β that moves none of the used rows, or 0 if they determine β."""
    columns, is_used = stop_gradient((columns, is_used))
    shrunk = columns / compute_shrink_factors(columns.T, 30.0)[None]
    gram = compute_gram(shrunk, is_used.astype(float))[:, :, None]
    return solve_symmetric(gram, gram[0]).compute_null_vector()[:, 0]


class Candidates(NamedTuple):
    """Coefficients (p, M), the residual (levels, M) at each trimming level, and the objective."""

    beta: Array
    thresholds: Array
    objective: Array

    def select(self, index: Array | slice) -> Candidates:
        if isinstance(index, slice):
            return Candidates(*(part[..., index] for part in self))
        return Candidates(*(take(part, index, part.ndim - 1) for part in self))

    def concatenate(self, other: Candidates) -> Candidates:
        return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), self, other)

    def select_group_minima(self, group_count: int) -> Candidates:
        """Select the best candidate of each of the interleaved groups."""
        positions = self.objective.reshape(-1, group_count).argmin(axis=0)
        return self.select(group_count * positions + np.arange(group_count))

    def select_best(self, count: int) -> Candidates:
        return self.select(jax.lax.top_k(-self.objective, min(count, len(self.objective)))[1])
