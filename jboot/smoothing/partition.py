"""Which sorted rows share a cell. While there are few enough distinct x, only tied rows do."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    cast_to_compute_dtype,
    divide_or_zero,
    dot,
    stop_gradient,
    take,
)
from jboot._core.sorting import invert_permutation, sort_values
from jboot.smoothing.interpolation import broken_line, locate
from jboot.smoothing.rows import Rows
from jboot.tuning.smoothing import QUANTILE_CUTS, ROWS_PER_EDGE, TIGHT_ROWS


class Partition(NamedTuple):
    """The cell of each row, and the first row of each cell: the number of rows, if it is empty."""

    cell: Array
    first: Array

    @staticmethod
    def of(cell: Array, size: int) -> Partition:
        rows = jnp.arange(len(cell), dtype=np.int32)
        return Partition(cell, jnp.full(size, len(cell), np.int32).at[cell].min(rows))


def _edges(x: Array, n: Scalar, count: int) -> Array:
    """The edges between `count` cells over `n` sorted x, spaced half by rank and half by distance.

    The cells are then neither too long in sparse stretches nor too crowded in dense ones.
    """
    rank = jnp.minimum(np.arange(len(x), dtype=x.dtype) / jnp.maximum(n - 1, 1), 1)
    rank = 0.7 * rank + 0.3 * jnp.arccos(1 - 2 * rank) / np.pi  # finer at the ends
    position = (rank + divide_or_zero(x - x[0], x[-1] - x[0])) / 2
    return broken_line(position, x[:, None], np.arange(1, count, dtype=x.dtype) / count)[:, 0]


def _at_changes(values: Array, rows: Array, n: int) -> Array:
    """The `rows` at which a run of equal `values` starts, and then `n` for each of the others."""
    starts = jnp.pad(values[1:] != values[:-1], (1, 0), constant_values=True)
    return jax.lax.sort(jnp.where(starts, rows, n), is_stable=False)


def _on_a_line(rows: Rows, most: int) -> Partition:
    x, n = rows.x[:, 0], len(rows.x)
    index = jnp.arange(n, dtype=np.int32)

    def by_ties(first: Array) -> Array:
        distinct = _at_changes(x, index, n)
        return jnp.where(distinct[most] == n, distinct[:most], first)

    if n <= max(most, TIGHT_ROWS):
        first = _at_changes(x, index, n)[:most]
    else:
        stride = (rows.n_used - 1) // (ROWS_PER_EDGE * most) + 1
        some = take(
            x, jnp.minimum(stride * np.arange(ROWS_PER_EDGE * most + 1, dtype=np.int32), rows.n - 1)
        )
        edges = _edges(some, cast_to_compute_dtype(rows.n_used) / stride + 1, most)
        first = jnp.pad(locate(x, edges, "right"), (1, 0))
        changes = cast_to_compute_dtype(
            some[1:] != some[:-1]
        )  # if these are many, no need to look at all rows
        first = jax.lax.cond(
            dot(changes, changes) < most, by_ties, lambda same: same, _at_changes(first, first, n)
        )
    return Partition(locate(first[1:], index, "right"), first)


def differs(values: Array) -> Array:
    """Whether each row differs from the next."""
    return (values[1:] != values[:-1]).any(axis=1)


def numbered(cuts: Array) -> jax.Array:
    """Cell numbers, given whether there is a cut between each row and the next."""
    return jnp.cumsum(jnp.pad(cuts, (1, 0)), dtype=np.int32)


def _in_boxes(rows: Rows, most: int) -> Partition:
    x = rows.x
    if len(x) > max(most, TIGHT_ROWS):
        side = int(most ** (1 / x.shape[1]) + 1e-6)
        edges = jax.vmap(lambda column: _edges(column, rows.n, side), 1, 1)(sort_values(x))
        x = (x[:, None] >= edges[None]).sum(axis=1)
    order = jnp.lexsort(x.T)
    x = take(x, order)
    cell = jnp.minimum(numbered(differs(x)), most - 1)
    return Partition.of(invert_permutation(cell, order), most)


def partition_of(rows: Rows, most: int) -> Partition:
    """At most `most` cells."""
    return (_on_a_line if rows.x.shape[1] == 1 else _in_boxes)(stop_gradient(rows), most)


def partition_at(rows: Rows, edges: Array) -> Partition:
    """The cells between ascending `edges` on a line."""
    x = stop_gradient(rows.x[:, 0])
    cuts = jnp.pad(locate(x, stop_gradient(edges), "right"), (1, 0))
    first = _at_changes(cuts, cuts, len(x))
    return Partition(locate(first[1:], jnp.arange(len(x), dtype=np.int32), "right"), first)


def narrow_partition(rows: Rows, width: Scalar) -> Partition:
    """Cells on a line, as many as it takes for none to be wider than `width` or hold many rows."""
    x = stop_gradient(rows.x[:, 0])
    steps, stride = jnp.floor(x / width), rows.n // QUANTILE_CUTS + 1
    quantile = take(x, jnp.arange(len(x) - 1, dtype=np.int32) // stride * stride)
    cuts = (steps[1:] != steps[:-1]) | ((x[:-1] == quantile) & (x[1:] > quantile))
    return Partition.of(numbered(cuts), len(x))
