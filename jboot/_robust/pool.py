"""The starts of each resample's search.

Starting every replicate from the full-sample fit would hide the other minima, and make intervals
far too narrow. So every resample scores a pool of minima, by one matrix product, and descends from
the most promising member of each of several groups.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, dot
from jboot._core.random import draw_integers
from jboot._robust.problem import Candidates, Problem
from jboot._robust.relaxation import (
    Schedule,
    anneal,
    compute_memberships,
    compute_trimming_levels,
    create_candidates,
    evaluate_candidates,
)
from jboot._robust.starts import SCREENING_ROWS, fit_elemental_sets

_START_COUNTS = ((64, 1024), (768, 512), (np.inf, 256))  # by maximum row count
_SCHEDULE = Schedule(6, (0.2,), 0.1, 0.0, (1.4,))
_SUBSET_FRACTION = 0.17  # of the rows; small subsets have the most varied minima
_SAMPLE_ROWS = 512  # from which the subsets are drawn; at least 12 per coefficient
_MAX_FEATURE_ENTRIES = 1 << 23  # so more rows get fewer members
_SCORING_TEMPERATURE = 0.3  # high, since the scores must hold for every resample
# The decrease in all steps over that in the first; each group assumes its own value in this range.
_DECREASE_RATIOS = (1.4, 3.4)
_MAX_DECREASE = 0.75  # of the objective, or a member through a gross outlier would score best


def find_subset_minima(key: Array, problem: Problem, n: Scalar, fit: Array) -> Candidates:
    """Return `fit`, followed by the minima of random subsets of the rows."""
    size, p = problem.matrix.shape
    start_count = next(count for max_rows, count in _START_COUNTS if size <= max_rows)
    capacity = max(_MAX_FEATURE_ENTRIES // (size * (p + 2)), 8)
    member_count = min(start_count, 1 << (capacity.bit_length() - 1))
    sample = problem.draw_subsample(key, n, max(_SAMPLE_ROWS, 12 * p), stream=2)
    row_count = len(sample.matrix)
    draws = draw_integers(key, p * start_count + row_count * member_count, 1 << 24)
    start_draws, subset_draws = jnp.split(draws, [p * start_count])
    fraction = jnp.clip(2.4 * p / jnp.minimum(n, row_count).astype(float), _SUBSET_FRACTION, 0.6)
    is_included = subset_draws.reshape(row_count, -1).astype(float) < fraction * (1 << 24)
    subsets = sample.replace_weights(jnp.where(is_included, sample.sample_weights, 0.0))
    beta = fit_elemental_sets(sample, start_draws.reshape(p, start_count))
    minima = anneal(subsets, create_candidates(subsets, beta, SCREENING_ROWS), _SCHEDULE)
    if member_count < start_count:
        minima = evaluate_candidates(subsets, minima).select_group_minima(member_count)
    return create_candidates(problem, jnp.asarray(minima.beta).at[:, 0].set(fit))


class Pool(NamedTuple):
    """Minima, and the linear functions of a resample's weights that expand their objectives."""

    members: Candidates
    features: Array  # ((2 + p) * members, rows)

    @staticmethod
    def from_members(problem: Problem, members: Candidates) -> Pool:
        residuals = problem.compute_residuals(members.beta)
        memberships = compute_memberships(residuals, members.thresholds, _SCORING_TEMPERATURE)
        heights = compute_trimming_levels(problem)[1][:, 0]
        levels = [height * level for height, level in zip(heights, memberships, strict=True)]
        weights = functools.reduce(jnp.add, levels)
        penalty = sum(t[None] ** 2 * w for t, w in zip(members.thresholds, levels, strict=True))
        dual = weights * residuals * residuals - penalty
        # The columns are whitened, so X'WX is about the total weight.
        gradients = (weights * residuals).T[None] * problem.matrix.T[:, None]
        gradients = gradients / jnp.sqrt(problem.table.tail[0])
        features = jnp.concatenate([dual.T[None], memberships[0].T[None], gradients])
        return Pool(members, features.reshape(-1, len(residuals)))

    def get_offsets(self, count: int) -> Array:
        """Return `count` members minus the fit, so the first is 0."""
        beta = self.members.beta
        return beta[:, np.arange(count) % beta.shape[1]] - beta[:, :1]

    def select_starts(self, problem: Problem, group_count: int) -> Candidates:
        """Select `group_count` starts for each column of the problem's sample weights."""
        counts, heights = compute_trimming_levels(problem)
        squares = self.members.thresholds[:, :, None] ** 2
        values = dot(self.features, problem.sample_weights)
        values = values.reshape(-1, squares.shape[1], values.shape[1])
        objective = values[0] + ((heights * counts)[:, :, None] * squares).sum(axis=0)
        objective += heights[0, 0] * squares[0] * (counts[0, 0] - values[1]) ** 2 / counts[0, 0]
        # One step would lower the objective by the squared gradient.
        decrease = functools.reduce(jnp.add, list(jnp.square(values[2:])))
        shape = (-1, min(group_count, len(decrease)), decrease.shape[-1])
        objective, decrease = objective.reshape(shape), decrease.reshape(shape)
        ratios = jnp.linspace(*_DECREASE_RATIOS, shape[1])[None, :, None]
        scores = objective - jnp.minimum(ratios * decrease, _MAX_DECREASE * objective)
        positions = jnp.nan_to_num(scores, nan=jnp.inf).argmin(axis=0)
        indices = shape[1] * positions + np.arange(shape[1])[:, None]
        return self.members.select(indices[np.arange(group_count) % shape[1]].reshape(-1))
