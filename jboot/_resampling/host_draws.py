"""The arguments of a statistic on the host, for the resamples that a program would draw."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree, Scalar, get_padded_size
from jboot._core.batching import map_items, split_evenly
from jboot._core.compilation import jit_with_cache
from jboot._core.dataframes import take_rows
from jboot._core.random import derive_key, draw_rows
from jboot._core.sorting import invert_permutation
from jboot._core.tracing import copy_to_host
from jboot._resampling.data import set_column
from jboot._resampling.experiment import Resampler, get_full_arguments
from jboot._resampling.groups import Cluster
from jboot._resampling.jackknife import Deletions
from jboot._resampling.schemes import (
    Iid,
    Independent,
    Scheme,
    get_row_count,
    runs_user_code,
    split_samples,
    trace_scheme,
)

_ROWS_PER_LAUNCH = 1 << 21

type Arguments = tuple[PyTree, ...]


class Calls(NamedTuple):
    """Call i has the arguments `get_arguments(*(array[i] for array in block))`."""

    blocks: Iterable[list[np.ndarray]]
    get_arguments: Callable[..., Arguments]
    can_stack: bool = False  # whether `get_arguments` also takes slices of a block
    order: np.ndarray | None = None  # the replicate of each call, unless they are in order


@jit_with_cache(1)
def _draw_block(resampler: Resampler, count: int, start: Scalar) -> list[Array]:
    """Return each sample's row indices or weights, (count, rows)."""
    return jax.tree.leaves(map_items(lambda i: resampler.draw_arguments(start + i)[-1], count))


@jit_with_cache(2, 3)
def _draw_padded_block(key_data: Array, n: Scalar, size: int, count: int, start: Scalar) -> Array:
    """Draw like `_draw_block` for `Iid`, padded to `size` so that lengths share programs."""
    return map_items(lambda i: draw_rows(derive_key(key_data, start + i), size, n), count)


_create_inner = jit_with_cache()(Resampler.create_inner)


def _iterate_blocks(resampler: Resampler, count: int, is_inner: bool) -> Iterator[list[Any]]:
    n = sum(leaf.size for leaf in jax.tree.leaves(resampler.data))
    size = get_padded_size(n)
    length = split_evenly(count, max(_ROWS_PER_LAUNCH // size, 1))
    is_padded = type(resampler.scheme) is Iid and not (is_inner or resampler.weighted)
    starts = np.arange(0, count, length, dtype=np.int32)
    launches = (
        [_draw_padded_block(resampler.key_data, np.int32(n), size, length, start)]
        if is_padded
        else _draw_block(resampler, length, start)
        for start in starts
    )
    # `pairwise` reads ahead, so JAX draws the next block while Python evaluates this one.
    pairs = itertools.pairwise(itertools.chain(launches, [[]]))
    for start, (block, _) in zip(starts, pairs, strict=True):
        yield [np.asarray(x)[: count - start, : n if is_padded else None] for x in block]


def _copy_generated_leaf(leaf: Any) -> Any:
    return np.array(copy_to_host(leaf)) if isinstance(leaf, jax.Array | np.ndarray) else leaf


@dataclasses.dataclass(frozen=True)
class HostResampler:
    """Every call receives its own copy of the data, which the statistic may mutate."""

    key_data: Array
    data: PyTree
    scheme: Any
    weighted: bool

    @functools.cached_property
    def row_counts(self) -> list[int]:
        return [get_row_count(sample) for sample in split_samples(self.data, self.scheme)[0]]

    @functools.cached_property
    def _leaves(self) -> tuple[list[tuple[int, Any]], Any]:
        samples, _ = split_samples(self.data, self.scheme)
        leaves = [(i, leaf) for i, sample in enumerate(samples) for leaf in jax.tree.leaves(sample)]
        return leaves, jax.tree.structure(self.data)

    def _take_rows(self, *rows: np.ndarray) -> Arguments:
        leaves, structure = self._leaves
        return (structure.unflatten([take_rows(leaf, rows[sample]) for sample, leaf in leaves]),)

    def _attach_weights(self, rows: list[np.ndarray], *weights: np.ndarray) -> Arguments:
        structure = split_samples(self.data, self.scheme)[1]
        return *self._take_rows(*rows), structure.unflatten(x / x.sum(dtype=float) for x in weights)

    def copy_arguments(self) -> Arguments:
        (data,) = self._take_rows(*map(np.arange, self.row_counts))
        return get_full_arguments(data, self.scheme, self.weighted)

    def _take_clusters(self, drawn: np.ndarray) -> Arguments:
        groups, sizes = self.scheme.labels, self.scheme.labels.sizes[drawn]
        shifts = np.repeat(groups.starts[drawn] - np.cumsum(sizes) + sizes, sizes)
        rows = groups.order[shifts + np.arange(len(shifts))]
        clusters = np.repeat(np.arange(len(sizes)), sizes)
        if groups.is_balanced:  # as in a program, a cluster takes the rows of the one it replaces
            rows, clusters = invert_permutation(rows, groups.order), groups.codes
        (data,) = self._take_rows(rows)
        for column in getattr(self.scheme, "id_columns", ()):
            ids = take_rows(column.table, column.get_table_indices(rows, clusters))
            data = set_column(data, column.path, ids)
        return (data,)

    def list_resamples(self, count: int, outer_index: Any = None) -> Calls:
        """Return the first `count` resamples of the data, or of resample `outer_index`."""
        scheme, is_inner = self.scheme, outer_index is not None
        method = "weights" if self.weighted else "resample"
        defaults = getattr(Scheme, method), getattr(Independent, method)
        if runs_user_code(scheme) and getattr(type(scheme), method) not in defaults:
            # The scheme reads or generates the data, so it too runs on the host.
            model = Resampler(self.key_data, self.data, scheme, self.weighted)
            draw = (model.create_inner(outer_index) if is_inner else model).draw_arguments
            indices = np.arange(count, dtype=np.int32)
            return Calls([[indices]], lambda i: jax.tree.map(_copy_generated_leaf, draw(i)))

        draws_clusters = isinstance(scheme, Cluster) and not self.weighted
        unit_counts = [len(scheme.labels.sizes)] if draws_clusters else self.row_counts
        units = split_samples(self.data, scheme)[1].unflatten(
            np.arange(n, dtype=np.int32) for n in unit_counts
        )
        unit_scheme = Iid() if draws_clusters else trace_scheme(scheme, units, self.weighted)
        resampler = Resampler(self.key_data, units, unit_scheme, self.weighted)
        if is_inner:
            resampler = copy_to_host(_create_inner(resampler, outer_index), widen=False)
        blocks = _iterate_blocks(resampler, count, is_inner)
        if self.weighted:
            rows = jax.tree.leaves(resampler.data)
            return Calls(blocks, functools.partial(self._attach_weights, rows))
        if not draws_clusters:
            return Calls(blocks, self._take_rows, can_stack=True)
        if not scheme.needs_weights:
            return Calls(blocks, self._take_clusters)
        drawn = np.concatenate([block[0] for block in blocks])
        order = np.argsort(scheme.labels.sizes[drawn].sum(axis=1), kind="stable")
        return Calls([[drawn[order]]], self._take_clusters, order=order)  # one compile per length

    def list_deletions(self, deletions: Deletions, sample_index: int, count: int) -> Calls:
        """Return the data without each of the first `count` jackknife units of one sample."""
        can_stack = not (self.weighted or self.scheme.needs_weights)

        def delete_units(units: np.ndarray) -> Arguments:
            rows = [np.broadcast_to(np.arange(n), (*units.shape, n)) for n in self.row_counts]
            if can_stack:
                rows[sample_index] = np.asarray(deletions.get_retained_rows(units[..., None]))
                return self._take_rows(*rows)
            masks: list[Any] = [np.ones(n) for n in self.row_counts]
            masks[sample_index][deletions.order] = deletions.get_retained_mask(np.asarray(units))
            if self.weighted:
                return self._attach_weights(rows, *masks)
            return self._take_rows(np.flatnonzero(masks[0]))

        return Calls([[np.arange(count)]], delete_units, can_stack)
