"""Errors that depend on each other, within clusters or along x: how far that raises a variance."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    pad_rows,
    take,
)
from jboot._core.status import require
from jboot._core.validation import as_scalar
from jboot._resampling.blocks import CircularBlock, MovingBlock, Stationary
from jboot._resampling.groups import Cluster
from jboot._resampling.schemes import Iid, Scheme
from jboot.smoothing.cells import sums_by
from jboot.smoothing.rows import Rows
from jboot.smoothing.ties import levels
from jboot.tuning.smoothing import CLUSTER_BINS, FEWEST_CLUSTER_BINS, MOST_CLUSTERS

_CORRELATIONS = np.tanh(np.linspace(-1.5, 3.5, 101))


class Clusters(NamedTuple):
    """Each row's cluster. Beyond `MOST_CLUSTERS` they are pooled; the pools are independent too."""

    codes: Array

    def sorted(self, order: Array) -> Clusters:
        return Clusters(take(self.codes, order))

    def long_run(self, rows: Rows, residuals: Array, terms: Array) -> tuple[Array, Array]:
        """From the spread of the clusters' means, in about as many bins as the fit has `terms`."""
        level, first = levels(rows)
        clusters = (sums_by(self.codes, rows.mass, MOST_CLUSTERS) > 0).sum(dtype=float)
        bins = jnp.clip(terms, FEWEST_CLUSTER_BINS, CLUSTER_BINS)
        # Clusters that each cover a stretch of x must share a bin to be compared.
        place = cast_to_compute_dtype(take(first, level)) / cast_to_compute_dtype(rows.n_used)
        places = sums_by(self.codes, rows.mass * place, MOST_CLUSTERS)
        middles = take(
            divide_or_zero(places, sums_by(self.codes, rows.mass, MOST_CLUSTERS)), self.codes
        )
        reach = compute_safe_sqrt(12 * dot(rows.mass, (place - middles) ** 2) / rows.mass.sum())
        local = reach * clusters < 3
        bins = jnp.floor(jnp.where(local, jnp.clip(clusters / 3, 1, bins), bins))
        left = jnp.where(local, clusters - bins, clusters - 1)
        freedom = jnp.where(local, jnp.clip(clusters - terms, left / 3, left), left)
        slot = jnp.minimum(place * bins, bins - 1).astype(np.int32) * MOST_CLUSTERS + self.codes
        parts = jnp.stack([rows.mass, rows.mass * residuals], axis=1)
        totals = sums_by(slot, parts, CLUSTER_BINS * MOST_CLUSTERS)
        mass, sums = totals.T.reshape(2, CLUSTER_BINS, -1)
        share = divide_or_zero(mass, mass.sum(axis=1, keepdims=True))
        centred = sums - share * sums.sum(axis=1, keepdims=True)
        variance = divide_or_zero((centred**2).sum(), (mass * (1 - share)).sum())
        return variance * left / freedom, freedom


class Blocks(NamedTuple):
    """Errors that are a stationary series along x. A `length` of 0 is chosen from the rows."""

    length: Array

    def sorted(self, order: Array) -> Blocks:
        return self

    def long_run(self, rows: Rows, residuals: Array, terms: Array) -> tuple[Array, Array]:
        """The spectrum at 0, from the frequencies that a fit of so many `terms` leaves alone.

        An AR(1) fit flattens its low end; what is left is averaged as blocks would average it.
        """
        level, size = levels(rows).cell, len(residuals)
        mass, sums = sums_by(level, jnp.stack([rows.mass, rows.mass * residuals], axis=1), size).T
        n = cast_to_compute_dtype(level[-1] + 1)
        spectrum = jnp.fft.rfft(divide_or_zero(sums, compute_safe_sqrt(mass)))
        power = (spectrum.real**2 + spectrum.imag**2) / n
        place = np.linspace(0, 1, len(power), dtype=power.dtype) * n  # in half-waves
        cut = jnp.minimum(jnp.maximum(terms, jnp.sqrt(n) / 2), n / 3)
        width = 1.5 * n / jnp.where(self.length > 0, self.length, jnp.cbrt(n))
        top = jnp.minimum(cut + jnp.maximum(width, 1.5 * n ** (2 / 3)), n)
        free = jnp.clip(place - cut, 0, 1) * jnp.clip(top + 1 - place, 0, 1)
        near = free * jnp.clip(cut + jnp.maximum(width, 4) - place, 0, 1)

        def flattening(rho: Array) -> Array:
            return (1 - rho) ** 2 + 4 * rho * jnp.sin(np.pi / 2 * place / n) ** 2

        def whittle(rho: Array) -> Array:
            flat, weights = flattening(rho), free / free.sum()
            return dot(weights, jnp.log(flat)) - jnp.log(dot(weights, flat * power) + 1e-30)

        grid = _CORRELATIONS.astype(power.dtype)
        scores = jax.lax.map(whittle, grid, batch_size=max((1 << 20) // size, 1))
        chance = jax.nn.softmax((top - cut) / 2 * scores + np.log1p(-(grid**2)))
        rho = dot(chance, grid)
        at_zero = (1 - rho) ** 2 + (np.pi / n) ** 2
        doubt = 2 * dot(chance, (grid - rho) ** 2) / at_zero + 1 / width
        # 2 * doubt is the variance of the estimate's logarithm, which for χ² is about 2 / (ν - 1).
        return dot(near, flattening(rho) * power) / near.sum() / at_zero, 1 + 1 / doubt


# `long_run` gives the variance of a unit mass that would make independent errors as noisy, on the
# scale of the fit's windows; and its degrees of freedom.
type Dependence = Clusters | Blocks


def as_dependence(scheme: Any, x: Array, kept: Array | None, size: int) -> Dependence | None:
    """What `scheme` says of the rows `x`, padded to `size`. `kept` marks those not omitted."""
    if scheme is None or type(scheme) is Iid:
        return None
    if isinstance(scheme, Cluster):
        prepared: Any = scheme.prepare(x, kept)
        codes = pad_rows(prepared.labels.codes % MOST_CLUSTERS, size)
        return Clusters(codes.astype(np.int32))
    require(
        isinstance(scheme, MovingBlock | CircularBlock | Stationary),
        "scheme must be Cluster(labels), MovingBlock(), CircularBlock() or Stationary(), "
        f"not {type(scheme).__name__ if isinstance(scheme, Scheme) else scheme!r}",
    )
    require(x.shape[1] == 1, "a block scheme runs along one regressor; use Cluster(labels)")
    if scheme.block_length is not None:
        scheme.prepare(x, kept)
    return Blocks(cast_to_compute_dtype(as_scalar(scheme.block_length or 0, "block_length")))
