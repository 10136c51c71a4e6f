"""The adaptive fit's candidates: smoothers of each degree and bandwidth, at every node."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, einsum, take
from jboot._core.devices import dispatch_by_backend, materialize_array
from jboot.smoothing.kernels import profile, relative_width
from jboot.smoothing.local import AVERAGED, Method, on_a_line
from jboot.smoothing.pyramid import Pyramid, pooled
from jboot.tuning.smoothing import FEWEST_ENTRIES


def _least_bandwidth(offsets: Array, mass: Array) -> Array:
    """The reach that holds the fewest entries allowed, or all. `offsets` (..., slab) ascend."""
    step = FEWEST_ENTRIES - 1
    reach = jnp.maximum(-offsets[..., :-step], offsets[..., step:])
    return jnp.where(mass[..., step:] > 0, reach, reach[..., :1]).min(axis=-1)


def _by_node(values: Array, degrees: int) -> Array:
    """(blocks, bandwidths, degrees × nodes, ...) as (all nodes, degrees × bandwidths, ...)."""
    split = values.reshape(*values.shape[:2], degrees, -1, *values.shape[3:])
    return jnp.swapaxes(split, 1, 3).reshape(-1, degrees * values.shape[1], *values.shape[3:])


def _side_by_side(parts: list[Array]) -> Array:
    """One or two arrays joined along the third axis, by a choice, which a CPU vectorises."""
    first = (np.arange(len(parts)) == 0)[None, None, :, None, None]
    both = jnp.where(first, parts[0][:, :, None], parts[-1][:, :, None])
    return both.reshape(*both.shape[:2], -1, both.shape[-1])


class Joined(NamedTuple):
    """The cubic through the means of replicated levels. It takes the finest candidates' place."""

    wanted: Array
    entries: Array  # (4, nodes)
    weights: Array
    gaps: Array  # around each node


class Bank(NamedTuple):
    """Results are (nodes, candidates, curves), the candidates by degree and then bandwidth."""

    weights: Array  # (blocks, bandwidths, degrees × nodes, slab), on the entries' sums
    slabs: Array
    bandwidths: Array  # (nodes, bandwidths), as widened
    leverage: Array  # (nodes, candidates)

    @staticmethod
    def of(pyramid: Pyramid, method: Method, joined: Joined | None = None) -> Bank:
        entries = materialize_array(jnp.stack(pyramid.entries).reshape(4, -1))
        mass, x, spread, inverse = (take(part, pyramid.slabs)[:, :, None] for part in entries)
        offsets = x - pyramid.blocks[:, None, :, None]
        least = 1.1 * relative_width(method.kernel) * _least_bandwidth(offsets, mass)
        bandwidths = jnp.maximum(pyramid.grid[None, :, None], least)
        unit = (1 / bandwidths)[..., None]
        u = jnp.clip(offsets * unit, -5, 5)
        degrees = [1, 3] if method.degree == AVERAGED else [method.degree]
        degrees = [max(degree, method.derivative) for degree in degrees]
        kernel = profile(method.kernel, u) * mass
        fits = on_a_line(u, kernel, degrees, method.derivative, spread * unit**2)
        join = functools.partial(jnp.concatenate, axis=2)
        weights = dispatch_by_backend(_side_by_side, join, [fit.weights for fit in fits])
        weights *= jnp.tile(unit, (1, 1, len(fits), 1)) ** method.derivative
        leverage = join([fit.leverage for fit in fits])
        if joined is not None:
            read, taps = (part.reshape(4, *pyramid.blocks.shape, 1) for part in joined[1:3])
            cubic = jnp.where(read == pyramid.slabs[None, :, :1], taps, 0.0).sum(axis=0)
            finest = (jnp.arange(len(pyramid.grid)) == 0)[None, :, None]
            swap = finest & (joined.wanted & (jnp.abs(cubic.sum(axis=-1) - 1) < 1e-3))[:, None]
            bandwidths = jnp.where(swap, joined.gaps.reshape(len(swap), 1, -1), bandwidths)
            swap, cubic = jnp.tile(swap, len(degrees)), jnp.tile(cubic[:, None], (len(degrees), 1))
            weights = jnp.where(swap[..., None], cubic, weights)
            leverage = jnp.where(swap, (jnp.abs(cubic) * inverse[:, :1]).sum(axis=-1), leverage)
        return Bank(
            weights * inverse,
            pyramid.slabs,
            _by_node(bandwidths, 1),
            _by_node(leverage, len(degrees)),
        )

    def _products(self, weights: Array, by_cell: Array) -> Array:
        read = take(pooled(by_cell), self.slabs)
        if by_cell.shape[1] == 1:
            sums = (weights * read[:, :, None, :, 0]).sum(axis=-1)[..., None]
        else:
            sums = einsum("bhnc,bhck->bhnk", weights, read)
        return _by_node(sums, self.leverage.shape[1] // self.bandwidths.shape[1])

    def fits(self, totals: Array) -> Array:
        """Every candidate's fit to the cells' weighted sums of y, (cells, curves)."""
        return self._products(self.weights, totals)

    def variances(self, of_totals: Array) -> Array:
        """The variances of those fits, from the variances of the sums."""
        return self._products(self.weights**2, of_totals)
