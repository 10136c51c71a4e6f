"""The interface through which a result computes what only some interval methods need."""

from collections.abc import Callable
from typing import Any

import jax

from jboot._core.arrays import Array, PyTree
from jboot._core.pytree import pytree_dataclass
from jboot._resampling.jackknife import Jackknife, compute_acceleration

UNAVAILABLE = "this method needs the statistic, which pickling omitted; define it at module level"
# summary(values, estimate) reduces the first axis of one array's inner replicates.
type InnerSummary = Callable[[Array, Array], Array]


class Source:
    """Returned values have the structure of the estimate, after the leading axes that are named."""

    def compute_jackknife(self) -> Jackknife | None:
        return None

    def compute_influences(self) -> PyTree | None:
        """Return each jackknife unit's centred influence, (units, ...). Zero rows may pad it."""
        jackknife = self.compute_jackknife()
        return jackknife and jackknife.compute_influences()

    def compute_acceleration(self) -> PyTree | None:
        return jax.tree.map(compute_acceleration, self.compute_influences())

    def compute_centre_shift(self) -> PyTree | None:
        """Return the centre of BCa's median bias minus the estimate, or None if they are equal."""
        return None

    def compute_standard_errors(self, count: int) -> tuple[PyTree, PyTree] | None:
        """Return those in `count` resamples and in the data, or None if there is no formula."""
        return None

    def compute_nested(self, count: int, inner_count: int, summary: InnerSummary | None) -> PyTree:
        """Resample `count` resamples. Without a `summary`, return (count, inner_count, ...)."""
        raise ValueError(UNAVAILABLE)

    def get_weighted_statistic(self) -> tuple[Callable[[Array], PyTree], int, Any]:
        """Return a `Partial` of n row weights, n, and the offset to add to its flattened value."""
        raise ValueError(UNAVAILABLE)

    def compute_degrees_of_freedom(self, jacobian: Array) -> Array:
        """Return those of m linear combinations (m, k), if the components differ in theirs."""
        raise ValueError(UNAVAILABLE)

    def get_regression(self) -> Any:
        """Return an object with `explains_outliers`, if the statistic is a regression fit."""
        return None


@pytree_dataclass
class StoredSource(Source):
    """Replaces a source that cannot be pickled."""

    acceleration: PyTree
    centre_shift: PyTree

    def compute_acceleration(self) -> PyTree:
        return self.acceleration

    def compute_centre_shift(self) -> PyTree:
        return self.centre_shift


def check_nesting(obstacle: str | None) -> None:
    if obstacle:
        raise ValueError(
            f"resamples cannot be resampled, because {obstacle}; method 'studentized' needs "
            "standard_error= then, and 'calibrated' is not available"
        )
