"""The device of a call, its memory, and the choices that depend on its backend."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import sequential_vmap

from jboot._core.arrays import PyTree, get_jax_leaves
from jboot._core.tracing import is_traced

# The size of a batch's largest array: one core's cache, or enough to occupy an accelerator.
_DEFAULT_BATCH_BYTES = {"cpu": 1 << 20, "accelerator": 1 << 29}
# On a known accelerator it is a fraction of the memory. Each iteration of a data-dependent loop
# synchronises with the host, so a few large batches are faster than many small ones.
_BATCHES_PER_MEMORY, _MAX_BATCH_BYTES = 24, 1 << 31
_MIN_CHECKED_BYTES = 256 << 20
_CGROUP_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")

# The backend and batch bytes of the current trace, if known. JAX's caches include it in their keys.
_trace_target = jax.make_user_context(None)


def get_committed_device(*values: PyTree) -> jax.Device | None:
    """Return the device to which the concrete JAX arrays among `values` are committed, if any."""
    leaves = (leaf for leaf in get_jax_leaves(*values) if not is_traced(leaf) and leaf.committed)
    return next((next(iter(leaf.sharding.addressable_devices)) for leaf in leaves), None)


def get_device(*values: PyTree) -> jax.Device:
    """Return the device on which JAX runs a function of `values`."""
    device = get_committed_device(*values) or jax.default_device.value
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def get_backend(device: jax.Device) -> str:
    return "cpu" if device.platform == "cpu" else "accelerator"


@functools.cache
def get_batch_bytes(device: jax.Device) -> int:
    """Return the size allowed for a batch's largest array on `device`."""
    if get_backend(device) == "cpu" or "bytes_limit" not in (stats := device.memory_stats() or {}):
        return _DEFAULT_BATCH_BYTES[get_backend(device)]
    # A power of 2, so that hosts with slightly different limits compile the same program.
    power = (stats["bytes_limit"] // _BATCHES_PER_MEMORY).bit_length() - 1
    return min(1 << power, _MAX_BATCH_BYTES)


def get_batch_bytes_by_backend() -> dict[str, int]:
    """Return `get_batch_bytes` for both backends, using the trace's target device if known."""
    return _DEFAULT_BATCH_BYTES | dict([_trace_target.value] if _trace_target.value else [])


def target_device(device: jax.Device) -> Any:
    """Return a context in which `dispatch_by_backend` traces only the branch for `device`."""
    return _trace_target((get_backend(device), get_batch_bytes(device)))


def dispatch_by_backend[T](
    on_cpu: Callable[..., T], on_accelerator: Callable[..., T], *arguments: PyTree
) -> T:
    """Call one of two equivalent functions. In a user's `jit`, lowering selects the branch."""
    if _trace_target.value is None:
        return jax.lax.platform_dependent(*arguments, cpu=on_cpu, default=on_accelerator)
    return (on_cpu if _trace_target.value[0] == "cpu" else on_accelerator)(*arguments)


def map_sequentially_on_cpu[T](function: Callable[..., T], *arguments: PyTree) -> T:
    """Call `function`, whose `vmap` is a loop on a CPU. It is not differentiable.

    One search saturates a core, and a vectorised batch would last as long as its slowest member.
    """
    function = jax.jit(function)  # traced once for both branches
    return dispatch_by_backend(sequential_vmap(function), function, *arguments)


@jax.custom_jvp
def materialize_array(values: jax.Array) -> jax.Array:
    """Force `values` into memory; XLA would recompute an entry for every gather that reads it.

    On a CPU a barrier does not prevent that fusion, but a loop with zero iterations does.
    """
    minimum = -np.inf if values.dtype.kind == "f" else jnp.iinfo(values.dtype).min

    def pass_through_loop(values: jax.Array) -> jax.Array:
        return jax.lax.while_loop(lambda v: v.ravel()[0] < minimum, lambda v: v + 1, values)

    return dispatch_by_backend(pass_through_loop, jax.lax.optimization_barrier, values)


materialize_array.defjvp(lambda primals, tangents: (materialize_array(primals[0]), tangents[0]))


def _get_host_memory() -> float:
    """Return the minimum of the physical memory and the limits of the process and its cgroup."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if _CGROUP_LIMIT_PATH.exists() and (text := _CGROUP_LIMIT_PATH.read_text().strip()).isdigit():
        limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def check_memory(byte_count: float, request: str, data: PyTree = None) -> None:
    """Raise if `byte_count` exceeds the memory of the host or of the device of `data`."""
    if byte_count <= _MIN_CHECKED_BYTES:
        return
    device, limits = get_device(data), {"this process": _get_host_memory()}
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        limits[f"the {device.device_kind}"] = limit
    owner = min(limits, key=limits.__getitem__)
    if byte_count > limits[owner]:
        raise ValueError(
            f"{request} would need about {byte_count / 2**30:,.1f} GiB of memory; "
            f"{owner} can have {limits[owner] / 2**30:,.1f} GiB"
        )
