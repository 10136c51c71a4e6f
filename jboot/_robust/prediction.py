"""`fit.prediction_interval`: the distribution of a new row's error, given its fitted value."""

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    Scalar,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    get_padded_size,
    pad_rows,
    stop_gradient,
    take,
)
from jboot._core.compilation import dispatch_by_array_type, jit_with_cache
from jboot._core.distributions import compute_normal_quantile, compute_t_quantile
from jboot._core.sorting import sort_values
from jboot._core.status import require, set_nan_if_invalid
from jboot._core.tracing import convert_to_input_array_type
from jboot._core.validation import as_level, as_setting
from jboot._core.variance import VARIANCE_GROUPS, average_step_variances, choose_step_count
from jboot._resampling.intervals import Interval, compute_quantiles
from jboot._resampling.result import BootstrapResult
from jboot._robust.solution import Solution
from jboot._robust.standardization import MAX_ENTRY

_MAX_SCORE = 4.5  # in local standard deviations; a normal error exceeds it once in 150,000 rows
_SCREENING_PASSES = 3  # each admits errors up to `_MAX_SCORE` times the last estimate
_ROWS_IN_TAIL = 4  # with this many, the residuals and Student's t get equal weight for its end


@jit_with_cache()
def _estimate_error_quantiles(
    residuals: Array,
    weights: Array,
    fitted: Array,
    new_fitted: Array,
    scale: Array,
    p: Scalar,
    level: Array,
) -> Array:
    """Return the ends (2, new rows) for an error whose variance depends on the fitted value."""
    used_count, group_count = (weights > 0).sum(dtype=float), min(VARIANCE_GROUPS, len(fitted))
    ranks = (jnp.arange(1, group_count, dtype=float) / group_count * used_count).astype(np.int32)
    edges = take(sort_values(jnp.where(weights > 0, fitted, jnp.inf)), ranks)
    edges -= 1e-5 * (1 + jnp.abs(edges))  # rounding must not separate equal fitted values
    groups, new_groups = (jnp.searchsorted(edges, stop_gradient(x)) for x in (fitted, new_fitted))

    def update_variances(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        is_inlier = residuals**2 <= _MAX_SCORE**2 * take(state[0], groups)
        counts, errors = jnp.where(is_inlier, weights, 0.0), jnp.where(is_inlier, residuals, 0.0)
        terms = jnp.stack([jnp.abs(errors), errors**2, jnp.ones_like(errors)], axis=1)
        totals = jax.ops.segment_sum(counts[:, None] * terms, groups, group_count)
        return *average_step_variances(totals, 1.0, choose_step_count(used_count)), counts

    initial = (jnp.full(group_count, scale**2), jnp.zeros(group_count), weights)
    variances, inverse_dof, counts = jax.lax.fori_loop(
        0, _SCREENING_PASSES, update_variances, initial
    )
    deviations = compute_safe_sqrt(variances)
    scores = divide_or_zero(jnp.where(counts > 0, residuals, 0.0), take(deviations, groups))
    count, tail = divide_or_zero(counts.sum() ** 2, dot(counts, counts)), (1 - level) / 2
    dof, normal_score = jnp.maximum(count - p, 1), -compute_normal_quantile(tail)
    # A fraction k / (m + 1) of new errors lies below the k-th of m.
    levels = ((count + 1) * jnp.stack([tail, 1 - tail]) - 1) / jnp.maximum(count - 1, 1)
    empirical = compute_quantiles(jnp.where(counts > 0, scores, np.nan), levels.clip(0, 1))
    student = compute_t_quantile(normal_score, dof)
    weight = count * tail / (count * tail + _ROWS_IN_TAIL)
    ends = weight * empirical + (1 - weight) * jnp.stack([-student, student])
    ends *= jnp.sqrt(count / dof)
    # Each step of the variance uses degrees of freedom for its position as well as its height.
    local_dof = 1 / jnp.maximum(2 * inverse_dof - 1 / counts.sum(), 1 / dof)
    spreads = deviations * compute_t_quantile(normal_score, local_dof) / student
    return ends[:, None] * take(spreads, new_groups)[None]


@dispatch_by_array_type()
def _pad_inputs(solution: Solution, whitened_rows: Array) -> tuple[Array, Array, Array, Array]:
    """Return the residuals, sample weights, fitted values and new fitted values, in `unit`s."""
    design, beta = solution.design, solution.beta / solution.unit
    residuals = (solution.residuals / solution.unit).clip(-MAX_ENTRY, MAX_ENTRY)
    fitted = (dot(beta, design.columns) * design.row_divisors).clip(-1e30, 1e30)
    residuals, weights, fitted, new_fitted = (
        pad_rows(x, get_padded_size(len(x)))
        for x in (residuals, design.row_weights, fitted, dot(whitened_rows, beta))
    )
    return residuals, weights, fitted, new_fitted


@dispatch_by_array_type()
def _combine_errors(
    solution: Solution,
    estimate: Array,
    errors: Array,
    variances: Array,
    fit_error: Array,
    status: Array,
) -> Interval:
    unit = solution.unit * solution.design.standardization.y_scale * compute_safe_sqrt(variances)
    low, high = (compute_safe_sqrt((unit * x[: len(estimate)]) ** 2 + fit_error**2) for x in errors)
    return Interval(
        set_nan_if_invalid(estimate - low, status), set_nan_if_invalid(estimate + high, status)
    )


def compute_prediction_interval(
    solution: Solution,
    whitened_rows: Array,
    boot: BootstrapResult,
    confidence_level: ArrayLike,
    variances: ArrayLike | None,
) -> Interval:
    """Combine an M-estimate's residuals with `boot`, the bootstrap of its predictions."""
    (level, status), m = as_level(confidence_level), len(whitened_rows)
    message = "pass the new rows' variances if, and only if, the fit has variances"
    require((variances is None) == (solution.design.variances is None), message)
    variances = as_setting(1.0 if variances is None else variances, "variances")
    require(
        variances.shape in ((), (m,)), f"variances must be one number, or {m}: one for each row"
    )
    status = status | require((variances > 0) & (variances < np.inf), "variances must be positive")
    with solution.design.use_precision():
        settings = solution.compute_relative_scale(), np.float32(len(solution.beta)), level
        errors = _estimate_error_quantiles(*_pad_inputs(solution, whitened_rows), *settings)
        errors = convert_to_input_array_type(errors, (boot.estimate, level))
    fit_error = -compute_normal_quantile((1 - level) / 2) * boot.standard_error
    status = status | boot.input_status
    return _combine_errors(solution, boot.estimate, errors, variances, fit_error, status)
