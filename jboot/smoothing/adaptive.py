"""The adaptive fit: Kim's bootstrap MSE, smoothed, softened and iterated.

Candidates are local polynomials of two degrees at many bandwidths. The wild-bootstrap MSE of each
has a closed form. It is smoothed along x; the candidates are averaged with soft-minimum weights;
and the average becomes the pilot of the next round.
"""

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
    take,
)
from jboot._core.batching import map_batches
from jboot._core.devices import materialize_array
from jboot.smoothing.bank import Bank, Joined
from jboot.smoothing.cells import Cells, merge
from jboot.smoothing.interpolation import locate
from jboot.smoothing.local import Method, residual_share
from jboot.smoothing.nodes import Bridge, Taps, nodes_on_levels, place_nodes
from jboot.smoothing.noise import total, variance_function
from jboot.smoothing.partition import partition_of
from jboot.smoothing.pyramid import Pyramid, entry_of
from jboot.smoothing.rows import Rows, Sizes
from jboot.tuning.smoothing import (
    ADAPTIVE_BANDWIDTHS,
    FEWEST_CURVES,
    FEWEST_NODES,
    FEWEST_REPLICATES,
    LACK_OF_FIT,
    LEAST_SHORTFALL,
    NODES_PER_CELL,
    RISK_GROUPS,
    TUNED_RANGE,
    TUNED_ROWS,
    TUNING,
    Round,
    Tuning,
)


def node_count(sizes: Sizes) -> int:
    return max(int(NODES_PER_CELL * sizes.cells), FEWEST_NODES)


class Layout(NamedTuple):
    """What the rule needs of the sorted rows."""

    cells: Cells  # their squares are the sums of `noise_squares`
    last: Array  # of the cells in use
    step: Array
    coarse: Array  # whether the rows have more distinct x than the cells and nodes resolve
    nodes: Array
    pyramid: Pyramid
    to_cells: Taps
    joined: Joined | None

    @staticmethod
    def of(rows: Rows, squares: Array, copies: Array, kernel: str, sizes: Sizes) -> Layout:
        partition, count = partition_of(rows, sizes.cells), node_count(sizes)
        cells, n = merge(rows, partition, squares), len(rows.x)
        x, last = cells.x[:, 0], locate(partition.first[1:], jnp.int32(n))
        ends = jnp.stack([partition.first, jnp.append(partition.first[1:], n) - 1])
        lowest, highest = take(rows.x[:, 0], jnp.minimum(ends, n - 1))
        coarse = (lowest < highest).any() | (last >= count)
        nodes, joined = place_nodes(x, last, rows.limits[:, 0], count), None
        if rows.tied is not None:
            replicated = ~coarse & (
                cast_to_compute_dtype(rows.n_used)
                >= FEWEST_REPLICATES * copies * cast_to_compute_dtype(last + 1)
            )
            nodes = jnp.where(replicated, nodes_on_levels(x, last, count), nodes)
            taps = Taps.of(x, nodes, nodes, last)
            gaps = jnp.ptp(take(x, taps.nodes), axis=0) / jnp.minimum(
                cast_to_compute_dtype(last), 3
            )
            joined = Joined(replicated, entry_of(taps.nodes, len(x)), taps.weights, gaps)
        nodes = materialize_array(nodes)
        pyramid = Pyramid.of(x, cells.mass, last, nodes, kernel)
        to_cells = Taps.of(nodes, x, cells.mass)
        return Layout(cells, last, rows.step, coarse, nodes, pyramid, to_cells, joined)


class Choice(NamedTuple):
    """The adaptive fit. Arrays end in an axis of curves."""

    columns: Array  # (nodes, 4): the fit; logs of its bandwidth, leverage and a unit's variance
    scores: Array  # each cell's residual, over what independent errors would give
    shortfall: Array  # its square, but small where finer cells would not help
    own: Array  # each cell's weight in its fit


class Overview(NamedTuple):
    """What the rule saw. Arrays but the first two end in an axis of curves."""

    nodes: Array
    grid: Array
    criterion: Array  # (bandwidths, nodes), of the better degree
    pilot_bandwidth: Array
    window: Array  # the mean over the rows of 1 / leverage: the mass that a fit rests on

    @staticmethod
    def blank(nodes: int, curves: int) -> Overview:
        size = ADAPTIVE_BANDWIDTHS
        shapes = nodes, size, (size, nodes, curves), curves, curves
        return Overview(*(jnp.zeros(shape) for shape in shapes))


def _smoothed(risk: Array, width: Array) -> Array:
    """`risk` (nodes, candidates, curves), averaged along x with Gaussian weights."""
    group, place = max(len(risk) // RISK_GROUPS, 1), np.linspace(0, 1, len(risk), dtype=risk.dtype)
    apart = place[:, None] - place.reshape(-1, group).mean(axis=1)[None]
    nearby = jnp.exp(-jnp.minimum(apart**2 / width**2, 30))
    first, *rest = risk.reshape(apart.shape[1], group, -1).swapaxes(0, 1)
    grouped = sum(rest, first) / group  # fuses, unlike `mean`
    return (dot(nearby, grouped) * (1 / total(nearby.T))[:, None]).reshape(risk.shape)


def adapt(layout: Layout, method: Method, tuning: Tuning = TUNING) -> tuple[Choice, Overview]:
    """The fit of every curve. Arrays inside are (nodes, candidates, curves)."""
    cells, last, step, _, _, pyramid, to_cells, joined = layout
    mass = cells.mass[:, None]
    level = Bank.of(pyramid, Method(method.kernel, method.degree), joined)
    slope = Bank.of(pyramid, method) if method.derivative else level
    nodes, candidates = level.leverage.shape
    freedom = (level.leverage * to_cells.mass[:, None])[:, :, None]
    prior = -tuning.cubic * (np.arange(candidates) // ADAPTIVE_BANDWIDTHS)[:, None].astype(
        mass.dtype
    )
    size = jnp.clip(total(cells.count), *TUNED_RANGE) / TUNED_ROWS
    growth = size ** jnp.array(tuning.growth, float)[None]

    def refine(
        fits: Array, variance: Array, first: Array, regret: Array, pilot: Array | None
    ) -> tuple:
        """The last round's estimate, the candidates' weights in it, and their root risks."""
        bank, rounds = (level, tuning.rounds) if pilot is None else (slope, tuning.slope_rounds)
        variances = bank.variances(mass * variance)

        def one_round(state: tuple, constants: Array) -> tuple:
            rule, estimate = Round(*constants), state[0]
            truth = to_cells(estimate if pilot is None else pilot)
            bias = bank.fits(mass * truth) - estimate[:, None]
            risk = _smoothed(
                jnp.sqrt(bias**2 + rule.variance_weight * variances + 1e-30), rule.width
            )
            relative = jnp.log(risk / risk.min(axis=1, keepdims=True))
            excess = jnp.exp(jnp.minimum(rule.power * relative, 20)) / rule.power
            scores = (prior - rule.shrinkage * regret)[None]
            scores -= rule.freedom_penalty * nodes * freedom + rule.sharpness * excess
            weights = jax.nn.softmax(scores, axis=1)
            return ((weights * fits).sum(axis=1), weights, risk), None

        start = (first * fits).sum(axis=1), fits, fits
        return jax.lax.scan(one_round, start, jnp.array(rounds, float).T * growth)[0]

    def chunk(index: Array) -> tuple:
        y, squares = cells.y[:, index], cells.squares[:, index]
        variance = variance_function(squares, cells.count, last + 1, step[index])
        fits = level.fits(mass * y)
        # The first pilot has one bandwidth for all x, chosen by a penalised fit.
        misfit = ((mass / variance)[:, None] * (y[:, None] - to_cells(fits)) ** 2).sum(axis=0)
        score = misfit + tuning.penalty * total(freedom)
        # The gradient of `min` looks for an equal entry, and XLA may round a recomputed one apart.
        least_score = jnp.take_along_axis(score, score.argmin(axis=0)[None], axis=0)
        regret = jnp.log1p((score - least_score) / tuning.tolerance)
        first = jax.nn.softmax(prior - tuning.sharpness * score, axis=0)

        values, weights, risk = refine(fits, variance, first[None], regret, None)

        def judged(values: Array, weights: Array) -> tuple[Array, Array, Array]:
            """The leverage; each cell's residual, and its own weight in the fit."""
            leverage = (weights * level.leverage[:, :, None]).sum(axis=1)
            fitted, own = jnp.moveaxis(to_cells(jnp.stack([values, leverage], axis=1)), 1, 0)
            return leverage, y - fitted, mass * own

        if joined is not None:  # replicates show any lack of fit; undo it as James and Stein would
            _, residuals, own = judged(values, weights)
            due, missed = (
                total(residual_share(own) * (mass > 0)),
                total(mass * residuals**2 / variance),
            )
            sure = ((missed - due) / jnp.sqrt(2 * due) - LACK_OF_FIT).clip(0, 1)
            undone = joined.wanted * sure * (1 - due / jnp.maximum(missed, due))
            finest = (np.arange(candidates) == 0).astype(mass.dtype)[None, :, None]
            weights += undone[None, None] * (finest - weights)
            values = (weights * fits).sum(axis=1)
        leverage, residuals, own = judged(values, weights)
        noise = variance + LEAST_SHORTFALL**2 * mass
        scores = residuals * compute_safe_sqrt(
            mass / (noise * jnp.maximum(residual_share(own), 0.1))
        )
        # An outlier raises its own cell's pseudo-residuals; a feature of the curve does not.
        shortfall = (
            scores**2 * noise / jnp.maximum(noise, divide_or_zero(squares, cells.count[:, None]))
        )
        values = bridge(values, y - residuals)
        if method.derivative:
            fits = slope.fits(mass * y)
            values, weights, risk = refine(fits, variance, weights, regret, values)
            leverage = (weights * slope.leverage[:, :, None]).sum(axis=1)

        shape = (nodes, -1, ADAPTIVE_BANDWIDTHS, len(index))
        log_bandwidth = (
            weights.reshape(shape).sum(axis=1) * jnp.log(slope.bandwidths)[:, :, None]
        ).sum(axis=1)
        logs = jnp.log(jnp.stack([leverage, take(variance, nearest)], axis=1))
        columns = jnp.concatenate([jnp.stack([values, log_bandwidth], axis=1), logs], axis=1)
        steps = np.resize(np.linspace(0, 1, ADAPTIVE_BANDWIDTHS, dtype=mass.dtype), candidates)
        least, greatest = pyramid.grid[0], pyramid.grid[-1]
        seen = (
            jnp.swapaxes(risk.reshape(shape).min(axis=1), 0, 1) ** 2,
            least * (greatest / least) ** dot(steps, first),
            dot(to_cells.mass, 1 / leverage) / total(cells.mass),
        )
        return jax.tree.map(
            lambda leaf: jnp.moveaxis(leaf, -1, 0), (Choice(columns, scores, shortfall, own), seen)
        )

    nearest = jnp.minimum(locate(cells.x[:, 0], layout.nodes), last)
    bridge = Bridge.of(cells.x[:, 0], nearest, layout.nodes)
    found = map_batches(
        chunk, cells.y.shape[1], 4 * nodes * candidates, min_batch_size=FEWEST_CURVES
    )
    choice, seen = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), found)
    return choice, Overview(layout.nodes, pyramid.grid, *seen)
