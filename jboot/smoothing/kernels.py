"""Kernels, scaled to 1 at the centre."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, get_namespace

_SHAPES: dict[str, Callable[[Array], Array]] = {
    "epanechnikov": lambda u: 1 - u * u,
    "gaussian": lambda u: get_namespace(u).exp(-u * u / 2),
    "biweight": lambda u: (1 - u * u) ** 2,
    "tricube": lambda u: (1 - get_namespace(u).abs(u) ** 3) ** 3,
    "triangular": lambda u: 1 - get_namespace(u).abs(u),
    "uniform": lambda u: 1 + 0 * u,
}
KERNELS = tuple(_SHAPES)


class Constants(NamedTuple):
    """Integrals of a kernel."""

    reach: float  # in bandwidths; the Gaussian's bandwidth is its standard deviation
    area: float
    variance: float
    canonical: float  # (∫K² / (∫u²K)²)^(1/5): bandwidths in this ratio smooth alike


@functools.cache
def constants(kernel: str) -> Constants:
    reach = 5.0 if kernel == "gaussian" else 1.0
    u = reach * ((np.arange(4000) + 0.5) / 2000 - 1)
    values = _SHAPES[kernel](u) * reach / 2000
    area = values.sum()
    roughness, variance = values @ _SHAPES[kernel](u) / area**2, values @ u**2 / area
    return Constants(reach, float(area), float(variance), float((roughness / variance**2) ** 0.2))


def relative_width(kernel: str) -> float:
    """The bandwidth that smooths as an Epanechnikov bandwidth of 1 does."""
    return constants(kernel).canonical / constants("epanechnikov").canonical


def profile(kernel: str, u: Array) -> Array:
    """The kernel at `u` bandwidths from the centre."""
    reach = constants(kernel).reach
    inside = jnp.abs(u) <= reach * (1 + 2e-6) if kernel == "uniform" else jnp.abs(u) < reach
    return jnp.where(inside, _SHAPES[kernel](jnp.clip(u, -reach, reach)), 0.0)
