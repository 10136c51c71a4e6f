"""The rows as the programs see them: scaled, padded, and then sorted."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, get_namespace, get_padded_size, stop_gradient, take
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.sorting import compute_lexsort_indices, compute_sort_indices
from jboot.tuning import smoothing as tuning
from jboot.tuning.smoothing import FARTHEST_X, MARGIN_SHARE, MARGIN_SPACINGS


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sizes:
    """What the number of rows decides about a program. Similar numbers decide alike."""

    cells: int  # of the adaptive fit on a line
    differences: int  # the order of its pseudo-residuals
    grid_cells: int  # of the selectors on a grid; 0 if none is used

    @staticmethod
    def of(n: int, d: int, on_grid: bool) -> Sizes:
        growth = max(n / tuning.ROWS_AT_FEWEST_CELLS, 1) ** 0.33
        cells = get_padded_size(min(n, round(tuning.FEWEST_CELLS * growth), tuning.MOST_CELLS))
        order = 1 + (n <= tuning.SECOND_DIFFERENCE_ROWS) + 2 * (n <= tuning.FOURTH_DIFFERENCE_ROWS)
        if n <= tuning.TIGHT_ROWS:
            grid_cells = max(get_padded_size(1), n + -n % tuning.TIGHT_STEP)
        elif n <= tuning.GRID_EXACT_ROWS:
            grid_cells = get_padded_size(n)
        else:
            grid_cells = tuning.GRID_CELLS if d == 1 else tuning.SURFACE_CELLS
        return Sizes(cells, min(order, n - 1), grid_cells if on_grid or d > 1 else 0)


def limits_of(columns: Array, mass: Array | None) -> Array:
    """The least and greatest of each column over the rows that have mass: (2, columns)."""
    xp, low, high = get_namespace(columns, mass), columns, columns
    if mass is not None:
        low, high = (xp.where(mass[:, None] > 0, columns, far) for far in (np.inf, -np.inf))
    return xp.stack([low.min(axis=0), high.max(axis=0)])


class Frame(NamedTuple):
    """The centre and scale of each column."""

    centre: Array
    scale: Array

    @staticmethod
    def spanning(columns: Array, mass: Array | None, centred: bool = True) -> Frame:
        """The frame in which the rows that have mass lie between -1 and 1."""
        xp, (low, high) = get_namespace(columns, mass), limits_of(stop_gradient(columns), mass)
        centre = low / 2 + high / 2 if centred else xp.zeros_like(low)
        scale = xp.maximum(high - centre, centre - low)
        return Frame(centre, xp.where(scale > 0, scale, 1.0))

    @dispatch_by_array_type()
    def scaled(self, values: Array) -> Array:
        return (values - self.centre[None]) / self.scale[None]

    @dispatch_by_array_type()
    def restored(self, values: Array) -> Array:
        return self.centre[None] + values * self.scale[None]

    @dispatch_by_array_type()
    def refined(self, inner: Frame) -> Frame:
        """This frame followed by `inner`."""
        return Frame(self.centre + inner.centre * self.scale, inner.scale * self.scale)


class Rows(NamedTuple):
    """x (rows, d) and y (rows, curves). The rows from `n` on are padding, of mass 0."""

    x: Array
    y: Array
    mass: Array
    n: Array
    n_used: Array  # the rows that have mass
    in_order: Array  # whether they are known to be as `sorted` leaves them
    tied: Array | None  # once they are, whether any share their x; None if none can
    limits: Array  # (2, d): the range of x
    noise_factor: Array  # per curve, for noise that outliers or dependence hide from differences
    step: Array  # per curve, between the values of a discrete y; else 0

    def sorted(self) -> tuple[Rows, jax.Array]:
        """The rows by x and then y, whatever order they came in, and that order.

        Those of mass 0 come last, at the greatest x.
        """

        def by_sorting() -> jax.Array:
            x = jnp.where(self.mass[:, None] > 0, self.x.clip(-FARTHEST_X, FARTHEST_X), np.inf)
            return (
                compute_sort_indices(x[:, 0])
                if self.tied is None
                else compute_lexsort_indices([*x.T, self.y[:, 0]])
            )

        order = jax.lax.cond(self.in_order, lambda: jax.lax.iota(np.int32, len(self.x)), by_sorting)
        x, y, mass = (take(part, order) for part in self[:3])
        x = jnp.where(mass[:, None] > 0, x.clip(-FARTHEST_X, FARTHEST_X), self.limits[1:])
        y = jnp.where(mass[:, None] > 0, y, 0.0)
        shared = ((x[1:] == x[:-1]).all(axis=1) & (mass[1:] > 0)).any()
        tied = None if self.tied is None else jnp.where(self.in_order, self.tied, shared)
        return self._replace(x=x, y=y, mass=mass, in_order=np.ones((), bool), tied=tied), order

    def if_tied[T](self, tied: Callable[[Rows], T], distinct: Callable[[Rows], T]) -> T:
        """One of two functions of sorted rows. `tied` would serve for both, but costs more."""
        return (
            distinct(self) if self.tied is None else jax.lax.cond(self.tied, tied, distinct, self)
        )

    def with_mass(self, mass: Array) -> Rows:
        """The same rows with other masses."""
        n_used: Any = (mass > 0).sum(dtype=np.int32)
        limits = limits_of(self.x, mass)
        return self._replace(mass=mass, n_used=n_used, in_order=np.zeros((), bool), limits=limits)

    def rescaled(self, centred: bool = True) -> tuple[Rows, Frame]:
        """The rows with y between -1 and 1 again, and the frame that maps it back."""
        frame = Frame.spanning(self.y, self.mass, centred)
        return self._replace(y=frame.scaled(self.y), step=self.step / frame.scale), frame


@dispatch_by_array_type()
def within_reach(points: Array, limits: Array, n: Scalar) -> tuple[Array, Array]:
    """`points`, moved in to a small margin around the data; and which were inside it."""
    xp, low, high = get_namespace(points, limits, n), limits[:1], limits[1:]
    spacing = xp.asarray(n, dtype=float) ** (-1 / points.shape[1])
    margin = (high - low) * xp.minimum(MARGIN_SPACINGS * spacing, MARGIN_SHARE)
    clipped = xp.clip(points, low - margin, high + margin)
    return clipped, (clipped == points).all(axis=1)
