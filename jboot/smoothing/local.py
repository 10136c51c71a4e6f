"""Local polynomial fits, as the weights that they put on the cells."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jboot._core.arrays import Array, divide_or_zero, dot, einsum
from jboot._core.linalg import solve_symmetric
from jboot.smoothing.cells import Cells
from jboot.smoothing.kernels import constants, profile, relative_width
from jboot.tuning.smoothing import LARGEST_LEVERAGE, RESIDUAL_POWER

PRIESTLEY_CHAO, AVERAGED = -1, -2  # in place of a degree; the latter mixes degrees 1 and 3


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Method:
    """What is fitted in each window."""

    kernel: str
    degree: int
    derivative: int = 0


class Smoother(NamedTuple):
    """Weights (..., cells) that give the fit, and the weight of a unit mass at the point itself."""

    weights: Array
    leverage: Array
    damped: Array


def residual_share(leverage: Array) -> Array:
    """The share of its error's variance that a residual keeps: 1 - 2 lᵢᵢ + Σⱼ lᵢⱼ², about."""
    return jnp.maximum(1 - leverage, 1e-4) ** RESIDUAL_POWER


def apply(operator: Array, columns: Array) -> Array:
    """A stack of smoothers (..., cells) times (cells, curves), as one product."""
    if columns.shape[1] == 1:  # XLA's matrix-vector kernel is several times slower on CPUs
        return apply(operator, jnp.pad(columns, ((0, 0), (0, 1))))[..., :1]
    return dot(operator.reshape(-1, operator.shape[-1]), columns).reshape(*operator.shape[:-1], -1)


def _powers(d: int, degree: int) -> list[tuple[int, ...]]:
    every = itertools.product(range(max(degree, 0) + 1), repeat=d)
    return sorted((powers for powers in every if sum(powers) <= max(degree, 0)), key=sum)


def n_terms(d: int, degree: int) -> int:
    return math.comb(max(degree, 0) + d, d)


def nearest(offsets: Array, mass: Array, count: int) -> Array:
    """Distances (..., count) to the nearest cells, given `offsets` (..., cells, d) to all."""
    distance = jnp.abs(offsets).max(axis=-1)
    farthest = jnp.where(mass > 0, distance, 0.0).max(axis=-1, keepdims=True)
    return -jax.lax.top_k(-jnp.where(mass > 0, distance, farthest), count)[0]


def on_a_line(
    u: Array, weights: Array, degrees: list[int], derivative: int, spread: Array | None = None
) -> list[Smoother]:
    """The fits at u = 0 by polynomials that are orthogonal under the `weights` (..., cells).

    Their three-term recurrence needs no solve, is stable in float32, and gives every degree.
    `spread` is the variance of u in each cell.
    """
    mass = weights.sum(axis=-1)
    ridge, zero = 0.01 * jnp.finfo(u.dtype).eps * mass + 1e-30, jnp.zeros_like(mass)
    inverse, pull = 1 / (mass + ridge), zero  # 1 / norm, and the ratio of the last two norms
    before, current = 0.0, 1.0
    at_zero_before, at_zero = [zero] * 3, [zero + 1, zero, zero]  # value and two derivatives
    combined, leverage, excess, factor, fits = 0.0, zero, zero + 1, inverse, []
    # A merged cell's mean exceeds the curve at its centroid by half its variance times the bend.
    blur = zero if spread is None or derivative else (weights * spread).sum(axis=-1) * inverse / 2
    for degree in range(max(degrees) + 1):
        if degree:
            shift = (weights * u * current**2).sum(axis=-1) * inverse
            before, current = current, (u - shift[..., None]) * current - pull[..., None] * before
            at_zero_next = [
                order * at_zero[order - 1] - shift * at_zero[order] - pull * at_zero_before[order]
                for order in range(3)
            ]
            at_zero_before, at_zero = at_zero, at_zero_next
            norm = (weights * current**2).sum(axis=-1) + ridge
            inverse, pull = 1 / norm, norm * inverse
            # A term that extrapolates from bunched points would be wild; fade it and the rest.
            excess = jnp.maximum(excess, at_zero[0] ** 2 * inverse / LARGEST_LEVERAGE)
            factor = inverse / excess
        combined += (factor * (at_zero[derivative] - blur * at_zero[2]))[..., None] * current
        leverage += factor * at_zero[0] ** 2
        if degree in degrees:
            fits.append(Smoother(weights * combined, leverage, excess > 1))
    return fits


def _on_a_surface(u: Array, weights: Array, degree: int) -> Smoother:
    d, shape = u.shape[-1], weights.shape[:-1]
    basis = jnp.stack(
        [math.prod(u[..., j] ** k for j, k in enumerate(powers)) for powers in _powers(d, degree)],
        -1,
    )
    terms = basis.shape[-1]
    gram = einsum("...ni,...nj->ij...", basis * weights[..., None], basis).reshape(terms, terms, -1)
    first = jnp.broadcast_to(jnp.eye(terms)[:, :1], gram.shape[1:])
    solution = solve_symmetric(gram, first).solution
    mean = first * divide_or_zero(1.0, gram[0, :1])
    damping = 1 / jnp.maximum((solution - mean)[:1] / LARGEST_LEVERAGE, 1.0)
    solution = (mean + damping * (solution - mean)).T.reshape(*shape, terms)
    combined = (basis * solution[..., None, :]).sum(axis=-1)
    return Smoother(weights * combined, solution[..., 0], damping.reshape(shape) < 1)


def smoother(offsets: Array, mass: Array, bandwidth: Array, method: Method) -> Smoother:
    """The method's smoother: at degree 0, Kim's equation (3).

    `offsets` (..., cells, d) run from the points to the cells, whose masses are (..., cells).
    `bandwidth` is (...), or has more axes in front.
    """
    extra = (None,) * (bandwidth.ndim - offsets.ndim + 2)
    offsets, mass = offsets[extra], mass[extra]
    kernel = profile(method.kernel, offsets * (1 / bandwidth)[..., None, None]).prod(axis=-1)
    if method.degree == PRIESTLEY_CHAO:  # `mass` holds the spacings here
        height = 1 / (bandwidth * constants(method.kernel).area)
        return Smoother(kernel * mass * height[..., None], height, height < 0)
    extent = jnp.where(mass[..., None] > 0, jnp.abs(offsets), 0.0).max(axis=(-1, -2))
    unit = jax.lax.stop_gradient(jnp.minimum(bandwidth, jnp.maximum(extent, 1e-12)))
    u = jnp.clip(offsets * (1 / unit)[..., None, None], -5, 5)
    if offsets.shape[-1] > 1:
        return _on_a_surface(u, kernel * mass, method.degree)
    (fit,) = on_a_line(u[..., 0], kernel * mass, [method.degree], method.derivative)
    return fit._replace(weights=fit.weights / unit[..., None] ** method.derivative)


def kernel_masses(cells: Cells, method: Method) -> Array:
    """What multiplies the kernel: the cells' masses, or for Priestley-Chao their spacings."""
    if method.degree != PRIESTLEY_CHAO:
        return cells.mass
    gaps = jnp.diff(cells.x[:, 0])
    left, right = jnp.pad(gaps, (1, 0)), jnp.pad(jnp.where(cells.mass[1:] > 0, gaps, 0.0), (0, 1))
    sides = (left > 0).astype(float) + (right > 0).astype(float)
    return jnp.where(cells.mass > 0, divide_or_zero(left + right, sides), 0.0)


def widened(offsets: Array, mass: Array, bandwidth: Array, method: Method) -> Array:
    """`bandwidth`, made wider where its window holds fewer distinct x than the fit has terms."""
    terms = n_terms(offsets.shape[-1], method.degree)
    distance = nearest(offsets, mass, terms + 1)[(None,) * (bandwidth.ndim - offsets.ndim + 2)]
    enough = bandwidth * min(constants(method.kernel).reach, 3) > distance[..., -2]
    return jnp.where(enough, bandwidth, 1.5 * relative_width(method.kernel) * distance[..., -1])
