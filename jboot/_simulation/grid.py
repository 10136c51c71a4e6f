"""The cells of a grid of settings, and the experiment traced for each."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree
from jboot._core.functions import TracedFunction, get_shapes, get_signature, trace_function
from jboot._core.jaxprs import serialize_array
from jboot._core.random import get_key_shape
from jboot._core.status import require
from jboot._core.tracing import copy_to_host

type Grid = Mapping[str, Any]
type Cell = dict[str, Any]  # one value for each setting


def _list_values(name: str, values: Any) -> list[Any]:
    require(isinstance(name, str), f"grid's keys must name arguments, as strings; got {name!r}")
    is_sequence = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    is_unordered = isinstance(values, Mapping | set | frozenset) or hasattr(values, "columns")
    require(
        is_sequence and not is_unordered and not isinstance(values, str | bytes),
        f"grid[{name!r}] must be a list of values, not {type(values).__name__}; "
        "for one value, write [value]",
    )
    require(len(values) > 0, f"grid[{name!r}] is empty")
    if isinstance(values, jax.Array) and values.ndim == 1:
        values = copy_to_host(values, widen=False)
    # Python numbers can be shapes and conditions, and do not overflow.
    is_plain = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "bifU"
    return values.tolist() if is_plain else list(values)


def list_cells(grid: Grid | None) -> tuple[tuple[int, ...], list[Cell]]:
    """Return the grid's shape, and its cells in row-major order."""
    grid = {} if grid is None else grid
    require(
        isinstance(grid, Mapping),
        f"grid must be a dict of lists, such as {{'n': [30, 100]}}; got {type(grid).__name__}",
    )
    axes = [_list_values(name, values) for name, values in grid.items()]
    cells = [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
    return tuple(map(len, axes)), cells


def check_setting_names(experiment: Callable[..., Any], cell: Cell) -> None:
    try:
        signature = get_signature(experiment, follow_wrapped=False)
    except ValueError:  # it has no signature, so the call reports a mismatch
        return
    try:
        signature.bind_partial(None, **cell)
        signature.bind(None, **cell)
    except TypeError as error:
        names = ", ".join(signature.parameters)
        raise ValueError(f"grid does not match experiment({names}): {error}") from None


@contextlib.contextmanager
def annotate_errors(cell: Cell) -> Iterator[None]:
    """Add the cell's settings to any exception."""
    try:
        yield
    except Exception as error:
        if cell:
            error.add_note(f"in the grid's cell {cell}")
        raise


class TracedCell(NamedTuple):
    """`function(key, arguments)` is one run of `cell`, whose traced settings are `arguments`."""

    cell: Cell
    function: TracedFunction
    arguments: dict[str, Array]


class CellTracer:
    """Traces the experiment once for each combination of the settings that are not JAX arrays."""

    def __init__(self, experiment: Callable[..., PyTree], grid: Grid) -> None:
        self._experiment = experiment
        self._dtypes = {name: x.dtype for name, x in grid.items() if isinstance(x, jax.Array)}
        self._functions: dict[tuple[int, ...], TracedFunction] = {}
        self._arrays: dict[bytes, Array] = {}

    def _deduplicate_array(self, value: Array) -> Array:
        if not isinstance(value, np.ndarray):
            return value
        return self._arrays.setdefault(hashlib.sha256(serialize_array(value)).digest(), value)

    def trace_cell(self, cell: Cell) -> TracedCell:
        static = {name: value for name, value in cell.items() if name not in self._dtypes}
        arguments = {
            name: cell[name] if isinstance(cell[name], jax.Array) else np.asarray(cell[name], dtype)
            for name, dtype in self._dtypes.items()
        }
        if (identity := tuple(map(id, static.values()))) not in self._functions:
            experiment: Any = self._experiment
            if cell:
                experiment = functools.partial(_call_with_settings, experiment, static)
            with annotate_errors(cell):
                shapes = [get_shapes(arguments)] if cell else []
                function = trace_function(experiment, get_key_shape(), *shapes)
            if static:  # every trace has copied the arrays that the experiment reads
                constants = list(map(self._deduplicate_array, function.constants))
                function = dataclasses.replace(function, constants=constants)
            self._functions[identity] = function
        return TracedCell(cell, self._functions[identity], arguments)


def _call_with_settings(experiment: Any, static: Cell, key: Array, arguments: Cell) -> PyTree:
    return experiment(key, **static, **arguments)
