"""Array types, and arithmetic that follows the array library of its input."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing

type Array = jax.Array | np.ndarray
type Scalar = Array | np.number | float
type ArrayLike = numpy.typing.ArrayLike  # also lists, series and data frames
type KeyLike = int | np.integer | Array
type PyTree = Any

_HOST_TYPES = frozenset({np.ndarray, np.float64, np.int32, np.bool_, float, int, bool, type(None)})

einsum = functools.partial(jnp.einsum, precision="highest")


def get_jax_leaves(*values: PyTree) -> list[jax.Array]:
    """Return the JAX arrays among the leaves of `values`."""
    if _HOST_TYPES.issuperset(map(type, values)):  # flattening would cost more than most callers
        return []
    leaves = jax.tree.leaves(values)
    return [x for x in leaves if type(x) not in _HOST_TYPES and isinstance(x, jax.Array)]


def get_namespace(*values: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is a JAX array, else `numpy`."""
    return jnp if get_jax_leaves(*values) else np


def get_compute_dtype() -> np.dtype:
    """Return JAX's default float dtype, which `jax.enable_x64` controls."""
    return np.dtype(np.float64 if jax.enable_x64.value else np.float32)


def cast_to_float(value: ArrayLike, xp: ModuleType | None = None) -> Array:
    """Cast to the default float dtype of `xp`, which defaults to the namespace of `value`."""
    return (xp or get_namespace(value)).asarray(value, dtype=float)


def cast_to_compute_dtype(value: ArrayLike) -> Array:
    return get_namespace(value).asarray(value, dtype=get_compute_dtype())


def stop_gradient[T](tree: T) -> T:
    """Apply `jax.lax.stop_gradient` to the JAX leaves, so that NumPy leaves stay on the host."""
    if not get_jax_leaves(tree):
        return tree
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, tree)


def suppress_float_warnings[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Disable NumPy's warnings about overflow and NaN, which statuses report instead."""
    return np.errstate(all="ignore")(function)


def dot(left: Array, right: Array) -> Array:
    """Multiply matrices at full precision; a GPU would otherwise round float32 to TF32."""
    if not get_jax_leaves(left, right):
        return left @ right
    return jnp.matmul(left, right, precision="highest")


def take(values: Array, indices: Array, axis: int = 0) -> Array:
    """Gather along `axis` without bounds checks; `indices` must be in range."""
    if isinstance(values, np.ndarray) and isinstance(indices, np.ndarray):
        return values.take(indices, axis=axis, mode="clip")
    reference = jnp.asarray(values).at[*[slice(None)] * axis, indices]
    return reference.get(mode="promise_in_bounds", wrap_negative_indices=False)


def split_slices(values: Array, axis: int = 0) -> Sequence[jax.Array]:
    """Split into slices of length 1 with one operation; indexing traces three per slice."""
    return jax.lax.split(values, [1] * values.shape[axis], axis)


def divide_or_zero(numerator: Scalar, denominator: Scalar) -> Array:
    """Divide, but return 0 with a finite gradient where `denominator` is 0."""
    xp = get_namespace(numerator, denominator)
    is_zero = denominator == 0
    if xp is np and not np.count_nonzero(is_zero):
        return xp.divide(numerator, denominator)
    return xp.where(is_zero, 0.0, numerator / xp.where(is_zero, 1.0, denominator))


def compute_safe_sqrt(value: Scalar) -> Array:
    """Return the square root, or 0 with a finite gradient where `value <= 0`."""
    xp = get_namespace(value)
    is_nonpositive = value <= 0
    return xp.where(is_nonpositive, 0.0, xp.sqrt(xp.where(is_nonpositive, 1.0, value)))


def compute_norm(values: Array) -> Array:
    """Return the Euclidean norm along the first axis, without overflow or underflow."""
    xp = get_namespace(values)
    scale = stop_gradient(xp.max(xp.abs(values), axis=0, keepdims=True))
    scale = xp.where(scale > 0, scale, 1.0)
    return scale[0] * compute_safe_sqrt(xp.sum((values * (1 / scale)) ** 2, axis=0))


def get_padded_size(size: int) -> int:
    """Round up to one of two or four sizes per doubling, so that similar sizes share a program."""
    if size <= 64:
        return 32 if size <= 32 else 64
    step = 1 << ((size - 1).bit_length() - (2 if size <= 4096 else 3))
    return -(-size // step) * step


def pad_rows(values: Array, size: int, fill: float = 0.0) -> Array:
    """Cast to the compute dtype, and append rows of `fill` up to `size` rows."""
    if isinstance(values, jax.Array):
        widths = [(0, size - len(values))] + [(0, 0)] * (values.ndim - 1)
        return jnp.pad(cast_to_compute_dtype(values), widths, constant_values=fill)
    padded = np.empty((size, *values.shape[1:]), get_compute_dtype())
    padded[: len(values)], padded[len(values) :] = values, fill
    return padded
