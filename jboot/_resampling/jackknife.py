"""Jackknives that match a scheme, and the BCa acceleration that they give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    PyTree,
    compute_norm,
    divide_or_zero,
    get_namespace,
    get_padded_size,
    take,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.pytree import pytree_dataclass, static_field

# Beyond MAX_UNITS rows or clusters, the jackknife deletes random groups of them. The skewness of
# the groups' sums gives the same acceleration at a cost linear in n.
MAX_UNITS, _GROUP_COUNT = 1024, 256


@pytree_dataclass
class Deletions:
    """Unit u consists of the rows `order[starts[u] : stops[u]]`, in stratum `strata[u]`."""

    order: Array
    starts: Array
    stops: Array
    strata: Array
    size: int = static_field()  # of every unit, except for unequal clusters

    def __len__(self) -> int:
        return len(self.starts)

    def get_retained_rows(self, unit: Array) -> Array:
        xp = get_namespace(self, unit)
        positions = xp.arange(len(self.order) - self.size, dtype=np.int32)
        shifts = xp.where(positions >= take(self.starts, unit), self.size, 0)
        return take(self.order, positions + shifts)

    def get_retained_mask(self, unit: Array) -> Array:
        """Return which entries of `order` remain."""
        positions = get_namespace(self, unit).arange(len(self.order), dtype=np.int32)
        return (positions < take(self.starts, unit)) | (positions >= take(self.stops, unit))

    def pad_units(self) -> tuple[np.ndarray, ...]:
        """Return `order`, `starts` and `stops` with empty units, so that sizes share programs."""
        arrays = (self.order, self.starts, self.stops)
        return tuple(
            np.pad(array, (0, get_padded_size(len(array)) - len(array))) for array in arrays
        )

    def compute_influence(self, values: Array) -> Array:
        """Return each unit's influence, from the statistic (units, ...) after each deletion."""
        xp, flat = get_namespace(self, values), (values - values[:1]).reshape(len(values), -1)
        counts, sums = (_sum_by_stratum(x, self.strata) for x in (xp.ones((len(flat), 1)), flat))
        return ((sums / counts - flat) * (1 - self.size / len(self.order))).reshape(values.shape)


def _sum_by_stratum(values: Array, strata: Array) -> Array:
    """Return, for each row, the sum of the rows in its stratum."""
    if get_namespace(values, strata) is jnp:
        return jax.ops.segment_sum(values, strata, len(values))[strata]
    sums = np.zeros_like(values)
    np.add.at(sums, strata, values)
    return sums[strata]


def compute_acceleration(influence: Array) -> Array:
    """Return Σu³ / (6 (Σu²)^(3/2)) for influences u (units, ...); 0 if constant or not finite."""
    xp = get_namespace(influence)
    influence = xp.where(xp.isfinite(influence).all(axis=0, keepdims=True), influence, 0.0)
    normalized = divide_or_zero(influence, compute_norm(influence)[None])
    return xp.sum(normalized * normalized * normalized, axis=0) / 6


@dispatch_by_array_type()
def remove_rounding_noise(values: Array, epsilon: float) -> Array:
    """Make constant those components of `values` (units, ...) that vary only by rounding."""
    xp, first = get_namespace(values), values[:1]
    is_constant = (xp.abs(values - first) <= 4 * epsilon * xp.abs(first)).all(0, keepdims=True)
    return xp.where(is_constant, first, values)


@pytree_dataclass
class Jackknife:
    """For each independent sample: its deletions, and the statistic (units, ...) after each."""

    deletions: list[Deletions]
    values: list[PyTree]

    @dispatch_by_array_type()
    def compute_influences(self) -> PyTree:
        """Return the influence (units, ...) of every sample's units on each component."""

        def concatenate_samples(*values: Array) -> Array:
            parts = list(map(Deletions.compute_influence, self.deletions, values, strict=True))
            return get_namespace(parts).concatenate(parts)

        return jax.tree.map(concatenate_samples, *self.values)

    @dispatch_by_array_type()
    def compute_acceleration(self) -> PyTree:
        return jax.tree.map(compute_acceleration, self.compute_influences())


def _split_into_units(order: Array, size: int, strata: Array | None = None) -> Deletions:
    starts = np.minimum(np.arange(0, len(order), size), len(order) - size).astype(np.int32)
    strata = np.zeros_like(starts) if strata is None else strata
    return Deletions(order.astype(np.int32), starts, starts + np.int32(size), strata, size)


def _shuffle_indices(n: int) -> Array:
    return np.random.default_rng(0).permutation(n)


@functools.lru_cache(maxsize=8)
def create_row_deletions(n: int) -> Deletions:
    if n <= MAX_UNITS:
        return _split_into_units(np.arange(n), 1)
    return _split_into_units(_shuffle_indices(n), -(-n // _GROUP_COUNT))


def create_stratified_deletions(codes: Array) -> Deletions:
    n = len(codes)
    if n <= MAX_UNITS:
        return _split_into_units(np.arange(n), 1, codes)
    # A round-robin over the rows in order of stratum gives all groups the same mix of strata.
    order = np.lexsort((_shuffle_indices(n), codes))
    order = order[np.argsort(np.arange(n) % _GROUP_COUNT, kind="stable")]
    return _split_into_units(order, -(-n // _GROUP_COUNT))


def create_cluster_deletions(codes: Array, sizes: Array) -> Deletions:
    positions = _shuffle_indices(len(sizes))
    edges = np.concatenate([[0], np.cumsum(sizes[np.argsort(positions)])]).astype(np.int32)
    step = 1 if len(sizes) <= MAX_UNITS else -(-len(sizes) // _GROUP_COUNT)
    firsts = np.minimum(np.arange(0, len(sizes), step), len(sizes) - step)
    order = np.argsort(positions[codes], kind="stable").astype(np.int32)
    strata = np.zeros(len(firsts), np.int32)
    return Deletions(order, edges[firsts], edges[firsts + step], strata, int(edges[step]))


@functools.lru_cache(maxsize=8)
def create_series_deletions(n: int) -> Deletions:
    """Delete single rows or short runs of consecutive rows, in order of time."""
    return _split_into_units(np.arange(n), -(-n // MAX_UNITS))
