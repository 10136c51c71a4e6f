"""Sorted rows that share their x: replicates, which show the noise, and copies, which do not."""

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, cast_to_compute_dtype, divide_or_zero, stop_gradient, take
from jboot._core.sorting import sort_values
from jboot.smoothing.cells import sums_by
from jboot.smoothing.partition import Partition, differs, numbered
from jboot.smoothing.rows import Rows
from jboot.tuning.smoothing import EXPECTED_CHANGES, MOST_MIXED_COPIES, UNSHARED_VALUES


def levels(rows: Rows) -> Partition:
    """The rows by their distinct x."""
    return Partition.of(numbered(differs(rows.x)), len(rows.x))


def _repeats(rows: Rows) -> Array:
    """Equal rows are copies, unless y is so coarse that they would coincide by chance."""
    used, y, (level, first) = cast_to_compute_dtype(rows.mass > 0), rows.y[:, 0], levels(rows)
    run = numbered(differs(rows.x) | differs(rows.y))
    repeats = jnp.maximum(take(sums_by(run, used, len(y)), run), 1)
    n, distinct = used.sum(), (used / repeats).sum()

    # Chance would let y change within a level about as often as from one level to the next.
    size, kinds = sums_by(level, jnp.stack([used, used / repeats], axis=1), len(y)).T
    at_levels = take(y, jnp.minimum(first, len(y) - 1))
    changes = ((at_levels[1:] != at_levels[:-1]) & (size[1:] > 0)).sum(dtype=float)
    expected = (size > 1).sum(dtype=float) * changes / (size > 0).sum(dtype=float)
    too_steady = (expected >= EXPECTED_CHANGES) & ((kinds > 1.5).sum(dtype=float) < expected / 4)

    # Among true replicates, chance would repeat the same values at other levels too.
    values = sort_values(jnp.where(used > 0, y, y[0]))
    unshared = (values[1:] != values[:-1]).sum(dtype=float) + 1 > UNSHARED_VALUES * distinct
    few = (used * repeats).sum() < MOST_MIXED_COPIES * n
    return jnp.where(too_steady | (unshared & few), repeats, 1.0)


def multiplicity(rows: Rows) -> Array:
    """How many times each row was given."""
    return stop_gradient(rows).if_tied(_repeats, lambda distinct: jnp.ones_like(distinct.mass))


def copy_effect(rows: Rows, copies: Array) -> Array:
    """The factor by which copies raise the variance of a mean."""
    return divide_or_zero((rows.mass * copies).sum(), rows.mass.sum())


def pure_error(rows: Rows, copies: Array) -> tuple[Rows, Array, Array, Array]:
    """One row for each level; its variance within, and degrees of freedom; and each row's level."""
    (level, first), n = levels(rows), len(rows.x)
    first, mass = jnp.minimum(first, n - 1), (rows.mass / copies)[:, None]
    origin = stop_gradient(take(rows.y, first))
    dy = rows.y - take(origin, level)
    terms = [mass, cast_to_compute_dtype(mass > 0) / copies[:, None], mass * dy, mass * dy**2]
    sums = sums_by(level, jnp.concatenate(terms, axis=1), n)
    mass, count, dy, squares = jnp.split(sums, [1, 2, 2 + dy.shape[1]], axis=1)
    freedom, shift = jnp.maximum(jnp.round(count) - 1, 0), divide_or_zero(dy, mass)
    means = rows._replace(
        x=take(rows.x, first), y=origin + shift, mass=mass[:, 0], n_used=level[-1] + np.int32(1)
    )
    return means, divide_or_zero(jnp.maximum(squares - dy * shift, 0), freedom), freedom, level
