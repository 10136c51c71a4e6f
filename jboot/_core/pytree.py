"""Frozen dataclasses that are pytrees, and the flattening of a pytree into one vector."""

import dataclasses
import math
from typing import Any, NamedTuple, dataclass_transform

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree, cast_to_float, get_namespace
from jboot._core.compilation import dispatch_by_array_type


def static_field(**options: Any) -> Any:
    """Declare a field that belongs to the tree's structure, not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field,))
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and register it with JAX."""
    frozen = dataclasses.dataclass(frozen=True, eq=False, repr="__repr__" not in vars(cls))(cls)
    return jax.tree_util.register_dataclass(frozen)


def flatten_tree(tree: PyTree, is_leaf: Any = None) -> tuple[list[Any], Any]:
    """Call `jax.tree.flatten`, whose tree definition has no type that mypy can resolve."""
    return jax.tree.flatten(tree, is_leaf)


@jax.tree_util.register_static
class StaticReference:
    """Holds any object in a pytree's structure, where it is compared by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticReference) and self.value is other.value


class TreeLayout(NamedTuple):
    """The arrangement of a statistic's k components in its pytree."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def from_tree(tree: PyTree, batch_rank: int = 0) -> TreeLayout:
        leaves, structure = flatten_tree(tree)
        return TreeLayout(structure, tuple(np.shape(leaf)[batch_rank:] for leaf in leaves))

    @dispatch_by_array_type(0)
    def flatten(self, tree: PyTree) -> Array:
        """Concatenate leaves that have any leading axes into (..., k)."""
        xp, parts = get_namespace(tree), []
        for leaf, shape in zip(jax.tree.leaves(tree), self.shapes, strict=True):
            batch_shape = np.shape(leaf)[: np.ndim(leaf) - len(shape)]
            parts.append(cast_to_float(leaf, xp).reshape(*batch_shape, math.prod(shape)))
        return xp.concatenate(parts, axis=-1)

    @dispatch_by_array_type(0)
    def unflatten(self, values: Array) -> PyTree:
        edges = np.cumsum([0, *map(math.prod, self.shapes)])
        return self.structure.unflatten(
            values[..., start:stop].reshape((*values.shape[:-1], *shape))[()]
            for start, stop, shape in zip(edges, edges[1:], self.shapes, strict=False)
        )


def flatten_components(tree: PyTree, batch_rank: int = 0) -> Array:
    """Concatenate the leaves into (..., k), keeping their first `batch_rank` axes."""
    return TreeLayout.from_tree(tree, batch_rank).flatten(tree)
