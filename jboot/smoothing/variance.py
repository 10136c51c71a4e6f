"""The variance as a function of x, from a fit's residuals, for bands and prediction intervals.

Along each regressor it is an average of step functions; see `_core.variance`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    compute_safe_sqrt,
    divide_or_zero,
    stop_gradient,
    take,
)
from jboot._core.sorting import sort_values
from jboot._core.variance import VARIANCE_GROUPS, average_step_variances
from jboot.smoothing.cells import sums_by
from jboot.smoothing.interpolation import locate
from jboot.smoothing.rows import Rows


class VarianceFunction(NamedTuple):
    """Of one curve. It is the product of a step function along each regressor."""

    edges: Array  # (d, groups - 1)
    factors: Array  # (d, groups)
    shares: Array  # 1 / degrees of freedom

    @staticmethod
    def of(
        rows: Rows, squares: Array, freedom: Array, least: Array, worth: Scalar, odds: Scalar
    ) -> VarianceFunction:
        """`squares` have the means `freedom` × variance; each is `worth` so many independent ones.

        Residuals below `least` count as about equal. About `odds` steps are expected.
        """
        count, axes = min(VARIANCE_GROUPS, len(rows.x)), []
        ranks = (
            np.arange(1, count, dtype=squares.dtype) / count * rows.n_used.astype(float)
        ).astype(np.int32)
        for axis, x in enumerate(stop_gradient(rows.x).T):
            edges = take(sort_values(x) if axis else x, ranks)
            group = locate(edges, x, "right")
            sizes = compute_safe_sqrt(squares * freedom) + (0 if axis else least) * freedom
            totals = sums_by(group, jnp.stack([sizes, squares, freedom], axis=1), count)
            factors, shares = average_step_variances(totals, worth, odds)
            squares = divide_or_zero(squares, take(factors, group))
            axes.append((edges, factors, shares))
        return VarianceFunction(*map(jnp.stack, zip(*axes, strict=True)))

    def __call__(self, points: Array) -> tuple[Array, Array]:
        """The variance of a unit mass at `points` (m, d), and 1 / its degrees of freedom."""
        groups = jax.vmap(lambda edges, x: locate(edges, x, "right"))(
            self.edges, stop_gradient(points).T
        )
        factors, shares = (jax.vmap(take)(part, groups) for part in self[1:])
        return factors.prod(axis=0), shares.sum(axis=0)
