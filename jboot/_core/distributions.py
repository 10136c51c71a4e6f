"""The normal, t and chi-square distributions, in NumPy or JAX.

Degrees of freedom may be fractional, traced and differentiated. The quantiles are therefore
polynomials, interpolated once from numerically integrated densities.
"""

import functools
import math
from statistics import NormalDist

import jax
import numpy as np
from numpy.polynomial.chebyshev import chebpts1

from jboot._core.arrays import Array, Scalar, cast_to_float, dot, get_namespace

_KNOTS = chebpts1(12)  # enough for four significant digits
_VANDERMONDE = np.vander(_KNOTS, increasing=True)
_GRID_SIZE = 4096  # of the midpoint rule
_MAX_SCORE = 8.0  # a tail probability of 6e-16

_inverse_cdf = np.frompyfunc(NormalDist().inv_cdf, 1, 1)
_erfc = np.frompyfunc(math.erfc, 1, 1)


def compute_normal_cdf(value: Scalar) -> Array:
    if isinstance(value, jax.Array):
        return jax.scipy.special.ndtr(value)
    return 0.5 * np.asarray(_erfc(-np.asarray(value) / math.sqrt(2)), dtype=float)


def compute_normal_quantile(probability: Scalar) -> Array:
    """Invert `compute_normal_cdf`, for `0 < probability < 1`."""
    if isinstance(probability, jax.Array):
        return jax.scipy.special.ndtri(probability)
    return np.asarray(_inverse_cdf(np.asarray(probability, dtype=float)), dtype=float)


def _compute_powers(value: Array) -> Array:
    """Return the monomials of the interpolating polynomials, (..., knots)."""
    return get_namespace(value).stack([value**power for power in range(len(_KNOTS))], axis=-1)


@functools.cache
def _fit_t_coefficients() -> np.ndarray:
    """Interpolate w / z in 1 / ν and z, where w² = ν log(1 + t² / ν) is nearly χ² for any ν."""
    scores, edges = _MAX_SCORE * (1 + _KNOTS) / 2, np.linspace(1.5 * _MAX_SCORE, 0, _GRID_SIZE)
    w, ratios = (edges[1:] + edges[:-1]) / 2, []
    for inverse_dof in (1 + _KNOTS) / 2:
        tail = np.cumsum(np.exp(-(w**2) / 2) * w / np.sqrt(-np.expm1(-inverse_dof * w**2)))
        log_levels = np.log(2 * compute_normal_cdf(-scores) * tail[-1])
        ratios.append(np.interp(log_levels, np.log(tail), edges[1:]) / scores)
    return np.linalg.solve(_VANDERMONDE, np.linalg.solve(_VANDERMONDE, ratios).T)


def compute_t_quantile(score: Scalar, degrees_of_freedom: Scalar) -> Array:
    """Return Student's quantile at the level Φ(score), for score >= 0. ν < 1 counts as 1."""
    xp = get_namespace(score, degrees_of_freedom)
    z, dof = xp.broadcast_arrays(xp.minimum(score, _MAX_SCORE), xp.maximum(degrees_of_freedom, 1.0))
    by_dof = dot(_compute_powers(2 * z / _MAX_SCORE - 1), cast_to_float(_fit_t_coefficients(), xp))
    w = z * (by_dof * _compute_powers(2 / dof - 1)).sum(axis=-1)
    exponent = w**2 / dof + 1e-15  # keeps the quotient and its gradient finite at 0
    return w * xp.sqrt(xp.expm1(exponent) / exponent)


def compute_chi_square_quantile(probability: float, degrees_of_freedom: Scalar) -> Scalar:
    """Return Wilson and Hilferty's approximation."""
    variance, score = 2 / (9 * degrees_of_freedom), NormalDist().inv_cdf(probability)
    return degrees_of_freedom * (1 - variance + score * variance**0.5) ** 3


@functools.lru_cache(maxsize=8)
def _fit_chi_square_coefficients(count: int) -> np.ndarray:
    """Interpolate the quantiles of log(χ² / ν) in 1 / √ν, as (knots, count)."""
    levels, quantiles = (np.arange(count) + 0.5) / count, []
    for dof in (2 / (1 + _KNOTS)) ** 2:
        radius = 10 / dof**0.5 + 40 / dof  # each tail beyond holds less than 1e-9
        edges = np.linspace(-radius, np.log1p(radius), _GRID_SIZE)
        midpoints = (edges[1:] + edges[:-1]) / 2
        cdf = np.cumsum(np.r_[0, np.exp(dof / 2 * (midpoints - np.expm1(midpoints)))])
        quantiles.append(np.interp(levels, cdf / cdf[-1], edges))
    return np.linalg.solve(_VANDERMONDE, quantiles)


def compute_mean_square_quantiles(degrees_of_freedom: Array, count: int) -> Array:
    """Return the quantiles of χ² / ν at `count` evenly spaced levels, as (count, *ν.shape)."""
    xp, level_count = get_namespace(degrees_of_freedom), min(count, _GRID_SIZE)
    powers = _compute_powers(2 / xp.sqrt(xp.maximum(degrees_of_freedom, 1)) - 1)
    logs = dot(powers, cast_to_float(_fit_chi_square_coefficients(level_count), xp))
    return xp.moveaxis(xp.exp(logs), -1, 0)[np.arange(count) * level_count // count]
