"""The ABC interval of DiCiccio and Efron (1992), with derivatives by autodiff."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jboot._core.arrays import (
    Array,
    PyTree,
    cast_to_compute_dtype,
    cast_to_float,
    compute_norm,
    divide_or_zero,
    dot,
    get_namespace,
    suppress_float_warnings,
)
from jboot._core.batching import map_items
from jboot._core.compilation import jit_with_cache
from jboot._core.distributions import compute_normal_cdf, compute_normal_quantile
from jboot._core.functions import use_full_precision
from jboot._core.pytree import flatten_components
from jboot._core.random import derive_key, draw_multipliers
from jboot._core.tracing import convert_to_input_array_type
from jboot._resampling.jackknife import MAX_UNITS, compute_acceleration

type WeightedStatistic = Callable[[Array], PyTree]  # of n row weights

_TRACE_SAMPLE_COUNT = 256  # of Hutchinson's estimator of the Hessian's trace, beyond MAX_UNITS rows


def _evaluate_perturbed(statistic: WeightedStatistic, change: Array) -> Array:
    """Return the flattened statistic at equal weights plus `change`."""
    with use_full_precision():
        return flatten_components(statistic(1 / len(change) + change))


def _compute_second_derivative(statistic: WeightedStatistic, direction: Array) -> Array:
    def compute_slope(change: Array) -> Array:
        return jax.jvp(lambda at: _evaluate_perturbed(statistic, at), (change,), (direction,))[1]

    return jax.jvp(compute_slope, (jnp.zeros_like(direction),), (direction,))[1]


@jit_with_cache(1)
def _expand_statistic(statistic: WeightedStatistic, n: int) -> tuple[Array, Array, Array]:
    """Return the value (k,), the influences (k, n) and the bias (k,)."""

    def compute_curvature(index: Array) -> Array:
        if n <= MAX_UNITS:
            direction = jax.nn.one_hot(index, n, dtype=float) * n**0.5
        else:
            direction = draw_multipliers(derive_key(jnp.zeros(2, "uint32"), index), n, "rademacher")
        return _compute_second_derivative(statistic, (direction - direction.mean()) / n)

    curvatures = map_items(compute_curvature, n if n <= MAX_UNITS else _TRACE_SAMPLE_COUNT)
    jacobian = jax.jacrev(lambda at: _evaluate_perturbed(statistic, at))(jnp.zeros(n))
    influences = (jacobian - jacobian.mean(axis=1, keepdims=True)) / n
    return _evaluate_perturbed(statistic, jnp.zeros(n)), influences, curvatures.mean(axis=0) / 2


@jit_with_cache()
def _compute_second_derivatives(statistic: WeightedStatistic, directions: Array) -> Array:
    return map_items(
        lambda i: _compute_second_derivative(statistic, directions[i]), len(directions)
    )


@jit_with_cache()
def _evaluate_steps(statistic: WeightedStatistic, directions: Array, steps: Array) -> Array:
    """Return (ends, m, k), for `directions` (m, n) and `steps` (ends, m)."""

    def evaluate_direction(i: Array) -> Array:
        return jax.vmap(lambda t: _evaluate_perturbed(statistic, t * directions[i]))(steps[:, i])

    return map_items(evaluate_direction, len(directions)).swapaxes(0, 1)


def _compute_steps(acceleration: Array, curvature: Array, normal_scores: Array) -> Array:
    """Return the ends' distances along the least favourable direction, in standard errors."""
    level = 2 * compute_normal_cdf(acceleration) * compute_normal_cdf(-curvature)
    xp = get_namespace(level)
    z = compute_normal_quantile(xp.clip(xp.nan_to_num(level), 1e-6, 1 - 1e-6)) + normal_scores
    return xp.where(xp.isnan(level), xp.nan, z / (1 - acceleration * z) ** 2)


@suppress_float_warnings
def compute_abc_ends(
    statistic: WeightedStatistic, n: int, offset: Any, normal_scores: Array, transform: Any
) -> Array:
    """Return the ends (scores, m) for `transform(statistic + offset)`; None is the identity.

    The chain rule keeps the transform out of the programs, so that it may be written in NumPy.
    """

    def call_program(program: Callable[..., PyTree], *arrays: Array) -> PyTree:
        output = program(statistic, *map(cast_to_compute_dtype, arrays))
        return convert_to_input_array_type(output, transform.estimate) if transform else output

    value, influences, bias = call_program(lambda statistic: _expand_statistic(statistic, n))
    xp, value = get_namespace(value, transform), value + offset
    if transform:
        inner, bias = xp.nan_to_num(influences), xp.nan_to_num(bias)
        jacobian = transform.compute_jacobian(value, compute_norm(inner.T))
        outer_bias = (
            transform.differentiate_along(value[None], n**0.5 * inner.T)[1].mean(axis=0) / 2
        )
        influences, bias = dot(jacobian, inner), dot(jacobian, bias) + outer_bias
    error, acceleration = compute_norm(influences.T), compute_acceleration(influences.T)
    directions = divide_or_zero(influences, n * error[:, None])

    second = call_program(_compute_second_derivatives, directions)
    curvature = second.diagonal() / 2
    if transform:
        outer = transform.differentiate_along(value[None], n * dot(directions, inner.T))[1]
        curvature = ((jacobian * xp.nan_to_num(second)).sum(axis=1) + outer.diagonal()) / 2
    scaled_bias, scores = divide_or_zero(bias - curvature, error), cast_to_float(normal_scores)
    steps = _compute_steps(acceleration[None], scaled_bias[None], scores[:, None])

    apply = transform or (lambda values: values)
    values = call_program(_evaluate_steps, directions, steps)
    ends = apply(values + xp.broadcast_to(offset, values.shape)).diagonal(axis1=1, axis2=2)
    # Far out, some weights are negative. If the statistic has no value there, its expansion has.
    expansion = apply(value)[None] + steps * (error[None] + steps * curvature[None])
    return get_namespace(ends).where(get_namespace(ends).isfinite(ends), ends, expansion)


@jit_with_cache(1)
def compute_plain_abc_ends(statistic: WeightedStatistic, n: int, normal_scores: Array) -> Array:
    return compute_abc_ends(statistic, n, 0.0, normal_scores, None)
