"""Sorted rows merged into cells, so that the cost of smoothing does not grow with n.

A cell stands at the centroid of its rows, so it keeps their lines exactly.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, cast_to_compute_dtype, divide_or_zero, stop_gradient, take
from jboot._core.batching import map_batches
from jboot._core.pytree import pytree_dataclass
from jboot.smoothing.interpolation import locate
from jboot.smoothing.partition import Partition
from jboot.smoothing.rows import Rows
from jboot.tuning.smoothing import TILE, TILED_ROWS

# What rows add to their cells, from their cell numbers and their columns.
type Terms = Callable[..., list[Array]]


@pytree_dataclass
class Cells:
    """Scaled data by cell, in ascending x. Empty cells come last and have no mass."""

    x: Array  # (cells, d)
    y: Array  # (cells, curves)
    mass: Array
    count: Array
    squares: Array  # sums over each cell's rows; by default weighted squares about its mean


def sums_by(cell: Array, values: Array, size: int) -> jax.Array:
    """The sums of the rows of `values` in each of `size` cells."""
    sums = jnp.zeros((size, *values.shape[1:]), values.dtype).at[cell]
    return sums.add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _by_tiles(terms: Terms, first: Array, columns: list[Array]) -> tuple[Array, Array]:
    """Cut cells of consecutive rows at every tile's edge: each part's cell, and its sums."""
    n, width = len(columns[0]), math.prod(TILE)
    low = jnp.concatenate([np.arange(0, n, width, dtype=np.int32), jnp.minimum(first, n - 1)])
    cell = locate(first[1:], low, "right")
    repeated = jnp.pad(first % width == 0, (n // width, 0))
    high = jnp.where(repeated, 0, take(jnp.append(first[1:], n), cell))

    def chunk(index: Array) -> Array:
        own, start, stop = (take(part, index)[:, None, None] for part in (cell, low, high))
        row = start // width * width + np.arange(width, dtype=np.int32).reshape(1, *TILE)
        inside = ((row >= start) & (row < stop))[..., None]
        read = [take(c.reshape(-1, *TILE, c.shape[1]), start[:, 0, 0] // width) for c in columns]
        sums = [jnp.where(inside, part, 0.0).sum(axis=(1, 2)) for part in terms(own, *read)]
        return jnp.concatenate(sums, axis=1)

    return cell, map_batches(chunk, len(cell), 4 * width * sum(c.shape[1] for c in columns))


def merge(rows: Rows, partition: Partition, squares: Array | None = None) -> Cells:
    """The cells. Long sums round badly, so each is taken about its cell's first row."""
    (n, d), (cell, first) = rows.x.shape, partition
    first_x, first_y = (stop_gradient(take(part, jnp.minimum(first, n - 1))) for part in rows[:2])
    columns = [rows.x, rows.y, rows.mass[:, None]] + ([] if squares is None else [squares])

    def terms(cell: Array, x: Array, y: Array, mass: Array, *given: Array) -> list[Array]:
        dx, dy = x - take(first_x, cell), y - take(first_y, cell)
        return [
            mass,
            cast_to_compute_dtype(mass > 0),
            mass * dx,
            mass * dy,
            *(given or [mass * dy**2]),
        ]

    if d == 1 and len(first) < TILED_ROWS < n:
        cell, parts = _by_tiles(terms, first, columns)
    else:
        parts = jnp.concatenate(terms(cell, *columns), axis=1)
    ends = np.cumsum([1, 1, d, rows.y.shape[1]])
    mass, count, dx, dy, squared = jnp.split(sums_by(cell, parts, len(first)), ends, axis=1)
    inverse = divide_or_zero(1.0, mass)
    squared = squared - dy**2 * inverse if squares is None else squared
    x = jnp.where(mass > 0, first_x + dx * inverse, rows.limits[1:])
    return Cells(x, first_y + dy * inverse, mass[:, 0], count[:, 0], squared)
