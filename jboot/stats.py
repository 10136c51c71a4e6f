"""Location statistics that resample fast, by selection instead of a sort per resample.

Each reduces the first axis, is differentiable, and takes optional row `weights`, so it also serves
`weighted=True`, `Bayesian` and unequal clusters.

Weights are relative frequencies: the smallest positive one counts as one observation. So a row of
weight 0 equals no row, and counts that include a 1 equal repeating each row that often.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, ArrayLike, get_jax_leaves, get_namespace, stop_gradient
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import check_indexes
from jboot._core.sorting import (
    compute_trimmed_mean,
    find_next_order_statistic,
    select_order_statistic,
)
from jboot._core.status import OK, require, set_nan_if_invalid
from jboot._core.validation import (
    as_floats,
    as_scalar,
    as_setting,
    as_vector,
    check_weights,
    select_complete_rows,
)

__all__ = ["mean", "median", "quantile", "trimmed_mean"]


def _validate_rows(x: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array | None, Array]:
    """Return the rows, their weights with a sum of 1 and as many axes, and a status."""
    if isinstance(x, tuple | list) and any(row.ndim for row in get_jax_leaves(x)):
        raise ValueError(
            f"x is a {type(x).__name__} of arrays, which would count as its rows; "
            "pass one array, with several samples as its columns"
        )
    check_indexes({"x": x, "weights": weights})
    arrays = {"x": as_floats(x, "x")}
    require(arrays["x"].ndim > 0 and len(arrays["x"]) > 0, "x must have at least one row")
    if weights is None:
        select_complete_rows(arrays, None)  # raises on concrete values; traced NaN propagates
        return arrays["x"], None, OK
    arrays["weights"] = as_vector(weights, "weights")
    (rows, weights), _, status = select_complete_rows(arrays, None)
    normalized = (weights / weights.sum()).reshape(-1, *[1] * (rows.ndim - 1))
    return rows, normalized, status | check_weights(weights)


def _count_observations(weights: Array) -> Array:
    """Return 1 / the smallest positive weight, limited to what the dtype resolves."""
    xp = get_namespace(weights)
    smallest = xp.where(weights > 0, stop_gradient(weights), 1).min()
    return xp.round(1 / xp.maximum(smallest, 2 * xp.finfo(weights.dtype).eps))


def _average_rank_range(x: Array, weights: Array, n: Array, low: Array, high: Array) -> Array:
    """Average the sorted values between ranks `low` and `high` of `n` observations."""
    xp = get_namespace(x)
    order = xp.argsort(stop_gradient(x), axis=0)
    weights = xp.take_along_axis(xp.broadcast_to(weights, x.shape), order, axis=0)
    edges = xp.cumsum(xp.concatenate([xp.zeros_like(weights[:1]), weights]), axis=0)
    overlaps = xp.diff(xp.clip(n * (edges / edges[-1:]), low, high), axis=0)
    return (overlaps * xp.take_along_axis(x, order, axis=0)).sum(axis=0) / overlaps.sum(axis=0)


def _map_columns(function: Callable[[Array], Array], x: Array) -> Array:
    values = function(x) if x.ndim == 1 else jax.vmap(function, 1)(x.reshape(len(x), -1))
    return jnp.where(jnp.isnan(x).any(axis=0), jnp.nan, values.reshape(x.shape[1:]))


def mean(x: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Compute the mean of the rows.

    Args:
        x: The values, (n, ...).
        weights: Non-negative row weights, (n,).

    Returns:
        The mean, of shape `x.shape[1:]`.

    Example:
        >>> import jboot
        >>> float(jboot.stats.mean([1, 2, 7], weights=[2, 1, 1]))
        2.75
    """
    rows, weights, status = _validate_rows(x, weights)
    if weights is None:
        return rows.mean(axis=0)
    return set_nan_if_invalid((weights * rows).sum(axis=0), status)


@dispatch_by_array_type()
def _compute_weighted_quantile(x: Array, weights: Array, level: Array, status: Array) -> Array:
    n = _count_observations(weights)
    position = level * (n - 1)
    return set_nan_if_invalid(_average_rank_range(x, weights, n, position, position + 1), status)


@dispatch_by_array_type()
def _compute_quantile(x: Array, rank: Array, fraction: Array, status: Array) -> Array:
    """Interpolate by `fraction` from the order statistic at `rank` to the next."""

    def interpolate_column(column: Array) -> Array:
        low = select_order_statistic(column, rank)
        return low + fraction * (find_next_order_statistic(column, len(x), rank, low) - low)

    if isinstance(x, jax.Array):
        return set_nan_if_invalid(_map_columns(interpolate_column, x), status)
    ranks = np.minimum([rank, rank + 1], len(x) - 1)
    low, high = np.partition(x, ranks, axis=0)[ranks]
    return low + fraction * (high - low)


def quantile(x: ArrayLike, q: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Compute quantiles of the rows, interpolated as by `numpy.quantile`.

    Args:
        x: The values, (n, ...).
        q: One level or several, between 0 and 1.
        weights: Non-negative row weights, (n,).

    Returns:
        The quantiles, of shape `q.shape + x.shape[1:]`.

    Example:
        >>> import jboot
        >>> float(jboot.stats.quantile([12, 15, 19, 26, 40, 71], 0.1))
        13.5
    """
    rows, normalized, status = _validate_rows(x, weights)
    levels = as_setting(q, "q")
    status = status | require((levels >= 0) & (levels <= 1), "q must be between 0 and 1")
    if levels.ndim:
        values = [quantile(rows, level, weights) for level in levels]
        return get_namespace(values).stack(values)
    if normalized is not None:
        return _compute_weighted_quantile(rows, normalized, levels, status)
    position = levels * (len(rows) - 1)
    return _compute_quantile(rows, position.astype(np.int32), position % 1, status)


def median(x: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Compute the median of the rows.

    Args:
        x: The values, (n, ...).
        weights: Non-negative row weights, (n,).

    Returns:
        The median, of shape `x.shape[1:]`.

    Example:
        >>> import jboot
        >>> float(jboot.stats.median([1, 2, 7, 100]))
        4.5
    """
    return quantile(x, 0.5, weights)


@dispatch_by_array_type()
def _compute_weighted_trimmed_mean(x: Array, weights: Array, share: Array, status: Array) -> Array:
    n = _count_observations(weights)
    cut = share * n // 1
    return set_nan_if_invalid(_average_rank_range(x, weights, n, cut, n - cut), status)


@dispatch_by_array_type()
def _compute_trimmed_mean(x: Array, cut: Array, status: Array) -> Array:
    def trim_column(column: Array) -> Array:
        low, high = (select_order_statistic(column, rank) for rank in (cut, len(x) - 1 - cut))
        return compute_trimmed_mean(column, len(x), cut, low, high)

    if isinstance(x, jax.Array):
        return set_nan_if_invalid(_map_columns(trim_column, x), status)
    return np.partition(x, [cut, len(x) - 1 - cut], axis=0)[cut : len(x) - cut].mean(axis=0)


def trimmed_mean(
    x: ArrayLike, proportion: ArrayLike = 0.1, weights: ArrayLike | None = None
) -> Array:
    """Compute the mean without the `floor(proportion * n)` smallest and as many largest values.

    Args:
        x: The values, (n, ...).
        proportion: The fraction to remove at each end, at least 0 and below 0.5.
        weights: Non-negative row weights, (n,).

    Returns:
        The trimmed mean, of shape `x.shape[1:]`.

    Example:
        >>> import jboot
        >>> float(jboot.stats.trimmed_mean([1, 2, 7, 100], 0.25))
        4.5
    """
    rows, weights, status = _validate_rows(x, weights)
    share = as_scalar(proportion, "proportion")
    is_valid = (share >= 0) & (share < 0.5)
    status = status | require(is_valid, "proportion must be at least 0 and below 0.5")
    if weights is not None:
        return _compute_weighted_trimmed_mean(rows, weights, share, status)
    return _compute_trimmed_mean(rows, (share * len(rows)).astype(np.int32), status)
