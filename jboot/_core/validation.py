"""Conversion and validation of arguments.

Invalid shapes and concrete values raise `ValueError`. Checks of traced values return status bits.
"""

import contextlib
import operator
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    KeyLike,
    divide_or_zero,
    get_compute_dtype,
    get_namespace,
    stop_gradient,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import get_columns, get_dtype_name, is_frame
from jboot._core.status import OK, Status, flag_status, require
from jboot._core.tracing import copy_to_host, is_key, is_traced


def _describe_type(value: Any) -> str:
    shape = getattr(value, "shape", None)
    return type(value).__name__ + ("" if shape is None else f" of shape {shape}")


def as_key_data(key: KeyLike) -> Array:
    """Convert an integer seed, or a typed or raw key of any PRNG, to Threefry key data (2,)."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return np.array([max(int(key), 0) >> 32 & 0xFFFFFFFF, int(key) & 0xFFFFFFFF], np.uint32)
    if isinstance(key, jax.Array | np.ndarray):
        if key.shape == (4,) and key.dtype == np.uint32:
            key = jax.random.wrap_key_data(jnp.asarray(key), impl="rbg")
        if is_key(key) and not key.ndim:
            key_data = jax.random.key_data(key)
            key = key_data if key_data.shape == (2,) else jax.random.bits(key, (2,), np.uint32)
        key = key if is_traced(key) or is_key(key) else np.array(key)
        if key.shape == (2,) and key.dtype == np.uint32:
            return key
        is_seed = key.shape == () and jnp.issubdtype(key.dtype, jnp.integer)
        if is_seed or (key.shape == (1,) and key.dtype == np.uint32):
            return get_namespace(key).asarray([0, key.reshape(())]).astype(np.uint32)
    raise ValueError(
        f"key must be one JAX random key or an integer seed; got {_describe_type(key)}. "
        "Check the order of the arguments: the key comes first"
    )


def _gather_shards(array: jax.Array) -> Array:
    """Sorts and gathers need whole arrays; only `mesh=` distributes work."""
    if len(array.devices()) == 1:
        return array
    has_no_mesh = jax.sharding.get_abstract_mesh().empty  # `set_mesh` rejects a single device
    return jax.device_put(array, array.addressable_shards[0].device if has_no_mesh else jax.P())


def _as_array(value: Any, name: str) -> Array:
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    require(not is_key(value), f"{name} is a random key; check the order of the arguments")
    if is_frame(value):
        columns = [as_numbers(x, f"{name} column {label!r}") for label, x in get_columns(value)]
        return get_namespace(columns).array(columns).T if columns else np.empty((len(value), 0))
    if is_traced(value):
        return jnp.asarray(value)
    if isinstance(value, jax.Array) and not jnp.iscomplexobj(value):
        return _gather_shards(value)
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        row = np.argwhere(np.atleast_1d(value.mask))[0, 0]
        raise ValueError(
            f"{name} is a masked array (first masked row {row}); "
            f"pass {name}.filled(np.nan) with nan_policy='omit'"
        )
    if get_dtype_name(value).startswith(("categor", "enum", "dictionary")):
        raise ValueError(f"{name} is categorical; code it as dummies, or use jboot.formula")
    if hasattr(value, "isna") and not isinstance(value.dtype, np.dtype):  # pandas' extension types
        if value.dtype.kind in "fiub" and value.isna().any():
            return value.to_numpy(dtype=float, na_value=np.nan)
        if value.dtype.kind == "M":
            value = value.to_numpy(dtype="datetime64[ns]")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} has rows of unequal length") from error
    for attribute, dtype in (("toordinal", "M8[us]"), ("total_seconds", "m8[us]")):
        if array.dtype.kind == "O" and array.size and hasattr(array.flat[0], attribute):
            array = array.astype(dtype)
    if array.dtype.kind in "fiubMm":
        return array
    if array.dtype.kind in "UST" or any(isinstance(item, str | bytes) for item in array.flat):
        raise ValueError(f"{name} holds text; code it as numbers, or use jboot.formula")
    require(array.dtype.kind != "c", f"{name} is complex; it must be real")
    try:
        return array.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers; got {_describe_type(value)}") from error


def as_numbers(value: Any, name: str) -> Array:
    """Convert to a numeric array, keeping its library and dtype. Times become seconds."""
    array: Any = _as_array(value, name)
    if array.dtype.kind not in "Mm":
        return array
    if np.datetime_data(array.dtype)[0] in ("Y", "M"):  # years and months of average length
        array = array.astype(f"{array.dtype.kind}8[s]")
    span = array - np.datetime64(0, "s") if array.dtype.kind == "M" else array
    return span / np.timedelta64(1, "s")


def get_time_kind(value: Any) -> str:
    """Return "M" for a vector or single column of dates, "m" for time spans, else ""."""
    if is_frame(value):
        columns = get_columns(value)
        return get_time_kind(columns[0][1]) if len(columns) == 1 else ""
    if isinstance(value, jax.Array):
        return ""
    sample = value[:1] if isinstance(value, list | tuple) else value
    with contextlib.suppress(ValueError):  # `as_numbers` reports invalid values
        return kind if (kind := _as_array(sample, "x").dtype.kind) in "Mm" else ""
    return ""


def as_floats(value: Any, name: str) -> Array:
    """Copy to float64 or, for a JAX array, cast to the compute dtype."""
    array = as_numbers(value, name)
    if isinstance(array, jax.Array) and array.dtype.kind in "iu" and not is_traced(array):
        magnitude = max(int(array.max(initial=0)), -int(array.min(initial=0)))
        if magnitude > 2 / np.finfo(get_compute_dtype()).eps:  # only float64 holds these exactly
            array = np.asarray(array)
    return array.astype(float, copy=isinstance(array, np.ndarray))


def as_setting(value: Any, name: str) -> Array:
    """Convert an option to floats on the host, so that it never decides the result's library."""
    return as_floats(copy_to_host(value) if isinstance(value, jax.Array) else value, name)


def as_concrete(value: Any, message: str) -> np.ndarray:
    """Convert a value that determines shapes to NumPy. Raise `message` if it is traced."""
    require(not is_traced(value), message)
    return np.asarray(value)


def as_matrix(value: Any, name: str) -> Array:
    """Convert to floats of shape (rows, columns); a vector is one column."""
    array = as_floats(value, name)
    require(array.ndim in (1, 2), f"{name} must have shape (n,) or (n, k); got {array.shape}")
    return array[:, None] if array.ndim == 1 else array


def as_vector(value: Any, name: str) -> Array:
    """Convert to floats of shape (rows,); a single column is a vector."""
    array = as_floats(value, name)
    require(
        array.ndim > 0 and array.shape[1:] in ((), (1,)),
        f"{name} must have shape (n,); got {array.shape}. Check the order of the arguments",
    )
    return array if array.ndim == 1 else array[:, 0]


def as_scalar(value: Any, name: str) -> Array:
    array = as_setting(value, name)
    require(not array.ndim, f"{name} must be one number; got {_describe_type(value)}")
    return array


def as_level(value: Any) -> tuple[Array, Array]:
    """Return the validated `confidence_level` and a status."""
    level = as_scalar(value, "confidence_level")
    is_valid = (level > 0) & (level < 1)
    status = require(is_valid, "confidence_level must be between 0 and 1: write 0.95 for 95%")
    return get_namespace(level).where(is_valid, level, 0.5), status


def as_temperature(value: Any) -> tuple[Array, Array]:
    """Return the validated `temperature` and a status."""
    temperature = as_scalar(value, "temperature")
    is_valid = (temperature >= 0) & (temperature < np.inf)
    return temperature, require(is_valid, "temperature must be finite and at least 0")


def as_count(value: Any, name: str, minimum: int = 1) -> int:
    try:
        count = operator.index(value)
    except TypeError as error:
        message = f"{name} must be a concrete integer; got {_describe_type(value)}"
        raise ValueError(message) from error
    require(count >= minimum, f"{name} must be at least {minimum}; got {count}")
    return count


def check_choice(value: Any, name: str, choices: Collection[Any]) -> None:
    if not isinstance(value, str | int | np.integer | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_lengths(arrays: Mapping[str, Any], advice: str = "") -> None:
    if len(set(map(len, arrays.values()))) > 1:
        lengths = ", ".join(f"{name} has {len(array)} rows" for name, array in arrays.items())
        raise ValueError(f"unequal lengths: {lengths}{advice}")


@dispatch_by_array_type()
def _is_all_finite(array: Array) -> Array:
    return get_namespace(array).isfinite(array).all()


def select_complete_rows(
    arrays: Mapping[str, Array], nan_policy: str | None
) -> tuple[list[Array], Array | None, Array]:
    """Check that `arrays` have equal lengths and finite values.

    Returns the arrays, the mask of the retained rows (None for all) and a status. Non-finite
    values of traced arrays become 0, so that no loop iterates on NaN. `nan_policy` is None for
    callers without that parameter.
    """
    if nan_policy is not None:
        check_choice(nan_policy, "nan_policy", ("raise", "omit"))
    check_lengths(arrays)
    status, row_mask, checked = OK, None, []
    for name, array in arrays.items():
        is_finite = _is_all_finite(array)
        if is_traced(is_finite):
            status = status | flag_status(~is_finite, Status.NON_FINITE_INPUT)
            array = jnp.where(jnp.isfinite(array), array, jnp.zeros_like(array))
        elif not is_finite:
            rows = np.isfinite(np.asarray(array)).reshape(len(array), -1).all(axis=1)
            if nan_policy != "omit":
                advice = "; pass nan_policy='omit' to drop such rows" if nan_policy else ""
                raise ValueError(f"{name} holds NaN or inf, first in row {rows.argmin()}{advice}")
            row_mask = rows if row_mask is None else row_mask & rows
        checked.append(array)
    return (checked if row_mask is None else [x[row_mask] for x in checked]), row_mask, status


def check_weights(weights: Array) -> Array:
    """Validate sample weights, and return a status."""
    is_valid = (weights >= 0).all() & (weights > 0).any()
    return require(is_valid, "weights must be non-negative and not all zero")


@dispatch_by_array_type()
def normalize_weights(weights: Array) -> tuple[Array, Array]:
    """Scale the positive weights to a mean of 1. Return the weights and the positive count."""
    positive_count = (weights > 0).astype(float).sum()
    weights = divide_or_zero(weights, stop_gradient(weights.max()))
    return weights * divide_or_zero(positive_count, weights.sum()), positive_count
