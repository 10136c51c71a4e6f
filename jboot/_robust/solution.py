"""A fit in standardised units, completed by one solve in the data's own library and precision."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    get_namespace,
    stop_gradient,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.linalg import compute_gram, normalize_rows
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.status import Status, flag_status, set_nan_if_invalid
from jboot._core.tracing import convert_to_input_array_type
from jboot._robust.design import Design, PaddedData
from jboot._robust.m_estimation import (
    DEFAULT_EFFICIENCY,
    FLAT_FRACTION,
    LEAST_SQUARES,
    MIN_SCALE,
    OUTLIER_CUTOFF,
    Biweight,
    MEstimate,
    estimate_reweighted,
)
from jboot._robust.search import Minimum
from jboot._robust.standardization import clip_to_finite, list_row_blocks
from jboot._robust.weights import (
    RankTable,
    compute_expected_objective,
    compute_row_weights,
    compute_scale_factor,
)

# Clear dependence: a lag-1 autocorrelation above this value and this many standard errors.
_MIN_AUTOCORRELATION, _MIN_AUTOCORRELATION_SCORE = 0.2, 3.8


@pytree_dataclass
class Solution:
    """What inference needs of a fit. Its rows are those of `design.response`."""

    design: Design
    table: RankTable  # of the robust start
    coef: Array
    beta: Array
    residuals: Array  # those that an exact fit leaves by rounding are 0
    weights: Array
    scale: Array
    outlier_threshold: Array
    unidentified: Array
    status: Array
    start_offset: Array  # the change in `beta` that leads back to the robust start
    start_scale: Array
    biweight: Biweight | None = None  # of an M-estimate
    is_narrowed: Array | None = None
    temperature: Scalar = np.float64(0)
    kind: str = static_field(default="raw")  # or "soft", "reweighted", "mm", "ols"

    @property
    def unit(self) -> Array:
        """The unit of the response in `pad_data`. It is positive and has no derivative."""
        return _choose_unit(self.scale)

    def pad_data(self) -> PaddedData:
        """Return the data in which this fit is at 0."""
        return self.design.pad_data(self.residuals, self.unit)

    @dispatch_by_array_type()
    def compute_relative_scale(self) -> Array:
        """Return the scale in `unit`s: 1, with a derivative, unless the fit is exact."""
        return get_namespace(self.scale).maximum(self.scale / self.unit, MIN_SCALE)

    def compute_variance_factor(self) -> Array:
        """Return σ² over the weighted mean of r², at normal errors."""
        if self.biweight is None:
            return self.table.tail[0] / compute_expected_objective(
                self.table, self.design.used_count
            )
        mean_weight, mean_square, _ = self.biweight.compute_normal_moments()
        return mean_weight / mean_square


@dispatch_by_array_type()
def _choose_unit(scale: Array) -> Array:
    return stop_gradient(get_namespace(scale).where(scale > 0, scale, 1.0))


def _dispatch_solver(*static: int) -> Callable[[Callable[..., Solution]], Callable[..., Solution]]:
    """Like `dispatch_by_array_type`, but keep the design, which `jit` would copy and round."""

    def decorate_solver(solve: Callable[..., Solution]) -> Callable[..., Solution]:
        @dispatch_by_array_type(*static)
        def solve_without_design(*arguments: Any) -> Solution:
            return dataclasses.replace(solve(*arguments), design=None)  # type: ignore[arg-type]

        return lambda design, *arguments: dataclasses.replace(
            solve_without_design(design, *arguments), design=design
        )

    return decorate_solver


def sum_squares(weights: Array, residuals: Array) -> Array:
    return dot(weights * residuals, residuals)


def find_affected_outputs(linear_map: Array, directions: Array) -> Array:
    """Return whether each output of `linear_map` (k, p) changes along `directions` (p, m)."""
    xp = get_namespace(linear_map, directions)
    linear_map, directions = stop_gradient((linear_map, directions))
    sizes = xp.abs(directions).max(axis=0, keepdims=True)
    return xp.abs(dot(normalize_rows(linear_map)[0], directions)) > 2e-3 * sizes


def _solve_weighted(design: Design, weights: Array, beta: Array) -> tuple[Array, Array]:
    """Take the step (X'WX)⁻¹ X'W r from `beta`. Return the new β and residuals.

    A raw fit's weights are constant almost everywhere, so this also supplies its derivative.
    """
    columns, residuals = design.columns, compute_residuals(design, beta)
    xp = get_namespace(residuals, weights)
    blocks = list_row_blocks(residuals)
    gram = functools.reduce(xp.add, [compute_gram(columns[:, b], weights[b]) for b in blocks])
    # A ridge at rounding level keeps a singular system finite.
    ridge = stop_gradient(xp.diag(gram)) * float(np.finfo(gram.dtype).eps) * 4 + 1e-20
    change = xp.linalg.solve(gram + xp.diag(ridge), dot(columns, weights * residuals))
    return beta + change, residuals - dot(change, columns)


@dispatch_by_array_type()
def compute_residuals(design: Design, beta: Array) -> Array:
    return clip_to_finite(design.response) - dot(beta, design.columns)


def _estimate_rounding(design: Design, beta: Array) -> Array:
    """Return the size of the standardised residuals that rounding alone would leave."""
    xp, (units, beta) = get_namespace(beta), stop_gradient((design.standardization, beta))
    slopes = xp.abs(dot(units.whitener, beta))[int(units.intercept) :]
    offsets = dot(slopes, xp.abs(units.x_centre) / units.x_scale)
    offsets += xp.abs(units.y_centre) / units.y_scale
    epsilon = xp.maximum(design.epsilon, np.finfo(beta.dtype).eps)
    return (8 * epsilon + 1e-13) * (1 + slopes.sum()) + design.epsilon * offsets / 2


def remove_rounding(values: Array, linear_map: Array, solution: Solution) -> Array:
    """Set `values`, a `linear_map` of β, to 0 where an exact fit differs from 0 by rounding."""
    xp = get_namespace(values, linear_map)
    bounds = solution.outlier_threshold * xp.abs(linear_map).sum(axis=1)
    is_zero = (solution.scale == 0) & (xp.abs(values) <= bounds)
    return values - stop_gradient(xp.where(is_zero, values, 0.0))


def _detect_dependence(design: Design, residuals: Array, is_inlier: Array) -> Array:
    """Test the lag-1 autocorrelation of the residuals that are not outliers."""
    xp = get_namespace(residuals, is_inlier)
    scores = stop_gradient(xp.where(is_inlier, residuals, 0.0))
    count = is_inlier.astype(float).sum()
    scores = xp.where(is_inlier, scores - divide_or_zero(scores.sum(), count), 0.0)
    correlation = divide_or_zero(dot(scores[1:], scores[:-1]), dot(scores, scores))
    is_clear = correlation * xp.sqrt(count) > _MIN_AUTOCORRELATION_SCORE
    # The order of a frequency table, or of rows sorted by y, is no order of observation.
    is_sorted = (design.y[1:] >= design.y[:-1]).all() | (design.y[1:] <= design.y[:-1]).all()
    is_ordered = ~is_sorted & (design.source_rows is None)
    return is_ordered & is_clear & (correlation > _MIN_AUTOCORRELATION)


def _create_solution(
    design: Design,
    beta: Array,
    residuals: Array,
    weights: Array,
    scale: Array,
    unidentified: Array,
    status: Array,
    **fields: Any,
) -> Solution:
    xp, units = get_namespace(residuals), design.standardization
    rounding = _estimate_rounding(design, beta)
    is_exact = sum_squares(weights, residuals) < weights.sum() * rounding**2
    scale = xp.where(is_exact, 0.0, scale)
    threshold = xp.maximum(OUTLIER_CUTOFF * scale, 10 * rounding)
    is_inlier = xp.abs(residuals) <= threshold
    residuals = residuals - stop_gradient(residuals * (is_exact & is_inlier))
    is_dependent = _detect_dependence(design, residuals, is_inlier & (design.row_weights > 0))
    status = status | design.status | flag_status(is_exact, Status.EXACT_FIT)
    status = status | flag_status(unidentified.any(), Status.UNIDENTIFIED)
    status = status | flag_status(is_dependent, Status.DEPENDENT_ERRORS)
    solution = Solution(
        design=design,
        coef=units.compute_coef(beta),
        beta=beta,
        residuals=residuals,
        weights=weights,
        scale=scale,
        outlier_threshold=threshold,
        unidentified=unidentified,
        status=status,
        **{"start_offset": xp.zeros(len(beta)), "start_scale": scale} | fields,
    )
    coef = remove_rounding(solution.coef, units.coef_jacobian, solution)
    coef = xp.where(unidentified, xp.nan, coef)
    return dataclasses.replace(solution, coef=set_nan_if_invalid(coef, status))


def _find_unidentified(design: Design, null_vector: Array) -> Array:
    return find_affected_outputs(design.standardization.coef_jacobian, null_vector[:, None])[:, 0]


@_dispatch_solver()
def solve_raw(design: Design, table: RankTable, minimum: Minimum, status: Array) -> Solution:
    """Complete the LWS fit with the ranks that the search found."""
    p, n = design.columns.shape
    weights = compute_row_weights(table, minimum.ranks[:n], design.sample_weights)
    beta, residuals = _solve_weighted(design, weights, minimum.beta)
    factor = compute_scale_factor(table, design.used_count, p)
    scale = factor * compute_safe_sqrt(sum_squares(weights, residuals))
    status = status | flag_status(~minimum.converged, Status.NOT_CONVERGED)
    unidentified = _find_unidentified(design, minimum.null_vector)
    return _create_solution(
        design, beta, residuals, weights, scale, unidentified, status, table=table
    )


@_dispatch_solver()
def solve_soft(
    design: Design,
    raw: Solution,
    temperature: Array,
    status: Array,
    step: Array,
    weights: Array,
    converged: Array,
) -> Solution:
    """Complete the smooth fit, which is `step` from the `raw` one. An exact fit is unchanged."""
    xp, has_noise = get_namespace(raw, step), raw.scale > 0
    shift = xp.where(has_noise, raw.unit * step, 0.0)
    weights = xp.where(has_noise, weights[: len(raw.weights)], raw.weights)
    status = status | raw.status & ~int(Status.DEPENDENT_ERRORS)
    status = status | flag_status(~converged & has_noise, Status.NOT_CONVERGED)
    values = raw.beta + shift, raw.residuals - dot(shift, design.columns), weights, raw.scale
    fields = {
        "table": raw.table,
        "start_offset": -shift,
        "temperature": temperature,
        "kind": "soft",
    }
    return _create_solution(design, *values, raw.unidentified, status, **fields)


@_dispatch_solver(6)
def solve_m_estimate(
    design: Design,
    table: RankTable,
    start: Array,
    start_scale: Array,
    estimate: MEstimate,
    status: Array,
    kind: str,
) -> Solution:
    """Complete the `estimate`, which is relative to `start` and in units of `start_scale`."""
    unit = _choose_unit(start_scale)
    weights = estimate.weights[: len(design.response)] * design.row_weights
    beta, residuals = _solve_weighted(design, weights, stop_gradient(start + unit * estimate.beta))
    values = beta, residuals, weights, unit * estimate.scale
    return _create_solution(
        design,
        *values,
        _find_unidentified(design, estimate.null_vector),
        status | flag_status(~estimate.converged, Status.NOT_CONVERGED),
        table=table,
        start_offset=start - beta,
        start_scale=start_scale,
        biweight=estimate.biweight,
        is_narrowed=estimate.is_narrowed,
        kind=kind,
    )


@_dispatch_solver()
def solve_ols(design: Design, table: RankTable) -> Solution:
    xp, p, weights = get_namespace(design), len(design.names), design.row_weights
    beta = xp.zeros(p)
    for _ in range(2):  # the second step corrects the rounding of the normal equations
        beta, residuals = _solve_weighted(design, weights, beta)
    scale = compute_safe_sqrt(sum_squares(weights, residuals) / (design.used_count - p))
    fields = {"table": table, "biweight": LEAST_SQUARES, "kind": "ols"}
    unidentified = xp.zeros(p, bool)
    return _create_solution(
        design, beta, residuals, weights, scale, unidentified, design.status, **fields
    )


@dispatch_by_array_type()
def _restore_start(solution: Solution) -> tuple[Array, Array, Array]:
    """Return the robust start's β and residuals, and the fraction of the rows that it retains."""
    design, offset = solution.design, solution.start_offset
    retained = (solution.table.profile > 0).astype(float).sum() / design.used_count
    return solution.beta + offset, solution.residuals - dot(offset, design.columns), retained


def reweight(solution: Solution, efficiency: Scalar | None, status: Array) -> Solution:
    """Take the MM step from the start of `solution`. Without `efficiency`, adapt the cutoff."""
    design, is_adaptive = solution.design, efficiency is None
    biweight = Biweight.from_efficiency(
        DEFAULT_EFFICIENCY if efficiency is None else efficiency, FLAT_FRACTION
    )
    start, residuals, retained = _restore_start(solution)
    with design.use_precision():
        data = design.pad_data(residuals, _choose_unit(solution.start_scale))
        intercept = design.standardization.intercept
        estimate = estimate_reweighted(data, biweight, retained, intercept, is_adaptive)
        estimate = convert_to_input_array_type(estimate, (solution.coef, efficiency))
    status = status | solution.status & int(Status.NON_FINITE_INPUT | Status.INVALID_ARGUMENT)
    return solve_m_estimate(
        design, solution.table, start, solution.start_scale, estimate, status, "reweighted"
    )
