"""Labels that name a column, and `relabel`: separate ids for each copy of a drawn cluster."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree, get_namespace, take
from jboot._core.dataframes import drop_column, is_pandas, take_rows
from jboot._core.pytree import flatten_components, pytree_dataclass, static_field
from jboot._core.runner import Runner
from jboot._core.status import OK, require
from jboot._core.tracing import is_traced
from jboot._core.validation import as_numbers
from jboot._resampling.data import ColumnPath, get_column, locate_columns, set_column
from jboot._resampling.groups import Cluster, Groups, Stratified
from jboot._resampling.schemes import Scheme

_CHECK_COUNT = 8  # resamples; even with two clusters, one repeats with probability 0.996


@pytree_dataclass
class IdColumn:
    """If row i is drawn into the resample's cluster j, its id is `table[j * width + codes[i]]`."""

    table: Any
    codes: Array  # numbers the ids within each cluster
    width: int = static_field()
    path: ColumnPath = static_field()

    @staticmethod
    def from_column(data: PyTree, path: ColumnPath, clusters: Groups) -> IdColumn:
        """If all clusters have equally many ids, reuse those; otherwise number them from 0."""
        column, n = get_column(data, path), len(clusters.codes)
        ids = Groups.from_labels(column, "the ids that relabel names", n).codes
        pairs = clusters.codes.astype(np.int64) * n + ids
        pairs, first_rows, pair_codes = np.unique(pairs, return_index=True, return_inverse=True)
        id_counts = np.bincount(pairs // n)
        codes = pair_codes - (np.cumsum(id_counts) - id_counts)[clusters.codes]
        width = int(id_counts.max())
        is_balanced = id_counts.min() == width
        is_numeric = isinstance(column, np.ndarray | jax.Array) and column.dtype.kind in "fiu"
        numbers = np.arange(len(id_counts) * width, dtype=column.dtype if is_numeric else int)
        table = take_rows(column, first_rows) if is_balanced else numbers
        return IdColumn(table, codes.astype(np.int32), width, path)

    def get_table_indices(self, rows: Array, new_clusters: Array) -> Array:
        return new_clusters * self.width + take(self.codes, rows)


@pytree_dataclass
class RelabelingCluster(Cluster):
    """A prepared `Cluster` that renews `id_columns` in each resample."""

    id_columns: list[IdColumn]

    def resample(self, key: Array, data: PyTree) -> PyTree:
        rows = self.indices(key, len(self.labels.codes))
        data = jax.tree.map(lambda leaf: take(leaf, rows), data)
        for column in self.id_columns:
            ids = take(column.table, column.get_table_indices(rows, self.labels.codes))
            data = set_column(data, column.path, ids)
        return data

    def reindex_to_resample(self, key: Array) -> RelabelingCluster:
        """Return the scheme whose data are the resample for `key`."""
        rows = self.indices(key, len(self.labels.codes))
        columns = [dataclasses.replace(x, codes=take(x.codes, rows)) for x in self.id_columns]
        return RelabelingCluster(self.labels, columns)


def find_id_names(scheme: Scheme, data: PyTree, weighted: bool) -> list[Hashable]:
    """Return the columns that `scheme.relabel` names; by default, that of the labels, if any."""
    if not isinstance(scheme, Cluster) or weighted:
        message = "relabel needs weighted=False; with weights, no cluster is repeated"
        require(not getattr(scheme, "relabel", None), message)
        return []
    labels, relabel = scheme.labels, scheme.relabel
    if not isinstance(relabel, bool | None):
        names = list(relabel) if isinstance(relabel, list | tuple) else [relabel]
        for name in names:
            locate_columns(data, name, "relabel")
        return names
    name = labels if isinstance(labels, str) else getattr(labels, "name", None)
    is_column = isinstance(labels, str) or any(
        np.array_equal(column, labels)
        for column in (get_column(data, path) for path in locate_columns(data, name))
        if not is_traced(column)
    )
    message = "relabel=True needs labels that are a column of data; pass the id columns' names"
    require(is_column or not relabel, message)
    return [name] if is_column and relabel is not False else []


def resolve_label_column(
    scheme: Scheme, data: Any, is_location: bool, jit: bool
) -> tuple[Any, Any]:
    """Replace a column's name by the column, and remove it where it cannot count as a value."""
    if not (isinstance(scheme, Cluster | Stratified) and isinstance(name := scheme.labels, str)):
        return scheme, data
    path = locate_columns(data, name, "scheme")[0]
    scheme = dataclasses.replace(scheme, labels=get_column(data, path))
    if is_location and path.label is not None:
        return scheme, drop_column(data, name)
    if jit and isinstance(data, Mapping) and name in data:
        try:
            as_numbers(scheme.labels, name)
        except ValueError:
            return scheme, {label: value for label, value in data.items() if label != name}
    return scheme, data


def relabel_clusters(prepared: Any, relabel: Any, names: list[Hashable]) -> tuple[Any, Array]:
    """Return the experiment that renews the id columns `names`, and a status.

    If `relabel` is None, only check that renewing them would have no effect.
    """
    experiment = prepared.experiment
    paths = [path for name in names for path in locate_columns(prepared.data, name)]
    if not any(map(is_pandas, jax.tree.leaves(experiment.data))):  # arrays have no index
        paths = [path for path in paths if path.level is None]
    if not paths:
        return experiment, OK
    groups = prepared.scheme.labels
    columns = [IdColumn.from_column(experiment.data, path, groups) for path in paths]
    relabeled = experiment.replace_scheme(RelabelingCluster(groups, columns))
    if relabel is not None:
        return relabeled, OK
    original, renewed = (
        flatten_components(x.compute_replicates(_CHECK_COUNT, Runner())[0], 1)
        for x in (experiment, relabeled)
    )
    xp = get_namespace(original, renewed)
    scale = xp.nan_to_num(abs(original - original[:1]), posinf=0).max(axis=0, keepdims=True)
    return experiment, require(
        xp.isclose(original, renewed, 1e3 * experiment.epsilon, 1e-4 * scale, equal_nan=True),
        f"statistic depends on the cluster column {names[0]!r}. If it groups rows by that id, pass "
        f"Cluster({names[0]!r}, relabel=True), so that a cluster drawn twice counts as two; if it "
        "uses the column as a value, pass relabel=False",
    )
