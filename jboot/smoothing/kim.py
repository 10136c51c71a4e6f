"""The selector of Kim, *Variable Bandwidth Selection for Kernel Regression*, sections 2.2, 2.3."""

import functools

import jax
import jax.numpy as jnp

from jboot._core.arrays import Array, divide_or_zero, dot, einsum, take
from jboot._core.batching import map_items
from jboot._core.random import derive_key, draw_multipliers, draw_rows
from jboot.bandwidth import Bootstrap
from jboot.smoothing.cells import Cells, sums_by
from jboot.smoothing.local import Method, Smoother, apply
from jboot.smoothing.rows import Rows
from jboot.smoothing.selectors import (
    Grid,
    Selected,
    exact_risk,
    global_choice,
    picked,
    pilot_squares,
)
from jboot.tuning.smoothing import COVARIANCE_CELLS, COVARIANCE_CURVES


def _centred(residuals: Array, mass: Array) -> Array:
    """ε̂ᵢ = ε̃ᵢ - mean ε̃."""
    return residuals - dot(mass, residuals)[None] / mass.sum()


def _resampled_errors(
    selector: Bootstrap, rows: Rows, cell: Array, cells: Cells, pilot: Array
) -> Array:
    """Each cell's mean of ε̂*, (resamples, cells, curves)."""
    size, used = len(rows.mass), rows.mass > 0
    residuals = rows.y - take(pilot, cell)
    root_mass = jnp.sqrt(jnp.where(used, rows.mass, 1.0))[:, None]
    pool = root_mass * _centred(residuals, rows.mass)

    def one(index: Array) -> Array:
        key = derive_key(jnp.asarray(selector.key), index)
        if selector.wild:
            errors = residuals * draw_multipliers(key, size, "rademacher")[:, None]
        else:
            errors = take(pool, draw_rows(key, size, rows.n_used)) / root_mass
        return divide_or_zero(
            sums_by(cell, rows.mass[:, None] * errors, len(pilot)), cells.mass[:, None]
        )

    return map_items(one, selector.resamples())


def _bmse(pilot: Array, errors: Array, smoother: Smoother) -> Array:
    """BMSE = mean over j of (θ̂*ⱼ(x; h) - θ̂(x; h₀))², where θ̂*ⱼ smooths Y* = θ̂ + ε̂*."""
    responses = jnp.transpose(pilot[None] + errors, (2, 1, 0))

    def one(curve: Array) -> Array:
        misses = apply(smoother.weights, responses[curve]) - pilot[None, :, curve, None]
        return (misses**2).mean(axis=-1)

    return jnp.moveaxis(map_items(one, len(responses)), 0, -1)


def _bmse_by_covariance(pilot: Array, errors: Array, smoother: Smoother) -> Array:
    """The same from the resamples' covariance, whose symmetry halves the work for many curves."""
    weights, size, mean = smoother.weights, len(pilot), errors.mean(axis=0)
    centred = jnp.transpose(errors - mean[None], (2, 1, 0))
    covariance = einsum("kib,kjb->ijk", centred, centred) / len(errors)
    cell, twice = jnp.arange(size), jnp.concatenate([weights, weights], axis=-1)

    def add_diagonal(shift: Array, total: Array) -> Array:
        copies = jnp.where((shift == 0) | (2 * shift == size), 1.0, 2.0)
        pairs = weights * jax.lax.dynamic_slice_in_dim(twice, shift, size, axis=2)
        return total + apply(pairs, copies * covariance[cell, (cell + shift) % size])

    bias = apply(weights, pilot + mean) - pilot[None]
    return jax.lax.fori_loop(0, size // 2 + 1, add_diagonal, bias**2)


def _resampling_variance(cells: Cells, pilot: Array, wild: bool) -> Array:
    """The variance of each cell's mean of ε̂*, over all possible resamples."""
    squares, n = pilot_squares(cells, pilot), cells.count.sum()
    if not wild:
        mean = dot(cells.mass, cells.y - pilot) / n
        squares = cells.count[:, None] * (squares.sum(axis=0) / n - mean**2)[None]
    return divide_or_zero(squares, (cells.mass * cells.count)[:, None])


def choose_bootstrap(
    cells: Cells, method: Method, selector: Bootstrap, rows: Rows, cell: Array
) -> Selected:
    """At each cell, the bandwidth with the least BMSE about the cross-validated fit θ̂(x; h₀)."""
    grid, count = Grid(cells, method), selector.resamples()
    first, fits = global_choice(grid, "cv")
    pilot = first.fitted

    if count:
        many = pilot.shape[1] >= COVARIANCE_CURVES and len(pilot) <= min(
            2 * count, COVARIANCE_CELLS
        )
        errors = _resampled_errors(selector, rows, cell, cells, pilot)
        risk = functools.partial(_bmse_by_covariance if many else _bmse, pilot, errors)
    else:
        variance = _resampling_variance(cells, pilot, selector.wild)
        risk = functools.partial(exact_risk, pilot, variance)

    criterion = grid.map(risk)
    best = criterion.argmin(axis=0)
    chosen, fitted = grid.bandwidths[best], picked(fits, best)
    return Selected(grid.bandwidths, criterion, chosen, first.bandwidth, first.at_edge, fitted)
