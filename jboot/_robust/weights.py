"""Rank weights, their assignment to rows, and the error scale that corresponds to them."""

from collections.abc import Callable

import jax
import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    Scalar,
    cast_to_float,
    compute_safe_sqrt,
    dot,
    get_namespace,
    get_padded_size,
    stop_gradient,
    suppress_float_warnings,
    take,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.distributions import compute_normal_cdf
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.sorting import invert_permutation
from jboot._core.status import OK, require
from jboot._core.tracing import copy_to_host
from jboot._core.validation import as_scalar, as_vector

_LEVEL_COUNT = 4  # of the trimming levels whose mixture approximates decreasing rank weights
# Fitted to simulations of clean normal data by examples/studies/scale_correction.py.
CORRECTION_EXPONENTS = (0.762, 0.997, 4.1, 0.224, -0.804, 2.209)
_EDGES = np.linspace(0, 6, 769)
_FRACTIONS_BELOW = 2 * compute_normal_cdf((_EDGES[1:] + _EDGES[:-1]) / 2) - 1


@pytree_dataclass
class RankWeights:
    """Skuhrovec's family w(x) = (1 - a x)^b · 1[x < t], where x = (rank - 1) / (n - 1).

    `RankWeights(0, 0, t)` is least trimmed squares and `RankWeights(0, 0, 1)` least squares: t = 1
    trims nothing. Gradients reach `a` and `b`. The hard cut at `t` has none; to learn it, pass a
    function such as `lambda x: sigmoid((t - x) / 0.05) / sigmoid(t / 0.05)`.

    Args:
        a: The slope of the decrease, between 0 and 1.
        b: The exponent, at least 0.
        t: The fraction of the rows that get weight, above 0 and at most 1.

    Example:
        >>> import jboot
        >>> jboot.RankWeights(a=1, b=1, t=0.7)([0.0, 0.5, 0.7]).tolist()
        [1.0, 0.5, 0.0]
    """

    a: ArrayLike = 1.0
    b: ArrayLike = 1.0
    t: ArrayLike = 0.7

    def _validate(self) -> Array:
        """Raise if a setting is out of range; under a trace, return a status."""
        a, b, t = (as_scalar(getattr(self, name), f"rank_weights.{name}") for name in "abt")
        status = require((a >= 0) & (a <= 1), "rank_weights.a must be between 0 and 1")
        status = status | require((b >= 0) & (b < np.inf), "rank_weights.b must be at least 0")
        return status | require((t > 0) & (t <= 1), "rank_weights.t must be above 0 and at most 1")

    def __call__(self, x: ArrayLike) -> Array:
        """Return the weight at each `x` in [0, 1]."""
        xp = get_namespace(self, x)
        x, a, b, t = (cast_to_float(value, xp) for value in (x, self.a, self.b, self.t))
        base = 1 - a * x
        shape = xp.where(base > 0, xp.where(base > 0, base, 1.0) ** b, (b == 0).astype(float))
        # The margin decides x = t the same way whatever the rounding: n=101, t=0.7 keeps 70.
        return xp.where(
            (x < t * (1 - 1.5 * float(np.finfo(np.float32).eps))) | (t >= 1), shape, 0.0
        )


type WeightsLike = RankWeights | Callable[[Array], Array] | ArrayLike


@suppress_float_warnings
def as_profile(rank_weights: WeightsLike, n: int, used_count: Scalar) -> tuple[Array, Array]:
    """Return the weights of n ranks, of which the first `used_count` exist, and a status."""
    status: Array = OK
    if isinstance(rank_weights, RankWeights | jax.Array):  # on the host, unless traced
        rank_weights = copy_to_host(rank_weights)
    xp = get_namespace(used_count, rank_weights)
    rank = xp.arange(n, dtype=float)
    if isinstance(rank_weights, RankWeights):
        status = rank_weights._validate()
    if callable(rank_weights):
        profile = as_vector(
            rank_weights(xp.minimum(rank / xp.maximum(used_count - 1, 1), 1)), "rank_weights(x)"
        )
    else:
        profile = as_vector(rank_weights, "rank_weights")
    require(
        len(profile) == n, f"rank_weights must give {n} weights, one per rank, not {len(profile)}"
    )
    profile = copy_to_host(profile)
    xp = get_namespace(profile, used_count)
    if not isinstance(rank_weights, RankWeights):
        for is_valid, rule in (
            ((profile >= 0) & (profile <= 1 + 1e-6), "lie between 0 and 1"),
            (profile[1:] <= profile[:-1] + 1e-6, "never increase with rank"),
            (profile[0] > 0, "start above 0"),
        ):
            status = status | require(is_valid, f"rank_weights must {rule}")
    return xp.where(rank < used_count, profile, 0.0), status


@pytree_dataclass
class RankTable:
    """Rank weights for rows with sample weights: a row of weight 2 occupies two ranks.

    `tail[k]` is the weight of ranks k and above. Sums from that end keep trimmed rows at exactly 0.
    Both arrays are padded to one entry more than the rows are.
    """

    profile: Array
    tail: Array
    level_count: int = static_field(default=_LEVEL_COUNT)  # 1 for LTS

    @staticmethod
    def from_profile(profile: Array, level_count: int = _LEVEL_COUNT) -> RankTable:
        return RankTable(*_pad_and_accumulate(profile), level_count)

    def interpolate(self, position: Array) -> tuple[Array, Array]:
        """Return the weight of the ranks beyond `position`, and the weight of the next rank."""
        xp = get_namespace(self, position)
        rank = xp.minimum(xp.floor(position), len(self.tail) - 1)
        index = xp.asarray(rank).astype(np.int32)
        next_weight = take(self.profile, index)
        return take(self.tail, index) - (position - rank) * next_weight, next_weight

    def sum_weights(self, preceding: Array, sample_weight: Array) -> Array:
        """Return the weight of a row that follows rows of total sample weight `preceding`."""
        if self.level_count == 1:
            return jax.numpy.clip(self.tail[0] - preceding, 0, sample_weight)
        tail, next_weight = self.interpolate(preceding)
        weight = tail - self.interpolate(preceding + sample_weight)[0]
        return jax.numpy.clip(weight, 0, 1.001 * sample_weight * next_weight)


@dispatch_by_array_type()
def _pad_and_accumulate(profile: Array) -> tuple[Array, Array]:
    xp, padding = get_namespace(profile), get_padded_size(len(profile)) + 1 - len(profile)
    profile = xp.concatenate([profile, xp.zeros(padding, profile.dtype)])
    return profile, xp.cumsum(profile[::-1])[::-1]


def compute_sorted_weights(table: RankTable, sample_weights: Array | None) -> Array:
    """Return the weights of rows in ascending order of r². None means sample weights of 1."""
    if sample_weights is None:
        return table.profile[:-1]
    xp = get_namespace(table, sample_weights)
    edges = xp.concatenate([xp.zeros(1), xp.cumsum(sample_weights)])
    nearest = xp.round(stop_gradient(edges))
    # Rounding error must not give the first trimmed row a tiny weight.
    tolerance = xp.minimum(16 * np.finfo(edges.dtype).eps * nearest, 0.01)
    is_integer = xp.abs(edges - nearest) <= tolerance
    tail, next_weight = table.interpolate(xp.where(is_integer, nearest, edges))
    # At an integer the derivative jumps; use the mean of its two sides.
    slope = (next_weight + table.interpolate(xp.maximum(nearest - 1, 0))[1]) / 2
    tail -= xp.where(is_integer, (edges - stop_gradient(edges)) * slope, 0.0)
    return tail[:-1] - tail[1:]


def compute_row_weights(table: RankTable, ranks: Array, sample_weights: Array | None) -> Array:
    """Return each row's weight, given its rank."""
    if sample_weights is None and table.level_count == 1:  # many times faster than a lookup
        return (ranks < table.tail[0].astype(np.int32)).astype(float)
    ordered = None if sample_weights is None else invert_permutation(sample_weights, ranks)
    return take(compute_sorted_weights(table, ordered), ranks)


def compute_expected_objective(table: RankTable, n: Scalar) -> Array:
    """Return the LWS objective of n standard normal errors, for large n: ∫ tail(n F(s)) ds."""
    xp = get_namespace(table, n)
    tail, _ = table.interpolate(cast_to_float(n, xp) * cast_to_float(_FRACTIONS_BELOW, xp))
    return dot(tail, cast_to_float(np.diff(_EDGES**2), xp))


def compute_overfit_features(table: RankTable, n: Scalar, p: int) -> Array:
    """Return the logarithms of the quantities that predict the fitted objective's bias."""
    xp, total = get_namespace(table, n), table.tail[0]
    depth = xp.maximum(xp.log(total / compute_expected_objective(table, n)), 1e-6)
    sharpness = dot(table.profile, table.profile) / (total * table.profile[0])
    mean_weight = total / (n * table.profile[0])
    return xp.log(
        xp.stack(xp.broadcast_arrays(np.e, p / n, depth, 1.0 * p, sharpness, mean_weight))
    )


def compute_log_correction(features: Array, exponents: ArrayLike = CORRECTION_EXPONENTS) -> Array:
    """Return the log of the factor by which fitting shrinks the objective: n / (n - p) for OLS."""
    xp = get_namespace(features)
    excess = xp.minimum(xp.exp(dot(cast_to_float(exponents, xp), features)), 4.0)
    return excess - xp.log1p(-xp.exp(features[1]))


@dispatch_by_array_type(2)
def compute_scale_factor(table: RankTable, n: Scalar, p: int) -> Array:
    """Return the factor from the objective's root to an unbiased scale of normal errors."""
    log_correction = compute_log_correction(compute_overfit_features(table, n, p))
    correction = get_namespace(table, n).exp(log_correction)
    return compute_safe_sqrt(correction / compute_expected_objective(table, n))
