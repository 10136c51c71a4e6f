"""The program that refits a robust regression on its resamples."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jboot import schemes
from jboot._core.arrays import Array, PyTree, Scalar, pad_rows, stop_gradient, take
from jboot._core.compilation import jit_with_cache
from jboot._core.devices import map_sequentially_on_cpu
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import count_rows, derive_key, draw_multipliers, draw_rows, wrap_key
from jboot._robust.concentration import (
    compute_concentration_step,
    compute_rank_weights,
    concentrate,
)
from jboot._robust.design import PaddedData
from jboot._robust.m_estimation import Biweight, estimate_coefficients
from jboot._robust.pool import Pool, find_subset_minima
from jboot._robust.problem import Candidates, Problem, compute_least_squares_step
from jboot._robust.relaxation import Schedule, anneal, create_candidates, evaluate_candidates
from jboot._robust.search import search_lws
from jboot._robust.soft import minimize_soft_objective
from jboot._robust.starts import STARTS_PER_ROUND, SearchPlan
from jboot._robust.weights import RankTable, compute_expected_objective

_SEARCH_SALT = np.uint32(0x9E3779B9)  # makes the searches' draws independent of the resamples
_DESCENT = Schedule(13, (0.2,), 0.05, 0.6, (1.4, 1.8, 2.2, 1.8))
_FINALIST_COUNT = 4  # of a resample's descents; only these are ranked exactly
_MAX_ROWS_FOR_EXACT_DESCENTS, _EXACT_DESCENT_STEPS = 64, 5
_FINAL_STEPS = 8


@pytree_dataclass
class Refit:
    """The program's input. The response holds the fit's residuals, so the fit is at 0."""

    key_data: Array
    data: PaddedData
    table: RankTable
    n: Scalar
    scheme: schemes.Scheme
    starts: Pool | SearchPlan | None  # None starts from the fit
    linear_weights: Array | None  # for `Linearised`: the fit's weights per unit of sample weight
    temperature: Scalar | None  # of a smooth fit
    loss: tuple[Biweight, Array] | None  # of an M-estimate, with its scale
    static_n: int | None = static_field()  # only schemes that need it compile for each n
    descent_count: int = static_field()

    @property
    def batch_sizing(self) -> tuple[int, int]:
        """The bytes that one resample adds to the largest array, and the minimum batch size."""
        p, size = self.data.columns.shape
        count = STARTS_PER_ROUND if isinstance(self.starts, SearchPlan) else self.descent_count
        # Vector instructions need several resamples, even if those exceed the cache.
        return 8 * count * max(size, p * p // 2), 16 if size <= 65536 else 2


@jit_with_cache()
def create_pool(key_data: Array, data: PaddedData, table: RankTable, n: Scalar, raw: Array) -> Pool:
    """Collect minima that resamples might have, the `raw` fit first."""
    problem, raw = stop_gradient((Problem.from_data(data, table), raw))
    members = find_subset_minima(wrap_key(key_data ^ _SEARCH_SALT), problem, n, jnp.asarray(raw))
    return Pool.from_members(problem, members)


def _draw_resamples(refit: Refit, indices: Array) -> Problem:
    """Return the problem with one column per resample."""
    problem, scheme = Problem.from_data(refit.data, refit.table), refit.scheme
    residuals, size = problem.response[:, 0], len(problem.matrix)

    def draw_column(index: Array) -> Array:
        key = derive_key(refit.key_data, index)
        if isinstance(scheme, schemes.Residual):
            (used_rows,) = jnp.nonzero(refit.data.sample_weights, size=size)
            used_count = jnp.count_nonzero(refit.data.sample_weights)
            return take(residuals, take(used_rows, draw_rows(key, size, used_count)))
        if isinstance(scheme, schemes.Wild):
            if scheme.clusters is None:
                return residuals * draw_multipliers(key, size, scheme.distribution)
            multipliers = draw_multipliers(key, len(scheme.clusters.sizes), scheme.distribution)
            return residuals * pad_rows(take(multipliers, scheme.clusters.codes), size)
        if refit.static_n is None:
            is_row = jnp.arange(size, dtype=np.int32) < refit.n
            return count_rows(draw_rows(key, size, refit.n), size, is_row.astype(float))
        weights = scheme.weights(key, residuals[: refit.static_n]) * refit.static_n
        counts = weights.round()
        return pad_rows(jnp.where(jnp.abs(weights - counts) < 1e-4, counts, weights), size)

    columns = jax.vmap(draw_column, out_axes=1)(indices)
    if isinstance(scheme, schemes.Residual | schemes.Wild):
        sample_weights = jnp.broadcast_to(problem.sample_weights, columns.shape)
        return problem._replace(response=columns, sample_weights=sample_weights)
    return problem.replace_weights(problem.sample_weights * columns)


def _map_resamples(function: Callable[..., PyTree], problem: Problem, *others: Array) -> PyTree:
    """Stack `function(problem, *others)` of each single resample along the last axis."""

    def call_function(response: Array, weights: Array, *others: Array) -> PyTree:
        single = problem._replace(response=response[:, None], sample_weights=weights[:, None])
        return function(single, *others)

    responses = jnp.broadcast_to(problem.response, problem.sample_weights.shape)
    return jax.vmap(call_function, -1, -1)(responses, problem.sample_weights, *others)


def _descend_from_pool(refit: Refit, problem: Problem, pool: Pool) -> Candidates:
    """Return each resample's best result of several descents."""
    group_count, resample_count = refit.descent_count, problem.sample_weights.shape[1]
    if isinstance(refit.scheme, schemes.Residual | schemes.Wild):
        # The resample's true plane is 0, and the pool's scores do not hold for its new response.
        offsets = jnp.repeat(pool.get_offsets(group_count), resample_count, axis=1)
        starts = create_candidates(problem, offsets)
    else:
        starts = pool.select_starts(problem, group_count)
    minima = anneal(problem, starts, _DESCENT, resample_count)
    if len(problem.matrix) <= _MAX_ROWS_FOR_EXACT_DESCENTS:
        # Few rows make the relaxation coarse, so the starts compete too, all by exact steps.
        minima, _ = concentrate(problem, minima.concatenate(starts), _EXACT_DESCENT_STEPS)
        return minima.select_group_minima(resample_count)
    if group_count > _FINALIST_COUNT:
        minima = evaluate_candidates(problem, minima)
        minima = minima.select_group_minima(_FINALIST_COUNT * resample_count)
    sweep, objective, decrease = compute_concentration_step(problem, minima)
    minima = minima._replace(beta=minima.beta + sweep.solution, objective=objective - decrease)
    return minima.select_group_minima(resample_count)


def _search_resamples(refit: Refit, problem: Problem, indices: Array) -> Candidates:
    """Search each resample like the fit itself."""

    def search_resample(problem: Problem, index: Array) -> Candidates:
        key_data = jax.random.key_data(derive_key(refit.key_data ^ _SEARCH_SALT, index))
        best = map_sequentially_on_cpu(search_lws, key_data, problem, refit.starts)
        return Candidates(*(part[..., 0] for part in best))

    return _map_resamples(search_resample, problem, indices)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach_derivative(function: Callable[..., Array], value: Array, arguments: PyTree) -> Array:
    """Return `value`, with the derivative of `function(*arguments)`, which runs only if needed."""
    return value


@_attach_derivative.defjvp
def _compute_attached_jvp(function: Callable[..., Array], primals: tuple, tangents: tuple) -> tuple:
    return _attach_derivative(function, *primals), jax.jvp(function, primals[1], tangents[1])[1]


def _compute_raw_step(problem: Problem, current: Candidates) -> Array:
    return compute_concentration_step(problem, current).sweep.solution


def _refit_m_estimates(refit: Refit, problem: Problem, starts: Array) -> tuple[Array, Array]:
    """Run IRLS with the fit's scale and cutoff."""

    def refit_resample(single: Problem, start: Array) -> tuple[Array, Array]:
        assert refit.loss is not None
        data = PaddedData(refit.data.columns, single.response[:, 0], single.sample_weights[:, 0])
        estimate = estimate_coefficients(data, refit.loss[0], start, refit.loss[1])
        return estimate.beta, estimate.null_vector

    return _map_resamples(refit_resample, problem, starts)


def _refit_resamples(refit: Refit, indices: Array) -> tuple[Array, Array]:
    """Return each resample's β (p, resamples), and a direction in which it is undetermined."""
    constant, problem = stop_gradient(refit), _draw_resamples(refit, indices)
    if refit.linear_weights is not None:
        weights = refit.linear_weights[:, None] * problem.sample_weights
        sweep = compute_least_squares_step(problem, problem.response, weights).sweep
        return sweep.solution, stop_gradient(sweep.compute_null_vector())
    if constant.starts is None:
        return _refit_m_estimates(
            refit, problem, jnp.zeros((problem.matrix.shape[1], len(indices)))
        )
    if isinstance(constant.starts, Pool):
        minima = _descend_from_pool(constant, stop_gradient(problem), constant.starts)
    else:
        minima = _search_resamples(constant, stop_gradient(problem), indices)
    minima, null_vectors = concentrate(stop_gradient(problem), minima, _FINAL_STEPS)
    if refit.loss is not None:
        return _refit_m_estimates(refit, problem, minima.beta)
    if refit.temperature is None:
        return _attach_derivative(_compute_raw_step, minima.beta, (problem, minima)), null_vectors
    residuals = problem.compute_residuals(minima.beta)
    squares = compute_rank_weights(problem, residuals, minima.thresholds[0]) * residuals**2
    variances = squares.sum(axis=0) / compute_expected_objective(
        problem.table, problem.total_weight
    )
    arguments = minima.beta, refit.temperature * variances
    return _map_resamples(minimize_soft_objective, problem, *arguments)[0], null_vectors


def compute_replicates(refit: Refit, indices: Array) -> tuple[Array, Array]:
    """Return β (resamples, p) of the resamples with these indices, and their null vectors."""
    beta, null_vectors = _refit_resamples(refit, indices)
    return beta.T, null_vectors.T
