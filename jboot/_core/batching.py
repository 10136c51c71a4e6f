"""Loops inside a program: batched maps of bounded memory, and a differentiable while loop."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jboot._core.arrays import Array, PyTree, Scalar
from jboot._core.devices import check_memory, dispatch_by_backend, get_batch_bytes_by_backend
from jboot._core.jaxprs import summarize_jaxpr


def split_evenly(count: int, max_size: int) -> int:
    """Return the size of the fewest equal batches of at most `max_size` that cover `count`."""
    return -(-count // -(-count // max_size))


def vectorize_over(function: Callable[[jax.Array], PyTree], indices: Array) -> PyTree:
    """Stack `function(index)`. A single index avoids `vmap`, so that conditionals skip work."""
    if len(indices) > 1:
        return jax.vmap(function)(jnp.asarray(indices))
    return jax.tree.map(lambda leaf: leaf[None], function(jnp.asarray(indices)[0]))


def _map_with_size(function: Callable[[jax.Array], PyTree], count: int, size: int) -> PyTree:
    """The last batch repeats the last index, so that one trace serves all batches."""

    def compute_batch(start: Scalar) -> PyTree:
        return function(jnp.minimum(start + jnp.arange(size, dtype=np.int32), count - 1))

    if size == count:
        return compute_batch(0)
    batches = jax.lax.map(jax.checkpoint(compute_batch), jnp.arange(0, count, size, np.int32))
    return jax.tree.map(lambda x: x.reshape(len(x) * size, *x.shape[2:])[:count], batches)


def map_batches(
    function: Callable[[jax.Array], PyTree],
    count: int,
    item_bytes: int,
    batch_size: int | None = None,
    min_batch_size: int = 1,
) -> PyTree:
    """Concatenate `function(indices)` over `count` indices.

    Each index adds `item_bytes` to the largest array. By default a batch fits the backend's budget.
    """
    smallest = min(batch_size or min_batch_size, count)
    check_memory(smallest * item_bytes, f"a batch of {smallest:,}")
    cpu_size, accelerator_size = (
        split_evenly(count, batch_size or max(budget // item_bytes, min_batch_size))
        for budget in get_batch_bytes_by_backend().values()
    )
    map_with_size = functools.partial(_map_with_size, function, count)
    if cpu_size == accelerator_size:
        return map_with_size(cpu_size)
    return dispatch_by_backend(
        lambda: map_with_size(cpu_size), lambda: map_with_size(accelerator_size)
    )


def map_items(function: Callable[[jax.Array], PyTree], count: int) -> PyTree:
    """Stack `function(index)` in batches that its largest array sizes, also when maps nest."""
    function = jax.jit(function)  # traced once for the measurement and the map
    item_bytes = summarize_jaxpr(jax.make_jaxpr(function)(np.int32(0))).max_array_bytes
    return map_batches(functools.partial(vectorize_over, function), count, item_bytes)


@custom_vmap
def _reduce_any_over_batch(condition: Array) -> Array:
    """Return `condition` or, under `vmap`, its disjunction, so that a `cond` still skips work."""
    return condition


_reduce_any_over_batch.def_vmap(lambda _, __, batch: (_reduce_any_over_batch(batch.any()), False))


def repeat_while[T](
    condition: Callable[[T], Array],
    body: Callable[[PyTree, T], T],
    data: PyTree,
    initial: T,
    max_iterations: int,
) -> T:
    """Run a `while_loop` of `body(data, state)` that supports reverse-mode derivatives."""

    @jax.custom_jvp
    def run_loop(data: PyTree, initial: T) -> T:
        return jax.lax.while_loop(condition, functools.partial(body, data), initial)

    def run_scan(data: PyTree, initial: T) -> T:
        def update_member(state: T) -> T:
            return jax.lax.cond(condition(state), body, lambda _, same: same, data, state)

        def update_batch(state: T, _: None) -> tuple[T, None]:
            is_active = _reduce_any_over_batch(condition(state))
            return jax.lax.cond(is_active, update_member, lambda same: same, state), None

        return jax.lax.scan(jax.checkpoint(update_batch), initial, length=max_iterations)[0]

    run_loop.defjvp(functools.partial(jax.jvp, run_scan))
    return run_loop(data, initial)
