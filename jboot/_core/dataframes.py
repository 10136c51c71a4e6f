"""Column access for pandas, polars and Arrow, without importing any of them."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jboot._core.arrays import Array
from jboot._core.extras import import_extra
from jboot._core.status import require
from jboot._core.tracing import is_traced

_INDEX_MISMATCH = (
    "the pandas indexes of {} and {} disagree; align them, or pass arrays to match rows by position"
)


def is_frame(value: Any) -> bool:
    return hasattr(value.__class__, "columns")  # not `type`: formulaic wraps frames in proxies


def is_pandas(value: Any) -> bool:
    return hasattr(value.__class__, "iloc")


def _is_arrow(value: Any) -> bool:
    return type(value).__module__.startswith("pyarrow")


def get_dtype_name(column: Any) -> str:
    """Return the lower-case name of the column's dtype in its own library, or ""."""
    return str(column.type if _is_arrow(column) else getattr(column, "dtype", "")).lower()


def get_column_labels(frame: Any) -> list[Any]:
    return list(frame.column_names if _is_arrow(frame) else frame.columns)


def get_columns(frame: Any) -> list[tuple[Any, Any]]:
    """Return the (label, column) pairs. In pandas, labels may repeat."""
    if is_pandas(frame):
        return list(frame.items())
    return [(label, frame[label]) for label in get_column_labels(frame)]


def get_column_names(value: Any) -> tuple[str, ...] | None:
    """Return the column names of a data frame, or the name of a series."""
    if is_frame(value):
        return tuple(map(str, get_column_labels(value)))
    name = getattr(value, "name", None)
    return (name,) if isinstance(name, str) and name else None


def select_columns(value: Any, names: tuple[str, ...] | None, name: str) -> Any:
    """Return a data frame's columns in the order of `names`, and any other value unchanged."""
    if names is None or not is_frame(value):
        return value
    labels = {str(label): label for label in get_column_labels(value)}
    missing = [column for column in names if column not in labels]
    require(not missing, f"{name} lacks the columns {missing}")
    selected = [labels[column] for column in names]
    return value.select(selected) if _is_arrow(value) else value[selected]


def drop_column(frame: Any, label: Any) -> Any:
    return frame.drop(columns=[label]) if is_pandas(frame) else frame.drop(label)


def replace_column(frame: Any, label: Any, values: Any) -> Any:
    """Return a copy of `frame` in which the column `label` holds `values`, matched by position."""
    if _is_arrow(frame):
        return frame.set_column(frame.column_names.index(label), label, [values])
    if not is_pandas(frame):
        return frame.with_columns(**{label: values})
    frame = frame.copy(deep=False)
    frame[label] = getattr(values, "array", values)
    return frame


def take_rows(value: Any, rows: np.ndarray) -> Any:
    """Return the `rows` of an array, series or frame, in its own type."""
    if isinstance(value, np.ndarray):
        return value.take(rows, axis=0, mode="clip")  # the fastest mode
    return value.take(rows) if hasattr(type(value), "take") else value[rows]


def check_indexes(values: Mapping[str, Any]) -> Any:
    """Reject pandas objects whose row labels differ. Return their index, or None."""
    indexes = [(name, value.index) for name, value in values.items() if is_pandas(value)]
    for name, index in indexes[1:]:
        if len(index) == len(indexes[0][1]) and not index.equals(indexes[0][1]):
            raise ValueError(_INDEX_MISMATCH.format(indexes[0][0], name))
    return indexes[0][1] if indexes else None


def compute_index_digest(index: Any) -> Array | None:
    """Return the length and checksum of a pandas index, as an array that passes through `jit`."""
    if index is None:
        return None
    labels = index.astype(np.int64) if index.dtype.kind in "iu" else index
    hashes = import_extra("pandas", "pandas").util.hash_pandas_object(labels, categorize=False)
    return np.array([len(index), zlib.crc32(hashes.to_numpy().tobytes())], np.uint32)


def check_index_digest(digest: Array | None, labels: Any) -> None:
    """Apply `check_indexes` to a scheme's `labels` and the fit whose index has this `digest`."""
    if digest is not None and is_pandas(labels) and not is_traced(digest):
        same_length, same_checksum = np.asarray(digest) == compute_index_digest(labels.index)
        message = _INDEX_MISMATCH.format("the fit's data", "the scheme's labels")
        require(same_checksum or not same_length, message)
