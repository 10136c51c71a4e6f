"""The relaxed objective and its annealing: elementwise work and products, with no ranks.

Rank weights are a mixture of a few trimming levels. A candidate has a threshold on |r| for each
level, and every step rescales the thresholds by the weight that they retained.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jboot._core.arrays import Array, Scalar, divide_or_zero, take
from jboot._robust.problem import Candidates, Problem, solve_least_squares, tile_columns

_RANKING_TEMPERATURE = 0.05
_THRESHOLD_GAIN = 1.4  # above 1, since the plane moves while its thresholds are corrected


class Schedule(NamedTuple):
    """Relaxed steps, whose temperature falls geometrically."""

    step_count: int
    initial_temperatures: tuple[Any, ...]  # candidates cycle through these and the step sizes
    final_temperature: Any
    momentum: float
    step_sizes: tuple[float, ...]  # long steps escape shallow minima


def compute_trimming_levels(problem: Problem) -> tuple[Array, Array]:
    """Return the row count that each level retains and its weight in the mixture, (levels, 1).

    The levels are horizontal bands under the rank weights; the lowest ends at their last step.
    """
    profile, count = problem.table.profile, problem.table.level_count
    if count == 1:
        return problem.table.tail[:1, None] / profile[0], jnp.asarray(profile[:1, None])
    last = jnp.maximum(jnp.where(profile > 0, profile, jnp.inf).min(), profile[0] / count)
    tops = last + (profile[0] - last) * np.linspace(0, 1, count, dtype=last.dtype)[:, None]
    heights = jnp.diff(tops, axis=0, prepend=0)
    areas = jnp.clip(profile[None] - (tops - heights), 0, heights).sum(axis=1, keepdims=True)
    return jnp.maximum(divide_or_zero(areas, heights), 1), heights


def create_candidates(problem: Problem, beta: Array, max_rows: int = 1024) -> Candidates:
    """Add thresholds to `beta`, by bisection on at most `max_rows` rows."""
    sample = problem
    if len(problem.matrix) > max_rows:  # scattered, since a stride could select only outliers
        rows = np.random.default_rng(0).choice(len(problem.matrix), max_rows, replace=False)
        matrix, response, weights = (take(part, rows.astype(np.int32)) for part in problem[:3])
        sample = Problem(matrix, response, weights, problem.table)
    sizes = jnp.abs(sample.compute_residuals(beta))
    weights = tile_columns(sample.sample_weights, beta.shape[1])
    fractions = jnp.minimum(compute_trimming_levels(problem)[0] / problem.total_weight, 0.999)
    targets = fractions * weights.sum(axis=0)[None]

    def bisect_thresholds(iteration: Array, thresholds: Array) -> Array:
        trials = thresholds * jnp.exp2(-32 * 0.5 ** jnp.asarray(iteration, float))
        counts = [jnp.where(sizes <= trial[None], weights, 0.0).sum(axis=0) for trial in trials]
        return jnp.where(jnp.stack(counts) >= targets, trials, thresholds)

    upper_bounds = jnp.full((len(fractions), beta.shape[1]), 2.0**40, float)
    thresholds = jax.lax.fori_loop(0, 10, bisect_thresholds, upper_bounds)
    return Candidates(beta, thresholds, jnp.zeros(beta.shape[1]))


def compute_memberships(residuals: Array, thresholds: Array, temperature: Scalar) -> list[Array]:
    """For each level, return a ramp from 1 to 0 over (1 ± `temperature`) × its threshold."""
    sizes, steepness = jnp.abs(residuals), 0.5 / temperature
    slopes, offset = steepness / thresholds, 0.5 + steepness
    return [jnp.clip(offset - sizes * slope[None], 0, 1) for slope in slopes]


def _correct_thresholds(problem: Problem, thresholds: Array, target: Array, count: Array) -> Array:
    """Rescale thresholds that retain `count` rows, so that they retain about `target`."""

    def approximate_normal_quantile(count: Array) -> Array:  # of |r|, up to a factor
        fraction = (count + 0.1) / (problem.total_weight + 1)
        return fraction * jax.lax.rsqrt(jnp.sqrt(1 - jnp.minimum(fraction, 0.999) ** 2))

    factor = approximate_normal_quantile(target) / approximate_normal_quantile(count)
    return jnp.maximum(thresholds * jnp.clip(factor, 0.25, 2), 1e-7)


def take_relaxed_step(problem: Problem, current: Candidates, temperature: Scalar) -> Candidates:
    """Solve least squares with the relaxed weights, whose total corrects all thresholds alike."""
    heights = compute_trimming_levels(problem)[1][:, 0]
    residuals = problem.compute_residuals(current.beta)
    memberships = compute_memberships(residuals, current.thresholds, temperature)
    weights = sum(height * level for height, level in zip(heights, memberships, strict=True))
    weights = weights * tile_columns(problem.sample_weights, len(current.objective))
    beta, total = solve_least_squares(problem, weights, current.beta)
    target, max_weight = problem.table.tail[0], problem.table.profile[0]
    total = jnp.maximum(target + _THRESHOLD_GAIN * (total[None] - target), 0)
    counts = target / max_weight, total / max_weight
    thresholds = _correct_thresholds(problem, current.thresholds, *counts)
    return Candidates(beta, thresholds, current.objective)


def evaluate_candidates(problem: Problem, candidates: Candidates) -> Candidates:
    """Add the dual objective, which charges the rows that a level lacks at its threshold."""
    targets, heights = compute_trimming_levels(problem)
    sample_weights = tile_columns(problem.sample_weights, len(candidates.objective))

    def evaluate_once(_: Array, current: Candidates) -> Candidates:
        residuals = problem.compute_residuals(current.beta)
        memberships = compute_memberships(residuals, current.thresholds, _RANKING_TEMPERATURE)
        levels = [sample_weights * membership for membership in memberships]
        weights = sum(height * level for height, level in zip(heights[:, 0], levels, strict=True))
        squares = (weights * residuals * residuals).sum(axis=0)
        counts = jnp.stack([level.sum(axis=0) for level in levels])
        thresholds = _correct_thresholds(problem, current.thresholds, targets, counts)
        penalty = (heights * (targets - counts) * current.thresholds * thresholds).sum(axis=0)
        objective = jnp.maximum(squares + penalty, squares / 2)
        return Candidates(current.beta, thresholds, jnp.where(objective >= 0, objective, jnp.inf))

    # The first iteration only corrects the thresholds.
    return jax.lax.fori_loop(0, 2, evaluate_once, candidates)


def anneal(problem: Problem, start: Candidates, schedule: Schedule, run: int = 1) -> Candidates:
    """Descend the relaxed objective, by momentum on least-squares steps. The last step has none.

    The relaxation removes many shallow minima, and momentum speeds up the descent along valleys.
    Each `run` consecutive candidates share their step size and temperature.
    """
    optimiser = optax.sgd(1.0, schedule.momentum)
    positions = np.arange(len(start.objective))[None] // run
    step_sizes, temperatures = (
        jnp.asarray(values, float)[positions % len(values)]
        for values in (schedule.step_sizes, schedule.initial_temperatures)
    )
    cooling = (schedule.final_temperature / temperatures) ** (1 / (schedule.step_count - 1))

    def take_step(iteration: Array, state: tuple[Candidates, Array, optax.OptState]) -> tuple:
        current, temperature, velocity = state
        target = take_relaxed_step(problem, current, temperature)
        update, velocity = optimiser.update(step_sizes * (current.beta - target.beta), velocity)
        beta = jnp.where(iteration + 1 < schedule.step_count, current.beta + update, target.beta)
        return target._replace(beta=beta), temperature * cooling, velocity

    state = (start, temperatures, optimiser.init(start.beta))
    return jax.lax.fori_loop(0, schedule.step_count, take_step, state)[0]
