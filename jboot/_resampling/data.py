"""The data of a general bootstrap: a pytree of arrays, series and frames that share their rows."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree
from jboot._core.dataframes import (
    check_indexes,
    get_column_labels,
    get_column_names,
    get_columns,
    is_frame,
    is_pandas,
    replace_column,
)
from jboot._core.status import OK, require
from jboot._core.validation import as_numbers, check_lengths, select_complete_rows
from jboot._resampling.schemes import Independent, Scheme, split_samples

LENGTH_ADVICE = "; separate samples need scheme=Independent()"


def is_array_like(node: Any) -> bool:
    """Return whether a list or tuple is one array, of numbers or rows, and not a pytree."""
    if not isinstance(node, list | tuple) or hasattr(node, "_fields"):
        return False
    if not node or np.isscalar(node[0]) or node[0] is None or getattr(node[0], "ndim", 1) == 0:
        return True
    return isinstance(node, list) and isinstance(node[0], list | tuple)


def split_columns(leaf: Any) -> list[tuple[Any, Any]]:
    """Return a frame's (label, column) pairs; any other leaf is one column labelled None."""
    return get_columns(leaf) if is_frame(leaf) else [(None, leaf)]


def has_frames(data: PyTree) -> bool:
    return any(map(is_frame, jax.tree.leaves(data, lambda x: is_frame(x) or is_array_like(x))))


def iterate_samples(data: Any, scheme: Scheme) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each independent sample's leaves, by their names in messages, and its structure."""
    if is_split := isinstance(scheme, Independent):
        require(isinstance(data, tuple | list | Mapping), "data must be a tuple or dict of samples")
    for index, sample in enumerate(split_samples(data, scheme)[0]):
        name = f"data[{index}]" if is_split else "data"
        pairs, structure = jax.tree.flatten_with_path(sample, is_array_like)
        leaves = {name + jax.tree_util.keystr(path): leaf for path, leaf in pairs}
        require(bool(leaves), f"{name} holds no arrays")
        check_indexes(leaves | {"the scheme's labels": getattr(scheme, "labels", None)})
        yield leaves, structure


def convert_samples(
    data: Any, scheme: Scheme, nan_policy: str | None, min_row_count: int = 2
) -> tuple[PyTree, Array | None, Array]:
    """Convert to numeric arrays. Return those, the mask of the retained rows and a status."""
    samples, status = [], OK
    for leaves, structure in iterate_samples(data, scheme):
        arrays = {name: as_numbers(leaf, name) for name, leaf in leaves.items()}
        for name, array in arrays.items():
            require(array.ndim > 0, f"{name} must be an array with one row per observation")
        check_lengths(arrays, LENGTH_ADVICE)
        complete, row_mask, sample_status = select_complete_rows(arrays, nan_policy)
        n = len(complete[0])
        require(n >= min_row_count, f"data must have at least {min_row_count} rows; got {n}")
        samples.append(structure.unflatten(complete))
        status = status | sample_status
    return split_samples(data, scheme)[1].unflatten(samples), row_mask, status


class ColumnPath(NamedTuple):
    """A leaf of the data; and in a frame or series, a column label or the position of a level."""

    leaf: tuple[Any, ...]
    label: Hashable | None = None
    level: int | None = None


def _iterate_columns(data: PyTree) -> Iterator[tuple[Hashable, ColumnPath]]:
    for path, leaf in jax.tree.leaves_with_path(data, is_array_like):
        if is_frame(leaf):
            yield from ((label, ColumnPath(path, label)) for label in get_column_labels(leaf))
        else:
            keys = [getattr(k, field, None) for k in path[-1:] for field in ("key", "idx", "name")]
            names = dict.fromkeys([*keys, getattr(leaf, "name", None)])
            yield from ((name, ColumnPath(path)) for name in names if name is not None)
        for level, name in enumerate(leaf.index.names if is_pandas(leaf) else ()):
            yield "index" if name is None else name, ColumnPath(path, level=level)


def locate_columns(data: PyTree, name: Hashable, argument: str | None = None) -> list[ColumnPath]:
    """Find the columns, series, dict keys, tuple positions and index levels called `name`.

    If `argument` is given, it names the parameter in the error that no match raises.
    """
    columns = list(_iterate_columns(data))
    paths = [path for column_name, path in columns if column_name == name]
    if argument and not paths:
        names = list(dict.fromkeys(column_name for column_name, _ in columns))
        alternatives = f"has only {names}" if names else "has no named columns"
        raise ValueError(f"{argument} names the column {name!r}, but data {alternatives}")
    return paths


def get_column(data: PyTree, path: ColumnPath) -> Any:
    leaf = dict(jax.tree.leaves_with_path(data, is_array_like))[path.leaf]
    if path.level is not None:
        return leaf.index.get_level_values(path.level)
    return leaf if path.label is None else leaf[path.label]


def set_column(data: PyTree, path: ColumnPath, values: Any) -> PyTree:
    """Return a copy of `data` in which the column at `path` holds `values`."""

    def replace_leaf(leaf_path: tuple[Any, ...], leaf: Any) -> Any:
        if leaf_path != path.leaf:
            return leaf
        if path.level is not None:
            levels = leaf.index.to_frame(index=False)
            levels.isetitem(path.level, getattr(values, "array", values))
            return leaf.set_axis(levels.set_index(list(levels)).index.set_names(leaf.index.names))
        if path.label is not None:
            return replace_column(leaf, path.label, values)
        if is_pandas(leaf):
            return type(leaf)(getattr(values, "array", values), leaf.index, name=leaf.name)
        return values

    return jax.tree.map_with_path(replace_leaf, data)


def _format_indices(shape: tuple[int, ...]) -> list[str]:
    """Return the suffix of each entry of an array, such as "[0, 1]"."""
    return [str(list(index)) if index else "" for index in np.ndindex(shape)]


def name_components(estimate: PyTree, labels: Sequence[list[str] | None] = ()) -> list[str]:
    """Name each component of `estimate`. A leaf's `labels`, if any, replace its indices."""
    names = []
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(estimate)):
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        if labels and (leaf_labels := labels[index]):
            names += [f"{key}.{label}" if key else label for label in leaf_labels]
        else:
            names += [(key or "statistic") + suffix for suffix in _format_indices(np.shape(leaf))]
    return names


def name_by_column(estimate: PyTree, data: Any) -> tuple[str, ...] | None:
    """Return the data's names, if a function of arrays has returned a value for each column."""
    columns, shape = get_column_names(data), getattr(estimate, "shape", None)
    if not columns or shape is None or (is_frame(data) and shape[-1:] != (len(columns),)):
        return None
    suffixes = _format_indices(shape[: len(shape) - is_frame(data)])
    return tuple(name + suffix for suffix in suffixes for name in columns)


def list_numeric_columns(data: PyTree) -> list[Array]:
    columns = [x for leaf in jax.tree.leaves(data) for _, x in split_columns(leaf)]
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in columns]
    return [array for array in arrays if array.dtype.kind in "fiub"]
