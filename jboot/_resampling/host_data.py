"""Data and values of a statistic that runs on the host, in the user's own types."""

import contextlib
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import PyTree
from jboot._core.dataframes import (
    drop_column,
    get_columns,
    is_frame,
    is_pandas,
    replace_column,
    take_rows,
)
from jboot._core.pytree import TreeLayout, flatten_tree
from jboot._core.status import require
from jboot._core.validation import as_numbers, check_choice, check_lengths
from jboot._resampling.data import LENGTH_ADVICE, iterate_samples, name_components, split_columns
from jboot._resampling.schemes import Scheme, split_samples


class ValueLayout:
    """The arrangement of the statistic's value on the data, which each replicate must match."""

    def __init__(self, value: PyTree) -> None:
        # SciPy's result tuples cannot be rebuilt from their members, so they count as arrays.
        leaves, structure = jax.tree.flatten(value, lambda node: hasattr(node, "_extra_fields"))
        require(bool(leaves), lambda: f"statistic must return numbers; got {value!r}")
        shapes = tuple(np.shape(leaf) for leaf in leaves)
        self.tree, self.size = TreeLayout(structure, shapes), sum(map(math.prod, shapes))
        self._axes: list[Any] = [leaf.axes if is_pandas(leaf) else [] for leaf in leaves]
        self._is_scalar = shapes == ((),) and jax.tree_util.treedef_is_leaf(structure)
        labels = [_get_entry_labels(leaf) for leaf in leaves]
        self.names = tuple(name_components(self.tree.unflatten(np.zeros(self.size)), labels))

    def flatten_value(self, value: PyTree, batch_shape: tuple[int, ...] = ()) -> Any:
        """Return (k,) or, for a vectorised call with its resamples last as in SciPy, (B, k)."""
        if self._is_scalar and isinstance(value, float) and not batch_shape:
            return value
        parts = []
        for index, leaf in enumerate(self.tree.structure.flatten_up_to(value)):
            # A resample may lack a group, or list the groups in another order.
            for axis, labels in enumerate(self._axes[index]):
                leaf = leaf if leaf.axes[axis].equals(labels) else leaf.reindex(labels, axis=axis)
            leaf = np.ma.filled(leaf.astype(float), np.nan) if np.ma.isMaskedArray(leaf) else leaf
            array = np.asarray(as_numbers(leaf, "the statistic's value"), float)
            if array.shape != (expected := self.tree.shapes[index] + batch_shape):
                raise ValueError(f"statistic returned the shape {array.shape}; expected {expected}")
            parts.append(array.reshape(-1, *batch_shape))
        return np.concatenate(parts).T


def _get_entry_labels(leaf: Any) -> list[str] | None:
    """Return the labels of a series or frame, or the fields of a SciPy result."""
    if is_pandas(leaf):
        rows = [", ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in leaf.index]
        return [f"{r}, {c}" for r in rows for c in leaf.columns] if is_frame(leaf) else rows
    if is_frame(leaf) and len(leaf) == 1:
        return [label for label, _ in get_columns(leaf)]
    return list(leaf._fields) if hasattr(leaf, "_fields") and np.ndim(leaf) == 1 else None


def _copy_leaf(leaf: Any, name: str) -> Any:
    if is_frame(leaf) or type(leaf).__module__.startswith(("pandas", "polars")):
        return take_rows(leaf, np.arange(len(leaf)))
    array = np.array(leaf, subok=True)
    require(array.ndim > 0, f"{name} must be an array with one row per observation")
    dtype = {"f": np.float64, "i": np.int64, "u": np.int64}.get(array.dtype.kind)
    return array.astype(dtype, copy=False) if dtype and np.can_cast(array.dtype, dtype) else array


def _find_missing_rows(column: Any) -> np.ndarray:
    values = np.asarray(column)
    if values.dtype.kind != "O":
        mask = ~np.isfinite(values) if values.dtype.kind in "fcMm" else np.zeros(values.shape, bool)
    elif hasattr(column, "isna"):
        mask = np.asarray(column.isna())
    else:
        mask = np.equal(values, np.array(None)) | (values != values)
    return (mask | np.ma.getmask(column)).reshape(len(values), -1).any(axis=1)


def _fill_missing_values(leaf: Any) -> Any:
    """Replace each missing value by the first valid one of its column."""
    for label, column in split_columns(leaf):
        if (mask := _find_missing_rows(column)).any():
            filled = take_rows(column, np.where(mask, mask.argmin(), np.arange(len(mask))))
            if label is None:
                return filled.set_axis(leaf.index) if is_pandas(leaf) else filled
            leaf = replace_column(leaf, label, filled)
    return leaf


def _drop_unread_columns(data: PyTree, evaluate: Callable[[PyTree], list[PyTree]]) -> PyTree:
    """Drop each frame column with missing values without which `evaluate` is unchanged.

    The statistic never receives such a column afterwards, so its missing values have no effect.
    """
    leaves, structure = flatten_tree(data)
    frames = [(index, leaf) for index, leaf in enumerate(leaves) if is_frame(leaf)]
    columns = [(index, *pair) for index, frame in frames for pair in get_columns(frame)]
    columns = [entry for entry in columns if _find_missing_rows(entry[2]).any()]
    # NaN from the other columns would make any two values compare equal.
    filled = list(map(_fill_missing_values, leaves)) if columns else []

    def evaluate_with(index: int, frame: Any) -> np.ndarray:
        trial = [frame if i == index else leaf for i, leaf in enumerate(filled)]
        with warnings.catch_warnings(action="ignore"):
            values = evaluate(structure.unflatten(take_rows(x, np.arange(len(x))) for x in trial))
        return ValueLayout(values).flatten_value(values)

    for index, label, column in columns:
        with contextlib.suppress(Exception):  # an error shows that the statistic needs the column
            original = evaluate_with(index, replace_column(filled[index], label, column))
            reduced = drop_column(filled[index], label)
            np.testing.assert_allclose(evaluate_with(index, reduced), original, 1e-13, strict=True)
            if np.isfinite(original).any():
                leaves[index], filled[index] = drop_column(leaves[index], label), reduced
    return structure.unflatten(leaves)


def copy_host_data(
    data: Any, scheme: Scheme, nan_policy: str, evaluate: Callable[[PyTree], list[PyTree]]
) -> tuple[PyTree, np.ndarray | None]:
    """Copy the data and apply `nan_policy`. Return them and the mask of the retained rows."""
    check_choice(nan_policy, "nan_policy", ("raise", "omit", "propagate"))
    samples, outer = [], split_samples(data, scheme)[1]
    for leaves, structure in iterate_samples(data, scheme):
        leaves = {name: _copy_leaf(leaf, name) for name, leaf in leaves.items()}
        check_lengths(leaves, LENGTH_ADVICE)
        require(all(len(leaf) >= 2 for leaf in leaves.values()), "data must have at least 2 rows")
        samples.append(structure.unflatten(leaves.values()))
    if nan_policy == "propagate":
        return outer.unflatten(samples), None
    data, samples = _drop_unread_columns(outer.unflatten(samples), evaluate), []
    for leaves, structure in iterate_samples(data, scheme):
        row_mask = np.ones(len(next(iter(leaves.values()))), bool)
        for name, leaf in leaves.items():
            for label, column in split_columns(leaf):
                row_mask &= ~(is_missing := _find_missing_rows(column))
                if nan_policy == "raise" and is_missing.any():
                    raise ValueError(
                        f"{name}{'' if label is None else f' column {label!r}'} holds NaN or inf, "
                        f"first in row {is_missing.argmax()}; pass nan_policy='omit' to drop such "
                        "rows, or 'propagate' to keep them"
                    )
        require(row_mask.sum() >= 2, f"data must have at least 2 rows; got {row_mask.sum()}")
        rows = np.flatnonzero(row_mask)
        samples.append(structure.unflatten(take_rows(leaf, rows) for leaf in leaves.values()))
    return outer.unflatten(samples), row_mask
