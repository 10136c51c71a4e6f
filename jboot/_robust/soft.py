"""The smooth LWS objective, exact in O(n log n), and its minimiser.

Rank weights are a mixture of trimming levels: level k has the weight d_k = w_k - w_(k+1). Each
level's hard cut becomes a Laplace distribution function of (threshold - r²) / width, with the
threshold placed so that it retains k rows. The sum over levels is the gradient, with respect to
r², of a smooth objective that tends to the LWS objective as the width falls. With Laplace tails
each threshold solves a quadratic, and every sum over rows is a running sum.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jboot._core.arrays import (
    Array,
    Scalar,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    stop_gradient,
    take,
)
from jboot._core.compilation import jit_with_cache
from jboot._core.linalg import compute_gram
from jboot._core.sorting import compute_sort_indices, invert_permutation
from jboot._robust.design import PaddedData
from jboot._robust.problem import Problem
from jboot._robust.standardization import MAX_ENTRY
from jboot._robust.weights import RankTable, compute_expected_objective

_MAX_GAP = 30.0  # in widths; a tail is 0 beyond it, so that gross outliers get no weight at all
_MAX_NEWTON_STEPS = 300


def _compute_running_sums(upward: Array, downward: Array, decay: Array) -> tuple[Array, ...]:
    """Accumulate `upward` from the first row and `downward` from the last, discounted by `decay`.

    Each iteration doubles the span of rows that a sum covers. As a loop, this compiles once.
    """
    n = len(upward)

    def double_span(iteration: Array, state: Array) -> Array:
        earlier = jax.lax.dynamic_slice_in_dim(
            jnp.pad(state, ((0, 0), (0, 0), (n, 0))), n - (1 << iteration), n, 2
        )
        return jnp.stack([state[0] + state[1] * earlier[0], state[1] * earlier[1]])

    discounts = jnp.pad(jnp.stack([decay, decay[::-1]]), ((0, 0), (1, 0)))
    state = jnp.stack([jnp.stack([upward, downward[::-1]]), discounts])
    sums = jax.lax.fori_loop(0, (n - 1).bit_length(), double_span, state)[0]
    return sums[0], sums[1, ::-1]


def compute_soft_weights(
    residuals: Array,
    sample_weights: Array,
    profile: Array,
    width: Scalar,
    order: Array | None = None,
) -> Array:
    """Return each row's weight under the smooth objective. `profile` has n + 1 entries."""
    n = len(residuals)
    squares = jnp.clip(residuals, -MAX_ENTRY, MAX_ENTRY) ** 2
    order = compute_sort_indices(squares) if order is None else order
    gaps, counts = jnp.diff(take(squares, order)), jnp.asarray(take(sample_weights, order))
    is_near = gaps < _MAX_GAP * width
    exponents = -jnp.where(is_near, gaps, 0.0) / jnp.where(is_near, width, 1.0)
    decay = jnp.where(is_near, jnp.exp(exponents), 0.0)

    left, right = _compute_running_sums(counts, counts, decay)
    running = jnp.cumsum(counts)
    level = jnp.arange(1, n + 1, dtype=float)
    drop = profile[:-1] - profile[1:]
    is_untrimmed = level > running[-1] - 0.5
    floor, drop = jnp.where(is_untrimmed, drop, 0.0).sum(), jnp.where(is_untrimmed, 0.0, drop)

    # Threshold k lies in gap[k], after that many rows, where the two tails complete its count.
    gap = jnp.searchsorted(stop_gradient(running + (right - left - counts) / 2), level)
    left, right = jnp.pad(left, (1, 0))[gap], jnp.pad(right, (0, 1))[gap]
    deficit = level - jnp.pad(running, (1, 0))[gap]
    rounding = jnp.minimum(16 * jnp.finfo(level.dtype).eps * level, 0.01)
    deficit -= stop_gradient(jnp.where(jnp.abs(deficit) < rounding, deficit, 0.0))
    radical = compute_safe_sqrt(deficit**2 + left * right * jnp.pad(decay, 1)[gap])
    lost, gained = divide_or_zero(radical - deficit, left), divide_or_zero(radical + deficit, right)
    increments = jnp.stack([drop, drop * lost, drop * gained])
    whole, lost, gained = jnp.zeros((3, n + 1)).at[:, gap].add(increments)

    gains, losses = _compute_running_sums(gained[:-1], lost[1:], decay)
    weights = floor + jax.lax.cumsum(whole[1:], reverse=True) + (gains - losses) / 2
    return invert_permutation(weights * counts, order)


@jax.jit
def minimize_soft_objective(problem: Problem, beta: Array, width: Scalar) -> tuple[Array, ...]:
    """Return the smooth objective's minimum near `beta`, its row weights, and convergence.

    Derivatives of any order come from the implicit function theorem, not from the iterations.
    """
    matrix, sample_weights = problem.matrix, problem.sample_weights[:, 0]

    def compute_score(beta: Array) -> tuple[Array, Array]:
        residuals = problem.compute_residuals(beta[:, None])[:, 0]
        weights = compute_soft_weights(residuals, sample_weights, problem.table.profile, width)
        return dot(weights * residuals, matrix), weights

    def find_root(_: Any, beta: Array) -> tuple[Array, Array]:
        total_weight, eps = problem.table.tail[0], jnp.finfo(beta.dtype).eps

        def compute_score_with_aux(beta: Array) -> tuple[Array, tuple[Array, Array]]:
            gradient, weights = compute_score(beta)
            return gradient, (gradient, weights)

        def take_step(state: tuple) -> tuple:
            iteration, beta, fallback, last_step, last_slope, _ = state
            jacobian, (gradient, weights) = jax.jacfwd(compute_score_with_aux, has_aux=True)(beta)
            gram = compute_gram(matrix.T, weights)
            ridge = jnp.diag(4 * eps * jnp.diag(gram) + 1e-20)
            matrices = jnp.stack([gram + ridge, ridge - jacobian])
            irls_step, newton = jnp.linalg.solve(matrices, gradient[None, :, None])[..., 0]
            # Newton's step, within the smoothing width; if it ascends, a long IRLS step.
            step = jnp.where(dot(newton, gradient) > 0, newton, 4 * irls_step)
            length, min_decrease = dot(step, dot(gram, step)), dot(irls_step, gradient)
            max_length = jnp.maximum(0.05 * width * total_weight, min_decrease)
            step *= compute_safe_sqrt(jnp.minimum(1, divide_or_zero(max_length, length)))
            step = jnp.where(length > 0, step, irls_step)
            has_overshot = dot(gradient, last_step) < -0.5 * last_slope
            has_converged = ~(min_decrease > (20 * eps) ** 2 * total_weight * (1 + dot(beta, beta)))
            next_beta = jnp.where(has_overshot & ~has_converged, fallback, beta + step)
            step = jnp.where(has_overshot, 0.0, step)
            slope = dot(step, gradient)
            return iteration + 1, next_beta, beta + irls_step, step, slope, has_converged

        state: tuple = (0, beta, beta, jnp.zeros_like(beta), jnp.zeros(()), False)
        state = jax.lax.while_loop(lambda s: (s[0] < _MAX_NEWTON_STEPS) & ~s[-1], take_step, state)
        return state[1], state[-1].astype(float)

    def solve_tangents(linear: Any, right: Array) -> Array:
        return jnp.linalg.solve(jax.jacfwd(linear)(jnp.zeros_like(right)), right)

    beta, converged = jax.lax.custom_root(
        lambda beta: compute_score(beta)[0],
        stop_gradient(beta),
        find_root,
        solve_tangents,
        has_aux=True,
    )
    return beta, compute_score(beta)[1], converged > 0


@jit_with_cache()
def fit_soft_lws(
    data: PaddedData, table: RankTable, weights: Array, used_count: Scalar, temperature: Scalar
) -> tuple[Array, ...]:
    """Minimise from the raw fit, which is at 0 and gives the rows these `weights`."""
    variance = dot(weights * data.response, data.response) / compute_expected_objective(
        table, used_count
    )
    return minimize_soft_objective(
        Problem.from_data(data, table), jnp.zeros(len(data.columns)), temperature * variance
    )
