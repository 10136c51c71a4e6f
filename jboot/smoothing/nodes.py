"""The points at which the adaptive fit is computed, and the way from them to the cells."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, cast_to_compute_dtype, divide_or_zero, dot, take
from jboot._core.random import count_rows
from jboot.smoothing.interpolation import broken_line, cubic, piece_of
from jboot.tuning.smoothing import BRIDGED_HOLES, EVEN_SHARE, LONGEST_GAP, NEARBY_GAPS


def place_nodes(x: Array, last: Array, limits: Array, count: int) -> jax.Array:
    """`count` nodes over `limits`, about as dense as the cells at `x`, but evenly spaced locally.

    Each gap between cells is measured in the typical gaps near it. A hole in the data counts as a
    few of those, so that it draws no nodes away from its edges.
    """
    index = np.arange(len(x), dtype=np.int32)
    x = jnp.where(index >= last, limits[1], jnp.where(index == 0, limits[0], x))
    gaps, window = x[1:] - x[:-1], np.hanning(2 * NEARBY_GAPS + 3)[1:-1].astype(x.dtype)
    both = jnp.stack([jnp.log(jnp.where(gaps > 0, gaps, 1.0)), (gaps > 0).astype(x.dtype)])
    both = jnp.pad(both, ((0, 0), (NEARBY_GAPS, NEARBY_GAPS)))
    nearby, *rest = (share * both[:, k : k + len(gaps)] for k, share in enumerate(window))
    logs, present = sum(rest, nearby)  # a convolution, which XLA's own takes ten times as long for
    steps = jnp.minimum(gaps * jnp.exp(-divide_or_zero(logs, present)), LONGEST_GAP)
    lengths = dot(jnp.tri(len(x), len(gaps), -1, x.dtype), steps)
    position = (1 - EVEN_SHARE) * divide_or_zero(lengths, lengths[-1])
    position += EVEN_SHARE * divide_or_zero(x - limits[0], limits[1] - limits[0])
    inner = broken_line(position, x[:, None], np.linspace(0, 1, count, dtype=x.dtype)[1:-1])
    return jnp.concatenate([limits[:1], inner[:, 0], limits[1:]])


def nodes_on_levels(x: Array, last: Array, count: int) -> Array:
    """`count` nodes, one on each of the cells at `x` and the others evenly between them."""
    node, per_cell = np.arange(count, dtype=x.dtype), (count - 1) / cast_to_compute_dtype(last)
    nearest = jnp.round(node / per_cell)
    place = jnp.where(jnp.round(nearest * per_cell) == node, nearest, node / per_cell)
    cell = place.astype(np.int32)
    left, right = take(x, jnp.stack([cell, jnp.minimum(cell + 1, last)]))
    return left + (place - cast_to_compute_dtype(cell)) * (right - left)


class Bridge(NamedTuple):
    """A chord across a hole that is longer than the data around it, which say nothing of it."""

    edges: Array  # (2, nodes): the cells on either side
    along: Array
    share: Array  # of the chord in the fit

    @staticmethod
    def of(x: Array, following: Array, nodes: Array) -> Bridge:
        """From the cells' x, and the cell `following` each node."""
        edges = jnp.maximum(following[None] - np.array([[1], [0]], np.int32), 0)
        (left, right), (short, long) = take(x, edges), BRIDGED_HOLES
        share = (divide_or_zero(right - left, nodes[-1] - nodes[0]) - short) / (long - short)
        return Bridge(edges, divide_or_zero(nodes - left, right - left), share.clip(0, 1))

    def __call__(self, values: Array, at_cells: Array) -> Array:
        low, high = take(at_cells, self.edges)
        return values + self.share[:, None] * (low + self.along[:, None] * (high - low) - values)


class Taps(NamedTuple):
    """`cubic` at the cells, as the four nodes that each reads and their weights."""

    nodes: Array
    weights: Array
    mass: Array  # the cells' masses, shared out among the nodes

    @staticmethod
    def of(nodes: Array, at: Array, mass: Array, last: Array | None = None) -> Taps:
        # Four nodes in a row differ modulo 4, so four curves of 0 and 1 reveal all the weights.
        residue = np.arange(4, dtype=np.int32)[:, None]
        weights = cubic(
            nodes, (np.arange(len(nodes)) % 4 == residue).T.astype(at.dtype), at, last
        ).T
        end = len(nodes) - 1 if last is None else last
        first = jnp.maximum(jnp.minimum(piece_of(nodes, at) - 1, end - 3), 0)[None]
        read = first + ((residue - first) & 3)
        return Taps(read, weights, count_rows(read, len(nodes), weights * mass[None]))

    def __call__(self, values: Array) -> Array:
        """From `values` (nodes, ...) to (points, ...)."""
        weights = self.weights.reshape(*self.weights.shape, *[1] * (values.ndim - 1))
        first, *rest = (weights[tap] * take(values, self.nodes[tap]) for tap in range(4))
        return sum(rest, first)
