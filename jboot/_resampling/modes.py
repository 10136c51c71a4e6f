"""A test for a second mode among the replicates.

Skuhrovec diagnoses contamination from a bimodal bootstrap histogram; this automates that reading.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    cast_to_compute_dtype,
    divide_or_zero,
    dot,
    get_namespace,
    stop_gradient,
    suppress_float_warnings,
)
from jboot._core.compilation import jit_with_cache
from jboot._core.pytree import pytree_dataclass
from jboot._core.sorting import find_order_statistic
from jboot._core.summary import Summary, format_repr
from jboot._core.tracing import convert_to_input_array_type

_START_COUNT, _ITERATION_COUNT = 12, 12  # of the two-means search
_MIN_FRACTION = 0.02  # of the replicates in a mode
_MIN_SEPARATION = 5.0  # between the modes, in within-group standard deviations
_MAX_DENSITY_RATIO = 0.35  # of the midpoint to the lower mode


@pytree_dataclass
class SecondMode:
    """The best partition of the replicates into two groups.

    Attributes:
        found: Whether the second group is a separate mode. If not, `share` is 0 and `coef` NaN.
        share: The fraction of the replicates in the group that does not hold the estimate.
        coef: That group's median, flattened like the estimate.
        separation: The distance between the groups, in within-group standard deviations.
        status: That of the bootstrap's input.

    Example:
        >>> import jboot
        >>> bool(jboot.bootstrap(0, jboot.stats.mean, list(range(30))).second_mode().found)
        False
    """

    found: Array
    share: Array
    coef: Array
    separation: Array
    status: Array

    def summary(self) -> Summary:
        """Tabulate the mode.

        Returns:
            A table of its position, and of whether it was found.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.mean, list(range(30)))
            >>> boot.second_mode().summary().facts["found"]
            'False'
        """
        facts = {"found": str(bool(self.found)), "share": f"{self.share:.3f}"}
        rows = [str(index) for index in range(len(self.coef))]
        return Summary("Second mode", facts, rows, {"position": self.coef})

    def __repr__(self) -> str:
        fields = {"found": self.found, "share": self.share, "coef": self.coef}
        return format_repr("SecondMode", self.status, **fields)


def _partition_points(points: Array, weights: Array) -> tuple[Array, Array]:
    """Run two-means in the within-group metric. Return the best membership and Fisher's axis."""
    total = weights.sum()
    scatter = dot(points.T, points) + 1e-4 * total * jnp.eye(points.shape[1])
    whitened = jnp.linalg.solve(scatter, points.T).T
    order = jnp.argsort(-(whitened * points).sum(axis=1))
    starts = order[(np.linspace(0, 0.7, _START_COUNT) ** 2 * len(points)).astype(np.int32)]
    projections = dot(whitened[starts], points.T)
    members = projections > 0.5 * projections[np.arange(_START_COUNT), starts][:, None]

    def compute_axes(members: Array) -> tuple[Array, ...]:
        """With the total scatter fixed, Fisher's axis is the whitened difference of the means."""
        member_weights = members.astype(float) * weights[None]
        count = jnp.clip(member_weights.sum(axis=1), 1, total - 1)
        mean, axis = (dot(member_weights, x) / count[:, None] for x in (points, whitened))
        return axis, (axis * mean).sum(axis=1), count / (total - count)

    def reassign_members(_: int, members: Array) -> Array:
        axis, distance, odds = compute_axes(members)
        return dot(axis, points.T) > (distance * (1 - odds) / 2)[:, None]

    members = jax.lax.fori_loop(0, _ITERATION_COUNT, reassign_members, members)
    axis, distance, odds = compute_axes(members)
    fraction = odds / (1 + odds)
    entropy = -fraction * jnp.log(fraction) - (1 - fraction) * jnp.log1p(-fraction)
    likelihood = -0.5 * jnp.log(jnp.maximum(1 - distance * odds * total, 1e-6)) - entropy
    is_large = jnp.minimum(fraction, 1 - fraction) >= _MIN_FRACTION
    best = jnp.where(is_large, likelihood, -jnp.inf).argmax()
    return members[best], axis[best]


@jit_with_cache()
def _search_modes(errors: Array, regression: Any) -> tuple[Array, ...]:
    """Return the first four fields of `SecondMode`, for replicates (B, k) minus the estimate."""
    is_finite = jnp.isfinite(errors).all(axis=1)
    weights, errors = is_finite.astype(float), jnp.where(is_finite[:, None], errors, 0.0)
    centre = divide_or_zero(errors.sum(axis=0, keepdims=True), weights.sum())
    scale = errors.std(axis=0, keepdims=True)
    points = divide_or_zero(errors - centre, scale) * weights[:, None]
    members, axis = _partition_points(points, weights + 1e-9)
    positions = dot(divide_or_zero(errors, scale), axis)  # the estimate is at 0

    def compute_median(values: Array, mask: Array) -> Array:
        counts = (mask & is_finite).astype(float).reshape(-1, *[1] * (values.ndim - 1))
        return find_order_statistic(values, counts.sum() // 2, counts)

    first, second = jax.vmap(compute_median, (None, 0))(positions, jnp.stack([~members, members]))
    is_other = (members == (jnp.abs(second) > jnp.abs(first))) & is_finite
    deviations = jnp.abs(positions - jnp.where(members, second, first))
    gap = jnp.abs(second - first)
    separation = gap / (1.4826 * compute_median(deviations, is_finite))
    at_first, at_second, at_midpoint = (
        dot(weights, (jnp.abs(positions - point) < gap / 6).astype(float))
        for point in (first, second, (first + second) / 2)
    )
    fraction = divide_or_zero(is_other.astype(float).sum(), weights.sum())
    is_mode = (jnp.minimum(fraction, 1 - fraction) >= _MIN_FRACTION) & (
        separation >= _MIN_SEPARATION
    )
    is_mode &= at_midpoint + 2 <= _MAX_DENSITY_RATIO * jnp.minimum(at_first, at_second)
    if regression is not None:
        is_mode &= regression.explains_outliers(is_other)
    position = jnp.where(is_mode, compute_median(errors, is_other), jnp.nan)
    return is_mode, jnp.where(is_mode, fraction, 0.0), position, separation


@suppress_float_warnings
def find_second_mode(replicates: Array, estimate: Array, status: Array, regression: Any) -> Any:
    """Search `replicates` (B, k). A `regression` accepts only a mode that fits its outliers."""
    replicates, estimate = stop_gradient((replicates, estimate))
    xp = get_namespace(replicates, estimate)
    origin = xp.nan_to_num(estimate)
    errors = replicates - origin[None]
    scale = xp.where(xp.isfinite(errors), xp.abs(errors), 0.0).max(axis=0)
    scale = xp.where(scale > 0, scale, 1.0)
    outputs = _search_modes(cast_to_compute_dtype(errors / scale[None]), stop_gradient(regression))
    is_mode, fraction, position, separation = convert_to_input_array_type(outputs, replicates)
    return SecondMode(is_mode, fraction, origin + scale * position, separation, status)
