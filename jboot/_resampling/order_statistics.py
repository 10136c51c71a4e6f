"""The iid bootstrap of the location statistics in `jboot.stats`.

Knowing the statistic allows three optimisations. The rows are padded, so that lengths share
programs. They are sorted once, so that a resample's order statistic is a short bisection. And the
jackknife has a closed form. The resamples are those that any other statistic would get.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboot import stats
from jboot._core.arrays import (
    Array,
    Scalar,
    cast_to_compute_dtype,
    dot,
    get_namespace,
    get_padded_size,
    pad_rows,
    take,
)
from jboot._core.batching import vectorize_over
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import is_frame
from jboot._core.devices import materialize_array
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import count_rows, derive_key, draw_rows, sum_drawn_rows
from jboot._core.runner import Runner
from jboot._core.sorting import (
    bisect_keys,
    compute_sort_indices,
    compute_trimmed_mean,
    find_next_order_statistic,
    invert_permutation,
)
from jboot._core.tracing import convert_to_input_array_type
from jboot._core.validation import as_setting
from jboot._resampling.data import is_array_like
from jboot._resampling.jackknife import compute_acceleration
from jboot._resampling.result import BootstrapResult
from jboot._resampling.schemes import Independent, Scheme

# These reduce all axes, so they equal their counterparts only on vectors.
_VECTOR_EQUIVALENTS = ((jnp.mean, stats.mean), (np.mean, stats.mean), (jnp.median, stats.median))


def find_location_statistic(
    statistic: Any, data: Any, scheme: Scheme
) -> tuple[Callable[..., Array] | None, Any]:
    """Return the function of `jboot.stats` that equals `statistic` on `data`, if any, and the data.

    For such a function `(x,)`, which is how SciPy takes one sample, means x.
    """
    if isinstance(scheme, Independent):
        return None, data
    location = next((new for old, new in _VECTOR_EQUIVALENTS if statistic is old), None)
    needs_vector = location is not None
    if any(statistic is function for function in (stats.mean, stats.median, stats.trimmed_mean)):
        location = statistic
    elif isinstance(statistic, functools.partial) and not statistic.args:
        is_known = statistic.func in (stats.quantile, stats.trimmed_mean)
        if is_known and "weights" not in statistic.keywords:
            options = {name: as_setting(value, name) for name, value in statistic.keywords.items()}
            location = functools.partial(statistic.func, **options)
    if location and isinstance(data, tuple | list) and len(data) == 1 and not is_array_like(data):
        data = data[0]
    if not location or not (
        is_frame(data) or is_array_like(data) or jax.tree_util.all_leaves([data])
    ):
        return None, data
    shape = np.shape(data[:1]) if is_array_like(data) else getattr(data, "shape", ())
    return (None if needs_vector and len(shape) > 1 else location), data


def call_with_weights(statistic: Callable[..., Array], data: Array, weights: Array) -> Array:
    return statistic(data, weights=weights)


def _get_positions(statistic: Callable[..., Array], n: int) -> tuple[Array, Array]:
    """Return the integer and fractional parts (levels,) of the lowest rank that it reads."""
    function, options = getattr(statistic, "func", statistic), getattr(statistic, "keywords", {})
    if function is stats.trimmed_mean:
        position = as_setting(options.get("proportion", 0.1), "proportion").ravel() * n // 1
    else:
        position = as_setting(options.get("q", 0.5), "q").ravel() * (n - 1)
    return position.astype(np.int32), cast_to_compute_dtype(position % 1)


@pytree_dataclass
class _Sample:
    key_data: Array
    n: Scalar
    columns: Array  # (columns, padded rows); sorted, except for the mean
    ranks: Any  # of each row within its column
    positions: tuple[Array, Array]
    kind: str = static_field()


@dispatch_by_array_type(1)
def _pad_columns(data: Array, fill: float) -> Array:
    return pad_rows(data.reshape(len(data), -1), get_padded_size(len(data)), fill).T


@dispatch_by_array_type()
def _compute_mean_acceleration(data: Array) -> Array:
    return compute_acceleration(data - data.mean(axis=0, keepdims=True))


@dispatch_by_array_type(0)
def _rank_columns(kind: str, columns: Array, n: Any, positions: Any) -> tuple[Array, ...]:
    """Return the sorted columns, the ranks, and the acceleration for `positions` in n - 1 rows.

    Deleting a row moves each later rank to the next value, so the jackknife is one cumulative sum.
    """
    xp, size = get_namespace(columns), columns.shape[1]
    order = np.argsort(columns, axis=1) if xp is np else compute_sort_indices(columns.T).T
    ordered = xp.take_along_axis(columns, order, axis=1)
    ranks = xp.arange(size, dtype=np.int32)[:, None, None]  # against (levels, columns)
    first, fraction = (part[None, :, None] for part in positions)
    if kind == "trimmed_mean":
        weights = ((ranks > first) & (ranks < n - first)).astype(float)
    else:
        weights = (ranks == first + 1) * (1 - fraction) + (ranks == first + 2) * fraction
    gaps = xp.diff(ordered.T, axis=0, prepend=ordered.T[:1])[:, None]
    influences = xp.where(ranks < n, xp.cumsum(weights * xp.where(ranks < n, gaps, 0), 0), 0)
    mean = influences.sum(axis=0, keepdims=True) / xp.asarray(n, float)
    acceleration = compute_acceleration(xp.where(ranks < n, influences - mean, 0.0))
    # The bisection reads the ranks many times, so they have the narrowest dtype.
    narrow_ranks = xp.arange(size, dtype=np.min_scalar_type(size - 1))
    if xp is np:
        return ordered, np.stack([invert_permutation(narrow_ranks, o) for o in order]), acceleration
    return ordered, jax.vmap(invert_permutation, (None, 0))(narrow_ranks, order), acceleration


def _compute_means(sample: _Sample, key: Array) -> Array:
    size, n = sample.columns.shape[1], sample.n
    if len(sample.columns) > 2:  # counting the rows once turns all of the sums into one product
        is_used = jnp.arange(size, dtype=np.int32) < n
        sums = dot(sample.columns, count_rows(draw_rows(key, size, n), size, is_used.astype(float)))
    else:
        sums = jnp.stack([sum_drawn_rows(key, column, n) for column in sample.columns])
    return sums[None] / jnp.asarray(n, float)


def _compute_from_ranks(sample: _Sample, ranks: Array, ordered: Array) -> Array:
    """Return the statistic (levels,) of the values at these `ranks` in `ordered`."""
    n, bits = sample.n, (len(ranks) - 1).bit_length()

    def interpolate_quantile(rank: Array, fraction: Array) -> Array:
        index = bisect_keys(ranks, rank, bits)
        low, high = (
            take(ordered, index),
            take(ordered, find_next_order_statistic(ranks, n, rank, index)),
        )
        gap: Array = high - low
        return low + fraction * gap

    if sample.kind != "trimmed_mean":
        return jax.vmap(interpolate_quantile)(*sample.positions)
    cut = sample.positions[0][0]
    ends = jax.vmap(bisect_keys, (None, 0, None))(ranks, jnp.stack([cut, n - 1 - cut]), bits)
    return compute_trimmed_mean(take(ordered, ranks), n, cut, *take(ordered, ends))[None]


def _compute_replicates(sample: _Sample, indices: Array) -> Array:
    size = sample.columns.shape[1]

    def compute_replicate(index: Array) -> Array:
        key = derive_key(sample.key_data, index)
        if sample.kind == "mean":
            return _compute_means(sample, key)
        is_used = jnp.arange(size, dtype=np.int32) < sample.n
        rows = materialize_array(jnp.where(is_used, draw_rows(key, size, sample.n), size - 1))
        return jax.lax.map(
            lambda pair: _compute_from_ranks(sample, take(pair[0], rows), pair[1]),
            (sample.ranks, sample.columns),
        ).T

    return vectorize_over(compute_replicate, indices)


def bootstrap_location(
    boot: BootstrapResult, key_data: Array, statistic: Any, data: Array, count: int, runner: Runner
) -> BootstrapResult:
    """Add the estimate, the replicates and the acceleration to `boot`."""
    estimate, n = statistic(data), np.int32(len(data))
    kind = getattr(statistic, "func", statistic).__name__.replace("median", "quantile")
    columns, ranks = _pad_columns(data, 0.0 if kind == "mean" else np.inf), None
    if kind == "mean":
        acceleration = _compute_mean_acceleration(data.astype(float))
    else:
        positions = _get_positions(statistic, len(data) - 1)
        columns, ranks, acceleration = _rank_columns(kind, columns, n, positions)
    sample = _Sample(key_data, n, columns, ranks, _get_positions(statistic, len(data)), kind)
    item_bytes = columns.shape[1] * (columns.dtype.itemsize if kind == "mean" else 4)
    replicates = runner.compute_results(_compute_replicates, sample, count, item_bytes)
    replicates, acceleration = convert_to_input_array_type((replicates, acceleration), data)
    acceleration = get_namespace(acceleration).reshape(acceleration, estimate.shape)[()]
    fields = {"estimate": estimate, "replicates": replicates.reshape(count, *estimate.shape)}
    return dataclasses.replace(boot, stored_acceleration=acceleration, **fields)
