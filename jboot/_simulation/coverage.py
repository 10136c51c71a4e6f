"""The coverage and width of simulated intervals."""

import numpy as np

from jboot._core.arrays import Array, ArrayLike, compute_safe_sqrt, get_namespace
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import check_indexes
from jboot._core.pytree import pytree_dataclass
from jboot._core.status import Status, flag_status, require
from jboot._core.summary import Summary, format_repr
from jboot._core.validation import as_floats


@pytree_dataclass
class Coverage:
    """Skuhrovec's *hits* and *width*, over all components, with Monte Carlo standard errors.

    Attributes:
        hits: The fraction of the intervals that contain the truth.
        hits_error: Its standard error.
        width: The mean width.
        width_error: Its standard error.
        n_failed: The number of runs with a NaN interval.

    Example:
        >>> import jboot
        >>> float(jboot.coverage([0, 2], [2, 6], 1).width)
        3.0
    """

    hits: Array
    hits_error: Array
    width: Array
    width_error: Array
    n_failed: Array

    @property
    def status(self) -> Array:
        """`FAILED_REPLICATES` if an interval was NaN."""
        return flag_status(self.n_failed > 0, Status.FAILED_REPLICATES)

    def summary(self) -> Summary:
        """Tabulate the two measures.

        Returns:
            A table with their standard errors.

        Example:
            >>> import jboot
            >>> jboot.coverage([0, 2], [2, 6], 1).summary().rows
            ['hits', 'width']
        """
        columns = {"estimate": [self.hits, self.width]}
        columns["std. error"] = [self.hits_error, self.width_error]
        return Summary("Coverage", {"failed runs": str(self.n_failed)}, ["hits", "width"], columns)

    def __repr__(self) -> str:
        return format_repr("Coverage", self.status, hits=self.hits, width=self.width)


def coverage(low: ArrayLike, high: ArrayLike, truth: ArrayLike) -> Coverage:
    """Summarise the intervals of a simulation.

    A NaN interval counts as a miss and is left out of the width. The standard errors treat runs as
    independent, and the components within a run as not. The first axis must be that of the runs:
    for the results of a grid, whose first axes are the settings, use `jboot.performance`.

    Args:
        low: Lower ends, (runs, ...).
        high: Upper ends, (runs, ...).
        truth: The true value: one number, one per component, or one per run and component.

    Returns:
        The coverage and the mean width, with their standard errors.

    Example:
        >>> import jboot
        >>> float(jboot.coverage([0, 2], [2, 6], 1).hits)
        0.5
    """
    check_indexes(
        {"low": low, "high": high, "truth": truth if np.ndim(low) == np.ndim(truth) else None}
    )
    low, high, truth = as_floats(low, "low"), as_floats(high, "high"), as_floats(truth, "truth")
    require(low.shape == high.shape, f"low is {low.shape}, but high is {high.shape}")
    require(low.ndim > 0 and len(low) > 1, "low and high must hold at least 2 runs")
    shapes = ((), low.shape[1:], low.shape)
    require(truth.shape in shapes, f"truth must have one of the shapes {shapes}")
    return compute_coverage(low, high, truth)


def compute_mean_and_error(values: Array) -> tuple[Array, Array]:
    """Return the mean of one value per run and its standard error, ignoring NaN."""
    xp = get_namespace(values)
    is_valid = ~xp.isnan(values)
    count = is_valid.astype(float).sum()
    mean = xp.where(is_valid, values, 0.0).sum() / count
    squares = (xp.where(is_valid, values - mean, 0.0) ** 2).sum()
    return mean, compute_safe_sqrt(squares / (count - 1) / count)


def average_components(values: Array) -> Array:
    return values.reshape(len(values), -1).mean(axis=1)


@dispatch_by_array_type()
def compute_coverage(low: Array, high: Array, truth: Array) -> Coverage:
    """Compute `coverage` for validated arrays."""
    xp = get_namespace(low)
    truth = xp.broadcast_to(truth, low.shape)
    hits, widths = (
        average_components(((low <= truth) & (truth <= high)).astype(float)),
        average_components(high - low),
    )
    return Coverage(
        *compute_mean_and_error(hits), *compute_mean_and_error(widths), xp.isnan(widths).sum()
    )
