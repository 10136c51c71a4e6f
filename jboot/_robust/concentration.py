"""Concentration steps: rank the residuals, weight the rows by rank, solve.

Candidates take them in batches. The final fit takes them with exact ranks, and exchanges ranks.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, dot, take
from jboot._core.linalg import SweepResult, compute_gram, invert_cholesky_factor
from jboot._core.sorting import (
    MAX_ROWS_TO_COUNT,
    assign_rank_weights,
    compute_sort_indices,
    invert_permutation,
    sort_values,
)
from jboot._robust.problem import (
    Candidates,
    Problem,
    Step,
    compute_least_squares_step,
    tile_columns,
)
from jboot._robust.weights import compute_sorted_weights

MAX_CONCENTRATION_STEPS = 30
# By maximum row count: the squared step, in squared standard errors, that counts as converged.
_EXACT_TOLERANCES = ((2048, 1e-9), (16384, 1e-5), (np.inf, 1e-2))
_MAX_EXACT_STEPS = 200
_MAX_ROWS_TO_EXCHANGE = 16384
_RANKS_AT_CUT, _ADJACENT_RANKS = 40, 256


def compute_rank_weights(problem: Problem, residuals: Array, typical_sizes: Array) -> Array:
    """Return each row's weight w(rank of r²), given the typical |r| of each column."""
    sizes = jnp.abs(residuals) / typical_sizes[None]
    sample_weights = tile_columns(problem.sample_weights, len(typical_sizes))
    return assign_rank_weights(sizes, sample_weights, problem.table.sum_weights)


def compute_concentration_step(problem: Problem, current: Candidates) -> Step:
    """Skuhrovec's iteration. It cannot raise the objective S(β) = Σ w(rank) r²."""
    residuals = problem.compute_residuals(current.beta)
    weights = compute_rank_weights(problem, residuals, current.thresholds[0])
    return compute_least_squares_step(problem, residuals, weights)


def _restore_level(problem: Problem, beta: Array, sweep: SweepResult, iteration: Array) -> Array:
    """Move along one null direction, to the median of the trimmed rows that depend on it.

    Otherwise a dummy whose rows are all trimmed would keep a meaningless coefficient.
    """
    positions = jnp.cumsum(sweep.skipped, axis=0, dtype=np.int32)
    is_selected = positions == 1 + iteration % jnp.maximum(positions[-1:], 1)
    direction = sweep.compute_null_vector(is_selected.astype(float))
    is_used = tile_columns(problem.sample_weights, beta.shape[1]) > 0
    slopes = jnp.where(is_used, dot(problem.matrix, direction), 0.0)
    norms = (problem.matrix**2).sum(axis=1)[:, None] * (direction**2).sum(axis=0)[None]
    is_affected = slopes**2 > 4e-4 * norms
    count = is_affected.sum(axis=0, keepdims=True, dtype=np.int32)
    steps = sort_values(jnp.where(is_affected, problem.compute_residuals(beta) / slopes, jnp.inf))
    return direction * jnp.where(count > 0, jnp.take_along_axis(steps, (count - 1) // 2, 0), 0.0)


def concentrate(problem: Problem, start: Candidates, max_steps: int) -> tuple[Candidates, Array]:
    """Take concentration steps to a fixed point. Also return a null vector of each fit.

    After `max_steps`, only the fits that are still restoring a dummy's level continue.
    """
    total = problem.table.tail[0]
    # In squared standard errors. Ranks of many rows are approximate.
    tolerance = 1e-4 if len(problem.matrix) > MAX_ROWS_TO_COUNT else 1e-6

    def take_step(state: tuple) -> tuple:
        iteration, current, null_vector, is_active = state
        sweep, objective, decrease = compute_concentration_step(problem, current)
        # A loop of at most one iteration: under vmap a conditional would take both branches.
        initial: tuple = (sweep.skipped.any(), jnp.zeros_like(current.beta))
        _, restoration = jax.lax.while_loop(
            lambda state: state[0],
            lambda _: (False, _restore_level(problem, current.beta, sweep, iteration)),
            initial,
        )
        # A converged fit stays fixed, so that its result does not depend on its batch.
        beta = current.beta + sweep.solution + restoration
        updated = current._replace(
            beta=jnp.where(is_active[None], beta, current.beta),
            objective=jnp.where(is_active, jnp.maximum(objective - decrease, 0), current.objective),
        )
        null_vector = jnp.where(is_active[None], sweep.compute_null_vector(), null_vector)
        has_converged = decrease <= tolerance * objective / total + 1e-12 * total
        null_count = sweep.skipped.sum(axis=0, dtype=np.int32)
        is_restoring = (restoration != 0).any(axis=0) | (iteration + 1 < null_count)
        is_active &= ~has_converged & (iteration + 1 < max_steps) | is_restoring
        return iteration + 1, updated, null_vector, is_active

    state = (np.int32(0), start, jnp.zeros_like(start.beta), jnp.ones(len(start.objective), bool))
    state = jax.lax.while_loop(
        lambda state: (state[0] < MAX_CONCENTRATION_STEPS) & state[3].any(), take_step, state
    )
    return state[1], state[2]


def _list_rank_pairs(problem: Problem, n: Scalar) -> Array:
    """Return the ranks (2, pairs) to exchange: all pairs around the last cut, and adjacent ones."""
    size = len(problem.matrix)
    offsets = np.array(np.triu_indices(min(size, _RANKS_AT_CUT), 1), np.int32)
    cut = jnp.sum(problem.table.profile > 0, dtype=np.int32)
    lowest = jnp.maximum(jnp.minimum(cut - _RANKS_AT_CUT // 2, n - _RANKS_AT_CUT), 0)
    ranks = np.arange(min(size, _ADJACENT_RANKS), dtype=np.int32)
    pairs = jnp.concatenate([lowest + offsets, np.stack([ranks, ranks + 1])], axis=1)
    return jnp.minimum(pairs, n - 1)


def _find_best_exchange(
    problem: Problem, n: Scalar, order: Array, residuals: Array, whitener: Array
) -> tuple[Array, Array]:
    """Return the two ranks whose exchange lowers the objective most, and that decrease.

    Unlike a concentration step, this allows for the change in the fit. It also separates minima
    whose objectives differ by less than float32 resolves.
    """
    pairs = _list_rank_pairs(problem, n)
    higher, lower = take(problem.table.profile, pairs)
    shift, rows = higher - lower, take(order, pairs)
    x_out, x_in = dot(take(problem.matrix, rows), whitener.T)
    r_out, r_in = take(residuals, rows)
    cross = shift * (x_out * x_in).sum(axis=1)
    h_out, h_in = 1 - shift * (x_out**2).sum(axis=1), 1 + shift * (x_in**2).sum(axis=1)
    determinant = h_out * h_in + cross**2
    decrease = shift * (r_out**2 * h_in - r_in**2 * h_out - 2 * r_out * r_in * cross) / determinant
    rounding = 16 * jnp.finfo(decrease.dtype).eps * shift * r_out**2
    decrease = jnp.where((determinant > 1e-3) & (decrease > rounding), decrease, 0.0)
    return pairs[:, decrease.argmax()], decrease.max()


def iterate_to_convergence(
    problem: Problem, start: Array, n: Scalar, is_weighted: bool
) -> tuple[Array, Array, Array]:
    """Sort, weight and solve to a fixed point. Return β, each row's rank, and convergence.

    Unless the rows are weighted or very many, no exchange of two rows improves the fit either.
    """
    matrix, sample_weights, size = problem.matrix, problem.sample_weights[:, 0], len(problem.matrix)
    total, eps = problem.table.tail[0], jnp.finfo(matrix.dtype).eps
    rows = jnp.arange(size, dtype=np.int32)
    tolerance = next(value for max_rows, value in _EXACT_TOLERANCES if size <= max_rows)

    def take_step(state: tuple) -> tuple:
        iteration, beta, order, was_exchanged, _ = state
        residuals = problem.compute_residuals(beta[:, None])[:, 0]
        sizes = jnp.where(rows < n, jnp.abs(residuals), jnp.inf)
        # Consecutive exchanges keep their order, which saves a sort for each.
        order = jax.lax.cond(was_exchanged, lambda: order, lambda: compute_sort_indices(sizes))
        sorted_weights = take(sample_weights, order) if is_weighted else None
        weights = invert_permutation(compute_sorted_weights(problem.table, sorted_weights), order)
        whitener = invert_cholesky_factor(compute_gram(matrix.T, weights))
        score = dot(whitener, dot(weights * residuals, matrix))
        change, objective = dot(score, whitener), dot(weights * residuals, residuals)
        rounding = (30 * eps) ** 2 * (objective + total * dot(beta, beta))
        min_decrease = tolerance * objective / total + rounding
        is_stationary, is_exchanged = ~(dot(score, score) > min_decrease), jnp.zeros((), bool)
        if not is_weighted and size <= _MAX_ROWS_TO_EXCHANGE:
            residuals = residuals - dot(matrix, change)
            pair, decrease = _find_best_exchange(problem, n, order, residuals, whitener)
            is_exchanged = (is_stationary | was_exchanged) & (decrease > 10 * min_decrease)
            order = order.at[pair].set(order[jnp.where(is_exchanged, pair[::-1], pair)])
        has_converged = is_stationary & ~is_exchanged & ~was_exchanged
        return iteration + 1, beta + change, order, is_exchanged, has_converged

    state: tuple = (np.int32(0), start, rows, False, False)
    state = jax.lax.while_loop(
        lambda state: (state[0] < _MAX_EXACT_STEPS) & ~state[-1], take_step, state
    )
    return state[1], invert_permutation(rows, state[2]), state[-1]
