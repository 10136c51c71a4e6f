"""What a selector leaves: the adaptive fit at its nodes, or bandwidths from a grid."""

import jax
import jax.numpy as jnp
import numpy as np

from jboot import bandwidth as selectors
from jboot._core.arrays import Array, dot, get_namespace, take
from jboot._core.batching import map_items
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.pytree import pytree_dataclass
from jboot._core.sorting import invert_permutation
from jboot._core.status import Status, flag_status
from jboot.smoothing.adaptive import Overview
from jboot.smoothing.cells import merge
from jboot.smoothing.interpolation import broken_line, cubic
from jboot.smoothing.kim import choose_bootstrap
from jboot.smoothing.local import Method
from jboot.smoothing.partition import partition_of
from jboot.smoothing.rows import Rows, Sizes
from jboot.smoothing.selectors import (
    Grid,
    Selected,
    choose_on_surface,
    choose_plug_in,
    global_choice,
)
from jboot.smoothing.ties import copy_effect, multiplicity
from jboot.smoothing.zoom import Table, zoom


@pytree_dataclass
class Averaged:
    """The adaptive fit on a line. Values are (points, curves)."""

    table: Table
    overview: Overview

    @staticmethod
    def of(rows: Rows, method: Method, sizes: Sizes, closer: bool) -> tuple[Averaged, Array]:
        table, overview, status = zoom(rows, method, sizes, closer)
        return Averaged(table, overview), status

    def _column(self, column: int) -> tuple[Array, Array]:
        nodes, columns, last = self.table
        used = last + 1 if isinstance(nodes, np.ndarray) else None  # the host can skip the rest
        return nodes[:used], columns[:used, column]

    @dispatch_by_array_type()
    def at(self, points: Array) -> Array:
        return cubic(*self._column(0), points[:, 0], self.table.last)

    @dispatch_by_array_type(2)
    def _positive(self, points: Array, column: int) -> Array:
        return get_namespace(self, points).exp(broken_line(*self._column(column), points[:, 0]))

    def bandwidths(self, points: Array) -> Array:
        return self._positive(points, 1)

    def leverages(self, points: Array) -> Array:
        """The weight in the fit of a unit mass at each point itself."""
        return self._positive(points, 2)

    def variances(self, points: Array) -> Array:
        """The variance of a unit mass, as the rule took it to be."""
        return self._positive(points, 3)


@pytree_dataclass
class OnGrid:
    """A bandwidth chosen from a grid, for all x or at each cell."""

    selected: Selected
    cells: Array
    used: Array
    cell_by_row: Array  # in the rows' original order

    @staticmethod
    def of(
        rows: Rows, order: Array, selector: selectors.Selector, method: Method, sizes: Sizes
    ) -> tuple[OnGrid, Array]:
        partition = partition_of(rows, sizes.grid_cells)
        cells, cell = merge(rows, partition), partition.cell
        if isinstance(selector, selectors.Bootstrap):
            selected = choose_bootstrap(cells, method, selector, rows, cell)
        elif isinstance(selector, selectors.PlugIn):
            selected = choose_plug_in(cells, method)
        elif isinstance(selector, selectors.Adaptive):
            selected = choose_on_surface(
                cells, method, rows.noise_factor**2 * copy_effect(rows, multiplicity(rows))
            )
        else:
            criterion = "aicc" if isinstance(selector, selectors.AICc) else "cv"
            selected, _ = global_choice(Grid(cells, method), criterion)
        rule = OnGrid(selected, cells.x, cells.mass > 0, invert_permutation(cell, order))
        return rule, flag_status(jnp.any(selected.at_edge), Status.GRID_EDGE)

    @property
    def local(self) -> bool:
        return self.selected.bandwidth.ndim == 2

    def bandwidths(self, points: Array) -> Array:
        """Bandwidths (m or 1, curves), with their logs interpolated between the cells."""
        chosen = self.selected.bandwidth
        if not self.local:
            return chosen[None]
        logs = jnp.log(chosen)
        if points.shape[1] == 1:
            held = take(logs, jnp.minimum(jnp.arange(len(logs)), self.used.sum() - 1))
            return jnp.exp(broken_line(self.cells[:, 0], held, points[:, 0]))

        def by_inverse_distance(index: Array) -> Array:
            distance = ((self.cells - points[index][None]) ** 2).sum(axis=1) + 1e-12
            return dot(jax.nn.softmax(-3 * jnp.log(distance), where=self.used), logs)

        return jnp.exp(map_items(by_inverse_distance, len(points)))
