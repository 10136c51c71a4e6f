"""`lws_loss`: the LWS objective of any model's residuals or losses."""

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    Scalar,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    get_compute_dtype,
    get_padded_size,
    pad_rows,
    stop_gradient,
    suppress_float_warnings,
    take,
)
from jboot._core.compilation import dispatch_by_array_type, jit_with_cache
from jboot._core.dataframes import check_indexes
from jboot._core.sorting import compute_sort_indices, invert_permutation
from jboot._core.status import OK, require, set_nan_if_invalid
from jboot._core.tracing import convert_to_input_array_type, copy_to_host, may_be_true
from jboot._core.units import compute_centre_and_scale
from jboot._core.validation import (
    as_matrix,
    as_temperature,
    as_vector,
    check_weights,
    normalize_weights,
    select_complete_rows,
)
from jboot._robust.soft import compute_soft_weights
from jboot._robust.standardization import MAX_ENTRY
from jboot._robust.weights import (
    RankTable,
    RankWeights,
    WeightsLike,
    as_profile,
    compute_expected_objective,
    compute_row_weights,
    compute_sorted_weights,
)


@dispatch_by_array_type()
def _pad_losses(values: Array, sample_weights: Array | None) -> tuple[Array, Array]:
    """Return each row's loss, padded with the largest values, and the sample weights.

    `values` are losses (n,) or residuals (n, k), here and in the following functions.
    """
    n, limit = len(values), float(np.finfo(get_compute_dtype()).max) / 16
    if isinstance(values, np.ndarray):  # float32 may not hold them as they are
        sizes = np.abs(values).reshape(n, -1).max(axis=1, keepdims=True)
        values = values / compute_centre_and_scale(sizes, False)[1][0]
    if values.ndim == 2:
        values = (values.clip(-(limit**0.5), limit**0.5) ** 2).sum(axis=1)
    size, weights = get_padded_size(n), np.ones(n) if sample_weights is None else sample_weights
    return pad_rows(values.clip(-limit, limit), size, 2 * limit), pad_rows(weights, size)


@jit_with_cache()
def _compute_ranks(losses: Array) -> Array:
    return invert_permutation(jnp.arange(len(losses), dtype=np.int32), compute_sort_indices(losses))


@jit_with_cache()
def _compute_smooth_weights(
    losses: Array, sample_weights: Array, table: RankTable, used_count: Scalar, temperature: Scalar
) -> Array:
    order = compute_sort_indices(losses)
    sorted_weights = take(sample_weights, order)
    hard_weights = compute_sorted_weights(table, sorted_weights)
    min_loss = losses[order[(sorted_weights > 0).argmax()]]
    squares = losses - jnp.where(min_loss < 0, min_loss, 0.0)
    squares = jnp.where(squares < 0, 0.0, squares)  # rows of weight 0 may be lower still
    ordered = jnp.where(hard_weights > 0, take(squares, order), 0.0)
    variance = dot(hard_weights, ordered) / compute_expected_objective(table, used_count)
    # Two divisions, since the derivative of one squares the variance, which float32 may not hold.
    unit = stop_gradient(jnp.where(variance > 0, variance, 1.0))
    scaled = divide_or_zero(jnp.minimum(squares, MAX_ENTRY**2 * unit) / unit, variance / unit)
    # Only gaps between squares matter. So they are moved off 0, where a root has no derivative.
    smooth_weights = compute_soft_weights(
        compute_safe_sqrt(scaled + temperature), sample_weights, table.profile, temperature, order
    )
    return jnp.where(variance > 0, smooth_weights, invert_permutation(hard_weights, order))


@dispatch_by_array_type()
def _sum_ranked_losses(
    values: Array, table: RankTable, ranks: Array, sample_weights: Array | None, status: Array
) -> Array:
    weights = compute_row_weights(table, ranks[: len(values)], sample_weights)
    return _sum_losses(values, weights, status)


@dispatch_by_array_type()
def _sum_losses(values: Array, weights: Array, status: Array) -> Array:
    """Return Skuhrovec's objective (5), Σ w(rank) r², given each row's weight."""
    weights = weights[: len(values)]
    if values.ndim == 1:
        return set_nan_if_invalid(dot(weights, values), status)
    return set_nan_if_invalid(dot((weights[:, None] * values).ravel(), values.ravel()), status)


@suppress_float_warnings
def lws_loss(
    residuals: ArrayLike | None = None,
    rank_weights: WeightsLike = RankWeights(),  # noqa: B008
    temperature: ArrayLike = 0.0,
    weights: ArrayLike | None = None,
    *,
    losses: ArrayLike | None = None,
) -> Array:
    """Sum w(rank) · r² over the residuals of any model, or w(rank) · loss, in O(n log n).

    Args:
        residuals: Shape (n,), or (n, k), where a row's r² is its squared length.
        rank_weights: A `RankWeights`, a function on [0, 1], or one weight per rank.
        temperature: 0 gives Skuhrovec's objective (5). Above 0 the weights pass smoothly from row
            to row, over this many robust variances of r², so the loss scales as r² does.
        weights: Observation weights.
        losses: Instead of `residuals`, one loss of any kind per row, such as a cross-entropy. They
            replace r². If some are negative, the variance is measured from the minimum.
            For a classifier, lower `t` gradually from 1, and no further than the noise needs.

    Returns:
        The loss, a scalar.

    Example:
        >>> import jboot
        >>> float(jboot.lws_loss([1.0, -100.0, 2.0], [1.0, 0.5, 0.0]))
        3.0
        >>> float(jboot.lws_loss(losses=[1.0, 100.0, 2.0], rank_weights=[1.0, 0.5, 0.0]))
        2.0
    """
    require(
        (residuals is None) != (losses is None),
        "pass either residuals or losses=; with losses, name the other arguments too",
    )
    name, argument = ("residuals", residuals) if losses is None else ("losses", losses)
    check_indexes({name: argument, "weights": weights})
    arrays = {name: (as_matrix if losses is None else as_vector)(argument, name)}
    require(arrays[name].size > 0, f"{name} must not be empty")
    if weights is not None:
        arrays["weights"] = as_vector(weights, "weights")
    (values, *rest), _, status = select_complete_rows(arrays, None)
    sample_weights, used_count = (
        normalize_weights(rest[0]) if rest else (None, np.float64(len(values)))
    )
    profile, profile_status = as_profile(rank_weights, len(values), copy_to_host(used_count))
    temperature, temperature_status = as_temperature(temperature)
    status = status | profile_status | temperature_status | (check_weights(rest[0]) if rest else OK)

    table, (padded_losses, padded_weights) = (
        RankTable.from_profile(profile),
        _pad_losses(values, sample_weights),
    )
    if may_be_true(temperature > 0):
        smooth_weights = _compute_smooth_weights(
            padded_losses, padded_weights, table, used_count, cast_to_compute_dtype(temperature)
        )
        return _sum_losses(
            values, convert_to_input_array_type(smooth_weights, (values, sample_weights)), status
        )
    return _sum_ranked_losses(
        values,
        table,
        convert_to_input_array_type(_compute_ranks(padded_losses), (values, sample_weights)),
        sample_weights,
        status,
    )
