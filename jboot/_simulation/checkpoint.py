"""Resuming a simulation: verifies that stored runs belong to the experiment, and adds new ones."""

import contextlib
import hashlib
import json
import random
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array
from jboot._core.devices import get_backend, get_batch_bytes
from jboot._core.jaxprs import serialize_array
from jboot._core.runner import Job
from jboot._core.status import require
from jboot._simulation.grid import CellTracer, TracedCell
from jboot._simulation.labels import create_label, get_directory_name, parse_label
from jboot._simulation.storage import (
    FORMAT,
    create_directory,
    describe_environment,
    has_runs,
    list_cell_directories,
    merge_chunks,
    read_chunks,
    write_chunk,
)
from jboot.version import __version__

# Stored runs that a resume recomputes: more if another environment has made the digest useless.
_RECHECK_COUNT, _FOREIGN_RECHECK_COUNT = 8, 64


def _create_error(directory: Path, reason: str) -> ValueError:
    return ValueError(f"checkpoint='{directory}' {reason}; pass a different directory")


def _find_matching_runs(new: Array, stored: np.ndarray) -> np.ndarray:
    """Return which runs differ by at most rounding, or a thousandth of each component's spread."""
    matches = np.asarray(new == stored)
    if jnp.issubdtype(stored.dtype, jnp.inexact):
        tolerance = max(4e-6, 2 * float(jnp.finfo(stored.dtype).eps))
        new, stored = np.asarray(new, complex), np.asarray(stored, complex)
        finite = np.nan_to_num(stored, posinf=0, neginf=0)
        spread = np.median(np.abs(finite - np.median(finite, axis=0)), axis=0)
        matches = np.isclose(new, stored, tolerance, 1e-3 * spread, equal_nan=True)
    return matches.all(axis=tuple(range(1, matches.ndim)))


class Checkpoint:
    """The directory of one experiment and key; in a grid, of the cell that has these `labels`."""

    def __init__(
        self, root: Path, key_data: Array, cell: TracedCell, labels: dict[str, str], device: Any
    ) -> None:
        self.directory, self.cell = root / get_directory_name(labels) if labels else root, cell
        shapes = jax.tree.leaves_with_path(cell.function.output_shapes)
        has_keys = any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for _, x in shapes)
        require(not has_keys, "a checkpoint cannot hold keys; return jax.random.key_data(key)")
        layout = [[jax.tree_util.keystr(path), list(x.shape), str(x.dtype)] for path, x in shapes]
        digest = hashlib.sha256(cell.function.program.digest.encode())
        for array in jax.tree.leaves((cell.function.constants, cell.arguments)):
            digest.update(serialize_array(array))
        program = {"digest": digest.hexdigest(), "jax": jax.__version__, "jboot": __version__}
        program |= {"backend": f"{get_backend(device)}/{get_batch_bytes(device)}"}
        program |= {"traced": ",".join(sorted(cell.arguments))} if cell.arguments else {}
        self.header: dict[str, Any] = {"format": FORMAT, "key": key_data.tolist(), "layout": layout}
        self.header |= {"program": program} | ({"settings": labels} if labels else {})
        # Different experiments get different file names, so that none overwrites another's.
        identity = json.dumps([key_data.tolist(), layout, program["digest"]])
        self._suffix = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self.chunks, self._damaged_paths = read_chunks(self.directory)
        self._known_paths: set[Path] | None = {chunk.path for chunk in self.chunks}
        for chunk in self.chunks:
            self._check_header(chunk.header)

    def _check_header(self, header: dict[str, Any]) -> None:
        program, stored = self.header["program"], header["program"]
        if header["key"] != self.header["key"]:
            reason = f"another key, {header['key']}, but {self.header['key']} was passed"
        elif header["layout"] != self.header["layout"]:
            reason = "another experiment: its results differ in structure, shape or dtype"
        elif stored != program and describe_environment(stored) == describe_environment(program):
            reason = "another experiment: its code or constants differ"
        else:
            return
        raise _create_error(self.directory, f"was written with {reason}")

    def verify_runs(self, job: Job) -> None:
        """Recompute the first stored runs of each digest, since no digest sees into callbacks."""
        for digest in dict.fromkeys(chunk.header["program"]["digest"] for chunk in self.chunks):
            chunks = [x for x in self.chunks if x.header["program"]["digest"] == digest]
            environment = chunks[0].environment
            is_same = digest == self.header["program"]["digest"]
            indices, stored = merge_chunks(chunks)
            start, count = int(indices[0]), _RECHECK_COUNT if is_same else _FOREIGN_RECHECK_COUNT
            offsets = indices[indices < start + count] - start
            new = job.compute_range(start, start + int(offsets[-1]) + 1, lambda _: None)
            pairs = zip(new, stored, strict=True)
            matches = np.all(
                [_find_matching_runs(x[offsets], y[: len(offsets)]) for x, y in pairs], 0
            )
            # Rounding varies with the batch size, and can move a search to another local minimum.
            if not (matches.mean() > 0.5 if is_same else matches.all()):
                raise _create_error(
                    self.directory,
                    f"was written by another experiment, or gave other results with {environment}; "
                    "jboot.load_checkpoint reads it",
                )

    def load_results(self, n_runs: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return arrays for `n_runs` results with the stored ones filled in, and their mask."""
        shapes = jax.tree.leaves(self.cell.function.output_shapes)
        results = [np.zeros((n_runs, *shape.shape), shape.dtype) for shape in shapes]
        is_done = np.zeros(n_runs, bool)
        while self.chunks:
            _, header, leaves = self.chunks.pop()
            rows = slice(header["start"], header["start"] + len(leaves[0]))
            is_done[rows] = True
            for result, leaf in zip(results, leaves, strict=True):
                result[rows] = leaf[: len(is_done[rows])]
        for path in self._damaged_paths:
            with contextlib.suppress(FileNotFoundError):  # another process was first
                path.replace(path.with_suffix(".damaged"))
        for path in self.directory.glob(".*.partial"):  # left by a killed process
            path.unlink(missing_ok=True)
        return results, is_done

    def save_runs(self, start: int, leaves: list[Array]) -> None:
        """Write one chunk. If two experiments start together, whichever sees the other withdraws.

        Both may do so, and so each checks again after a random delay.
        """
        path = (
            self.directory / f"runs-{start:010d}-{start + len(leaves[0]):010d}-{self._suffix}.npz"
        )
        write_chunk(path, self.header | {"start": start}, leaves)
        while self._has_concurrent_writer():
            path.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0.02, 0.3))
            if self._has_concurrent_writer():
                raise _create_error(self.directory, "is being written by another experiment")
            write_chunk(path, self.header | {"start": start}, leaves)
        self._known_paths = None  # the directory now belongs to this experiment

    def _has_concurrent_writer(self) -> bool:
        if self._known_paths is None:
            return False
        new_paths = set(self.directory.glob("runs-*.npz")) - self._known_paths
        return any(not path.stem.endswith(self._suffix) for path in new_paths)


def open_checkpoints(
    root: Path, key_data: Array, tracer: CellTracer, cells: list[TracedCell], device: jax.Device
) -> list[Checkpoint]:
    """Return a checkpoint for each cell. If none has stored runs, add a stored cell to verify."""
    create_directory(root)
    names, directories = cells[0].cell.keys(), list_cell_directories(root)
    if names and has_runs(root):
        raise _create_error(root, "holds a simulation without a grid")
    if not names and directories and not has_runs(root):
        raise _create_error(root, "holds a grid")
    values = {id(value): value for cell in cells for value in cell.cell.values()}
    labels = {identity: create_label(value) for identity, value in values.items()}
    checkpoints, programs = [], dict[Path, Any]()
    for cell in cells:
        cell_labels = {name: labels[id(value)] for name, value in cell.cell.items()}
        checkpoints.append(checkpoint := Checkpoint(root, key_data, cell, cell_labels, device))
        program = checkpoint.header["program"]
        require(
            programs.setdefault(checkpoint.directory, program) == program,
            f"a checkpoint cannot distinguish {cell.cell} from another cell; put names in grid, "
            "and look their values up in the experiment",
        )
    if not names or any(checkpoint.chunks for checkpoint in checkpoints):
        return checkpoints

    known_values, has_unknown_cell = {labels[i]: value for i, value in values.items()}, False
    for chunk in (chunk for x in directories for chunk in read_chunks(x)[0][:1]):
        stored = chunk.header.get("settings", {})
        if stored.keys() != names:
            raise _create_error(root, f"holds a grid of the settings {sorted(stored)}")
        if has_unknown_cell := any(x[0] == "<" and x not in known_values for x in stored.values()):
            continue
        settings = {
            name: known_values.get(stored[name], parse_label(stored[name])) for name in names
        }
        try:
            cell = tracer.trace_cell(settings)
        except Exception as error:
            raise _create_error(
                root, f"was written by another experiment, with {settings}"
            ) from error
        return [*checkpoints, Checkpoint(root, key_data, cell, stored, device)]
    require(
        not has_unknown_cell,
        f"checkpoint='{root}' cannot be verified, since each stored cell has a function, array or "
        "object that grid lacks; keep one of them in grid, or pass a different directory",
    )
    return checkpoints
