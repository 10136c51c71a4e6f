"""The files of a checkpoint.

Format 1 is a directory of `runs-*.npz` files. Each holds a JSON `header` and the result's leaves as
`leaf0`, `leaf1`, ... Every file is self-contained, so damage to one affects no other. A grid's
directory holds one such directory per cell, whose headers also have the labels of its `settings`.
"""

import io
import json
import os
import uuid
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array
from jboot._core.status import require
from jboot._simulation.labels import parse_label

FORMAT = 1


class Chunk(NamedTuple):
    path: Path
    header: dict[str, Any]
    leaves: list[np.ndarray]

    @property
    def environment(self) -> str:
        """The versions and the backend, within which an experiment has one digest."""
        return describe_environment(self.header["program"])


def describe_environment(program: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in program.items() if name != "digest")


def _read_chunk(path: Path, content: bytes) -> Chunk:
    # `ZipFile.read` verifies the CRC; `np.load` does not if a damaged header makes it stop early.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        arrays = {name: np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()}
    header = json.loads(arrays["header.npy"].item())
    layout = header["layout"] if header["format"] == FORMAT else []
    leaves = [arrays[f"leaf{i}.npy"].view(jnp.dtype(entry[2])) for i, entry in enumerate(layout)]
    return Chunk(path, header, leaves)


def read_chunks(directory: Path) -> tuple[list[Chunk], list[Path]]:
    """Return the intact files and the damaged ones. An I/O error raises, as it may be transient."""
    chunks, damaged_paths = [], []
    for path in sorted(directory.glob("runs-*.npz")):
        try:
            content = path.read_bytes()
        except FileNotFoundError:  # another process has just renamed it
            continue
        try:
            chunks.append(_read_chunk(path, content))
        except MemoryError:
            raise
        except Exception as error:  # damage raises any of a dozen types
            warnings.warn(f"{path} is damaged ({error!r}); its runs are omitted", stacklevel=2)
            damaged_paths.append(path)
    for version in {chunk.header["format"] for chunk in chunks} - {FORMAT}:
        raise ValueError(f"checkpoint='{directory}' has format {version}; upgrade jboot")
    return chunks, damaged_paths


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":  # Windows cannot open a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def create_directory(directory: Path) -> None:
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync_directory(directory.parent)


def write_chunk(path: Path, header: dict[str, Any], leaves: list[Array]) -> None:
    """Write atomically and durably."""
    # NumPy's format lacks dtypes such as bfloat16, so the header names the dtype of their bytes.
    arrays: dict[str, Any] = {
        f"leaf{i}": leaf if leaf.dtype.isbuiltin == 1 else leaf.view(f"V{leaf.itemsize}")
        for i, leaf in enumerate(leaves)
    }
    create_directory(path.parent)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            np.savez(file, header=json.dumps(header), **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except FileNotFoundError:  # a process that has just resumed removed the temporary file
        return write_chunk(path, header, leaves)
    finally:
        temporary.unlink(missing_ok=True)
    return _sync_directory(path.parent)


def has_runs(directory: Path) -> bool:
    return any(directory.glob("runs-*.npz"))


def list_cell_directories(directory: Path) -> list[Path]:
    return sorted(filter(has_runs, directory.glob("cell-*")))


def merge_chunks(chunks: list[Chunk]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the sorted indices of the stored runs, and each leaf's results."""
    runs = [chunk.header["start"] + np.arange(len(chunk.leaves[0])) for chunk in chunks]
    indices, rows = np.unique(np.concatenate(runs), return_index=True)
    by_leaf = zip(*(chunk.leaves for chunk in chunks), strict=True)
    return indices, [np.concatenate(leaves)[rows] for leaves in by_leaf]


def _tabulate_cell(chunks: list[Chunk]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the run indices of one cell, and the columns of its settings and results."""
    first, digests = chunks[0].header, dict[str, str]()
    for chunk in chunks:
        digest = chunk.header["program"]["digest"]
        require(
            all(chunk.header[field] == first[field] for field in ("key", "layout"))
            and digests.setdefault(chunk.environment, digest) == digest,
            f"checkpoint '{chunk.path.parent}' mixes files from different experiments or keys",
        )
    indices, leaves = merge_chunks(chunks)
    columns = {
        name: np.fromiter([parse_label(label)], object).repeat(len(indices))
        for name, label in first.get("settings", {}).items()
    }
    return indices, columns | dict(zip((x[0] for x in first["layout"]), leaves, strict=True))


def _get_sort_key(chunks: list[Chunk]) -> list[tuple[float, str]]:
    """Order cells by their settings, with numbers ascending."""
    labels = [label for _, label in sorted(chunks[0].header.get("settings", {}).items())]
    return [(v if isinstance(v := parse_label(x), int | float) else np.inf, x) for x in labels]


def load_checkpoint(folder: str | os.PathLike[str]) -> tuple[Array, dict[str, Array]]:
    """Read a checkpoint without its experiment.

    Args:
        folder: The directory that was passed to `simulate` as `checkpoint`.

    Returns:
        The indices of the stored runs, and their results by each leaf's path in the pytree. A
        grid's cells are concatenated, and each setting's name gives its value in every row.

    Example:
        >>> import tempfile, jax, jboot
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     _ = jboot.simulate(0, jax.random.normal, 3, checkpoint=directory)
        ...     jboot.load_checkpoint(directory)[0].tolist()
        [0, 1, 2]
    """
    root = Path(folder)
    directories = [root] if has_runs(root) else list_cell_directories(root)
    cells = sorted(filter(None, (read_chunks(x)[0] for x in directories)), key=_get_sort_key)
    require(bool(cells), f"checkpoint '{root}' holds no completed runs")
    indices, tables = zip(*map(_tabulate_cell, cells), strict=True)
    shapes = [{name: column.shape[1:] for name, column in table.items()} for table in tables]
    keys = {tuple(chunks[0].header["key"]) for chunks in cells}
    require(
        len(keys) == 1 and shapes.count(shapes[0]) == len(shapes),
        f"checkpoint '{root}' has cells of different shapes or keys; load each cell's directory",
    )
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    return np.concatenate(indices), dict(columns)
