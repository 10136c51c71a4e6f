"""Tests for traced values, and the transfer of results to the caller's array library."""

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jboot._core.arrays import Array, PyTree, get_jax_leaves

with jax.core.eval_context():
    _EAGER_STATE = get_opaque_trace_state()


def is_traced(*values: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in get_jax_leaves(*values))


def is_under_transformation() -> bool:
    """Return whether the caller runs inside `jit`, `vmap` or `grad`, whatever its arguments."""
    return get_opaque_trace_state() != _EAGER_STATE


def is_key(value: object) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def may_be_true(condition: Array | np.bool_) -> bool:
    """Return False only if `condition` is concrete and false, for skipping needless work."""
    return is_traced(condition) or bool(condition)


def get_concrete_value(value: Array) -> np.ndarray | None:
    """Return `value` as a NumPy array, or None if it is traced."""
    return None if is_traced(value) else np.asarray(value)


def copy_to_host[T](tree: T, widen: bool = True) -> T:
    """Convert concrete leaves to NumPy, with floats as float64 if `widen`. Tracers stay."""

    def copy_leaf(leaf: PyTree) -> PyTree:
        if isinstance(leaf, jax.core.Tracer) or is_key(leaf):
            return leaf
        leaf = np.asarray(leaf)
        return (leaf.astype(float, copy=False) if widen and leaf.dtype.kind == "f" else leaf)[()]

    for leaf in get_jax_leaves(tree):  # start all transfers before waiting for the first
        if not isinstance(leaf, jax.core.Tracer):
            leaf.copy_to_host_async()
    return jax.tree.map(copy_leaf, tree)


def convert_to_input_array_type[T](output: T, data: PyTree, widen: bool = True) -> T:
    """Return `output` unchanged if `data` holds JAX arrays, else its copy on the host."""
    return output if get_jax_leaves(data) else copy_to_host(output, widen)
