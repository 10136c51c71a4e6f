"""The variance along one axis, as an average of step functions.

The average is over all positions of the steps. So equal variances are pooled, a trend is followed,
and a jump stays sharp.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, divide_or_zero, dot

VARIANCE_GROUPS = 128  # of adjacent rows that share one variance
MIN_VARIANCE = 1e-13  # of standardised data: float32's rounding
_MIN_STEP_ROWS = 4.0
_ROWS_PER_STEP, _MAX_STEP_COUNT = 20, 20
_LOG_ZERO = -1e30


def choose_step_count(row_count: Scalar) -> Array:
    """Return the expected number of steps for one new row; a band, which averages, expects one."""
    return jnp.minimum(row_count / _ROWS_PER_STEP, _MAX_STEP_COUNT)


def _sum_partitions(evidence: Array) -> Array:
    """For each group and the end, return the log evidence of all partitions of earlier groups."""

    def extend_partitions(sums: jax.Array, end: Array) -> tuple[jax.Array, None]:
        return sums.at[end + 1].set(jax.nn.logsumexp(sums[:-1] + evidence[:, end])), None

    initial = jnp.full(len(evidence) + 1, _LOG_ZERO, evidence.dtype).at[0].set(0)
    return jax.lax.scan(extend_partitions, initial, jnp.arange(len(evidence)))[0]


def average_step_variances(
    totals: Array, row_weight: Scalar, step_count: Scalar
) -> tuple[Array, Array]:
    """Return each group's variance, and the inverse of its degrees of freedom.

    `totals` (groups, 3) holds sums of |r|, r² and degrees of freedom. A row counts as `row_weight`
    independent ones, and about `step_count` steps are expected. The evidence for a step comes from
    |r|, so that heavy tails are not taken for steps.
    """
    upper = np.tri(len(totals), dtype=totals.dtype).T
    sizes, squares, dof = (dot(upper * column[None], upper) for column in totals.T)
    typical = divide_or_zero(sizes[0, -1], dof[0, -1]) + MIN_VARIANCE**0.5
    relative = (divide_or_zero(sizes, dof) + MIN_VARIANCE**0.5) / typical
    evidence = -row_weight * dof * jnp.log(relative) - jnp.log1p(row_weight * dof) / 2
    evidence -= jnp.log(jnp.maximum((totals[:, 2] > 0).sum(dtype=float) / step_count, 1))
    can_start = (totals[:, 2] > 0) | (np.arange(len(totals)) == 0)
    evidence = jnp.where(can_start[:, None] & (dof >= _MIN_STEP_ROWS), evidence, _LOG_ZERO)
    evidence = evidence.at[0, -1].max(-1e3 * (1 + dof[0, -1]))  # one step is always allowed
    before, after = jax.vmap(_sum_partitions)(jnp.stack([evidence, evidence[::-1, ::-1].T]))
    log_probability = before[:-1, None] + evidence + after[None, -2::-1] - before[-1]
    probability = jnp.exp(jnp.minimum(log_probability, 9))

    def sum_over_steps(values: Scalar) -> Array:
        return (dot(upper.T, probability * values) * upper).sum(axis=1)

    variances, inverse_dof = (sum_over_steps(divide_or_zero(x, dof)) for x in (squares, 1.0))
    return variances / sum_over_steps(1.0), inverse_dof / sum_over_steps(1.0)
