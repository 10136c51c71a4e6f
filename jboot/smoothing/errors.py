"""What a fit's residuals show of the errors: their variance, dependence and distribution."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
)
from jboot._core.batching import map_items
from jboot._core.compilation import jit_with_cache
from jboot._core.distributions import compute_normal_quantile, compute_t_quantile
from jboot._core.variance import choose_step_count
from jboot._resampling.intervals import compute_quantiles
from jboot.smoothing.curve import Curve
from jboot.smoothing.dependence import Dependence
from jboot.smoothing.local import residual_share
from jboot.smoothing.rows import Rows
from jboot.smoothing.ties import copy_effect, multiplicity
from jboot.smoothing.variance import VarianceFunction
from jboot.tuning.smoothing import COUNT_NOISE


class Errors(NamedTuple):
    """Of one curve. Vectors follow the sorted rows."""

    residuals: Array
    freedom: Array  # the share of its error that each residual keeps
    variance: VarianceFunction
    copies: Array  # the factor by which they, and missing outliers, raise the variance of a fit
    effect: Array  # and that by which all dependence does
    effect_freedom: Array


class Residuals(NamedTuple):
    """Of the reference fit to every curve, on its sorted rows."""

    rows: Rows
    values: Array
    leverages: Array
    usable: Array
    copies: Array
    dependence: Dependence | None

    @staticmethod
    def of(reference: Curve, outliers: Array | None, dependence: Dependence | None) -> Residuals:
        rows, (values, leverages) = reference.rows, reference.residuals()
        usable = jnp.broadcast_to(rows.mass[:, None] > 0, values.shape)
        usable = usable if outliers is None else usable & ~outliers
        leverages = jnp.broadcast_to(leverages, values.shape) * rows.mass[:, None]
        values = jnp.where(usable, values, 0.0)
        return Residuals(
            rows, values, leverages, cast_to_compute_dtype(usable), multiplicity(rows), dependence
        )

    def errors(self, curve: Array, odds: Scalar) -> Errors:
        rows, (values, leverages, usable) = self.rows, (part[:, curve] for part in self[1:4])
        squares, freedom = rows.mass * values**2, usable * residual_share(leverages * self.copies)
        effect = copies = (
            copy_effect(rows, self.copies) * cast_to_compute_dtype(rows.n_used) / usable.sum()
        )
        sureness: Array = jnp.full((), np.inf)
        if self.dependence is not None:
            long_run, sureness = self.dependence.long_run(rows, values, leverages.sum())
            effect = jnp.maximum(divide_or_zero(long_run * freedom.sum(), squares.sum()), copies)
        least = COUNT_NOISE * rows.step[curve]
        variance = VarianceFunction.of(rows, squares, freedom, least, 1 / effect, odds)
        return Errors(values, freedom, variance, copies, effect, sureness)


@jit_with_cache()
def noise_factor(curve: Curve, dependence: Dependence, least: Array) -> Array:
    """The `Rows.noise_factor` that allows for the dependence which these residuals show."""
    rows, (residuals, leverages) = curve.rows, curve.residuals()
    dependence = dependence.sorted(curve.order)
    terms = dot(rows.mass, jnp.broadcast_to(leverages, residuals.shape))
    long_run = map_items(
        lambda j: dependence.long_run(rows, residuals[:, j], terms[j])[0], len(terms)
    )
    assumed = dot(rows.mass, curve.noise(rows.x) ** 2) / rows.mass.sum()
    return jnp.maximum(
        rows.noise_factor * compute_safe_sqrt(divide_or_zero(long_run, assumed)), least
    )


@jit_with_cache()
def new_errors(
    reference: Curve,
    outliers: Array | None,
    dependence: Dependence | None,
    points: Array,
    level: Array,
) -> Array:
    """The two quantiles (2, points, curves) of a new row's distance from the reference fit.

    Each residual is scaled by a variance that it had no part in, so a new one is like any of them.
    """
    residuals, rows = Residuals.of(reference, outliers, dependence), reference.rows
    tails = jnp.stack([1 - level, 1 + level]) / 2
    steps = choose_step_count(cast_to_compute_dtype(rows.n_used))
    leverages = jnp.broadcast_to(reference.leverages(points), (len(points), rows.y.shape[1]))

    def one(curve: jax.Array) -> Array:
        errors = residuals.errors(curve, steps)
        variance, share = errors.variance(rows.x)
        scores = errors.residuals * compute_safe_sqrt(
            divide_or_zero(rows.mass, errors.freedom * variance)
        )
        share = 2 * share - 1 / errors.freedom.sum()  # each step took a place as well as a height
        own = jnp.minimum(errors.freedom * share * residuals.copies, 0.5)
        scores /= jnp.sqrt(jnp.maximum((1 - own * scores**2) / (1 - own), 0.01))
        count = jnp.maximum(residuals.usable[:, curve].sum() / errors.effect, 2)
        ranks = ((tails * (count + 1) - 1) / (count - 1)).clip(0, 1)
        ends = compute_quantiles(jnp.where(errors.freedom > 0, scores, np.nan), ranks)
        # Beyond the most extreme row, the tail is taken to be a normal one.
        wanted, seen = (compute_normal_quantile(p) for p in (tails[1], count / (count + 1)))
        ends *= jnp.maximum(compute_t_quantile(wanted, count) / compute_t_quantile(seen, count), 1)
        spread = errors.variance(points)[0] * (1 + errors.effect * leverages[:, curve])
        return ends[:, None] * compute_safe_sqrt(spread)[None]

    return jnp.moveaxis(map_items(one, rows.y.shape[1]), 0, -1)
