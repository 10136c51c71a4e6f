"""The adaptive fit at any resolution: where it misses its cells, it is run again on a part.

Each turn fits a window of the rows with a full set of cells, and puts its nodes in place of the
coarser ones in the window's core. The quarters of the core that still do not fit join a queue.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    stop_gradient,
    take,
)
from jboot._core.batching import repeat_while
from jboot._core.status import Status, flag_status
from jboot.smoothing.adaptive import Choice, Layout, Overview, adapt, node_count
from jboot.smoothing.interpolation import cubic, locate
from jboot.smoothing.local import Method
from jboot.smoothing.noise import noise_squares, total
from jboot.smoothing.rows import Rows, Sizes
from jboot.tuning import smoothing as tuning

_PARTS = 4
_CAP, _CAPPED_SQUARE = 2, 0.92  # a normal score's mean square under that cap
_EVERYWHERE = np.array([-np.inf, np.inf, -np.inf, np.inf])


class Table(NamedTuple):
    """`Choice.columns` at ascending nodes. The rows after `last` repeat it."""

    nodes: Array
    columns: Array
    last: Array


class _State(NamedTuple):
    turn: Array
    queued: Array
    spans: jax.Array  # (queue, 4): the ends of each core, and of its window
    wanted: jax.Array  # (queue, curves): which curves it is for
    table: Table
    overview: Overview
    tallies: Array  # over the finished cells


def _between(ordered: Array, ends: Array) -> tuple[Array, Array]:
    """The slice of `ordered` from one end to the other, both included."""
    ordered = stop_gradient(ordered)
    return locate(ordered, ends[:1])[0], locate(ordered, ends[1:], "right")[0]


def _window(rows: Rows, squares: Array, ends: Array) -> tuple[Rows, Array]:
    """The rows between two x, moved to the front."""
    (first, stop), index = _between(rows.x[:, 0], ends), jnp.arange(len(rows.x), dtype=np.int32)
    n = jnp.minimum(stop, rows.n_used) - first
    read = first + jnp.minimum(index, n - 1)
    x, y, mass, squares = (take(part, read) for part in (*rows[:3], squares))
    mass, squares = jnp.where(index < n, mass, 0.0), jnp.where(index[:, None] < n, squares, 0.0)
    limits = jnp.stack([x[0], x[-1]])
    return rows._replace(x=x, y=y, mass=mass, n=n, n_used=n, limits=limits), squares


def _spliced(table: Table, new: Table, core: Array, wanted: Array) -> Table:
    (nodes, columns, last), fresh = table, new.columns
    if len(wanted) > 1:
        kept = cubic(nodes, columns.reshape(len(nodes), -1), new.nodes, last)
        fresh = jnp.where(wanted[None, None], fresh, kept.reshape(fresh.shape))
    cut, resume = (jnp.minimum(end, last + 1) for end in _between(nodes, core))
    first, stop = _between(new.nodes, core)
    last = last + (stop - first) - (resume - cut)
    index = jnp.minimum(jnp.arange(len(nodes), dtype=np.int32), last)
    inner = index - cut + first
    read = jnp.where(inner < stop, len(nodes) + inner, inner - stop + resume)
    read = jnp.where(index < cut, index, read)
    nodes, columns = jnp.concatenate([nodes, new.nodes]), jnp.concatenate([columns, fresh])
    return Table(take(nodes, read), take(columns, read), last)


def _tallies(choice: Choice, counted: Array) -> Array:
    """Sums over cells that `_look_dependent` needs. A jump must not count, so scores are capped."""
    scores = choice.scores.clip(-_CAP, _CAP) * counted
    products = jnp.pad(scores[1:] * scores[:-1], ((1, 0), (0, 0)))
    # A fit leaves neighbouring residuals this negatively correlated.
    repulsion = jnp.minimum(choice.own / jnp.maximum(1 - choice.own, 0.5), 0.5) * counted
    return total(jnp.stack([counted, scores, scores**2, products, repulsion], axis=1)).sum(axis=1)


def _look_dependent(tallies: Array, curves: int) -> Array:
    """Whether neighbouring residuals are alike, and larger than the differences of y explain.

    All curves are judged as one, or false alarms would grow with their number.
    """
    count, (mean, square, product, repulsion) = (
        tallies[0] / curves,
        divide_or_zero(tallies[1:], tallies[0]),
    )
    correlation = (product - mean**2 + square * repulsion) / jnp.maximum(square, 0.5)
    evidence = correlation + jnp.maximum(square - _CAPPED_SQUARE, 0) / 2
    sure = evidence * compute_safe_sqrt(count) > tuning.DEPENDENCE_SCORE
    return sure & (evidence > tuning.LEAST_DEPENDENCE) & (count >= tuning.FEWEST_FOR_DEPENDENCE)


def _parts(layout: Layout, choice: Choice, core: Array) -> tuple[Array, Array, Array]:
    """The spans of the core's quarters; which cells are in each; and which curves it fails."""
    index, last = np.arange(len(layout.cells.x), dtype=np.int32), layout.last
    x = jnp.where(index == 0, layout.nodes[0], layout.cells.x[:, 0])
    x = jnp.where(index >= last, layout.nodes[-1], x)
    first, stop = jnp.minimum(locate(x, core), last)
    cuts = first + (stop - first) * np.arange(_PARTS + 1, dtype=np.int32) // _PARTS
    margin = (stop - first) // _PARTS**2 + 1
    places = jnp.stack([cuts[:-1], cuts[1:], cuts[:-1] - margin, cuts[1:] + margin], axis=1)
    spans = jnp.asarray(take(x, places.clip(0, last))).at[0, 0].set(core[0]).at[-1, 1].set(core[1])

    inside = cast_to_compute_dtype((index[None] >= places[:, :1]) & (index[None] <= places[:, 1:2]))
    size = inside.sum(axis=1, keepdims=True)
    # Mildly dependent errors raise every cell's shortfall, and are not worth following.
    typical = total(jnp.minimum(choice.shortfall, 3**2)) / cast_to_compute_dtype(last + 1)
    bar = (tuning.CELL_SHORTFALL + 2 * math.log(len(typical))) * jnp.maximum(typical, 1)
    # A fit that rests on a few cells absorbs most of what it misses.
    bars = jnp.where(choice.own > tuning.NARROW_FIT, tuning.NARROW_SHARE, 1.0) * bar[None]
    alone = dot(inside, cast_to_compute_dtype(choice.shortfall > bars)) > 0
    together = dot(inside, choice.shortfall) > tuning.PART_SHORTFALL * size + tuning.CELL_SHORTFALL
    return spans, inside, (alone | together) & (size > _PARTS) & layout.coarse


def _in_turns(rows: Rows, squares: Array, copies: Array, method: Method, sizes: Sizes) -> _State:
    (size, k), dtype, nodes = rows.y.shape, rows.y.dtype, node_count(sizes)
    room = min(tuning.NODES_PER_ROW * size, tuning.MOST_ZOOMS * nodes // 2)
    turns = 2 * room // nodes

    def going(state: _State) -> Array:
        return (state.turn < jnp.minimum(state.queued, turns)) & (state.table.last + nodes < room)

    def turn(data: tuple[Rows, Array, Array], state: _State) -> _State:
        span, wanted, later = state.spans[state.turn], state.wanted[state.turn], state.turn > 0
        part, noise = jax.lax.cond(later, _window, lambda *given: given[:2], *data[:2], span[2:])
        layout = Layout.of(part, noise, data[2], method.kernel, sizes)
        choice, overview = adapt(layout, method)
        new = Table(layout.nodes, choice.columns, jnp.int32(nodes - 1))

        def started(*_: object) -> Table:
            read = np.minimum(np.arange(room, dtype=np.int32), nodes - 1)
            return Table(take(new.nodes, read), take(new.columns, read), new.last)

        table = jax.lax.cond(later, _spliced, started, state.table, new, span[:2], wanted)
        spans, inside, fails = _parts(*stop_gradient((layout, choice)), span[:2])
        fails &= wanted[None]
        joins = fails.any(axis=1)
        places = jnp.where(joins, state.queued + jnp.cumsum(joins, dtype=np.int32) - 1, turns)
        finished = jnp.minimum(dot(inside.T, cast_to_compute_dtype(wanted[None] & ~fails)), 1)
        return _State(
            state.turn + 1,
            state.queued + joins.sum(dtype=np.int32),
            state.spans.at[places].set(spans, mode="drop"),
            state.wanted.at[places].set(fails, mode="drop"),
            table,
            jax.tree.map(lambda *pair: jnp.where(later, *pair), state.overview, overview),
            state.tallies + _tallies(stop_gradient(choice), finished),
        )

    start = _State(
        jnp.int32(0),
        jnp.int32(1),
        jnp.tile(_EVERYWHERE.astype(dtype), (turns, 1)),
        jnp.ones((turns, k), bool),
        Table(jnp.zeros(room, dtype), jnp.zeros((room, 4, k), dtype), jnp.int32(-1)),
        Overview.blank(nodes, k),
        jnp.zeros(5, dtype),
    )
    return repeat_while(going, turn, (rows, squares, copies), start, turns)


def zoom(rows: Rows, method: Method, sizes: Sizes, closer: bool) -> tuple[Table, Overview, Array]:
    """The fit of sorted rows, and its status. Unless it may look `closer`, it takes one turn."""
    noise = noise_squares(rows, sizes.differences)
    if closer:
        turn, queued, _, _, table, overview, tallies = _in_turns(rows, *noise, method, sizes)
        waiting = queued - turn
    else:
        layout = Layout.of(rows, *noise, method.kernel, sizes)
        choice, overview = adapt(layout, method)
        table = Table(layout.nodes, choice.columns, jnp.int32(len(layout.nodes) - 1))
        used = jnp.broadcast_to(layout.cells.mass[:, None] > 0, choice.scores.shape)
        tallies, waiting = (
            _tallies(stop_gradient(choice), cast_to_compute_dtype(used)),
            jnp.int32(0),
        )
        if len(rows.x) > tuning.FEWEST_CELLS:
            _, _, fails = _parts(
                *stop_gradient((layout, choice)), cast_to_compute_dtype(_EVERYWHERE[:2])
            )
            waiting = jnp.any(fails).astype(np.int32)
    # A fit that falls short everywhere, at every scale, is following dependent errors.
    dependent = (waiting > 2 * _PARTS) | _look_dependent(tallies, rows.y.shape[1])
    status = flag_status(waiting > 0, Status.GRID_EDGE) | flag_status(
        dependent, Status.DEPENDENT_ERRORS
    )
    return table, overview, status
