"""Which data each window of the adaptive fit reads.

Cells are merged in pairs, again and again, into a pyramid. For each bandwidth, a block of
neighbouring nodes reads one slab of it, from the finest level at which the slab holds their
windows. So a wide window costs no more than a narrow one.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, divide_or_zero, dot, stop_gradient, take
from jboot._core.devices import materialize_array
from jboot.smoothing.interpolation import locate
from jboot.smoothing.kernels import constants, relative_width
from jboot.tuning.smoothing import (
    ADAPTIVE_BANDWIDTHS,
    FEWEST_CELLS,
    FINEST_CELLS,
    LONG_SLAB,
    NODES_PER_BLOCK,
    SHORT_SLAB,
    WIDEST_GRID,
)


def _slab(size: int) -> int:
    return SHORT_SLAB if size <= FEWEST_CELLS else LONG_SLAB


@functools.cache
def _levels(size: int) -> tuple[Array, Array]:
    """Each level's first entry; and which of a run of cells each of its entries holds.

    A run is the cells of one entry of the top level. One more entry, the last, is empty.
    """
    depth = ((size - 1) // _slab(size)).bit_length()
    levels = [np.eye(1 << depth - level).repeat(1 << level, axis=1) for level in range(depth + 1)]
    firsts = np.cumsum([0] + [len(level) for level in levels[:-1]], dtype=np.int32)
    return firsts, np.concatenate([*levels, 0 * levels[-1]]).astype(np.float32)


def pooled(values: Array) -> Array:
    """The sums of `values` (cells, k) over each entry of the pyramid."""
    _, members = _levels(len(values))
    runs = values.reshape(-1, members.shape[1], values.shape[1]).swapaxes(0, 1)
    return dot(members, runs.reshape(len(runs), -1)).reshape(-1, values.shape[1])


def entry_of(cell: Array, size: int) -> Array:
    """The entry that holds just this one of `size` cells."""
    run = _levels(size)[1].shape[1]
    return cell % run * (size // run) + cell // run


def _entries(x: Array, mass: Array) -> tuple[Array, ...]:
    """Each entry's mass, centroid, variance of x and 1 / mass. Empty ones stand at the last x."""
    _, members = _levels(len(x))
    runs, mass = (part.reshape(1, -1, members.shape[1]) for part in (x, mass))
    mass = members[:, None] * mass
    total = mass.sum(axis=-1)
    inverse = divide_or_zero(1.0, total)
    centroid = jnp.where(total > 0, (mass * runs).sum(axis=-1) * inverse, x[-1])
    variance = (mass * (runs - centroid[..., None]) ** 2).sum(axis=-1) * inverse
    return total, centroid, variance, inverse


def _grid(x: Array, last: Array, nodes: Array) -> Array:
    """Epanechnikov bandwidths, from about three cells to more than the whole range."""
    # How far each node must reach for the nearest run of so many cells.
    first = np.arange(len(x), dtype=np.int32)
    left = jnp.where(first <= jnp.maximum(last + 1 - FINEST_CELLS, 0), x, -np.inf)
    right = jnp.concatenate([x[FINEST_CELLS - 1 :], x[1 - FINEST_CELLS :]])
    distance = jnp.maximum(nodes[:, None] - left[None], right[None] - nodes[:, None]).min(axis=1)
    closest = stop_gradient(distance.min())
    # A mean that the dense stretches dominate, since the finest windows are for them.
    mean = dot((closest / distance) ** 3, np.full(len(nodes), 1 / len(nodes), x.dtype))
    low = 0.6 * closest * mean ** (-1 / 3)
    high = jnp.minimum(1.5 * (nodes[-1] - nodes[0]), WIDEST_GRID * low)
    return low * (high / low) ** np.linspace(0, 1, ADAPTIVE_BANDWIDTHS, dtype=x.dtype)


def _slabs(x: Array, last: Array, blocks: Array, reach: Array) -> Array:
    """The entries (blocks, bandwidths, slab) that hold each block's windows."""
    (firsts, members), slab = _levels(len(x)), _slab(len(x))
    left = np.array([True, False])[:, None, None]
    ends = jnp.where(
        left, (blocks[:, :1] - reach[None])[None], (blocks[:, -1:] + reach[None])[None]
    )
    low, high = jnp.minimum(locate(x, ends), last)[..., None]
    level = jnp.zeros_like(low)
    for depth in range(len(firsts) - 1):
        level += (high >> depth) - (low >> depth) >= slab
    start = ((low >> level) + (high >> level) + 2 - slab) >> 1
    start = jnp.maximum(jnp.minimum(start, (last >> level) + 1 - slab), 0)
    place = start + np.arange(slab, dtype=np.int32)[None, None]
    runs, height = len(x) // members.shape[1], len(firsts) - 1 - level
    run, entry = place >> height, take(firsts, level) + (place & (1 << height) - 1)
    return jnp.where(run < runs, entry * runs + run, len(members) * runs - 1)


class Pyramid(NamedTuple):
    """The windows of every node and bandwidth."""

    blocks: Array  # the nodes, (blocks, nodes in a block)
    grid: Array
    entries: tuple[Array, ...]
    slabs: Array

    @staticmethod
    def of(x: Array, mass: Array, last: Array, nodes: Array, kernel: str) -> Pyramid:
        """From the cells' x and mass, of which `last` is the last in use."""
        blocks = nodes.reshape(-1, NODES_PER_BLOCK)
        grid = relative_width(kernel) * _grid(x, last, nodes)
        reach = min(constants(kernel).reach, 3.5) * grid
        slabs = materialize_array(_slabs(*stop_gradient((x, last, blocks, reach))))
        return Pyramid(blocks, grid, _entries(x, mass), slabs)
