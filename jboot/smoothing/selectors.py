"""Selectors on a grid of bandwidths, from the smoothers at every cell."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jboot._core.arrays import Array, divide_or_zero, dot, take
from jboot._core.batching import map_batches, map_items
from jboot.smoothing.cells import Cells
from jboot.smoothing.kernels import constants, relative_width
from jboot.smoothing.local import (
    Method,
    Smoother,
    apply,
    kernel_masses,
    n_terms,
    nearest,
    smoother,
    widened,
)
from jboot.tuning.smoothing import GRID_BANDWIDTHS, SURFACE_BANDWIDTHS, SURFACE_SPAN, WIDEST_GRID


class Selected(NamedTuple):
    """Arrays end in an axis of curves. Local selectors have an axis of cells before it."""

    grid: Array
    criterion: Array
    bandwidth: Array
    pilot_bandwidth: Array
    at_edge: Array
    fitted: Array  # at the cells; the pilot's, where the choice is off the grid


@jax.jit
def _at_cells(offsets: Array, masses: Array, bandwidths: Array, method: Method) -> Smoother:
    asked = jnp.broadcast_to(bandwidths[:, None], (len(bandwidths), len(offsets)))
    return smoother(offsets, masses, widened(offsets, masses, asked, method), method)


class Grid:
    """Smoothers at the cells for each bandwidth of a log grid."""

    def __init__(self, cells: Cells, method: Method) -> None:
        d = cells.x.shape[1]
        self.cells, self.method, self.terms = cells, method, n_terms(d, method.degree)
        self.offsets = cells.x[None] - cells.x[:, None]
        self.masses = kernel_masses(cells, method)[None]
        distance = nearest(self.offsets, cells.mass[None], self.terms + 1)[:, -1]
        low = 1.2 * jnp.exp(dot(cells.mass, jnp.log(distance + 1e-30)) / cells.mass.sum())
        span = jnp.ptp(cells.x, axis=0).max()
        span = span if d == 1 else 2 * jnp.minimum(span, SURFACE_SPAN)
        high = jnp.clip(span, 2 * low, WIDEST_GRID * low)
        steps = jnp.linspace(0, 1, GRID_BANDWIDTHS if d == 1 else SURFACE_BANDWIDTHS)
        self.bandwidths = relative_width(method.kernel) * low * (high / low) ** steps

    def map[T](self, function: Callable[[Smoother], T]) -> T:
        """Stack `function(smoother)`, which takes and returns a first axis of bandwidths."""

        def chunk(index: jax.Array) -> T:
            asked = take(self.bandwidths, index)
            return function(_at_cells(self.offsets, self.masses, asked, self.method))

        size, _, d = self.offsets.shape
        # A byte an entry, not four: products need larger chunks than a core's cache holds.
        return map_batches(chunk, len(self.bandwidths), size * size * (1 if d == 1 else self.terms))

    def on_edge(self, index: Array) -> Array:
        return (index == 0) | (index == len(self.bandwidths) - 1)


def picked(values: Array, index: Array) -> Array:
    """From (bandwidths, cells, curves), the bandwidth `index` (cells or 1, curves)."""
    return jnp.take_along_axis(values, index[None], axis=0, mode="promise_in_bounds")[0]


def global_choice(grid: Grid, rule: str, effect: Array | None = None) -> tuple[Selected, Array]:
    """The bandwidth by "cv" or "aicc", and the fits at every bandwidth.

    Each curve's rows count as fewer by its design `effect`.
    """
    cells = grid.cells
    n = cells.count.sum()

    def score(smoother: Smoother) -> tuple[Array, Array]:
        fits = apply(smoother.weights, cells.y)
        squares = cells.squares[None] + cells.mass[None, :, None] * (cells.y[None] - fits) ** 2
        own = smoother.leverage * grid.masses
        if rule == "cv":  # leaving a row out divides its residual by 1 - its own weight
            rest = jnp.maximum(1 - divide_or_zero(own, cells.count[None]), 1e-4)
            alone = (rest <= 1e-4)[..., None]  # such a row cannot be predicted from its window
            return jnp.where(alone, 1.0, squares / rest[..., None] ** 2).sum(axis=1) / n, fits
        freedom = own.sum(axis=1, keepdims=True)
        worth = n if effect is None else n / effect[None]
        penalty = 2 * (freedom + 1) / jnp.maximum(worth - freedom - 2, 1e-3)
        return jnp.log(squares.sum(axis=1) / n + 1e-30) + 1 + penalty, fits

    criterion, fits = grid.map(score)
    best = criterion.argmin(axis=0)
    chosen = grid.bandwidths[best]
    fitted = picked(fits, best[None])
    return Selected(grid.bandwidths, criterion, chosen, chosen, grid.on_edge(best), fitted), fits


def choose_plug_in(cells: Cells, method: Method) -> Selected:
    """Minimise the asymptotic MISE, with θ'' from a cross-validated local cubic."""
    grid = Grid(cells, Method(method.kernel, 3))
    pilot, _ = global_choice(grid, "cv")
    n, span = cells.count.sum(), jnp.ptp(cells.x)
    inner = jnp.abs(cells.x[:, 0] - cells.x.min() - span / 2) <= 0.45 * span

    def one(curve: Array) -> tuple[Array, Array]:
        y, asked = cells.y[:, curve], jnp.full(len(inner), pilot.bandwidth[curve])
        width = widened(grid.offsets, grid.masses, asked, grid.method)
        second = smoother(grid.offsets, grid.masses, width, Method(method.kernel, 3, 2))
        squares = cells.squares[:, curve] + cells.mass * (y - pilot.fitted[:, curve]) ** 2
        variance = squares.sum() / jnp.maximum(n - 0.8 * dot(second.leverage, cells.mass), 1)
        return variance, dot(jnp.where(inner, cells.mass, 0.0), dot(second.weights, y) ** 2) / n

    variance, curvature = map_items(one, cells.y.shape[1])
    canonical, reach = constants(method.kernel).canonical, grid.bandwidths[-1]
    best = canonical * ((variance * span + 1e-30) / (n * curvature + 1e-30)) ** 0.2
    steps = jnp.linspace(0, 1, GRID_BANDWIDTHS)
    candidates = grid.bandwidths[0] / 2 * (2 * reach / grid.bandwidths[0]) ** steps
    relative = candidates[:, None] / canonical
    moment = constants(method.kernel).variance
    risk = moment**2 * (
        candidates[:, None] ** 4 * curvature[None] / 4
        + canonical**4 * variance[None] * span / (n * relative)
    )
    chosen = jnp.clip(best, candidates[0], reach)
    return Selected(candidates, risk, chosen, pilot.bandwidth, chosen != best, pilot.fitted)


def pilot_squares(cells: Cells, pilot: Array) -> Array:
    """Each cell's weighted sum of squared residuals."""
    return cells.squares + cells.mass[:, None] * (cells.y - pilot) ** 2


def exact_risk(pilot: Array, variance: Array, smoother: Smoother) -> Array:
    """The limit of infinitely many resamples: the fit is linear in y, so this is closed form."""
    bias = apply(smoother.weights, pilot) - pilot[None]
    return bias**2 + apply(smoother.weights**2, variance)


def choose_on_surface(cells: Cells, method: Method, effect: Array) -> Selected:
    """The adaptive rule for two or three regressors: one degree, and a soft-minimum scale."""
    grid = Grid(cells, method)
    first, _ = global_choice(grid, "aicc", effect)
    d, used = cells.x.shape[1], (cells.mass > 0).astype(float)
    neighbours = min(len(used), 8 + math.isqrt(9 * len(used)))
    reach = nearest(grid.offsets, cells.mass[None], neighbours)[:, -1:]
    around = jnp.exp(-((grid.offsets**2).sum(axis=-1) / (reach**2 * d + 1e-30)) * 2) * used[None]
    around /= around.sum(axis=1, keepdims=True)
    squares = divide_or_zero(pilot_squares(cells, first.fitted), cells.count[:, None])
    pooled = 0.7 * dot(around, squares) + 0.3 * dot(used, squares)[None] / used.sum()
    variance = divide_or_zero(pooled, cells.mass[:, None])

    risk = functools.partial(exact_risk, first.fitted, 1.2 * variance * effect[None])
    criterion = jax.vmap(functools.partial(dot, around))(grid.map(risk)) + 1e-30
    weights = jax.nn.softmax(-8 * criterion / criterion.min(axis=0, keepdims=True), axis=0)
    chosen = jnp.exp((weights * jnp.log(grid.bandwidths)[:, None, None]).sum(axis=0))
    at_edge = (weights[0] > 0.9).any(axis=0)
    return Selected(grid.bandwidths, criterion, chosen, first.bandwidth, at_edge, first.fitted)
