"""The bias, error, coverage and width of a simulation, as a data frame."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import PyTree, divide_or_zero, suppress_float_warnings
from jboot._core.extras import import_extra
from jboot._core.functions import get_signature
from jboot._core.status import require
from jboot._core.validation import as_concrete, as_floats
from jboot._simulation.coverage import average_components, compute_coverage, compute_mean_and_error
from jboot._simulation.grid import Cell, Grid, annotate_errors, list_cells


@suppress_float_warnings
def performance(
    grid: Grid | None,
    truth: PyTree | Callable[..., PyTree],
    estimate: PyTree = None,
    interval: PyTree = None,
    pooled: bool = False,
) -> Any:
    """Summarise the results of `jboot.simulate` in a pandas frame: a row per cell and component.

    The columns are the settings; `component`, if there are several; `bias` and `rmse` of an
    estimate; `coverage` and `width` of an interval; each measure's Monte Carlo standard error, such
    as `bias_error`; and `n_failed`, the runs that gave NaN. A NaN interval counts as a miss; the
    other measures leave NaN out.

    Args:
        grid: That of the simulation, or None if it had none.
        truth: One number; one per component; a function that returns either, whose arguments are
            some of the settings; or an array that the experiment returned, with a value per run.
        estimate: An array, (cells..., runs, ...), or a dict of them, whose keys label the rows.
        interval: A pair (low, high) of such arrays or dicts, or a dict of pairs. One truth or
            estimate serves all entries of a dict, unless it is a dict too.
        pooled: Average over the components of each array, as `jboot.coverage` does.

    Returns:
        A pandas data frame.

    Example:
        >>> import jax, jboot
        >>> def mean(key, n, mu):
        ...     return mu + jax.random.normal(key, (n,)).mean()
        >>> grid = {"n": [4, 100], "mu": [0.0, 5.0]}
        >>> means = jboot.simulate(0, mean, 2000, grid=grid)
        >>> jboot.performance(grid, lambda mu: mu, means).rmse.round(1).tolist()
        [0.5, 0.5, 0.1, 0.1]
    """
    pandas = import_extra("pandas", "pandas")
    shape, cells = list_cells(grid)
    trees = {} if estimate is None else {"estimate": estimate}
    if interval is not None:
        trees |= {"low": _select_end(interval, 0), "high": _select_end(interval, 1)}
    require(bool(trees), "performance needs an estimate, an interval or both")
    paths = dict.fromkeys(path for tree in trees.values() for path in _list_paths(tree))
    table: list[list[dict[str, Any]]] = [[] for _ in cells]
    for path in paths:
        if any(other != path and other[: len(path)] == path for other in paths):
            continue  # it is broadcast to its descendants
        arrays = {name: _get_array(tree, path, name) for name, tree in trees.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        full_shape = next(iter(shapes.values()))
        require(len(set(shapes.values())) == 1, f"the shapes of the results differ: {shapes}")
        require(
            full_shape[: len(shape)] == shape and full_shape[len(shape) :] >= (2,),
            f"results must have the grid's axes {shape} and then at least 2 runs, not {full_shape}",
        )
        arrays["truth"] = _broadcast_truth(truth, path, cells, shape, full_shape)
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        for rows, cell_index in zip(table, np.ndindex(shape), strict=True):
            for index in [()] if pooled else np.ndindex(full_shape[len(shape) + 1 :]):
                runs = {k: array[(*cell_index, slice(None), *index)] for k, array in arrays.items()}
                label = f"{name}{list(index) if index else ''}"
                rows.append({"component": label} | _compute_measures(**runs))
    frame = pandas.DataFrame([row for rows in table for row in rows])
    if not frame["component"].any():
        del frame["component"]
    for column, name in enumerate(cells[0]):
        require(name not in frame, f"the setting {name!r} has a measure's name; rename it in grid")
        values = [cell[name] for cell, rows in zip(cells, table, strict=True) for _ in rows]
        if isinstance(axis := (grid or {})[name], jax.Array) and isinstance(values[0], float):
            values = [float(str(axis.dtype.type(x))) for x in values]  # 0.1, not 0.10000000149
        frame.insert(column, name, pandas.Series(_name_functions(values)))
    return frame


def _name_functions(values: list[Any]) -> list[Any]:
    """Replace functions by their names, if those are distinct."""
    names = {id(value): value.__name__ for value in values if hasattr(value, "__name__")}
    are_distinct = len(set(names.values())) == len(names)
    return [names.get(id(value), value) for value in values] if are_distinct else values


def _compute_measures(
    truth: np.ndarray, estimate: np.ndarray | None = None, **ends: np.ndarray
) -> dict[str, Any]:
    """Return one row of the frame, from arrays of (runs, ...)."""
    measures, failed = {}, np.zeros(len(truth), bool)
    if estimate is not None:
        errors = average_components(estimate - truth)
        mse, mse_error = compute_mean_and_error(average_components((estimate - truth) ** 2))
        measures["bias"] = compute_mean_and_error(errors)
        measures["rmse"] = (
            np.sqrt(mse),
            divide_or_zero(mse_error, 2 * np.sqrt(mse)),
        )  # by the delta method
        failed |= np.isnan(np.asarray(errors))
    if ends:
        covered = compute_coverage(ends["low"], ends["high"], truth)
        measures["coverage"] = covered.hits, covered.hits_error
        measures["width"] = covered.width, covered.width_error
        failed |= np.isnan(np.asarray(average_components(ends["high"] - ends["low"])))
    row: dict[str, Any] = {}
    for name, (value, error) in measures.items():
        row |= {name: float(value), f"{name}_error": float(error)}
    return row | {"n_failed": int(failed.sum())}


def _select_end(interval: PyTree, side: int) -> PyTree:
    if isinstance(interval, Mapping):
        return {name: _select_end(pair, side) for name, pair in interval.items()}
    pair = isinstance(interval, tuple | list) and len(interval) == 2
    require(pair, "interval must be a pair (low, high), or a dict of pairs")
    return interval[side]


def _list_paths(tree: PyTree) -> list[tuple[Any, ...]]:
    """Return the paths of the arrays, keeping the insertion order of dicts."""
    if isinstance(tree, Mapping):
        return [(jax.tree_util.DictKey(k), *path) for k in tree for path in _list_paths(tree[k])]
    return [path for path, _ in jax.tree.leaves_with_path(tree, lambda v: isinstance(v, list))]


def _get_array(tree: PyTree, path: tuple[Any, ...], name: str) -> np.ndarray:
    """Return the array at `path`, or at its longest prefix."""
    for key in path:
        if isinstance(tree, list) or jax.tree_util.all_leaves([tree]):
            break
        children, _ = jax.tree.flatten_with_path(tree, lambda v, top=tree: v is not top)
        entries = {only: child for (only,), child in children}
        require(key in entries, f"{name} has no entry {key}")
        tree = entries[key]
    require(not isinstance(tree, Mapping), f"{name} is a dict where the results are one array")
    array = as_concrete(tree, "performance needs an eager call; jboot.coverage works under jit")
    return np.asarray(as_floats(array, name))


def _broadcast_truth(
    truth: Any,
    path: tuple[Any, ...],
    cells: list[Cell],
    shape: tuple[int, ...],
    full_shape: tuple[int, ...],
) -> np.ndarray:
    """Return the true value for every cell, run and component."""
    runs, components = full_shape[: len(shape) + 1], full_shape[len(shape) + 1 :]
    if callable(truth):
        arguments = get_signature(truth).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in arguments.values())
        values = []
        for cell in cells:
            with annotate_errors(cell):
                settings = {name: v for name, v in cell.items() if takes_all or name in arguments}
                value = _get_array(truth(**settings), path, "truth")
                require(
                    value.shape in ((), components),
                    f"truth must return one number or the shape {components}, not {value.shape}",
                )
            values.append(np.broadcast_to(value, components))
        return np.broadcast_to(np.reshape(values, (*shape, 1, *components)), full_shape)
    value = _get_array(truth, path, "truth")
    interpretations = {"one number": (), "one per component": components, "one per run": runs}
    interpretations |= {"one per run and component": full_shape, "one per cell": shape}
    matches = [
        meaning
        for meaning, expected_shape in interpretations.items()
        if expected_shape == value.shape
    ]
    if value.ndim and value.shape == components and value.shape in (runs, shape):
        raise ValueError(
            f"truth of shape {value.shape} could be {' or '.join(matches)}; pass a function of the "
            f"settings, such as `lambda: values` for one per component, or the shape {full_shape}"
        )
    require(
        value.shape in ((), components, runs, full_shape),
        f"truth has the shape {value.shape}, but must be one number, one per component "
        f"{components}, one per run {full_shape}, or a function of the settings",
    )
    per_run = value.shape == runs
    return np.broadcast_to(
        value.reshape(runs + (1,) * len(components)) if per_run else value, full_shape
    )
