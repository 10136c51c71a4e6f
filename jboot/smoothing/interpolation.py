"""Finding points among sorted nodes, and the lines and cubics through values there."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, divide_or_zero, get_namespace, take
from jboot.tuning.smoothing import SEARCH_FAN, UNEVEN_PIECES


def locate(ordered: Array, values: Array, side: Literal["left", "right"] = "left") -> Array:
    """`searchsorted`. Among few keys, comparing with all compiles a third as long as bisection."""
    if isinstance(ordered, np.ndarray) and isinstance(values, np.ndarray):
        return np.searchsorted(ordered, values, side)
    return _locate(ordered, values, side)


@jax.jit(static_argnums=2)
def _locate(ordered: jax.Array, values: jax.Array, side: str) -> jax.Array:
    before, size = jnp.less if side == "left" else jnp.less_equal, len(ordered)
    if size <= SEARCH_FAN**2:
        beyond = np.inf if ordered.dtype.kind == "f" else np.iinfo(ordered.dtype).max
        keys = jnp.pad(ordered, (0, -size % SEARCH_FAN), constant_values=beyond)
        passed = before(keys.reshape(*[1] * values.ndim, -1, SEARCH_FAN), values[..., None, None])
        return passed.sum(axis=(-2, -1), dtype=np.int32)

    def halve(step: jax.Array, found: jax.Array) -> jax.Array:
        trial = jnp.minimum(found + (1 << size.bit_length() - 1 >> step), size).astype(np.int32)
        return jnp.where(before(take(ordered, trial - 1), values), trial, found)

    return jax.lax.fori_loop(0, size.bit_length(), halve, jnp.zeros(values.shape, np.int32))


def piece_of(nodes: Array, at: Array) -> Array:
    """The number of the gap between nodes that each point is in, or nearest to."""
    return locate(nodes[1:-1], at, "right")


def _read(piece: Array, *tables: Array) -> Sequence[Array]:
    """Rows `piece` of each table. In a program they share one gather, to compile sooner."""
    if isinstance(piece, np.ndarray):
        return [take(table, piece) for table in tables]
    ends = np.cumsum([table.shape[1] for table in tables[:-1]])
    return jnp.split(take(jnp.concatenate(tables, axis=1), piece), ends, axis=1)


def broken_line(nodes: Array, values: Array, at: Array) -> Array:
    """The broken line through `values` (nodes, k), constant beyond the ends."""
    ends = nodes[:-1, None], nodes[1:, None], values[:-1], values[1:]
    left, right, low, high = _read(piece_of(nodes, at), *ends)
    return low + divide_or_zero(at[:, None] - left, right - left).clip(0, 1) * (high - low)


def cubic(nodes: Array, values: Array, at: Array, last: Array | None = None) -> Array:
    """The piecewise cubic through `values` (nodes, k), at `at`. Nodes after `last` repeat it.

    Beyond the ends it is a line, for at most the width of the outer eighth of the nodes.
    """
    xp = get_namespace(nodes, values, at)
    end = len(nodes) - 1 if last is None else last
    final = np.arange(1, len(nodes), dtype=np.int32)[:, None] >= end  # of the pieces
    gaps = (nodes[1:] - nodes[:-1])[:, None]
    chords = divide_or_zero(values[1:] - values[:-1], gaps)
    turns = xp.where(
        final[:-1], 0.0, divide_or_zero(chords[1:] - chords[:-1], gaps[1:] + gaps[:-1])
    )
    # How far the slopes at each piece's ends depart from its chord, by the parabolas through them.
    left = -turns * xp.minimum(gaps[1:], UNEVEN_PIECES * gaps[:-1])
    right = turns * xp.minimum(gaps[:-1], UNEVEN_PIECES * gaps[1:])
    left = xp.concatenate([-right[:1], left])
    right = xp.where(final, -left, xp.concatenate([right, right[-1:]]))

    outer = (end + 1) // 8
    pieces = nodes[:-1, None], gaps, chords, left, right, values[:-1]
    node, gap, chord, left, right, value = _read(xp.minimum(piece_of(nodes, at), end - 1), *pieces)
    at = xp.clip(at, 2 * nodes[0] - nodes[outer], 2 * nodes[-1] - nodes[end - outer])
    inside = xp.clip(at, nodes[0], nodes[-1])
    step, beyond = inside[:, None] - node, (at - inside)[:, None]
    share = divide_or_zero(step, gap)
    bend = (1 - share) * ((1 - share) * left - share * right)
    return value + step * (chord + bend) + beyond * (chord + xp.where(beyond < 0, left, right))
