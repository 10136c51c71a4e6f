"""The global searches for the LWS estimate and the S-estimate.

Rounds of starts are annealed, and the best are refined by concentration steps or S steps.
examples/studies/search_quality.py measures the constants.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, dot, get_namespace, stop_gradient
from jboot._core.compilation import jit_with_cache
from jboot._core.devices import map_sequentially_on_cpu
from jboot._core.random import wrap_key
from jboot._core.tracing import convert_to_input_array_type
from jboot._robust.concentration import MAX_CONCENTRATION_STEPS, concentrate, iterate_to_convergence
from jboot._robust.design import Design, PaddedData
from jboot._robust.m_estimation import MIN_SCALE, S_BIWEIGHT, update_m_scale
from jboot._robust.problem import Candidates, Problem, find_null_vector, solve_least_squares
from jboot._robust.relaxation import Schedule, anneal, create_candidates, evaluate_candidates
from jboot._robust.starts import SCREENING_ROWS, SearchPlan, draw_starts
from jboot._robust.weights import RankTable, compute_row_weights

_ANNEALING = Schedule(16, (0.4, 0.25, 0.15, 0.3, 0.2), 0.05, 0.4, (1.2, 2.0, 2.6, 1.6, 2.3, 2.9))
_FINAL_ANNEALING = Schedule(24, (0.25,), 0.02, 0.6, (2.0,))  # on all rows
_ANNEALING_ROWS = 2048  # at least, and 24 per coefficient
# By maximum row count: the counts of annealed starts and of finalists. Many rows have wide minima.
_CANDIDATE_COUNTS = ((64, 48, 16), (768, 48, 8), (np.inf, 16, 4))
_MAX_ROWS_FOR_UNANNEALED_STARTS = 32
_MAX_ROWS_FOR_RUNNERS_UP = 32768  # up to here a subsample's four best continue on all rows
_FINE_LEVEL_COUNT = 8  # for few rows, whose minima are too close for four levels to separate
_FINALIST_STEPS, _S_STEPS = 10, 20
# Rounds continue until this many finalists agree to this fraction of the objective.
_CONFIRMATION_COUNT, _AGREEMENT = 8, 1e-5
_MIN_RANKED_NOISE = 0.01  # of the response; float32 ranks smaller residuals too coarsely
_MAX_PASSES = 4  # each gains up to 1 / MIN_SCALE, which reaches float64's rounding


class Minimum(NamedTuple):
    """A search's result. Rows are padded. An S-estimate has only the first two fields."""

    beta: Array
    noise: Array  # the typical size of the residuals that count
    ranks: Any = None
    null_vector: Any = None
    converged: Any = None


def _anneal_levels(problem: Problem, start: Candidates, schedule: Schedule) -> Candidates:
    if problem.table.level_count > 1:  # steps move all the thresholds by one factor
        start = create_candidates(problem, start.beta)
    return anneal(problem, start, schedule)


def _select_finalists(problem: Problem, starts: Candidates, screened: Candidates) -> Candidates:
    """Annealing finds the wide minima; good starts skip it, to find the narrow ones.

    With very few rows, where the relaxation is coarse, some starts also skip the screening.
    """
    size, screened = len(problem.matrix), evaluate_candidates(problem, screened)
    annealed_count, count = next(pair for max_rows, *pair in _CANDIDATE_COUNTS if size <= max_rows)
    annealed = _anneal_levels(problem, screened.select_best(annealed_count), _ANNEALING)
    finalists = evaluate_candidates(problem, annealed).select_group_minima(count)
    finalists = finalists.concatenate(screened.select_group_minima(count))
    if size > _MAX_ROWS_FOR_UNANNEALED_STARTS:
        return finalists
    return finalists.concatenate(starts.select(np.s_[:count]))


def _draw_annealing_sample(key: Array, problem: Problem, plan: SearchPlan) -> Problem:
    size = max(_ANNEALING_ROWS, 24 * problem.matrix.shape[1])
    return problem.draw_subsample(key, plan.n, size, stream=0)


def _run_rounds(
    key: Array,
    problem: Problem,
    plan: SearchPlan,
    refine: Callable[[Candidates, Candidates], Candidates],
    count: int,
) -> Candidates:
    """Return the `count` best results of `refine(starts, screened starts)` over all rounds."""

    def run_round(state: tuple) -> tuple:
        round_index, previous, hit_count = state
        finalists = refine(*draw_starts(key, problem, plan, round_index))
        best = previous.concatenate(finalists).select_best(count)
        bound = best.objective[0] * (1 + _AGREEMENT)
        hit_count = jnp.where(previous.objective[0] <= bound, hit_count, 0)
        return round_index + 1, best, hit_count + (finalists.objective <= bound).sum(dtype=np.int32)

    def needs_round(state: tuple) -> Array:
        round_index, _, hit_count = state
        is_unconfirmed = (hit_count < _CONFIRMATION_COUNT) & (round_index < plan.max_rounds)
        return is_unconfirmed | (round_index < plan.min_rounds)

    initial = Candidates(
        jnp.zeros((problem.matrix.shape[1], count)),
        jnp.ones((problem.table.level_count, count)),
        jnp.full(count, jnp.inf, float),
    )
    return jax.lax.while_loop(needs_round, run_round, (np.int32(0), initial, np.int32(0)))[1]


def search_lws(key_data: Array, problem: Problem, plan: SearchPlan) -> Candidates:
    """Return the candidate with the smallest LWS objective."""
    key, size = wrap_key(key_data), len(problem.matrix)
    if problem.table.level_count > 1 and size <= SCREENING_ROWS:
        table = dataclasses.replace(problem.table, level_count=_FINE_LEVEL_COUNT)
        problem = problem._replace(table=table)
    sample = _draw_annealing_sample(key, problem, plan)

    def refine_starts(starts: Candidates, screened: Candidates) -> Candidates:
        finalists = _select_finalists(sample, starts, screened)
        return concentrate(sample, finalists, _FINALIST_STEPS if sample is problem else 2)[0]

    count = 4 if sample is not problem and size <= _MAX_ROWS_FOR_RUNNERS_UP else 1
    best = _run_rounds(key, problem, plan, refine_starts, count)
    if sample is problem:
        return best
    best = _anneal_levels(problem, best, _FINAL_ANNEALING)
    return concentrate(problem, best, MAX_CONCENTRATION_STEPS)[0].select_best(1)


@jit_with_cache(4)
def minimize_lws(
    data: PaddedData, key_data: Array, table: RankTable, plan: SearchPlan, is_weighted: bool
) -> Minimum:
    """Return the LWS minimum. It has no derivative: the fit's last solve supplies that."""

    def minimize(data: PaddedData, key_data: Array, table: RankTable, plan: SearchPlan) -> Minimum:
        problem = Problem.from_data(data, table)
        best = search_lws(key_data, problem, plan)
        # Relative to the best candidate, small steps are not lost to rounding.
        problem = problem._replace(response=problem.compute_residuals(best.beta))
        start = jnp.zeros(len(best.beta))
        change, ranks, converged = iterate_to_convergence(problem, start, plan.n, is_weighted)
        weights = compute_row_weights(table, ranks, data.sample_weights if is_weighted else None)
        noise = jnp.sqrt(best.objective[0] / table.tail[0])
        null_vector = find_null_vector(data.columns, weights > 0)
        return Minimum(best.beta[:, 0] + change, noise, ranks, null_vector, converged)

    return map_sequentially_on_cpu(minimize, *stop_gradient((data, key_data, table, plan)))


def _take_s_steps(problem: Problem, start: Candidates, step_count: int) -> Candidates:
    """The steps of Salibian-Barrera and Yohai's fast-S. The objective is the M-scale."""
    weights, p = problem.sample_weights, len(start.beta)

    def take_step(_: Array, current: Candidates) -> Candidates:
        residuals = problem.compute_residuals(current.beta)
        scale = jnp.maximum(update_m_scale(residuals, weights, current.objective, p), MIN_SCALE)
        biweights = weights * S_BIWEIGHT.compute_weights(residuals / scale[None])
        beta, _ = solve_least_squares(problem, biweights, current.beta)
        return current._replace(beta=beta, objective=jnp.nan_to_num(scale, nan=jnp.inf))

    # The threshold at half of the rows is the median absolute residual.
    start = start._replace(objective=start.thresholds[0] / 0.6745)
    return jax.lax.fori_loop(0, step_count, take_step, start)


@jit_with_cache()
def minimize_m_scale(
    data: PaddedData, key_data: Array, table: RankTable, plan: SearchPlan
) -> Minimum:
    """Return an approximate S-estimate. `table` holds LTS's weights, which screen the starts."""

    def minimize(data: PaddedData, key_data: Array, table: RankTable, plan: SearchPlan) -> Minimum:
        key, problem = wrap_key(key_data), Problem.from_data(data, table)
        sample = _draw_annealing_sample(key, problem, plan)

        def refine_starts(starts: Candidates, screened: Candidates) -> Candidates:
            return _take_s_steps(sample, _select_finalists(sample, starts, screened), _S_STEPS)

        best = _run_rounds(key, problem, plan, refine_starts, 1)
        return Minimum(best.beta[:, 0], best.objective[0])

    return map_sequentially_on_cpu(minimize, *stop_gradient((data, key_data, table, plan)))


def run_search(design: Design, minimize: Callable[..., Minimum], *arguments: object) -> Minimum:
    """Call `minimize(data, *arguments)` in JAX's current precision. It may return a batch.

    If the noise of host data is too small to rank, their float64 residuals are searched again.
    """
    residuals, unit, offset = design.response, 1.0, np.zeros(len(design.names))
    for _ in range(_MAX_PASSES):
        minimum = minimize(design.pad_data(residuals, unit), *arguments)
        minimum = convert_to_input_array_type(minimum, design.inputs)
        if get_namespace(minimum) is not np:
            return minimum
        is_resolved = minimum.noise.min() >= _MIN_RANKED_NOISE
        noise = unit * np.maximum(minimum.noise, MIN_SCALE)
        minimum = minimum._replace(beta=offset + unit * minimum.beta, noise=noise)
        if is_resolved:
            break
        unit, offset = noise.min(), np.atleast_2d(minimum.beta)[noise.argmin()]
        residuals = design.response - dot(offset, design.columns)
    return minimum
