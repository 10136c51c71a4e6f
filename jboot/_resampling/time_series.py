"""Block lengths, and the interval of a block bootstrap.

Blocks miss the dependence beyond their length, and a series holds few of them. So the default
interval is widened to the long-run variance of the influence values, and by its uncertainty.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import (
    Array,
    PyTree,
    cast_to_float,
    compute_norm,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    get_namespace,
    stop_gradient,
    take,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.pytree import TreeLayout, flatten_components, pytree_dataclass, static_field
from jboot._core.tracing import get_concrete_value
from jboot._resampling.autocorrelation import estimate_autocorrelation
from jboot._resampling.blocks import BlockSampler, get_automatic_length_range
from jboot._resampling.data import convert_samples
from jboot._resampling.jackknife import compute_acceleration, create_series_deletions
from jboot._resampling.schemes import Iid
from jboot._resampling.widening import Widening


@pytree_dataclass
class SeriesModel:
    """The block length of a series. Influence values have shape (m, ...), in order of time."""

    length: Array
    # (m,): the data's most autocorrelated column. It replaces influence values that are all 0,
    # such as those of the median of tied values.
    proxy: Array
    n: int = static_field()
    is_geometric: bool = static_field()

    @staticmethod
    def from_influences(
        sampler: BlockSampler, n: int, columns: Sequence[Array], influences: PyTree | None
    ) -> SeriesModel:
        proxy = _select_proxy(list(columns) or [np.zeros(n)], create_series_deletions(n).size)
        model = SeriesModel(sampler.length, proxy, n, sampler.is_geometric)
        if not sampler.is_automatic:
            return model
        length = stop_gradient(model)._choose_length(stop_gradient(influences))
        return dataclasses.replace(model, length=length)

    @property
    def _unit_size(self) -> int:
        return create_series_deletions(self.n).size

    def _flatten_influences(self, influences: PyTree) -> tuple[Array, Array]:
        """Return the influences (m, k), without and with the proxy for columns of zeros."""
        xp = get_namespace(self, influences)
        flat = flatten_components(influences, 1)[: len(self.proxy)]
        flat = xp.where(xp.isfinite(flat).all(axis=0, keepdims=True), flat, 0.0)
        return flat, xp.where((flat != 0).any(axis=0, keepdims=True), flat, self.proxy[:, None])

    @dispatch_by_array_type()
    def _choose_length(self, influences: PyTree | None) -> Array:
        """Minimise the squared error of the variance, for the most autocorrelated component."""
        _, series = self._flatten_influences(self.proxy if influences is None else influences)
        rows = self._unit_size * estimate_autocorrelation(series, self.n).correlation_length.max()
        length = ((1 if self.is_geometric else 1.5) * self.n) ** (1 / 3) * rows ** (2 / 3)
        return length.round().clip(*get_automatic_length_range(self.n)).astype(np.float32)

    @dispatch_by_array_type()
    def compute_corrections(
        self, influences: PyTree | None, estimate: PyTree
    ) -> tuple[PyTree, Widening]:
        """Return BCa's acceleration, from the influences of whole blocks, and the widening."""
        xp, m = get_namespace(self, influences, estimate), len(self.proxy)
        if influences is None:
            influences = jax.tree.map(lambda leaf: xp.zeros((m, *np.shape(leaf))), estimate)
        flat, series = self._flatten_influences(influences)
        fit, length = estimate_autocorrelation(series, self.n), cast_to_float(self.length, xp)
        unflatten, units_per_block = (
            TreeLayout.from_tree(estimate).unflatten,
            length / self._unit_size,
        )

        lags = xp.arange(1, m, dtype=float)
        if self.is_geometric:  # the probability that two units lie in one block
            taper = (1 - 1 / length) ** (lags * self._unit_size)
        else:
            taper = xp.maximum(1 - lags / units_per_block, 0)
        resampled = xp.maximum(1 + 2 * dot((1 - lags / m) * taper, fit.correlation[1:]), 1e-6)
        inflation = xp.maximum(fit.inflation, resampled)  # the interval is never narrowed
        skewness = compute_acceleration(flat) * compute_safe_sqrt(inflation)
        fields = fit.degrees_of_freedom, resampled / inflation, skewness

        step = xp.maximum(units_per_block.round(), 1).astype(np.int32)
        edges = xp.minimum(xp.arange(m + 1, dtype=np.int32) * step, m)
        cumulative = xp.concatenate([0 * flat[:1], xp.cumsum(flat, axis=0)])
        acceleration = compute_acceleration(xp.diff(take(cumulative, edges), axis=0))
        return unflatten(acceleration), Widening(*map(unflatten, fields))


@dispatch_by_array_type(1)
def _select_proxy(arrays: list[Any], step: int) -> Array:
    """Sum each column over `step` rows, and return the sums with the highest lag-1 correlation."""
    xp, columns = get_namespace(arrays), flatten_components(arrays, 1)
    columns = xp.nan_to_num(columns - columns[:1])
    columns = columns - columns.mean(axis=0, keepdims=True)
    columns = xp.pad(columns, ((0, -len(columns) % step), (0, 0)))
    sums = columns.reshape(len(columns) // step, step, -1).sum(axis=1)
    sums = divide_or_zero(sums, compute_norm(sums)[None])
    correlations = xp.where((sums != 0).any(axis=0), (sums[1:] * sums[:-1]).sum(axis=0), -2.0)
    return take(sums.T, xp.asarray(correlations.argmax()))


def optimal_block_length(data: Any, stationary: bool = False) -> Any:
    """Estimate the block length that minimises the error of the bootstrap variance of a mean.

    This is the flat-top lag-window rule of Politis and White (2004), with the constants of Patton,
    Politis and White (2009). The block schemes default to another rule, which suits any statistic.

    Args:
        data: One series, or a pytree of series along the first axis.
        stationary: Return the mean length for `Stationary` instead of a fixed length.

    Returns:
        The longest of the series' lengths: an integer or, under a transformation, an array.

    Example:
        >>> import jboot, numpy as np
        >>> jboot.optimal_block_length(np.repeat([0, 1, 0, 2, 1, 3, 0, 2], 25))
        20
    """
    arrays, _, _ = convert_samples(data, Iid(), None, min_row_count=1)
    length = _compute_politis_white(stop_gradient(jax.tree.leaves(arrays)), bool(stationary))
    return length if get_concrete_value(length) is None else int(length)


@dispatch_by_array_type(1)
def _compute_politis_white(arrays: list[Array], stationary: bool) -> Array:
    xp, n = get_namespace(arrays), len(arrays[0])
    if n < 8:
        return xp.asarray(1)
    series = flatten_components(arrays, 1).T
    series = divide_or_zero(series - series.mean(axis=1)[:, None], xp.ptp(series, axis=1)[:, None])
    run_length = max(5, math.ceil(math.sqrt(math.log10(n))))
    max_lag = min(math.ceil(math.sqrt(n)) + run_length, n - 1)
    covariance = xp.fft.irfft(xp.abs(xp.fft.rfft(series, 2 * n)) ** 2)
    correlation = divide_or_zero(covariance[:, 1 : max_lag + 1], covariance[:, :1])

    is_negligible = xp.abs(correlation) < 2 * math.sqrt(math.log10(n) / n)
    windows = np.add.outer(np.arange(max_lag - run_length + 1), np.arange(run_length))
    is_run = is_negligible[:, windows].all(axis=2)
    width = xp.where(is_run.any(axis=1), (2 * is_run.argmax(axis=1)).clip(2, max_lag), max_lag)

    lags = xp.arange(1, max_lag + 1, dtype=float)[None]
    tapered = (2 * (1 - lags / cast_to_float(width, xp)[:, None])).clip(0, 1) * correlation
    bias, long_run = 2 * (lags * tapered).sum(axis=1), 1 + 2 * tapered.sum(axis=1)
    variance = (2 if stationary else 4 / 3) * xp.maximum(long_run**2, 1e-12)
    length = (2 * bias**2 / variance * n).max() ** (1 / 3)
    return length.clip(1, min(3 * math.sqrt(n), n / 3)).round().astype(np.int32)
