"""Runs a batch function over many indices: on a mesh, on several cores, and interruptibly.

A running program cannot be interrupted, and small arrays occupy only one core. So an eager call
launches one program repeatedly. Each launch, a segment, loops over a dynamic number of batches,
which is chosen from the measured time per batch and does not affect the results.
"""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jboot._core.arrays import Array, PyTree, Scalar
from jboot._core.batching import map_batches, split_evenly
from jboot._core.compilation import COMPILER_OPTIONS, get_cache_entry, jit_with_cache
from jboot._core.devices import (
    check_memory,
    get_backend,
    get_batch_bytes,
    get_device,
    target_device,
)
from jboot._core.extras import import_extra
from jboot._core.functions import TracedFunction, copy_unsharded, has_mesh
from jboot._core.status import require
from jboot._core.tracing import copy_to_host, is_under_transformation
from jboot._core.validation import as_count

# function(arguments, indices) stacks one result for each index.
type BatchFunction = Callable[[PyTree, Array], PyTree]

THREAD_COUNT = min(os.cpu_count() or 1, 8)
_SEGMENT_SECONDS = 0.2  # the latency of Ctrl-C and of a progress bar
_MIN_THREAD_SECONDS = 3e-4  # about the cost of handing a segment to a thread
_SEGMENT_BYTES = 1 << 18  # of the output buffer, which every launch initialises
_MAX_CPU_BATCH_SIZE = 256  # larger batches are no faster
# An extensible job computes a whole batch even for one result, so its batches are bounded.
_MAX_EXTENSIBLE_BATCH_SIZE = {"cpu": 64, "accelerator": 1 << 14}

_thread_pool = ThreadPoolExecutor(THREAD_COUNT, "jboot")  # starts its threads on first use


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map with a short queue, so that the pool becomes idle soon after an interrupt."""
    futures: list[Future[R]] = []
    try:
        for item in items:
            futures.append(_thread_pool.submit(function, item))
            if len(futures) > 2 * THREAD_COUNT:
                futures[-1 - 2 * THREAD_COUNT].result()
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


@contextlib.contextmanager
def show_progress(total: int, enabled: bool) -> Iterator[Callable[[int], Any]]:
    """Yield a function that advances a progress bar by a count."""
    if not enabled:
        yield lambda _: None
        return
    with import_extra("tqdm", "progress").tqdm(total=total) as bar:
        yield bar.update


def _map_devices(function: Callable[..., PyTree], mesh: Mesh | None, *inputs: PyTree) -> PyTree:
    """Stack `function(device_index, *inputs)` over the devices of `mesh`."""
    if mesh is None:
        return jax.tree.map(lambda leaf: leaf[None], function(0, *inputs))

    def gather_outputs(*inputs: PyTree) -> PyTree:
        with target_device(mesh.local_devices[0]):
            outputs = function(jax.lax.axis_index(mesh.axis_names), *inputs)
        return jax.lax.all_gather(outputs, mesh.axis_names)

    specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P()}
    return jax.shard_map(gather_outputs, mesh=mesh, check_vma=False, **specs)(*inputs)


@jit_with_cache(0, 1, 2, 3)
def _compute_all(
    function: BatchFunction, count: int, sizes: tuple, mesh: Mesh | None, arguments: PyTree
) -> PyTree:
    """Compute all results in one differentiable program. `sizes` are those of `map_batches`."""
    share = -(-count // (mesh.size if mesh else 1))

    def compute_share(device_index: Scalar, arguments: PyTree) -> PyTree:
        def compute_batch(indices: Array) -> PyTree:
            return function(arguments, jnp.minimum(device_index * share + indices, count - 1))

        return map_batches(compute_batch, share, *sizes)

    outputs = _map_devices(compute_share, mesh, arguments)
    return jax.tree.map(lambda x: x.reshape(len(x) * share, *x.shape[2:])[:count], outputs)


def _compute_segment(
    function: BatchFunction, batch_size: int, mesh: Mesh | None, arguments: PyTree, bounds: Array
) -> PyTree:
    """Fill the first batches of a buffer (devices, capacity, batch_size, ...)."""

    def compute_share(device_index: Scalar, arguments: PyTree, bounds: Array) -> PyTree:
        start, stop, batch_count = bounds
        offsets = jnp.arange(batch_size, dtype=np.int32)
        compute_batch = jax.jit(functools.partial(function, arguments))  # traced once
        shapes = jax.eval_shape(compute_batch, offsets)
        batch_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
        capacity = max(_SEGMENT_BYTES // max(batch_bytes, 1), 1)

        def store_batch(index: Array, buffer: PyTree) -> PyTree:
            first = start + (device_index * batch_count + index) * batch_size
            batch = compute_batch(jnp.minimum(first + offsets, stop - 1))
            return jax.tree.map(
                lambda whole, part: whole.at[index].set(copy_unsharded(part)), buffer, batch
            )

        buffer = jax.tree.map(lambda x: jnp.zeros((capacity, *x.shape), x.dtype), shapes)
        return jax.lax.fori_loop(np.int32(0), batch_count, store_batch, buffer)

    return _map_devices(compute_share, mesh, arguments, bounds)


class SegmentProgram:
    """A lowered `_compute_segment`, its executable and its measured speed."""

    def __init__(self, traced: Any, device: jax.Device) -> None:
        self.output_shapes = jax.tree.leaves(traced.out_info)
        self._lowered, self._options = traced.lower(), COMPILER_OPTIONS.get(device.platform)
        # Batched LAPACK calls wait on XLA's thread pool from inside it, and two can deadlock it.
        self.is_concurrent = (
            get_backend(device) == "cpu" and "lapack" not in self._lowered.as_text()
        )
        self.executable: Any = None
        self.seconds_per_batch: float | None = None

    def compile_once(self) -> None:
        if lowered := self._lowered:
            self.executable, self._lowered = lowered.compile(self._options), None


@dataclasses.dataclass(frozen=True)
class Job:
    """A program with its arguments, for any range of indices."""

    program: SegmentProgram
    arguments: PyTree
    mesh: Mesh | None
    thread_count: int

    @property
    def step(self) -> int:
        """The number of results of one batch on every device."""
        device_count, _, batch_size = self.program.output_shapes[0].shape[:3]
        return device_count * batch_size

    def _run_segment(self, start: int, stop: int) -> PyTree:
        batch_count, start_time = -(-(stop - start) // self.step), time.perf_counter()
        with jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            bounds = np.array([start, stop, batch_count], np.int32)
            buffer = copy_to_host(self.program.executable(self.arguments, bounds), widen=False)
        self.program.seconds_per_batch = (time.perf_counter() - start_time) / batch_count
        return jax.tree.map(
            lambda x: x[:, :batch_count].reshape(self.step * batch_count, *x.shape[3:]), buffer
        )

    def compute_range(self, start: int, stop: int, advance: Callable[[int], Any]) -> PyTree:
        """Return the results from `start` to `stop` on the host, reporting them to `advance`."""
        program, count, x64, segments = self.program, stop - start, jax.enable_x64.value, []
        program.compile_once()

        def run_segment(first: int, batch_count: int) -> PyTree:
            last = min(first + batch_count * self.step, stop)
            with jax.enable_x64(x64):  # thread-local
                segment = self._run_segment(first, last)
            advance(last - first)
            return segment

        if program.seconds_per_batch is None:
            segments.append(run_segment(start, 1))
            start += self.step
        if (batch_count := -(-(stop - start) // self.step)) > 0:
            seconds = program.seconds_per_batch or _SEGMENT_SECONDS
            max_length = min(int(_SEGMENT_SECONDS / seconds), program.output_shapes[0].shape[1])
            if self.mesh and self.mesh.is_multi_process:  # all must launch the same segments
                max_length = 1
            threads = min(self.thread_count, 1 + int(batch_count * seconds / _MIN_THREAD_SECONDS))
            length = split_evenly(-(-batch_count // threads), max(max_length, 1))
            mapper: Any = map_in_threads if threads > 1 and batch_count > 1 else map
            starts = range(start, stop, length * self.step)
            segments += mapper(functools.partial(run_segment, batch_count=length), starts)
        return jax.tree.map(lambda *parts: _concatenate_parts(parts)[:count], *segments)


def _concatenate_parts(parts: tuple[Any, ...]) -> Array:
    return (jnp if isinstance(parts[0], jax.Array) else np).concatenate(parts)  # keys stay in JAX


def _has_sharded_closure(arguments: PyTree) -> bool:
    nodes = jax.tree.leaves(arguments, lambda node: isinstance(node, TracedFunction))
    return any(isinstance(node, TracedFunction) and node.is_sharded for node in nodes)


@dataclasses.dataclass(frozen=True)
class Runner:
    """The caller's options for running a batch function."""

    batch_size: int | None = None
    mesh: Mesh | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            object.__setattr__(self, "batch_size", as_count(self.batch_size, "batch_size"))
        message = f"mesh must be a jax.sharding.Mesh; got {type(self.mesh).__name__}"
        require(isinstance(self.mesh, Mesh | None), message)
        message = "progress=True needs an eager call, outside jit, vmap and grad"
        require(not (self.progress and is_under_transformation()), message)

    def get_device(self, arguments: PyTree) -> jax.Device:
        """Return the device that runs a job; on a mesh, one of this process's devices."""
        return self.mesh.local_devices[0] if self.mesh else get_device(arguments)

    def create_job(
        self,
        function: BatchFunction,
        arguments: PyTree,
        count: int,
        item_bytes: int,
        min_batch_size: int = 1,
        is_extensible: bool = False,
    ) -> Job:
        """Trace and lower an eager job. If `is_extensible`, its program is independent of `count`.

        `item_bytes` is what one index adds to the largest array.
        """
        device, is_sharded = self.get_device(arguments), _has_sharded_closure(arguments)
        mesh = None if is_sharded else self.mesh
        backend, share = get_backend(device), -(-count // (mesh.size if mesh else 1))
        max_size = _MAX_CPU_BATCH_SIZE if backend == "cpu" else share
        max_size = _MAX_EXTENSIBLE_BATCH_SIZE[backend] if is_extensible else max_size
        size = min(max(get_batch_bytes(device) // item_bytes, min_batch_size), max_size)
        size = self.batch_size or size
        size = size if is_extensible else split_evenly(share, size)
        check_memory(size * item_bytes, f"a batch of {size:,}")
        has_any_mesh = bool(mesh) or is_sharded or not jax.sharding.get_abstract_mesh().empty
        if mesh:  # through the host, since the data's device need not belong to the mesh
            arguments = copy_to_host(arguments, widen=False)
        elif not has_any_mesh:
            arguments = jax.device_put(arguments, device)
        inputs = function, size, mesh, arguments, np.zeros(3, np.int32)
        with jax.set_mesh(mesh) if mesh else contextlib.nullcontext(), target_device(device):
            entry = get_cache_entry(_compute_segment, (0, 1, 2), *inputs)
            traced = entry.jitted.trace(*inputs)
            result_bytes = sum(8 * np.prod(x.shape[3:]) for x in jax.tree.leaves(traced.out_info))
            check_memory(2.0 * count * result_bytes, f"{count:,} results")
            require(count < 2**31 - 2**24, f"the limit is about 2**31 results; got {count:,}")
            if not (program := entry.programs.get((traced.jaxpr, device))):
                program = entry.programs[traced.jaxpr, device] = SegmentProgram(traced, device)
        thread_count = THREAD_COUNT if program.is_concurrent and not has_any_mesh else 1
        return Job(program, arguments, mesh, thread_count)

    def compute_results(
        self,
        function: BatchFunction,
        arguments: PyTree,
        count: int,
        item_bytes: int,
        min_batch_size: int = 1,
    ) -> PyTree:
        """Stack the results for `range(count)`: on the host, or traced under a transformation."""
        if not is_under_transformation():
            job = self.create_job(function, arguments, count, item_bytes, min_batch_size)
            with show_progress(count, self.progress) as advance:
                return job.compute_range(0, count, advance)
        mesh = None if _has_sharded_closure(arguments) else self.mesh
        is_in_use = any(map(has_mesh, jax.tree.leaves(arguments)))
        if mesh and not is_in_use and jax.sharding.get_abstract_mesh().empty:
            mesh = Mesh(mesh.devices, mesh.axis_names)  # explicit axes would need `set_mesh`
        sizes = item_bytes, self.batch_size, min_batch_size
        return _compute_all(function, count, sizes, mesh, arguments)
