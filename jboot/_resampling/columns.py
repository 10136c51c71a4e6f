"""The form in which a jitted statistic receives a data frame."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from jboot._core.arrays import Array, PyTree, get_namespace
from jboot._core.dataframes import get_columns, is_frame
from jboot._core.status import require
from jboot._core.validation import as_numbers
from jboot._resampling.data import is_array_like

COLUMNS_ADVICE = (
    "a data frame reaches a jitted statistic as Columns, by name: write d['x'] or d[['x', 'y']]; "
    "for a matrix pass frame.to_numpy(), and for the frame itself jit=False"
)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, repr=False)
class Columns:
    """`d["x"]` and `d.x` are arrays, `d[["x", "y"]]` is a matrix, and `len(d)` is the row count.

    Iteration, `keys` and `items` cover the numeric columns.
    """

    _arrays: dict[Hashable, Any]  # None for a column on which the statistic does not depend
    _errors: tuple[tuple[Hashable, str | None], ...]  # for every column: why it is not numeric

    @staticmethod
    def from_frame(frame: Any) -> Columns:
        """The leaves are the frame's own series."""
        pairs, errors = get_columns(frame), dict[Hashable, str | None]()
        for label, column in pairs:
            require(label not in errors, f"data has several columns named {label!r}")
            try:
                as_numbers(column[:64], f"data column {label!r}")  # text is slow to convert in full
                errors[label] = None
            except ValueError as error:
                errors[label] = f"{str(error).partition(';')[0]}; encode it, or pass jit=False"
        arrays = {label: column for label, column in pairs if errors[label] is None}
        require(bool(arrays), next(iter(errors.values()), None) or "data has no columns")
        return Columns(arrays, tuple(errors.items()))

    def tree_flatten_with_keys(self) -> tuple[list[Any], Hashable]:
        children = [(jax.tree_util.DictKey(label), leaf) for label, leaf in self._arrays.items()]
        return children, (tuple(self._arrays), self._errors)

    @classmethod
    def tree_unflatten(cls, metadata: Any, leaves: Any) -> Columns:
        return cls(dict(zip(metadata[0], leaves, strict=True)), metadata[1])

    def __getitem__(self, label: Any) -> Array:
        if isinstance(label, list):
            return get_namespace(self).stack([self[member] for member in label], axis=1)
        errors = dict(self._errors)
        is_known = isinstance(label, Hashable) and label in errors
        require(is_known or isinstance(label, str), COLUMNS_ADVICE)
        require(is_known, lambda: f"data has no column {label!r}, only {list(errors)}")
        require(errors[label] is None, errors[label] or "")
        array = self._arrays[label]
        return get_namespace(self).zeros(len(self), np.int32) if array is None else array

    def __getattr__(self, name: str) -> Array:
        if name not in dict(vars(self).get("_errors", ())):
            raise AttributeError(f"no attribute {name!r}: {COLUMNS_ADVICE}")
        return self[name]

    def __len__(self) -> int:
        return len(jax.tree.leaves(self)[0])

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._arrays)

    def __repr__(self) -> str:
        return f"Columns({self._arrays})"

    def keys(self) -> Any:
        return self._arrays.keys()

    def items(self) -> list[tuple[Hashable, Array]]:
        return [(label, self[label]) for label in self._arrays]

    def to_numpy(self) -> Array:
        return self[list(self.columns)]

    @property
    def columns(self) -> tuple[Hashable, ...]:
        return tuple(label for label, _ in self._errors)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.columns)


def _map_frames(function: Callable[..., Any], *trees: PyTree) -> PyTree:
    def apply_to_frame(node: Any, *others: Any) -> Any:
        return function(node, *others) if is_frame(node) else node

    return jax.tree.map(apply_to_frame, *trees, is_leaf=lambda x: is_frame(x) or is_array_like(x))


def convert_frames(data: PyTree) -> PyTree:
    return _map_frames(lambda x: x if isinstance(x, Columns) else Columns.from_frame(x), data)


def drop_unread_columns(data: PyTree, jaxpr: Any) -> PyTree:
    """Drop the columns on which the outputs of `jaxpr`, a function of `data`, do not depend."""

    def drop_from_frame(frame: Columns, is_read: Columns) -> Columns:
        arrays = {label: x if is_read[label] else None for label, x in frame._arrays.items()}
        if all(x is None for x in arrays.values()):  # one array must carry the row count
            arrays[next(iter(frame))] = np.zeros(len(frame))
        return dataclasses.replace(frame, _arrays=arrays)

    is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
    structure: Any = jax.tree.structure(data, is_array_like)
    flags = jax.tree.unflatten(structure, is_read[len(is_read) - structure.num_leaves :])
    return _map_frames(drop_from_frame, data, flags)
