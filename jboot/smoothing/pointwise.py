"""Local fits at any points, each with a bandwidth of its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, dot, stop_gradient, take
from jboot._core.batching import map_batches
from jboot.smoothing.cells import Cells, merge
from jboot.smoothing.interpolation import locate
from jboot.smoothing.kernels import constants
from jboot.smoothing.local import Method, kernel_masses, n_terms, smoother, widened
from jboot.smoothing.partition import narrow_partition, partition_of
from jboot.smoothing.rows import Rows
from jboot.tuning.smoothing import (
    CELL_WIDTHS,
    CELLS_PER_REACH,
    EXACT_ROWS,
    EXACT_SURFACE_ROWS,
    QUANTILE_CUTS,
    SHARED_RATIO,
)

_SLAB = 2 * CELLS_PER_REACH + QUANTILE_CUTS + 16  # holds a window, and cells to widen it by


class Fits(NamedTuple):
    """The values are (m, curves); the rest is (m, curves or 1)."""

    values: Array
    bandwidths: Array  # as widened
    leverages: Array
    mended: Array


def _evaluate(
    cells: Cells, at: Array, bandwidth: Array, method: Method, first: Array | None
) -> Fits:
    """Each point reads all the cells, or the slab of them from its `first`."""
    masses = kernel_masses(cells, method)

    def chunk(index: Array) -> Fits:
        asked, read = take(bandwidth, index).T, (cells.x, cells.y, masses)
        x, y, mass = (part[None] if first is None else _slabs(part, first[index]) for part in read)
        offsets = x - take(at, index)[:, None]
        used = widened(offsets, mass, asked, method)
        weights, leverage, damped = smoother(offsets, mass, used, method)
        if len(asked) == 1 and first is None:
            values = dot(weights[0], cells.y)
        else:
            values = (weights * jnp.moveaxis(y, -1, 0)).sum(axis=-1).T
        return Fits(values, used.T, leverage.T, ((used != asked) | damped).T)

    d = at.shape[1]
    entries = len(masses) * bandwidth.shape[1] if first is None else _SLAB * cells.y.shape[1]
    return map_batches(chunk, len(at), 4 * entries * (1 if d == 1 else n_terms(d, method.degree)))


def _slabs(values: Array, first: Array) -> Array:
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(values, start, _SLAB))(first)


def _on_narrow_cells(rows: Rows, at: Array, bandwidth: Array, method: Method, turns: int) -> Fits:
    """Similar bandwidths share cells that are narrow beside them, the least bandwidths first."""
    size, span = len(rows.mass), rows.limits[1, 0] - rows.limits[0, 0]
    reach = stop_gradient(jnp.minimum(constants(method.kernel).reach * bandwidth, 1.2 * span))

    def serve(turn: Array, waiting: Array, found: Fits) -> tuple[Array, Fits]:
        least = jnp.where(waiting, reach, np.inf).min()
        served = waiting & ((reach <= SHARED_RATIO * least) | (turn == turns - 1))
        widest = jnp.where(served, reach, 0.0).max(axis=1, keepdims=True)
        partition = narrow_partition(rows, widest.max() / CELLS_PER_REACH)
        cells = merge(rows, partition)
        ends = locate(cells.x[:, 0], jnp.concatenate([at - widest, at + widest], axis=1))
        middle = jnp.minimum(ends, partition.cell[-1]).sum(axis=1, dtype=np.int32) // 2
        first = jnp.clip(middle - _SLAB // 2, 0, size - _SLAB)
        fits = _evaluate(cells, at, bandwidth, method, first)
        return waiting & ~served, jax.tree.map(lambda *pair: jnp.where(served, *pair), fits, found)

    def step(turn: Array, state: tuple[Array, Fits]) -> tuple[Array, Fits]:
        return jax.lax.cond(state[0].any(), serve, lambda _, *done: done, turn, *state)

    blank = Fits(jnp.zeros((len(at), rows.y.shape[1])), bandwidth, bandwidth, bandwidth < 0)
    return jax.lax.fori_loop(0, turns, step, (bandwidth > 0, blank))[1]


def local_fits(rows: Rows, at: Array, bandwidth: Array, method: Method) -> Fits:
    """Fits of sorted rows at `at` (m, d). `bandwidth` is (m or 1, curves or 1); 0 is padding."""
    (size, d), turns = rows.x.shape, min(bandwidth.size, CELL_WIDTHS)
    bandwidth = jnp.broadcast_to(bandwidth, (len(at), bandwidth.shape[1]))
    if d == 1 and size > EXACT_ROWS:
        return _on_narrow_cells(rows, at, bandwidth, method, turns)
    size = min(size, EXACT_SURFACE_ROWS)
    return _evaluate(merge(rows, partition_of(rows, size)), at, bandwidth, method, None)
