"""Interval ends and p-values from replicates.

Each method maps a tail probability to an end of the interval; its p-value is the inverse map.
"""

import dataclasses
import functools
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jboot._core.arrays import (
    Array,
    PyTree,
    cast_to_float,
    compute_norm,
    compute_safe_sqrt,
    divide_or_zero,
    get_namespace,
    stop_gradient,
)
from jboot._core.distributions import (
    compute_mean_square_quantiles,
    compute_normal_cdf,
    compute_normal_quantile,
)
from jboot._core.precision import get_epsilon
from jboot._core.status import Status, flag_status, set_nan_if_invalid

NESTED_METHODS = ("studentized", "calibrated")  # these may resample each resample
METHODS = ("percentile", "basic", "normal", "bc", "bca", "abc", "widened", *NESTED_METHODS)
ALTERNATIVES = ("two-sided", "less", "greater")
# Replicates are biased if the estimate lies outside the central 95% of a normal fitted to them.
_BIAS_LEVEL = 0.025


class Interval(NamedTuple):
    """The ends of a confidence interval.

    Attributes:
        low: The lower end, with the structure of the estimate.
        high: The upper end, likewise.

    Example:
        >>> import jboot
        >>> low, high = jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6, 7]).interval()
        >>> bool(low < 4 < high)
        True
    """

    low: PyTree
    high: PyTree


def compute_quantiles(values: Array, probability: Array) -> Array:
    """Interpolate the quantiles of the finite `values` (B, ...) at probabilities (k, ...)."""
    xp = get_namespace(values, probability)
    is_finite = xp.isfinite(values)
    last = is_finite.sum(axis=0, keepdims=True) - 1
    ordered = xp.sort(xp.where(is_finite, values, xp.inf), axis=0)
    ordered = xp.where(xp.isfinite(ordered), ordered, 0.0)
    position = xp.nan_to_num(probability) * xp.maximum(last, 0).astype(float)
    rank = xp.floor(position).astype(np.int32)
    low = xp.take_along_axis(ordered, rank, axis=0)
    high = xp.take_along_axis(ordered, xp.minimum(rank + 1, last.astype(np.int32)), axis=0)
    return xp.where(last >= 0, low + (position - xp.floor(position)) * (high - low), xp.nan)


def _invert_quantiles(values: Array, point: Array) -> Array:
    """Return the highest probability whose quantile of `values` is at most `point`, or 0."""
    xp = get_namespace(values, point)
    is_finite = xp.isfinite(values)
    is_below = is_finite & (values <= point[None])
    rank, count = (mask.sum(axis=0).astype(float) for mask in (is_below, is_finite))
    is_inside = (rank > 0) & (rank < count)
    low = xp.where(is_below, values, -xp.inf).max(axis=0)
    high = xp.where(is_finite & ~is_below, values, xp.inf).min(axis=0)
    low, high, point = stop_gradient([xp.where(is_inside, x, 0.0) for x in (low, high, point)])
    position = rank - 1 + divide_or_zero(point - low, high - low)
    return xp.where(is_inside, position / xp.maximum(count - 1, 1), xp.sign(rank))


def compute_inner_error(values: Array, estimate: Array) -> Array:
    """Return the standard deviation of the finite `values` (B, ...)."""
    return Distribution.from_replicates(values, estimate).standard_error


def compute_inner_level(values: Array, estimate: Array) -> Array:
    """Return the fraction of the finite `values` (B, ...) below `estimate`."""
    distribution = Distribution.from_replicates(values, estimate)
    return stop_gradient(distribution.count_below(estimate) / distribution.count)


def create_interval(ends: Array, alternative: str, status: Array) -> Interval:
    """Convert `ends` (2, ...), moving the one that `alternative` leaves open to infinity."""
    low = ends[0] - (np.inf if alternative == "less" else 0)
    high = ends[1] + (np.inf if alternative == "greater" else 0)
    return Interval(set_nan_if_invalid(low, status), set_nan_if_invalid(high, status))


def _orient_errors(errors: Any, alternative: str) -> Array:
    """Choose the sign so that large values favour `alternative`."""
    return {"two-sided": abs(errors), "greater": errors, "less": -errors}[alternative]


@dataclasses.dataclass
class Distribution:
    """The bootstrap distribution of one array. The optional fields serve single methods."""

    xp: ModuleType
    epsilon: float  # of the dtype in which the statistic was computed
    estimate: Array
    replicates: Array  # (B, ...)
    acceleration: Any = 0.0
    centre_shift: Any = 0.0
    replicate_errors: Any = None  # (B, ...)
    estimate_error: Any = None
    inner_levels: Any = None  # (B, ...): the estimate's level among each resample's replicates
    degrees_of_freedom: Any = None  # with the next two, the fields of a `Widening`
    variance_ratio: Any = None
    skewness: Any = None

    @staticmethod
    def from_replicates(replicates: Array, estimate: Array) -> Distribution:
        xp = get_namespace(replicates, estimate)
        return Distribution(xp, get_epsilon(replicates), estimate, replicates)

    @functools.cached_property
    def is_finite(self) -> Array:
        return self.xp.isfinite(self.replicates)

    @functools.cached_property
    def count(self) -> Array:
        return self.is_finite.sum(axis=0).astype(float)

    @functools.cached_property
    def mean(self) -> Array:
        origin = stop_gradient(self.xp.nan_to_num(self.estimate))  # avoids cancellation
        total = self.xp.where(self.is_finite, self.replicates - origin[None], 0).sum(axis=0)
        return origin + total / self.count

    @functools.cached_property
    def deviations(self) -> Array:
        return self.xp.where(self.is_finite, self.replicates - self.mean[None], 0.0)

    @functools.cached_property
    def standard_error(self) -> Array:
        error = divide_or_zero(compute_norm(self.deviations), compute_safe_sqrt(self.count - 1))
        return self.xp.where(self.count > 1, error, self.xp.nan)[()]

    @functools.cached_property
    def is_degenerate(self) -> Array:
        max_deviation = self.xp.abs(self.deviations).max(axis=0)
        return (self.count > 0) & (max_deviation <= 1e-15 * self.xp.abs(self.estimate))

    @property
    def bias(self) -> Array:
        return self.mean - self.estimate

    @property
    def errors(self) -> Array:
        return self.replicates - self.estimate[None]

    @property
    def covariance_root(self) -> Array:
        return self.deviations / self.xp.sqrt(self.count - 1)[None]

    def count_below(self, point: Array) -> Array:
        """Count the finite replicates below `point`. Those within rounding error count half."""
        scale = self.xp.minimum(self.xp.abs(self.estimate), 1e3 * self.standard_error)
        gaps, tolerance = self.replicates - point[None], 4 * self.epsilon * scale[None]
        scores = self.xp.where(gaps < -tolerance, 1.0, self.xp.where(gaps <= tolerance, 0.5, 0.0))
        return self.xp.where(self.is_finite, scores, 0.0).sum(axis=0)

    @functools.cached_property
    def _median_bias(self) -> Array:
        count = self.xp.maximum(self.count, 1)
        fraction = self.count_below(self.estimate + self.centre_shift) / count
        return compute_normal_quantile(self.xp.clip(fraction, 1 / (count + 1), count / (count + 1)))

    def _compute_pivots(self) -> tuple[Array, Array]:
        """Return the studentized replicates, and the standard error that rescales them."""
        # A resample without spread has an infinite pivot, which must stay in the tail.
        errors = self.xp.maximum(self.replicate_errors, 1e-6 * self.standard_error[None])
        scale = self.standard_error if self.estimate_error is None else self.estimate_error
        return divide_or_zero(self.errors, errors), scale

    def widen_replicates(self) -> Distribution:
        """Divide each replicate's error by √(variance_ratio · χ²/ν); see `widening`.

        The errors of a time series are measured from the replicates' mean, since the joins of
        blocks bias them. Hall's cubic then allows for a variance that grows with the estimate.
        """
        xp, shape = self.xp, self.estimate.shape
        dof, ratio = (  # those of a batch of results have only the batch axes
            x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
            for x in (self.degrees_of_freedom, self.variance_ratio)
        )
        # The replicates are independent, so the quantiles can be assigned in order.
        factors = (ratio[None] * compute_mean_square_quantiles(dof, len(self.replicates))) ** -0.5
        errors = factors * (self.errors if self.skewness is None else self.deviations)
        if self.skewness is not None:
            scale, skewness = (self.standard_error / ratio**0.5)[None], self.skewness[None]
            term = skewness * divide_or_zero(errors, scale)
            errors = errors * (1 + term + term**2 / 3) + 2 * skewness * scale
        shifts = xp.where(self.is_degenerate[None], 0.0, errors - self.errors)
        widened = dataclasses.replace(self, replicates=self.replicates + shifts)
        widened.standard_error = self.standard_error  # the unit of max-t scores
        return widened

    def _adjust_levels(self, method: str, probability: Array) -> Array:
        """Return the quantile levels (k, ...) that `method` reads for k tail probabilities."""
        xp = self.xp
        probability = cast_to_float(probability, xp).reshape(-1, *[1] * self.estimate.ndim)
        if method in ("bc", "bca"):
            z0, a = self._median_bias[None], (self.acceleration + 0 * self._median_bias)[None]
            z = z0 + compute_normal_quantile(probability)
            return compute_normal_cdf(z0 + z / xp.maximum(1 - a * z, 1e-3))
        levels = xp.broadcast_to(probability, (len(probability), *self.estimate.shape))
        return compute_quantiles(self.inner_levels, levels) if method == "calibrated" else levels

    def compute_interval(self, method: str, alternative: str, tails: Array, status: Array) -> Any:
        levels, estimate = self._adjust_levels(method, tails), self.estimate[None]
        if method == "normal":
            ends = estimate + compute_normal_quantile(levels) * self.standard_error[None]
        elif method == "basic":
            ends = 2 * estimate - compute_quantiles(self.replicates, 1 - levels)
        elif method == "studentized":
            pivots, scale = self._compute_pivots()
            ends = estimate - compute_quantiles(pivots, 1 - levels) * scale[None]
        else:
            ends = compute_quantiles(self.replicates, levels)
        ends = self.xp.where(self.is_degenerate[None], self.mean[None], ends)
        ends = self.xp.where(self.xp.isfinite(estimate), ends, self.xp.nan)
        return create_interval(ends, alternative, status)

    def _compute_tail_probability(self, method: str, null: Array, sign: int) -> Array:
        """Invert the interval's lower (`sign` 1) or upper (`sign` -1) end at `null`."""
        xp, gap = self.xp, self.estimate - null
        if method == "normal":
            return compute_normal_cdf(-sign * divide_or_zero(gap, self.standard_error))
        if method == "basic":
            tail = _invert_quantiles(-sign * self.replicates, -sign * (self.estimate + gap))
        elif method == "studentized":
            pivots, scale = self._compute_pivots()
            tail = _invert_quantiles(-sign * pivots, -sign * divide_or_zero(gap, scale))
        else:
            tail = _invert_quantiles(sign * self.replicates, sign * null)
        if method == "calibrated":
            calibrated = _invert_quantiles(sign * self.inner_levels, tail - (sign < 0))
            tail = xp.where(tail > 0, calibrated, tail)
        if method in ("bc", "bca"):
            z0, a = sign * self._median_bias, sign * self.acceleration
            z = compute_normal_quantile(xp.clip(tail, 1e-12, 1 - 1e-7)) - z0
            adjusted = compute_normal_cdf(z / xp.maximum(1 + a * z, 1e-3) - z0)
            tail = xp.where((tail > 0) & (tail < 1), adjusted, tail)  # else no level reaches `null`
        return xp.maximum(tail, 1 / (self.count + 1))

    def compute_p_value(self, method: str, alternative: str, scores: Any, null: Array) -> Array:
        """Invert the interval or, given the replicates' maximum `scores`, the max-t interval."""
        xp, null = self.xp, self.xp.broadcast_to(null, self.estimate.shape)
        gap = self.estimate - null
        if scores is None:
            signs = {"two-sided": (1, -1), "greater": (1,), "less": (-1,)}[alternative]
            tails = xp.stack([self._compute_tail_probability(method, null, s) for s in signs])
            p = xp.minimum(len(signs) * tails.min(axis=0), 1.0)
        else:
            score = _orient_errors(divide_or_zero(gap, self.standard_error), alternative)
            p = _invert_quantiles(-scores.reshape(-1, *[1] * score.ndim) + 0 * score[None], -score)
            p = xp.maximum(p, 1 / (len(scores) + 1))
        is_distinct = _orient_errors(gap, alternative) > 4 * self.epsilon * xp.abs(null)
        p = xp.where(self.is_degenerate, 1 - is_distinct.astype(float), p)
        is_defined = xp.isfinite(self.estimate) & ~xp.isnan(null) & (self.count > 1)
        return xp.where(is_defined, p, xp.nan)[()]

    def compute_scores(self, alternative: str) -> Array:
        """Return the replicates' errors in standard errors, and 0 for failed replicates."""
        errors = self.xp.where(self.is_finite, self.errors, 0.0)
        scores = self.xp.nan_to_num(divide_or_zero(errors, self.standard_error[None]))
        return _orient_errors(scores, alternative)

    def compute_max_t_interval(self, alternative: str, critical: Array, status: Array) -> Interval:
        ends = [self.estimate + sign * critical * self.standard_error for sign in (-1, 1)]
        return create_interval(self.xp.stack(ends), alternative, status)

    def compute_status(self, is_centred: bool) -> Array:
        xp = self.xp
        has_failed = ~self.is_finite.all(axis=0) | ~xp.isfinite(self.estimate)
        status = flag_status(has_failed, Status.FAILED_REPLICATES)
        if is_centred:
            # The last term exempts identities, such as the mean of residuals, which are rounding.
            limit = -float(compute_normal_quantile(_BIAS_LEVEL)) * self.standard_error
            limit = limit + 1e3 * self.epsilon * xp.maximum(self.xp.abs(self.estimate), 1)
            is_biased = (self.xp.abs(self.bias) > limit) & ((self.count + 1) * _BIAS_LEVEL >= 1)
            status = status | flag_status(is_biased, Status.BIASED_REPLICATES)
        return status | flag_status(self.is_degenerate, Status.DEGENERATE)

    def compute_level_status(self, method: str, alternative: str, tails: Array) -> Array:
        """Return `TOO_FEW_RESAMPLES` where a finite end lies beyond the extreme replicates."""
        finite_ends = {"two-sided": slice(2), "less": slice(1, 2), "greater": slice(1)}[alternative]
        levels = self._adjust_levels(method, tails[finite_ends])
        is_beyond = self.xp.minimum(levels, 1 - levels).min(axis=0) * (self.count + 1) < 1 - 1e-5
        return flag_status(is_beyond & (method not in ("normal", "abc")), Status.TOO_FEW_RESAMPLES)
