"""Sorting, ranks and order statistics. XLA's CPU sort is slow, so these avoid it where possible.

Batched functions take (rows, problems), so that one vector instruction compares many problems.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    divide_or_zero,
    einsum,
    get_namespace,
    split_slices,
    take,
)
from jboot._core.devices import dispatch_by_backend, materialize_array

# weight(preceding, own) is the rank weight of sample weight `own` after sample weight `preceding`.
type WeightFunction = Callable[[Array, Array], Array]

MAX_ROWS_TO_COUNT = 192  # up to this size, comparing all pairs ranks faster than sorting
_MAX_BIN_COUNT = 4096  # of the counting sort that ranks long columns on a CPU
_UNROLLED_ROWS = 16  # compared per loop iteration
_CUMSUM_BLOCK = 64


def _flip_negative_bits(bits: jax.Array) -> jax.Array:
    """The bit patterns of negative floats are in reverse order."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _create_sort_keys(values: Array) -> jax.Array:
    """Return integers in the order of these floats. XLA sorts them up to three times as fast."""
    dtype = np.dtype(f"i{values.dtype.itemsize}")
    return _flip_negative_bits(jax.lax.bitcast_convert_type(jax.lax.stop_gradient(values), dtype))


def compute_sort_indices(values: Array) -> jax.Array:
    """Return the stable argsort of finite `values` along the first axis."""
    keys = _create_sort_keys(jnp.where(values == 0, 0.0, values))
    rows = jax.lax.broadcasted_iota(np.int32, keys.shape, 0)
    return jax.lax.sort((keys, rows), dimension=0, num_keys=1)[1]


def compute_lexsort_indices(columns: Sequence[Array]) -> jax.Array:
    """Return the order of the rows by their first column, then their second, and so on."""
    keys = [_create_sort_keys(jnp.where(column == 0, 0.0, column)) for column in columns]
    rows = jax.lax.iota(np.int32, len(keys[0]))
    return jax.lax.sort((*keys, rows), num_keys=len(keys), is_stable=False)[-1]


def sort_values(values: Array) -> jax.Array:
    """Sort along the first axis, without a derivative; faster than `compute_sort_indices`."""
    keys = jax.lax.sort(_create_sort_keys(values), dimension=0, is_stable=False)
    return jax.lax.bitcast_convert_type(_flip_negative_bits(keys), values.dtype)


def invert_permutation(values: Array, order: Array) -> Array:
    """Return the array whose entries at `order` are `values`."""
    if get_namespace(values, order) is jnp:
        return jnp.zeros_like(values).at[order].set(values, unique_indices=True)
    original = np.empty_like(values)
    original[order] = values
    return original


def bisect_keys(
    keys: Array, rank: Scalar, bits: int, sample_weights: Array | None = None, minimum: int = 0
) -> jax.Array:
    """Find the integer key with `rank` keys (or that much weight) below it, along the first axis.

    The keys lie in [minimum, minimum + 2 ** bits). One counting pass determines each bit.
    """
    # Floats add faster than integers here, but float32 counts exactly only up to 2**24.
    unit = np.float32(1) if len(keys) < 2**24 else np.int32(1)
    increments = unit if sample_weights is None else sample_weights

    def determine_bit(step: Array, low: jax.Array) -> jax.Array:
        candidate = low + (jnp.ones_like(low) << jnp.asarray(bits - 1 - step).astype(keys.dtype))
        below = jnp.where(keys < candidate[None], increments, 0).sum(axis=0)
        return jnp.where(below <= jnp.asarray(rank).astype(below.dtype), candidate, low)

    return jax.lax.fori_loop(0, bits, determine_bit, jnp.full(keys.shape[1:], minimum, keys.dtype))


def find_order_statistic(
    values: Array, rank: Scalar, sample_weights: Array | None = None
) -> jax.Array:
    """Find the value with `rank` values (or that much weight) below it, along the first axis."""
    keys = _create_sort_keys(values)
    limits = np.iinfo(keys.dtype)
    key = bisect_keys(keys, rank, limits.bits, sample_weights, limits.min)
    return jax.lax.bitcast_convert_type(_flip_negative_bits(key), values.dtype)


@jax.custom_jvp
def _attach_tie_derivative(value: jax.Array, values: Array) -> jax.Array:
    """Return `value`, an entry of `values`, with the mean derivative of the entries equal to it."""
    return value


@_attach_tie_derivative.defjvp
def _compute_tie_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    value, values = primals
    ties = (values == value).astype(values.dtype)
    tangent = jnp.sum(ties / jnp.maximum(ties.sum(), 1) * tangents[1])
    return _attach_tie_derivative(value, values), tangent


def select_order_statistic(
    values: Array, rank: Scalar, sample_weights: Array | None = None
) -> jax.Array:
    """Return the differentiable `find_order_statistic` of a vector."""
    return _attach_tie_derivative(find_order_statistic(values, rank, sample_weights), values)


def find_next_order_statistic(x: Array, n: Scalar, rank: Scalar, value: jax.Array) -> jax.Array:
    """Find the successor of `value`, which is at `rank`. Padding beyond `n` must be largest."""
    is_tied = jnp.sum(x <= value, dtype=np.int32) > jnp.minimum(rank + 1, n - 1)
    maximum = np.inf if x.dtype.kind == "f" else np.array(np.iinfo(x.dtype).max, x.dtype)
    return jnp.where(is_tied, value, jnp.min(jnp.where(x > value, x, maximum)))


def compute_trimmed_mean(x: Array, n: Scalar, cut: Scalar, low: Array, high: Array) -> Array:
    """Average without `cut` values at each end; `low` and `high` are the outermost retained."""
    is_below = x < high
    interior_sum = jnp.where(is_below & (x > low), x - low, 0.0).sum()
    count_at_high = jnp.asarray(n - cut - is_below.sum(dtype=np.int32)).astype(x.dtype)
    retained_count = jnp.asarray(n - 2 * cut).astype(x.dtype)
    return low + (interior_sum + count_at_high * (high - low)) / retained_count


def compute_exclusive_cumsum(values: Array) -> jax.Array:
    """Sum the preceding rows of a matrix by triangular products, which beat `cumsum`."""
    row_count, column_count = values.shape
    if row_count <= 2 * _CUMSUM_BLOCK:
        return einsum("ij,jm->im", np.tri(row_count, k=-1, dtype=values.dtype), values)
    padded = jnp.pad(values, ((0, -row_count % _CUMSUM_BLOCK), (0, 0)))
    blocks = padded.reshape(-1, _CUMSUM_BLOCK, column_count)
    sums = einsum("bjm,ij->bim", blocks, np.tri(_CUMSUM_BLOCK, k=-1, dtype=values.dtype))
    sums += compute_exclusive_cumsum(blocks.sum(axis=1))[:, None]
    return sums.reshape(-1, column_count)[:row_count]


def _create_unique_keys(sizes: Array) -> jax.Array:
    """Return sort keys whose last 8 bits are the row index, which breaks ties."""
    keys = _create_sort_keys(sizes)
    return (keys & ~0xFF) | jax.lax.broadcasted_iota(keys.dtype, keys.shape, 0)


def _rank_by_sorting(weight: WeightFunction, sizes: Array, sample_weights: Array) -> Array:
    def rank_column(sizes: Array, sample_weights: Array) -> Array:
        if len(sizes) <= MAX_ROWS_TO_COUNT:  # sorting keys without indices is twice as fast
            keys = jax.lax.sort(_create_unique_keys(sizes), is_stable=False)
            order = (keys & 0xFF).astype(np.int32)
        else:
            order = compute_sort_indices(sizes)
        ordered = jnp.asarray(take(sample_weights, order))
        return invert_permutation(weight(jnp.cumsum(ordered) - ordered, ordered), order)

    return jax.vmap(rank_column)(sizes.T, sample_weights.T).T


def _rank_by_counting(weight: WeightFunction, sizes: Array, sample_weights: Array) -> Array:
    keys = _create_unique_keys(sizes)

    def sum_preceding(block: tuple[Array, Array]) -> jax.Array:
        rows = zip(*map(split_slices, block), strict=True)
        return functools.reduce(jnp.add, (jnp.where(key < keys, w, 0.0) for key, w in rows))

    # Stacked and then summed: XLA does not always vectorise a sum that it updates in place.
    blocks = tuple(x.reshape(-1, _UNROLLED_ROWS, x.shape[1]) for x in (keys, sample_weights))
    return weight(functools.reduce(jnp.add, jax.lax.map(sum_preceding, blocks)), sample_weights)


def _rank_by_binning(weight: WeightFunction, sizes: Array, sample_weights: Array) -> Array:
    """Use a counting sort with a few rows per bin, which count as tied."""
    (row_count, problem_count), sizes = sizes.shape, jax.lax.stop_gradient(sizes)
    bin_count = min(1 << (row_count - 1).bit_length(), _MAX_BIN_COUNT)
    bins = jnp.clip((bin_count * sizes / (sizes + 1)).astype(np.int32), 0, bin_count - 1)
    slots = bins * problem_count + jax.lax.broadcasted_iota(np.int32, bins.shape, 1)
    reference = jnp.zeros(bin_count * problem_count, sample_weights.dtype).at[slots]
    totals = reference.add(sample_weights, mode="promise_in_bounds", wrap_negative_indices=False)
    totals = totals.reshape(bin_count, problem_count)
    densities = divide_or_zero(weight(compute_exclusive_cumsum(totals), totals), totals)
    return sample_weights * take(materialize_array(densities).reshape(-1), slots)


def assign_rank_weights(sizes: Array, sample_weights: Array, weight: WeightFunction) -> Array:
    """Return each row's `weight`, with the rows of each column ranked by ascending `sizes`.

    `sizes` should be of order 1. Nearly equal sizes may be treated as tied.
    """
    rank_on_cpu = _rank_by_counting if len(sizes) <= MAX_ROWS_TO_COUNT else _rank_by_binning
    return dispatch_by_backend(
        functools.partial(rank_on_cpu, weight),
        functools.partial(_rank_by_sorting, weight),
        sizes,
        jnp.broadcast_to(sample_weights, sizes.shape),
    )
