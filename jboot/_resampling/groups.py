"""Schemes for rows in strata or clusters."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, PyTree, take
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import count_rows, draw_integers, draw_rows
from jboot._core.status import require
from jboot._core.validation import as_concrete
from jboot._resampling.jackknife import (
    Deletions,
    create_cluster_deletions,
    create_stratified_deletions,
)
from jboot._resampling.schemes import JackknifeScheme, get_row_count


@pytree_dataclass
class Groups:
    """Row i is in group `codes[i]`, and group g is `order[starts[g] : starts[g] + sizes[g]]`."""

    codes: Array
    order: Array
    starts: Array
    sizes: Array
    is_balanced: bool = static_field()

    @staticmethod
    def from_labels(labels: Any, name: str, n: int, row_mask: Array | None = None) -> Groups:
        values = as_concrete(labels, f"{name} must be concrete: close over them")
        if values.shape != (expected := n if row_mask is None else len(row_mask),):
            raise ValueError(f"{name} have shape {values.shape}, but data has {expected} rows")
        values = values if row_mask is None else values[row_mask]
        try:
            levels, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
            is_complete = not any(level is None or level != level for level in levels)
        except TypeError:
            is_complete = False
        require(is_complete, f"{name} hold missing values or mix types")
        arrays = (codes, np.argsort(codes, kind="stable"), np.cumsum(sizes) - sizes, sizes)
        codes, order, starts, sizes = (array.astype(np.int32) for array in arrays)
        return Groups(codes, order, starts, sizes, bool(np.ptp(sizes) == 0))


@pytree_dataclass
class Stratified(JackknifeScheme):
    """Replaces each row by one from its own stratum.

    Args:
        labels: A label for each row, or the name of a column of the data.

    Example:
        >>> import jboot
        >>> scheme = jboot.schemes.Stratified(["a", "a", "b", "b"])
        >>> float(jboot.bootstrap(0, jboot.stats.mean, [1, 1, 5, 5], 99, scheme).standard_error)
        0.0
    """

    labels: Any

    def prepare(self, data: PyTree, row_mask: Array | None) -> Stratified:
        n = get_row_count(data)
        return Stratified(Groups.from_labels(self.labels, "the scheme's labels", n, row_mask))

    def indices(self, key: Array, n: int) -> Array:
        groups = self.labels
        offsets = draw_integers(key, n, take(groups.sizes, groups.codes))
        return take(groups.order, take(groups.starts, groups.codes) + offsets)

    def deletions(self, n: int) -> Deletions:
        return create_stratified_deletions(self.labels.codes)


@pytree_dataclass
class Cluster(JackknifeScheme):
    """Draws whole clusters with replacement.

    The default interval is "widened": it allows for the number and sizes of the clusters, as
    Student's t does for few rows. From the equivalent of 100 equal clusters, it is the usual one.

    Unequal clusters give resamples of many lengths, and a JAX statistic compiles for each. To avoid
    that, pass `jit=False` or `weighted=True`, or use `jboot.stats`. Under `jit`, use the last two.

    Args:
        labels: A label for each row, or the name of a column or pandas index level of the data.
            For a fit by `reweighted()`, `mm` or `ols`, a list of two gives two-way clusters.
        relabel: The id columns by which the statistic groups. Each copy of a cluster that is drawn
            twice gets its own ids there. Give column names, dict keys, tuple positions or index
            levels ("index" if unnamed); True for the column of `labels`; or False for none. The
            default alters nothing, but raises if `labels` is a column and the choice matters.

    Example:
        >>> import jboot, pandas as pd
        >>> data = pd.DataFrame({"firm": list("aabbcc"), "y": [1, 2, 4, 4, 7, 9]})
        >>> scheme = jboot.schemes.Cluster("firm", relabel=True)
        >>> def count_firms(rows):
        ...     return rows["firm"].nunique()
        >>> jboot.bootstrap(0, count_firms, data, 3, scheme, jit=False).replicates
        array([3., 3., 3.])
    """

    labels: Any
    relabel: bool | Hashable | Sequence[Hashable] | None = static_field(default=None, kw_only=True)

    def prepare(self, data: PyTree, row_mask: Array | None) -> Cluster:
        n = get_row_count(data)
        groups = Groups.from_labels(self.labels, "the scheme's labels", n, row_mask)
        require(len(groups.sizes) > 1, "the scheme's labels must name at least 2 clusters")
        return dataclasses.replace(self, labels=groups, relabel=None)

    @property
    def needs_weights(self) -> str | None:
        return None if self.labels.is_balanced else "the clusters differ in size"

    def _draw_clusters(self, key: Array) -> Array:
        return draw_rows(key, len(self.labels.sizes), len(self.labels.sizes))

    def indices(self, key: Array, n: int) -> Array:
        members = jnp.reshape(self.labels.order, (len(self.labels.sizes), -1))
        return jnp.zeros(n, np.int32).at[members].set(take(members, self._draw_clusters(key)))

    def weights(self, key: Array, data: PyTree) -> PyTree:
        counts = count_rows(self._draw_clusters(key), len(self.labels.sizes))
        row_counts = take(counts, self.labels.codes)
        return row_counts / row_counts.sum()

    def deletions(self, n: int) -> Deletions:
        return create_cluster_deletions(self.labels.codes, self.labels.sizes)
