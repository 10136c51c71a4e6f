"""`fit.test`: Wald's statistic, with its distribution from the replicates of `fit.bootstrap`."""

from typing import Any

import numpy as np

from jboot import schemes
from jboot._core.arrays import (
    Array,
    ArrayLike,
    KeyLike,
    divide_or_zero,
    dot,
    get_namespace,
    stop_gradient,
    suppress_float_warnings,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.distributions import compute_mean_square_quantiles
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.runner import Runner
from jboot._core.status import Status, require, set_nan_if_invalid
from jboot._core.summary import format_repr
from jboot._robust.bootstrap import LinearStatistic, SearchEffort, bootstrap_fit
from jboot._robust.hypothesis import as_contrasts
from jboot._robust.solution import Solution, remove_rounding
from jboot._robust.sources import FitSource


@pytree_dataclass
class HypothesisTest:
    """The result of `fit.test`.

    Attributes:
        p_value: For one equation, that of the bootstrap's interval. For several, the fraction of
            the resamples that reach `statistic`, with the data counted as one of them.
        statistic: Wald's, divided by the number of equations, as an F statistic is.
        estimate: The left side of each equation.
        value: Its right side.
        status: That of the fit and its resamples; see `jboot.explain`.
        n_resamples: The number of resamples.

    Example:
        >>> import jboot
        >>> jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11]).test(0, "x1 = 2").estimate.round(1)
        array([2.2])
    """

    p_value: Array
    statistic: Array
    estimate: Array
    value: Array
    status: Array
    n_resamples: int = static_field()

    def __repr__(self) -> str:
        names = "p_value", "statistic", "estimate", "value"
        return format_repr("HypothesisTest", self.status, **{x: getattr(self, x) for x in names})


@dispatch_by_array_type()
def _orthonormalize(solution: Solution, matrix: Array, values: Array) -> tuple[Array, Array, Array]:
    """Return the equations' left sides; orthonormal contrasts of β; and their gaps to the null."""
    xp, units = get_namespace(solution, matrix, values), solution.design.standardization
    estimate, jacobian = (
        dot(matrix, units.compute_coef(solution.beta)),
        dot(matrix, units.coef_jacobian),
    )
    gaps = remove_rounding(estimate - values, jacobian, solution)
    # Offsets and units can make the equations nearly parallel.
    basis, triangle = xp.linalg.qr(jacobian.T * solution.unit)
    is_unknown = ((matrix != 0) & solution.unidentified[None]).any(axis=1)
    gaps = xp.linalg.solve(triangle.T, gaps).clip(-1e12, 1e12)
    return xp.where(is_unknown, np.nan, estimate), basis.T, gaps


@dispatch_by_array_type()
def _compare_distances(
    gaps: Array, errors: Array, covariance_root: Array | None, dof: Array | None
) -> tuple[Array, Array]:
    """Return Wald's statistic for `gaps` (q,), and its p-value among `errors` (resamples, q).

    The covariance is that of `errors`, unless its root is given. Its degrees of freedom `dof` (q,)
    turn the reference distribution into Hotelling's T², as in Pustejovsky and Tipton's test.
    """
    xp, q = get_namespace(gaps, errors), len(gaps)
    is_finite = xp.isfinite(errors).all(axis=1)
    errors, count = xp.where(is_finite[:, None], errors, 0.0), is_finite.astype(float).sum()
    root = errors / xp.sqrt(xp.maximum(count, 1)) if covariance_root is None else covariance_root
    points = xp.concatenate([gaps[None], errors])
    unit = stop_gradient(xp.abs(points).max())  # keeps the statistic of an exact fit finite
    root, points = divide_or_zero(root, unit), divide_or_zero(points, unit)
    covariance = dot(root.T, root)
    ridge = (10 * np.finfo(root.dtype).eps * xp.trace(covariance) + 1e-12) * xp.eye(q)
    squares = (points * xp.linalg.solve(covariance + ridge, points.T).T).sum(axis=1)
    statistic, reference = squares[0], squares[1:]
    if dof is not None:
        mean_dof = xp.maximum(q / (1 / dof).sum(), q)
        mean_squares = compute_mean_square_quantiles(mean_dof - q + 1, len(reference))
        reference = reference * mean_dof / (mean_dof - q + 1) / mean_squares
    p_value = (1 + (is_finite & (reference >= statistic)).astype(float).sum()) / (1 + count)
    return xp.where(count > 0, statistic / q, np.nan), p_value


@dispatch_by_array_type()
def _mask_undefined(
    p_value: Array, statistic: Array, estimate: Array, status: Array
) -> list[Array]:
    xp = get_namespace(p_value, statistic, estimate)
    is_defined = xp.isfinite(estimate).all() & ~xp.isnan(statistic)
    p_value, statistic = (xp.where(is_defined, x, np.nan) for x in (p_value, statistic))
    return [set_nan_if_invalid(x, status) for x in (p_value, statistic, estimate)]


@suppress_float_warnings
def run_wald_test(
    solution: Solution,
    key: KeyLike,
    hypothesis: Any,
    value: ArrayLike,
    scheme: schemes.Scheme | None,
    n_resamples: int,
) -> HypothesisTest:
    """Test a hypothesis about an M-estimate."""
    matrix, values = as_contrasts(solution.design, hypothesis, value)
    estimate, contrasts, gaps = _orthonormalize(solution, matrix, values)
    centred, q = LinearStatistic(0 * gaps, contrasts), len(gaps)
    boot = bootstrap_fit(solution, centred, key, n_resamples, scheme, Runner(), SearchEffort())
    assert isinstance(boot.source, FitSource)
    if (sampler := boot.source.sampler) is None:
        statistic, p_value = _compare_distances(gaps, boot.default_errors(), None, None)
        status = boot.input_status
    else:
        assert boot.widening is not None
        is_testable = (boot.input_status & int(Status.TOO_FEW_CLUSTERS)) == 0
        message = "one cluster determines part of hypothesis, so the clusters cannot test it"
        status = boot.input_status | require(is_testable, message, Status.TOO_FEW_CLUSTERS)
        for clusters in sampler.influence.clusters:
            message = f"hypothesis has {q} equations, which needs more than {q} clusters"
            status = status | require(clusters.is_present.sum() > q, message)
        root = dot(sampler.influence.contributions, contrasts.T)
        dof = boot.widening.degrees_of_freedom
        statistic, p_value = _compare_distances(gaps, boot.replicates, root, dof)
    if q == 1:  # equal tails, as in the interval
        p_value = boot.p_value(-gaps)[0]
    p_value, statistic, estimate = _mask_undefined(p_value, statistic, estimate, status)
    return HypothesisTest(p_value, statistic, estimate, values, status, boot.n_resamples)
