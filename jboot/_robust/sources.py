"""What a fit's bootstrap computes on request: ABC, BCa's corrections and the check of a mode."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jboot._core.arrays import (
    Array,
    PyTree,
    cast_to_compute_dtype,
    divide_or_zero,
    dot,
    pad_rows,
    stop_gradient,
    take,
)
from jboot._core.compilation import jit_with_cache
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._resampling.intervals import compute_quantiles
from jboot._resampling.jackknife import compute_acceleration
from jboot._resampling.source import Source
from jboot._robust.design import PaddedData
from jboot._robust.influence import WildSampler
from jboot._robust.m_estimation import Biweight, compute_whitener, minimize_loss
from jboot._robust.problem import Problem
from jboot._robust.relaxation import Schedule, anneal, create_candidates
from jboot._robust.soft import minimize_soft_objective
from jboot._robust.weights import RankTable

_CENTRE_TEMPERATURE = 0.8  # of the relaxed estimate for BCa's median bias, up to 64 rows
_MIN_ABC_TEMPERATURE = 1.5  # below it, ABC expands around one shallow minimum and covers too little


@pytree_dataclass
class FitSource(Source):
    """The problem in which the fit is at 0, and the linear map from there to the statistic."""

    data: PaddedData
    table: RankTable
    weights: Array  # the fit's
    temperature: Array
    loss: tuple[Biweight, Array] | None  # of an M-estimate, with its scale
    sampler: WildSampler | None
    units: tuple[Array, ...] | None  # the jackknife's
    changes: Array  # the replicates of β
    linear_map: Array
    estimate: Array
    n: int = static_field()
    has_smooth_centre: bool = static_field()  # from which BCa measures the median bias

    def get_weighted_statistic(self) -> tuple[Callable[[Array], Array], int, Array]:
        """Return a smooth estimator minus the fit, as a function of n weights; n; and the fit."""
        if self.loss is None:
            width = jnp.maximum(self.temperature, _MIN_ABC_TEMPERATURE)
            start = _minimize_soft(self.data, self.table, width, jnp.zeros(len(self.data.columns)))
            minimize = Partial(_minimize_soft, table=self.table, width=width, start=start)
        else:
            minimize = Partial(_minimize_biweight, loss=self.loss)
        return (
            Partial(_evaluate_weighted, minimize, self.data, self.linear_map),
            self.n,
            self.estimate,
        )

    def get_regression(self) -> FitSource:
        return self

    def _map_batch_axes(self, function: Callable[..., Array], *arguments: PyTree) -> Array:
        for _ in range(self.linear_map.ndim - 2):
            function = jax.vmap(function)
        return function(*arguments, self.linear_map)

    def compute_centre_shift(self) -> Array | None:
        """Return the relaxed estimate minus the raw one."""
        if not self.has_smooth_centre:
            return None
        arguments = stop_gradient((self.data, self.table))
        return stop_gradient(self._map_batch_axes(_compute_relaxed_estimate, *arguments))

    def compute_acceleration(self) -> Array | None:
        if self.units is None:
            return None
        return self._map_batch_axes(_compute_acceleration, self.data, self.weights, self.units)

    def compute_influences(self) -> Array | None:
        if self.units is None:
            return None
        return compute_unit_influences(self.data, self.weights, self.units, self.linear_map)

    def compute_standard_errors(self, count: int) -> tuple[Array, Array]:
        assert self.sampler is not None
        return self.sampler.compute_standard_errors(self.linear_map, count)

    def compute_degrees_of_freedom(self, jacobian: Array) -> Array:
        if self.sampler is None:
            return super().compute_degrees_of_freedom(jacobian)
        linear_map = cast_to_compute_dtype(dot(jacobian, self.linear_map))
        return self.sampler.influence.compute_degrees_of_freedom(linear_map)

    def explains_outliers(self, is_member: Array) -> Array:
        """Return whether the mean plane of a group of replicates halves the larger residuals."""
        fractions = divide_or_zero(is_member.astype(float), is_member.astype(float).sum())
        shift = dot(dot(fractions, jnp.nan_to_num(self.changes)), self.data.columns)
        sizes, other_sizes = jnp.abs(self.data.response), jnp.abs(self.data.response - shift)
        sizes = jnp.stack([sizes, jnp.minimum(sizes, other_sizes)], axis=1)
        sizes = jnp.where(self.data.sample_weights[:, None] > 0, sizes, jnp.nan)
        one_plane, two_planes = compute_quantiles(sizes, jnp.full((1, 2), 0.85))[0]
        return two_planes < 0.5 * one_plane * (1 - 4 / self.n)


@jit_with_cache()
def _minimize_soft(data: PaddedData, table: RankTable, width: Array, start: Array) -> Array:
    return minimize_soft_objective(Problem.from_data(data, table), start, width)[0]


def _minimize_biweight(data: PaddedData, loss: tuple[Biweight, Array]) -> Array:
    return minimize_loss(data, loss[0], jnp.zeros(len(data.columns)), loss[1]).beta


def _evaluate_weighted(
    minimize: Callable[[PaddedData], Array], data: PaddedData, linear_map: Array, weights: Array
) -> Array:
    weights = data.sample_weights * pad_rows(jnp.maximum(weights, 0), len(data.response))
    factor = divide_or_zero(jnp.round(stop_gradient(data.sample_weights.sum())), weights.sum())
    return dot(linear_map, minimize(data._replace(sample_weights=factor * weights)))


@jit_with_cache()
def _compute_relaxed_estimate(data: PaddedData, table: RankTable, linear_map: Array) -> Array:
    problem = Problem.from_data(data, table)
    start = create_candidates(problem, jnp.zeros((len(data.columns), 1)))
    # It shrinks with the standard error, so that it adds no bias at large n.
    temperature = _CENTRE_TEMPERATURE * jnp.minimum(8 / jnp.sqrt(problem.total_weight), 1)
    schedule = Schedule(40, (temperature,), temperature, 0.3, (1.5,))
    return dot(linear_map, anneal(problem, start, schedule).beta[:, 0])


@jit_with_cache()
def _compute_acceleration(
    data: PaddedData, weights: Array, units: tuple[Array, ...], linear_map: Array
) -> Array:
    return compute_acceleration(compute_unit_influences(data, weights, units, linear_map))


@jit_with_cache()
def compute_unit_influences(
    data: PaddedData, weights: Array, units: tuple[Array, ...], linear_map: Array
) -> Array:
    """Sum (X'WX)⁻¹ xᵢ wᵢ rᵢ over each of the jackknife's `units`.

    A raw fit jumps when a row is deleted, so these are the influences of its linear part.
    """
    order, starts, stops = units
    scores = take(jnp.asarray(data.columns.T) * (weights * data.response)[:, None], order)
    cumulative = jnp.pad(jnp.cumsum(scores, axis=0), ((1, 0), (0, 0)))
    sums, is_used = take(cumulative, stops) - take(cumulative, starts), (stops > starts)[:, None]
    mean = sums.sum(axis=0, keepdims=True) / is_used.astype(float).sum()
    whitener = compute_whitener(jnp.asarray(data.columns), weights)
    return dot(dot(jnp.where(is_used, sums - mean, 0.0), whitener.T), dot(whitener, linear_map.T))
