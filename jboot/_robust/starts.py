"""The starts of a search: planes through p rows, and fits to the most central rows.

examples/studies/search_quality.py measures the constants.
"""

import functools
import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    dot,
    get_namespace,
    get_padded_size,
    pad_rows,
    split_slices,
    stop_gradient,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.random import draw_integers
from jboot._core.units import subsample_rows
from jboot._core.validation import as_count
from jboot._robust.design import Design, repeat_rows
from jboot._robust.problem import Candidates, Problem, solve_least_squares
from jboot._robust.relaxation import Schedule, anneal, create_candidates
from jboot._robust.standardization import MAX_ENTRY

STARTS_PER_ROUND = 256
SCREENING_ROWS = 256  # at least, and 8 per coefficient
_SCREENING = Schedule(3, (0.15,), 0.1, 0.0, (1.4,))
_THRESHOLD_ROWS = 64  # determine a start's first thresholds
_MAX_ROUNDS = 32
_MAX_ENTRIES_TO_CONFIRM = 4096  # of X; only such small fits repeat rounds until they agree
_MAX_ENTRIES_IN_ALL_ROUNDS = 200_000
_MAX_COEFFICIENTS_FOR_RANDOM_STARTS = 10  # with more, few random starts are free of outliers


@functools.lru_cache(maxsize=32)
def _enumerate_subsets(n: int, p: int, count: int) -> Array:
    """Return every set of p rows as (p, count), if there are that few; -1 means a random row."""
    rows = np.full((p, count), -1, np.int32)
    if (subset_count := math.comb(n, p)) <= count:
        rows[:, :subset_count] = np.array(list(itertools.combinations(range(n), p))).T
    return rows


@dispatch_by_array_type()
def _select_central_rows(X: Array, y: Array) -> Array:
    """Return masks (rows, 2) of the half of the rows nearest 0 in scaled X, and in X and y."""
    xp = get_namespace(X, y)
    in_x, in_y = (xp.minimum(xp.abs(part), 1e6) ** 2 for part in stop_gradient((X, y)))
    distances = xp.stack([in_x.mean(axis=1), in_x.mean(axis=1) + in_y / 4], axis=1)
    medians = xp.median(subsample_rows(distances), axis=0, keepdims=True)
    return pad_rows(distances <= medians, get_padded_size(len(y)))


class SearchPlan(NamedTuple):
    """The length and the starts of a search. All are arrays, so a change compiles nothing."""

    n: Scalar
    min_rounds: Scalar
    max_rounds: Scalar
    subsets: Array  # (p, rounds, starts): the rows of the starts, or -1 where they are random
    central_rows: Array | None  # (rows, 2)

    @staticmethod
    def from_design(design: Design, n_starts: int | None) -> SearchPlan:
        p, n = design.columns.shape
        size, is_wide = get_padded_size(n), p > _MAX_COEFFICIENTS_FOR_RANDOM_STARTS
        # Minima get narrow as p nears n, and more starts contain outliers as p grows.
        min_rounds = max(math.ceil(400 * p**2 / n**2), 2 if is_wide else 1)
        min_rounds = min(min_rounds, _MAX_ROUNDS, max(2, _MAX_ENTRIES_IN_ALL_ROUNDS // (size * p)))
        max_rounds = min(_MAX_ROUNDS, 2 * min_rounds) * (size * p <= _MAX_ENTRIES_TO_CONFIRM)
        max_subsets = 8 * STARTS_PER_ROUND if size <= 64 else STARTS_PER_ROUND
        if (subset_count := math.comb(n, p)) <= max_subsets:
            min_rounds = max(min_rounds, -(-subset_count // STARTS_PER_ROUND))
        if n_starts is not None:
            min_rounds = max_rounds = -(-as_count(n_starts, "n_starts") // STARTS_PER_ROUND)
        subsets = _enumerate_subsets(n, p, max_subsets).reshape(p, -1, STARTS_PER_ROUND)
        central_rows = None
        if is_wide:
            X = repeat_rows(design.standardization.scale_regressors(design.X), design.source_rows)
            central_rows = _select_central_rows(X, design.response)
        rounds = np.int32(min_rounds), np.int32(max_rounds)
        return SearchPlan(np.int32(n), *rounds, subsets, central_rows)


def _sample_without_replacement(draws: Array, n: Array) -> Array:
    """Convert each column of large random `draws` to distinct integers below n, after Floyd."""

    def add_index(k: Array, indices: jax.Array) -> jax.Array:
        last = jnp.maximum(n - len(draws) + jnp.asarray(k, np.int32), 0)
        index = draws[k] % (last + 1)
        return indices.at[k].set(jnp.where((indices == index[None]).any(axis=0), last, index))

    return jax.lax.fori_loop(0, len(draws), add_index, jnp.full_like(draws, -1))


def fit_elemental_sets(problem: Problem, draws: Array, subsets: Array | None = None) -> jax.Array:
    """Fit planes through p used rows: `subsets` (p, M) or, where those are -1, random ones.

    Along null directions, such as a dummy's level, a plane equals a rough fit to all rows.
    """
    matrix, is_used = problem.matrix, problem.sample_weights > 0
    positions = jnp.cumsum(is_used, axis=0, dtype=np.int32) - 1
    used_count = positions[-1, 0] + 1
    rows = _sample_without_replacement(draws, used_count)
    if subsets is not None:
        rows = jnp.where((subsets[-1:] >= 0) & (subsets[-1:] < used_count), subsets, rows)
    masks = [positions == row for row in split_slices(rows)]
    weights = (is_used & functools.reduce(jnp.logical_or, masks)).astype(float)
    # The columns are whitened, so this is least squares on clipped data.
    sums = dot(matrix.clip(-10, 10).T, problem.sample_weights * problem.response.clip(-3, 3))
    rough_fit = jnp.broadcast_to(sums / problem.total_weight, rows.shape)
    beta, _ = solve_least_squares(problem, weights, rough_fit)
    return jnp.clip(jnp.nan_to_num(beta), -MAX_ENTRY, MAX_ENTRY)


def draw_starts(
    key: Array, problem: Problem, plan: SearchPlan, round_index: Array
) -> tuple[Candidates, Candidates]:
    """Return one round's starts: as drawn, and after a few steps on a subsample."""
    p, stream = problem.matrix.shape[1], 2 * round_index + 1
    sample = problem.draw_subsample(key, plan.n, max(SCREENING_ROWS, 8 * p), stream + 1)
    subsets = jnp.asarray(plan.subsets).at[:, round_index].get(mode="fill", fill_value=-1)
    draws = draw_integers(key, subsets.size, 1 << 24, stream).reshape(subsets.shape)
    beta = fit_elemental_sets(sample, draws, subsets)
    if plan.central_rows is not None:
        weights = problem.sample_weights * plan.central_rows
        beta = beta.at[:, -2:].set(solve_least_squares(problem, weights, jnp.zeros((p, 2)))[0])
    starts = create_candidates(sample, beta, _THRESHOLD_ROWS)
    return starts, anneal(sample, starts, _SCREENING)
