"""The precision rule: an eager call on host data computes in 64 bits, unless those are float32.

JAX arrays, and calls under a transformation, keep the caller's precision.
"""

import contextlib
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree, get_compute_dtype, suppress_float_warnings
from jboot._core.status import require
from jboot._core.tracing import is_under_transformation


def needs_x64(data: PyTree) -> bool:
    """Return whether a call on the arrays in `data` computes with 64-bit types enabled."""
    leaves = jax.tree.leaves(data)
    if is_under_transformation() or any(isinstance(leaf, jax.Array) for leaf in leaves):
        return jax.enable_x64.value
    is_narrow = all(leaf.dtype.kind == "f" and leaf.dtype.itemsize < 8 for leaf in leaves)
    return jax.enable_x64.value or not is_narrow


def use_x64(enabled: bool) -> Any:
    """Return a context that sets `jax.enable_x64`, except in a trace, which that would break."""
    return contextlib.nullcontext() if is_under_transformation() else jax.enable_x64(enabled)


def get_epsilon(tree: PyTree) -> float:
    """Return the largest machine epsilon of the compute dtype and the float leaves of `tree`."""
    dtypes = [x.dtype for x in jax.tree.leaves(tree) if jax.dtypes.issubdtype(x.dtype, np.floating)]
    return max(float(jax.numpy.finfo(dtype).eps) for dtype in [*dtypes, get_compute_dtype()])


@suppress_float_warnings
def _check_float32_cast(array: np.ndarray, name: str) -> None:
    """Reject a column whose rounding is comparable to the standard error of its mean.

    Also reject one whose offset makes float32 drop whole units, as with timestamps and codes.
    """
    error = np.abs(array.astype(np.float32) - array).max(axis=0)
    spread, offset = np.ptp(array.astype(float), axis=0), np.abs(array).min(axis=0)
    is_spoiled = (error > spread / (16 * len(array) ** 0.5)) | ((error >= 0.5) & (offset > spread))
    require(
        ~(is_spoiled & (spread > 0)) & np.isfinite(error),
        f"float32 would round {name} by up to {np.max(error):.3g}, and float64 needs an eager call "
        "on host data alone; subtract its offset or rescale it, convert it with jnp.asarray to "
        "accept JAX's dtype, or enable jax_enable_x64",
    )


def cast_host_array(array: Array, name: str, is_index: bool = False) -> Array:
    """Copy host data to the compute dtype or, if `is_index`, to JAX's default integer dtype.

    Other integers become floats, whose products cannot overflow, unless float64 would round them.
    """
    if isinstance(array, jax.Array):
        return array
    if array.dtype == bool or (array.dtype.kind == "f" and array.dtype.itemsize <= 4):
        return array.copy()
    if not jax.enable_x64.value:
        _check_float32_cast(array, name)
    elif array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) > 2**53:
        return array.copy()
    return array.astype(jax.dtypes.canonicalize_dtype(int if is_index else float))
