"""`jboot.simulate`: runs an experiment many times, at every combination of its settings."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jboot._core.arrays import Array, KeyLike, PyTree, get_namespace
from jboot._core.batching import vectorize_over
from jboot._core.devices import check_memory, target_device
from jboot._core.random import derive_key
from jboot._core.runner import (
    THREAD_COUNT,
    Job,
    Runner,
    SegmentProgram,
    map_in_threads,
    show_progress,
)
from jboot._core.status import require
from jboot._core.tracing import is_under_transformation
from jboot._core.validation import as_count, as_key_data
from jboot._simulation.checkpoint import Checkpoint, open_checkpoints
from jboot._simulation.grid import (
    CellTracer,
    Grid,
    TracedCell,
    annotate_errors,
    check_setting_names,
    list_cells,
)

_CHUNK_COUNT = 50  # files per simulation, which bounds the fraction that an interruption loses


def simulate(
    key: KeyLike,
    experiment: Callable[..., PyTree],
    n_runs: int,
    batch_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    grid: Grid | None = None,
) -> PyTree:
    """Run `experiment(key)` `n_runs` times.

    Run i gets the key `jax.random.fold_in(key, i)`, for any batch size or device count, and in
    every cell of a grid. The experiment runs in the caller's precision.

    Args:
        key: A JAX random key or an integer seed.
        experiment: A function of one key, written in JAX, that returns a pytree.
        n_runs: The number of runs.
        batch_size: The number of runs computed at once on each device; by default it fits a memory
            budget.
        mesh: Distribute the runs over these devices, which may span processes. Every process makes
            the same call and receives the whole result.
        progress: Show a progress bar.
        checkpoint: A directory for completed runs. A later call resumes the simulation, or extends
            it to more runs or more values in the grid.
        grid: The values of each of the experiment's other arguments. Every combination is run, as
            `experiment(key, name=value, ...)`. Values in a JAX array are traced and share one
            compilation. Others may be any Python objects, and each combination of them compiles.

    Returns:
        The experiment's pytree, whose NumPy arrays have an axis for each setting, then one for the
        runs. `jboot.performance` summarises it.

    Example:
        >>> import jax, jax.numpy as jnp, jboot
        >>> def estimate_mean(key, n, scale):
        ...     return scale * jax.random.normal(key, (n,)).mean()
        >>> grid = {"n": [10, 40], "scale": jnp.array([1.0, 2.0, 5.0])}
        >>> jboot.simulate(0, estimate_mean, 100, grid=grid).shape
        (2, 3, 100)
    """
    key_data, runner = as_key_data(key), Runner(batch_size, mesh, progress)
    require(
        callable(experiment), "experiment must be a function: simulate(key, experiment, n_runs)"
    )
    n_runs, is_eager = as_count(n_runs, "n_runs"), not is_under_transformation()
    require(is_eager or checkpoint is None, "checkpoint needs an eager call, outside jit")
    shape, settings = list_cells(grid)
    if grid is not None:
        check_setting_names(experiment, settings[0])
    device = runner.get_device([experiment, *settings[0].values()])
    tracer, total = CellTracer(experiment, grid or {}), len(settings) * n_runs
    with target_device(device) if is_eager else contextlib.nullcontext():
        first = tracer.trace_cell(settings[0])
        run_bytes = sum(
            x.size * x.dtype.itemsize for x in jax.tree.leaves(first.function.output_shapes)
        )
        check_memory(2 * total * run_bytes, f"{total:,} results")
        require(bool(first.function.output_structure.num_leaves), "experiment must return arrays")
        cells = [_check_outputs(first, tracer.trace_cell(cell)) for cell in settings]

    iterate_jobs = functools.partial(_iterate_jobs, key_data, n_runs, checkpoint is not None)
    results: list[Any] = [None] * len(cells)
    if not is_eager:
        for index, cell in enumerate(cells):
            arguments, item_bytes = _get_arguments(key_data, cell), cell.function.max_array_bytes
            results[index] = runner.compute_results(_compute_runs, arguments, n_runs, item_bytes)
    elif checkpoint is None:
        with show_progress(total, progress) as advance:
            for index, job in iterate_jobs(runner, cells):
                with annotate_errors(cells[index].cell):
                    results[index] = job.compute_range(0, n_runs, advance)
    else:

        def load_checkpoints(runner: Runner) -> list[Any]:
            with target_device(device):
                stores = open_checkpoints(Path(checkpoint), key_data, tracer, cells, device)
            nonempty = [store for store in stores if store.chunks]
            for index, job in iterate_jobs(runner, [store.cell for store in nonempty]):
                with annotate_errors(nonempty[index].cell.cell):
                    nonempty[index].verify_runs(job)
            return [(store, *store.load_results(n_runs)) for store in stores[: len(cells)]]

        states = _synchronize_completed_runs(load_checkpoints, runner, (len(cells), n_runs))
        pending = [state for state in states if not state[2].all()]
        with show_progress(total, progress) as advance:
            advance(sum(int(is_done.sum()) for _, _, is_done in states))
            for index, job in iterate_jobs(runner, [state[0].cell for state in pending]):
                step = job.step if batch_size else job.step * job.thread_count
                step *= 1 if batch_size else -(-total // (_CHUNK_COUNT * step))
                _complete_cell(pending[index], job, step, advance)
        results = [leaves for _, leaves, _ in states]
    leaves = [_stack_cells(parts, shape) for parts in zip(*results, strict=True)]
    return first.function.output_structure.unflatten(leaves)


def _check_outputs(first: TracedCell, other: TracedCell) -> TracedCell:
    """Return `other`, if its results can be stacked with those of `first`."""
    if other.function is first.function:
        return other
    expected, actual = (
        [f"{jax.tree_util.keystr(path)}{x.shape}" for path, x in jax.tree.leaves_with_path(shapes)]
        for shapes in (first.function.output_shapes, other.function.output_shapes)
    )
    require(
        expected == actual,
        "every cell must return results of one structure and shape, but "
        f"{first.cell} gives {expected} and {other.cell} gives {actual}",
    )
    require(
        first.function.output_structure == other.function.output_structure,
        f"the results of {first.cell} and {other.cell} differ in their structure or in the "
        "functions that they hold; return arrays, such as a result's estimate or interval",
    )
    return other


def _get_arguments(key_data: Array, cell: TracedCell) -> PyTree:
    # Results may hold functions, which differ between calls; the program needs only the arrays.
    flat = jax.tree.structure([0] * cell.function.output_structure.num_leaves)
    return key_data, dataclasses.replace(cell.function, output_structure=flat), cell.arguments


def _compute_runs(arguments: PyTree, indices: Array) -> list[Array]:
    key_data, function, settings = arguments
    return vectorize_over(lambda index: function(derive_key(key_data, index), settings), indices)


def _iterate_jobs(
    key_data: Array, n_runs: int, is_extensible: bool, runner: Runner, cells: list[TracedCell]
) -> Iterator[tuple[int, Job]]:
    """Yield each cell's index and job, compiling as many programs at once as there are threads."""

    def create_job(cell: TracedCell) -> Job:
        arguments, item_bytes = _get_arguments(key_data, cell), cell.function.max_array_bytes
        with annotate_errors(cell.cell):
            return runner.create_job(_compute_runs, arguments, n_runs, item_bytes, 1, is_extensible)

    groups: dict[Any, list[int]] = {}
    for index, cell in enumerate(cells):
        groups.setdefault(cell.function.program, []).append(index)
    for window in itertools.batched(groups.values(), THREAD_COUNT):  # noqa: B911
        if len(window) > 1:
            programs = (create_job(cells[indices[0]]).program for indices in window)
            map_in_threads(SegmentProgram.compile_once, programs)
        for index in itertools.chain(*window):
            yield index, create_job(cells[index])


def _synchronize_completed_runs(
    load_checkpoints: Callable[[Runner], list[Any]], runner: Runner, shape: tuple[int, int]
) -> list[Any]:
    """Count a run as complete only if every process has it, since all must run the same steps."""
    if runner.mesh is None or not runner.mesh.is_multi_process:
        return load_checkpoints(runner)
    flags = np.zeros(1 + shape[0] * shape[1], bool)  # the first is that of a successful load
    try:
        with jax.set_mesh(Mesh(np.empty((), object), ())):
            states = load_checkpoints(Runner(runner.batch_size))
        flags = np.concatenate([[True], *(is_done for _, _, is_done in states)])
    finally:
        flags = multihost_utils.process_allgather(flags).all(axis=0)
    require(flags[0], "another process could not use its checkpoint")
    return [(*x[:2], mask.copy()) for x, mask in zip(states, flags[1:].reshape(shape), strict=True)]


def _complete_cell(
    state: tuple[Checkpoint, list[Any], np.ndarray], job: Job, step: int, advance: Any
) -> None:
    """Compute and save the missing runs, in chunks of at most `step`."""
    store, results, is_done = state
    while not is_done.all():
        start = int(is_done.argmin())
        stop = start + int(np.append(is_done[start : start + step], True).argmax())
        with annotate_errors(store.cell.cell):
            leaves = job.compute_range(start, stop, advance)
        store.save_runs(start, leaves)
        for result, leaf in zip(results, leaves, strict=True):
            result[start:stop] = leaf
        is_done[start:stop] = True


def _stack_cells(cells: tuple[Array, ...], shape: tuple[int, ...]) -> Array:
    """Stack one leaf of every cell, promoting their dtypes."""
    return get_namespace(cells).stack(cells).reshape(*shape, *cells[0].shape) if shape else cells[0]
