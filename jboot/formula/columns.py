"""Converts the columns of any data frame to pandas dtypes that formulaic interprets correctly."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jboot._core.dataframes import check_indexes, get_columns, is_frame, is_pandas
from jboot._core.extras import import_extra
from jboot._core.status import require
from jboot._core.tracing import copy_to_host
from jboot._core.validation import check_lengths

import_module = functools.partial(import_extra, extra="formula")
_NUMERIC_KINDS = ("integer", "floating", "mixed-integer-float", "decimal")  # as pandas infers them


def get_named_columns(data: Any, name: str) -> dict[str, Any]:
    """Return the columns of a frame or dict, by the names that a formula uses."""
    require(is_frame(data) or hasattr(data, "keys"), f"{name} must be a data frame or a dict")
    pairs = get_columns(data) if is_frame(data) else [(label, data[label]) for label in data.keys()]  # noqa: SIM118
    columns = {str(label): column for label, column in pairs}
    return columns | {str(label): data[label] for label, _ in pairs if len(columns) < len(pairs)}


def _convert_to_series(values: Any, name: str) -> Any:
    pd, narwhals = import_module("pandas"), import_module("narwhals")
    if not is_pandas(values) and narwhals.dependencies.is_into_series(values):
        series = narwhals.from_native(values, series_only=True)  # `to_pandas` would need pyarrow
        values = series.to_numpy() if series.dtype.is_numeric() else series.to_list()
        if series.dtype == narwhals.Enum:
            values = pd.Categorical(values, series.dtype.categories, ordered=True)
    require(np.ndim(values) == 1, f"column {name!r} must be a single column")
    values = copy_to_host(values) if isinstance(values, jax.Array) else values
    return pd.Series(values).reset_index(drop=True)


def create_table(columns: Mapping[str, Any]) -> Any:
    """Return a pandas frame that is indexed by position. Scalars are broadcast."""
    pd = import_module("pandas")
    check_indexes(columns)
    series = {
        k: _convert_to_series(v, k) for k, v in columns.items() if not pd.api.types.is_scalar(v)
    }
    check_lengths(series)
    return pd.DataFrame(
        {**columns, **series}, index=range(max(map(len, series.values()), default=1))
    )


def normalize_dtype(column: Any, keeps_integers: bool) -> Any:
    kind = import_module("pandas").api.types.infer_dtype(column)
    if kind == "boolean":
        return column.astype("boolean" if column.hasnans else bool)
    if kind == "integer" and keeps_integers:
        return column.astype("Int64" if column.hasnans else np.int64)
    if kind in _NUMERIC_KINDS:  # products of integers could overflow
        return column.where(column.notna(), np.nan).astype(float)
    return column if kind == "categorical" or column.dtype.kind in "mM" else column.astype(object)


def cast_to_fitted_dtype(column: Any, dtype: Any, levels: list[Any] | None) -> Any:
    """Cast a column of new data to its dtype in the fit, if that preserves its values."""
    pd, name = import_module("pandas"), f"X column {column.name!r}"
    require(not column.hasnans, f"{name} holds a missing value")
    column = normalize_dtype(column.astype(object) if column.dtype == "category" else column, True)
    kind = column.dtype.kind
    if levels is not None:
        codes = {level: code for code, level in enumerate(levels)}
        is_mistyped = kind == "b" and pd.api.types.infer_dtype(levels) != "boolean"  # as True == 1
        for value in column.drop_duplicates():
            is_known = value in codes and not is_mistyped
            require(is_known, f"{name} holds a level that the fit has not seen: {value!r}")
        rows = [codes[value] for value in column]
        return pd.Series(levels, dtype=dtype).iloc[rows].set_axis(column.index)
    if kind == dtype.kind or {kind, dtype.kind} <= set("fib"):
        with contextlib.suppress(TypeError, ValueError):
            if dtype.kind == "f" or (column.astype(dtype) == column).all():
                return column.astype(dtype)
    expected = "text" if dtype == np.dtype(object) else dtype
    raise ValueError(f"{name} was fitted as {expected}, but holds {column[:3].tolist()}")


def find_finite_rows(values: Any) -> np.ndarray:
    table = import_module("pandas").DataFrame(values)
    return ~(table.isna() | table.isin([np.inf, -np.inf])).to_numpy(bool).any(axis=1)
