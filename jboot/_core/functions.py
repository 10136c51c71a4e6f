"""Users' functions, traced at the time of each call.

JAX keys its caches on a function's identity, so it misses a changed global and recompiles a
retyped lambda. Here programs are keyed on what the trace computes, with its arrays as arguments.
"""

import dataclasses
import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree
from jboot._core.jaxprs import summarize_jaxpr
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.status import require
from jboot._core.tracing import copy_to_host, is_key, is_traced, is_under_transformation


def get_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Return the signature, even if its annotations name what only a type checker imports."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
    )


def check_unchanged(value: PyTree, stored_value: PyTree, name: str) -> None:
    """Raise unless a function that is called again still returns its `stored_value`."""
    leaves, stored_leaves = (jax.tree.leaves(copy_to_host(x)) for x in (value, stored_value))
    is_unchanged = is_traced(value, stored_value) or (
        list(map(np.shape, leaves)) == list(map(np.shape, stored_leaves))
        and all(
            np.allclose(new, old, rtol=1e-6, atol=0, equal_nan=True)
            for new, old in zip(leaves, stored_leaves, strict=True)
        )
    )
    require(
        is_unchanged,
        f"{name} no longer returns the stored estimate: a variable that it reads has changed since "
        "the call, or it is random. Bind its variables or seed it, or use method='percentile'",
    )


@dataclasses.dataclass(frozen=True)
class ProgramKey:
    """A jaxpr without constants, equal to any other that computes the same values."""

    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    digest: str
    settings: tuple[bool, bool]  # `enable_x64`; `threefry_partitionable`, which changes the draws
    objects: tuple[Any, ...] = dataclasses.field(hash=False, repr=False)


@pytree_dataclass
class TracedFunction:
    """A function for arguments of fixed shapes, with copies of the arrays that it reads."""

    constants: list[Array]
    program: ProgramKey = static_field()
    output_structure: Any = static_field()

    def __call__(self, *arguments: PyTree) -> PyTree:
        inputs = *self.constants, *jax.tree.leaves(arguments)
        return self.output_structure.unflatten(jax.core.eval_jaxpr(self.program.jaxpr, (), *inputs))

    @property
    def output_shapes(self) -> PyTree:
        avals = [variable.aval for variable in self.program.jaxpr.outvars]
        return self.output_structure.unflatten(get_shapes(avals))

    @property
    def is_sharded(self) -> bool:
        """Whether it closes over an array on an explicit mesh, which `shard_map` rejects."""
        return any(x.aval.sharding.mesh.explicit_axes for x in self.program.jaxpr.invars)

    @property
    def max_array_bytes(self) -> int:
        return summarize_jaxpr(self.program.jaxpr).max_array_bytes

    def accepts_dtypes(self, *arguments: PyTree) -> bool:
        """Return False after a change of precision, as when a result passes through `jit`."""
        inputs = get_shapes(jax.tree.leaves((self.constants, arguments)))
        expected = [variable.aval.dtype for variable in self.program.jaxpr.invars]
        same_mode = self.program.settings[0] == jax.enable_x64.value
        return same_mode and [leaf.dtype for leaf in inputs] == expected

    def include_derivative_rules(self) -> TracedFunction:
        """Return a copy whose key also distinguishes custom derivatives."""
        summary = summarize_jaxpr(self.program.jaxpr)
        objects = (*summary.objects, *summary.derivative_rules)
        return dataclasses.replace(self, program=dataclasses.replace(self.program, objects=objects))


def get_shapes(tree: PyTree) -> PyTree:
    """Return the shape and JAX dtype of each leaf, without its sharding."""

    def get_shape(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    return jax.tree.map(get_shape, tree)


def use_full_precision() -> Any:
    """Return a context that disables TF32 products, unless the user has chosen a precision."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def has_mesh(value: Any) -> bool:
    """Return whether an array's type names a mesh, other than that of an enclosing `shard_map`."""
    mesh = jax.typeof(value).sharding.mesh
    return not mesh.empty and not mesh.manual_axes


def _has_explicit_mesh(value: Any) -> bool:
    return bool(jax.typeof(value).sharding.mesh.explicit_axes)


def copy_unsharded(value: Any) -> Any:
    """Copy a host array, which the user may mutate, and unshard an array on a mesh."""
    if not isinstance(value, jax.Array):
        return value if np.isscalar(value) else np.array(value)
    if not has_mesh(value):
        return value
    if is_traced(value):
        sharding = jax.typeof(value).sharding
        replicated = sharding.update(spec=jax.P())
        return jax.sharding.reshard(value, replicated) if any(sharding.spec) else value
    if is_key(value):
        key_data: Any = np.asarray(jax.random.key_data(value))
        return jax.random.wrap_key_data(key_data, impl=jax.random.key_impl(value))
    return np.asarray(value)


def trace_function(function: Callable[..., PyTree], *arguments: PyTree) -> TracedFunction:
    """Trace `function` for arguments of these shapes. The leaves of a `Partial` stay dynamic."""
    is_pytree = not jax.tree_util.all_leaves([function])
    leaves, structure = jax.tree.flatten(function if is_pytree else jax.tree_util.Partial(function))

    def call_function(leaves: list[Array], *arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, leaves)(*arguments)

    # A trace without a mesh can run on any. Inside the user's `shard_map`, the mesh must stay.
    mesh = jax.sharding.get_abstract_mesh()
    mesh = mesh if mesh.manual_axes else jax.sharding.AbstractMesh((), ())
    with use_full_precision(), jax.sharding.use_abstract_mesh(mesh):
        inputs = [get_shapes(leaf) if has_mesh(leaf) else leaf for leaf in leaves]
        closed, shapes = jax.make_jaxpr(call_function, return_shape=True)(inputs, *arguments)
        jaxpr = closed.jaxpr
        if closed.consts:  # turn them into arguments
            avals = [variable.aval for variable in jaxpr.constvars], *closed.in_avals
            jaxpr = jax.make_jaxpr(lambda *x: jax.core.eval_jaxpr(closed.jaxpr, *x))(*avals).jaxpr
    summary = summarize_jaxpr(jaxpr)
    settings = jax.enable_x64.value, jax.threefry_partitionable.value
    program = ProgramKey(jaxpr, summary.digest, settings, tuple(summary.objects))
    # The trace has the explicit sharding of a closed-over array in its types, so that must stay.
    constants = [x if _has_explicit_mesh(x) else copy_unsharded(x) for x in closed.consts]
    constants += map(copy_unsharded, leaves)
    traced = TracedFunction(constants, program, jax.tree.structure(shapes))
    return traced.include_derivative_rules() if is_under_transformation() else traced
