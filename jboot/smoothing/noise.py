"""The noise, judged without a fit: pseudo-residuals, and the variance function."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, compute_safe_sqrt, divide_or_zero, dot, take
from jboot._core.devices import dispatch_by_backend
from jboot._core.variance import MIN_VARIANCE, VARIANCE_GROUPS
from jboot.smoothing.rows import Rows
from jboot.smoothing.ties import copy_effect, multiplicity, pure_error
from jboot.tuning.smoothing import POOLED_ROWS, VARIANCE_WIDTHS


def pseudo_residuals(x: Array, y: Array, mass: Array, n: Array, order: int) -> jax.Array:
    """Divided differences of `n` sorted rows, scaled to the noise of one unit of mass.

    They cancel a polynomial of degree `order` - 1, and so show the noise without any fit. Order 2
    is that of Gasser, Sroka and Jennen-Steinmetz (1986). The end rows repeat their neighbours'.
    """
    rows = [slice(j, len(x) - order + j) for j in range(order + 1)]
    if order == 1:  # the spacings cancel
        precision = mass[1:] * mass[:-1] / (mass[1:] + mass[:-1] + 1e-15)
        inner = (y[1:] - y[:-1]) * jnp.sqrt(precision + 1e-30)[:, None]
    else:
        inverse = divide_or_zero(1.0, x[rows[-1]] - x[rows[0]])
        # The last term parts tied rows, whose difference then dominates.
        place = [(x[row] - x[rows[0]]) * inverse + 1e-3 * j for j, row in enumerate(rows)]
        factors = [
            1 / math.prod(own - other for other in place if other is not own) for own in place
        ]
        spread = divide_or_zero(1.0, mass)
        scale = divide_or_zero(
            (mass[rows[-1]] > 0).astype(x.dtype),
            compute_safe_sqrt(
                sum(f * f * spread[row] for f, row in zip(factors, rows, strict=True))
            ),
        )
        inner = sum((f * scale)[:, None] * y[row] for f, row in zip(factors, rows, strict=True))
    row = jnp.arange(len(x), dtype=np.int32)
    inner = take(inner, jnp.maximum(jnp.minimum(row - (order + 1) // 2, n - 1 - order), 0))
    return jnp.where(row[:, None] < n, inner, 0.0)


def noise_squares(rows: Rows, order: int) -> tuple[Array, Array]:
    """For each sorted row, an estimate of the variance of a unit mass there; and the `copy_effect`.

    Rows that share an x share the variance among them or, if they are copies, one pseudo-residual.
    """

    def by_differences(rows: Rows) -> tuple[Array, Array]:
        return pseudo_residuals(rows.x[:, 0], rows.y, rows.mass, rows.n_used, order) ** 2, jnp.ones(
            ()
        )

    def by_levels(rows: Rows) -> tuple[Array, Array]:
        copies = multiplicity(rows)
        means, within, freedom, level = pure_error(rows, copies)
        pooled = divide_or_zero(dot(freedom.T, within), freedom.sum())
        between = jnp.where(means.n_used > order, by_differences(means)[0], pooled)
        squares = take(jnp.where(freedom > 0, within, between), level)
        return jnp.where(rows.mass[:, None] > 0, squares, 0.0), copy_effect(rows, copies)

    squares, copies = rows.if_tied(by_levels, by_differences)
    return squares * (copies * rows.noise_factor[None] ** 2), copies


def total(values: Array) -> Array:
    """The sum along the first axis, as a product: XLA compiles a long sum as three CPU kernels."""
    flat = values.reshape(len(values), -1)
    return dot(np.ones(len(values), values.dtype), flat).reshape(values.shape[1:])


def _summed(kernels: Array, totals: Array) -> Array:
    """Their product. For one curve, an accelerator need not store the kernels."""
    if totals.shape[1] > 2:
        return dot(kernels, totals)
    return dispatch_by_backend(
        dot, lambda k, t: (k[:, None] * t.T[None]).sum(axis=-1), kernels, totals
    )


def variance_function(squares: Array, count: Array, used: Array, step: Array) -> jax.Array:
    """The variance of one unit of mass in each cell, from sums of `squares` (cells, curves).

    Smooths of several widths, the widest a constant, are averaged by their cross-validated
    likelihood. So equal variances cost almost nothing, and unequal ones are found. A discrete y
    is given half a `step` more in each window, so that a run of equal values is not taken as exact.
    """
    group = -(-len(count) // VARIANCE_GROUPS)
    index = group * jnp.arange(len(count) // group, dtype=float)
    distance = jnp.abs(index[:, None] - index[None])
    count = count[:, None]
    widths = jnp.asarray(VARIANCE_WIDTHS, float)[:, None, None] * used
    kernels = jnp.maximum(1 - distance[None] ** 2 * (2.5 * widths + 3) ** -2, 0.0) ** 2
    # Neighbouring pseudo-residuals share rows, so they are left out too.
    left_out = np.array([-1, 2], count.dtype)[:, None, None, None]
    kernels = jnp.where(distance[None, None] > left_out, kernels[None], 0.0)
    totals = jnp.concatenate([squares, count], axis=1).reshape(len(index), group, -1).sum(axis=1)
    sums = _summed(kernels.reshape(-1, len(index)), totals).reshape(
        2, len(VARIANCE_WIDTHS), len(index), -1
    )
    full, held_out = jnp.repeat(
        divide_or_zero(sums[..., :-1] + step[None, None, None] ** 2 / 2, sums[..., -1:])
        + MIN_VARIANCE,
        group,
        axis=2,
    )
    # Student's loss, 6 degrees of freedom: a jump in the curve is not evidence of unequal variance.
    mean = divide_or_zero(squares, count)[None]
    loss = jnp.log(held_out) + 7 * jnp.log1p(mean / (6 * held_out))
    score = dot(jnp.minimum(count[:, 0], 4), loss)[:, None]
    prior = np.linspace(-1.5, 0, len(VARIANCE_WIDTHS), dtype=loss.dtype)[:, None, None]
    smooth = (jax.nn.softmax(prior - score / 4, axis=0) * full).sum(axis=0)
    return (squares + POOLED_ROWS * smooth) / (count + POOLED_ROWS)
