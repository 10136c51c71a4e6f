"""M-estimation by iteratively reweighted least squares (IRLS), and the MM step.

The data hold the residuals of a robust start, in units of its scale, so β starts at 0.
examples/studies/reweighted_coverage.py and real_models.py measure the constants.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    Scalar,
    cast_to_float,
    compute_safe_sqrt,
    dot,
    get_namespace,
    stop_gradient,
)
from jboot._core.compilation import jit_with_cache
from jboot._core.devices import materialize_array
from jboot._core.distributions import compute_chi_square_quantile, compute_normal_quantile
from jboot._core.linalg import compute_gram, invert_cholesky_factor, sum_products
from jboot._core.sorting import select_order_statistic
from jboot._robust.design import PaddedData
from jboot._robust.problem import find_null_vector

OUTLIER_CUTOFF = 2.5  # in scales, as in Rousseeuw and Leroy
MIN_SCALE = 1e-6
# `reweighted()` gives full weight up to this fraction of its cutoff. At equal efficiency, that
# rejects nearer outliers than Tukey's bisquare does.
FLAT_FRACTION, DEFAULT_EFFICIENCY = 0.5, 0.9
# The bias test's level, and the R² that it tolerates, since a large data set always misfits.
_BIAS_TEST_LEVEL, _TOLERATED_R_SQUARED = 0.01, 0.005
_MAX_FLOOR_QUANTILE = 0.75  # so that the scale stays robust after rank weights that trim nothing
# On the mean square of a step, in squared scales. Few rows iterate until finite differences match
# the derivative. On many rows the S steps, which only fix the scale, stop earliest.
_TOLERANCE_PER_SQUARED_ROWS, _MAX_M_TOLERANCE, _MAX_S_TOLERANCE = 1e-16, 1e-10, 1e-6
_MAX_ITERATIONS = 1000
_RIDGE = 1e-6  # of one row; it fixes β along null directions

_GRID = (np.arange(400) + 0.5) / 50  # the midpoint rule for a half-normal variable
_DENSITY = np.exp(-(_GRID**2) / 2) / np.exp(-(_GRID**2) / 2).sum()


class Biweight(NamedTuple):
    """Rocke's translated biweight: 1 up to `flat_fraction * cutoff`, and 0 from `cutoff` on.

    A `flat_fraction` of 0 gives Tukey's bisquare, and an infinite `cutoff` least squares.
    """

    cutoff: Scalar
    flat_fraction: Scalar

    @staticmethod
    def from_efficiency(efficiency: Scalar, flat_fraction: float) -> Biweight:
        """Find the cutoff with this efficiency at normal errors."""
        xp, (log_odds, log_cutoffs) = get_namespace(efficiency), _tabulate_cutoffs(flat_fraction)
        log_cutoff = xp.interp(xp.log(efficiency / (1 - efficiency)), log_odds, log_cutoffs)
        return Biweight(xp.exp(log_cutoff), np.float64(flat_fraction))

    def compute_weights(self, scores: Array) -> Array:
        xp, flat = get_namespace(self, scores), self.flat_fraction
        ramp = xp.clip((xp.abs(scores) / self.cutoff - flat) / (1 - flat), 0, 1)
        return (1 - ramp**2) ** 2

    @property
    def half_weight_point(self) -> Scalar:
        return self.cutoff * (self.flat_fraction + (1 - self.flat_fraction) * (1 - 0.5**0.5) ** 0.5)

    def compute_normal_moments(self) -> tuple[Array, Array, Array]:
        """Return E[w], E[ψ'] = E[w u²] and E[ψ²] for standard normal u, where ψ = w u."""
        grid, density = (cast_to_float(x, get_namespace(self)) for x in (_GRID, _DENSITY))
        weights = self.compute_weights(grid)
        mean, slope, square = (
            dot(density, x) for x in (weights, weights * grid**2, (weights * grid) ** 2)
        )
        return mean, slope, square

    @property
    def efficiency(self) -> Array:
        _, slope, square = self.compute_normal_moments()
        return slope**2 / square


@functools.cache
def _tabulate_cutoffs(flat_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the log odds of the efficiency, and the log cutoffs at which they hold."""
    cutoffs = np.geomspace(1, 20 - 29 * flat_fraction, 400)  # up to an efficiency of 0.9998
    efficiencies = np.array([Biweight(cutoff, flat_fraction).efficiency for cutoff in cutoffs])
    return np.log(efficiencies / (1 - efficiencies)), np.log(cutoffs)


S_BIWEIGHT = Biweight(1.54764, 0.0)  # its M-scale has a breakdown point of 1/2
_PILOT_BIWEIGHT = Biweight(3.8827, 0.0)  # 90% efficient; a wider one admits more bad leverage
LEAST_SQUARES = Biweight(np.float64(np.inf), np.float64(0))


def update_m_scale(residuals: Array, sample_weights: Array, scale: Array, p: int) -> Array:
    """Take one fixed-point step towards Σ ρ(r / scale) = (n - p) / 2, along the first axis."""
    ramp = jnp.minimum(jnp.abs(residuals) / (S_BIWEIGHT.cutoff * scale[None]), 1)
    total = (sample_weights * (1 - (1 - ramp**2) ** 3)).sum(axis=0)
    return scale * compute_safe_sqrt(2 * total / (sample_weights.sum(axis=0) - p))


def _invert_regularized(gram: Array) -> Array:
    return invert_cholesky_factor(gram + _RIDGE * jnp.eye(len(gram)))


def compute_whitener(columns: Array, weights: Array) -> Array:
    """Return W with W'W = (X' diag(weights) X)⁻¹."""
    return _invert_regularized(compute_gram(columns, weights))


def _compute_residuals(data: PaddedData, beta: Array) -> Array:
    return data.response - dot(beta, data.columns)


class IrlsState(NamedTuple):
    beta: Array
    scale: Array
    step_size: Array  # the last step's mean square, in squared scales


def minimize_loss(
    data: PaddedData,
    biweight: Biweight,
    start: Array,
    scale: Array,
    min_scale: Array | None = None,
) -> IrlsState:
    """Minimise Σ ρ(r / scale) from `start` or, given `min_scale`, the M-scale down to that bound.

    ρ is concave in r², so no step raises the objective. Derivatives of any order follow from the
    estimating equations, by the implicit function theorem.
    """
    p, total = len(start), data.sample_weights.sum()
    max_tolerance = _MAX_M_TOLERANCE if min_scale is None else _MAX_S_TOLERANCE
    tolerance = min(_TOLERANCE_PER_SQUARED_ROWS * len(data.response) ** 2, max_tolerance)
    tolerance = max(tolerance, float(jnp.finfo(total.dtype).eps) / 10)
    augmented = jnp.concatenate([data.columns, data.response[None]])

    def weigh_residuals(beta: Array, current_scale: Array) -> tuple[Array, Array, Array]:
        """Return the residuals, their weights, and the next scale."""
        residuals, next_scale = _compute_residuals(data, beta), scale
        if min_scale is not None:
            next_scale = update_m_scale(residuals, data.sample_weights, current_scale, p)
            next_scale = jnp.maximum(next_scale, min_scale)
        weights = data.sample_weights * biweight.compute_weights(residuals / current_scale)
        return residuals, weights, next_scale

    def take_step(state: tuple[Any, IrlsState]) -> tuple[Any, IrlsState]:
        iteration, (beta, current_scale, _) = state
        _, weights, next_scale = weigh_residuals(beta, current_scale)
        # One product gives X'WX and X'W y, which is twice as fast as two.
        products = sum_products(data.columns * materialize_array(weights)[None], augmented)
        whitener = _invert_regularized(products[:, :p])
        score = dot(whitener, products[:, p] - dot(products[:, :p], beta))
        size = (
            dot(score, score) / (total * current_scale**2) + (next_scale / current_scale - 1) ** 2
        )
        return iteration + 1, IrlsState(beta + dot(score, whitener), next_scale, size)

    def iterate_steps(_: Any, initial: Array) -> tuple[Array, Array]:
        _, state = jax.lax.while_loop(
            lambda state: (state[0] < _MAX_ITERATIONS) & (state[1].step_size > tolerance),
            take_step,
            (jnp.int32(0), IrlsState(initial[:p], initial[p], jnp.ones(()))),
        )
        return jnp.append(state.beta, state.scale), state.step_size

    def compute_errors(unknowns: Array) -> Array:
        residuals, weights, next_scale = weigh_residuals(unknowns[:p], unknowns[p])
        return jnp.append(dot(data.columns, weights * residuals), next_scale - unknowns[p])

    def solve_tangents(linear_map: Any, rhs: Array) -> Array:
        jacobian = jax.jacfwd(linear_map)(jnp.zeros_like(rhs))
        return jnp.linalg.solve(jacobian - _RIDGE * jnp.eye(p + 1), rhs)

    initial = stop_gradient(jnp.append(start, scale))
    root, step_size = jax.lax.custom_root(
        compute_errors, initial, iterate_steps, solve_tangents, has_aux=True
    )
    return IrlsState(root[:p], root[p], step_size)


class MEstimate(NamedTuple):
    beta: Array
    scale: Array
    biweight: Biweight
    weights: Array  # per unit of sample weight, padded
    null_vector: Array
    converged: Array
    is_narrowed: Array | None = None


def estimate_coefficients(
    data: PaddedData, biweight: Biweight, start: Array, scale: Array
) -> MEstimate:
    """Compute the M-estimate with a fixed scale, from `start`."""
    beta, _, step_size = minimize_loss(data, biweight, start, scale)
    weights = biweight.compute_weights(_compute_residuals(data, beta) / scale)
    null_vector = find_null_vector(data.columns, data.sample_weights * weights > 0)
    # Rounding can exceed the tolerance, but a step of 0.001 scales is negligible.
    return MEstimate(beta, scale, biweight, weights, null_vector, step_size < 1e-6)


def _refine_s_estimate(data: PaddedData, scale: Array, min_scale: Array) -> IrlsState:
    start = jnp.zeros(len(data.columns))
    return minimize_loss(data, S_BIWEIGHT, start, scale, min_scale)


@jit_with_cache()
def estimate_mm(data: PaddedData, biweight: Biweight) -> MEstimate:
    """Compute Yohai's MM estimate, from an approximate S-estimate."""
    start, scale, _ = _refine_s_estimate(data, jnp.ones(()), jnp.asarray(MIN_SCALE, float))
    return estimate_coefficients(data, biweight, start, scale)


def _measure_bias(data: PaddedData, scores: Array, intercept: bool) -> Array:
    """Test whether the signs of near outliers depend on X. Return statistic / critical value.

    The intercept is left out, since skewed errors bias no slope. Far outliers have no weight.
    """
    # Whitening is triangular, so the first column is the intercept's.
    columns, weights = data.columns[int(intercept) :], data.sample_weights
    n, k = weights.sum(), len(columns)
    if not k:
        return jnp.zeros(())
    # Smooth indicators of |score| < 2.5 and < 5, so that the cutoff is differentiable.
    inner, outer = (Biweight(1.1 * m * OUTLIER_CUTOFF, 0.8).compute_weights(scores) for m in (1, 2))
    signs = jnp.sign(scores) * (outer - inner)
    if intercept:
        weights = weights * (outer > 0)  # far outliers must not move the centre of X
        signs = signs - dot(weights, signs) / weights.sum()
        columns = columns - dot(columns, weights)[:, None] / weights.sum()
    score = dot(compute_whitener(columns, (weights * signs) ** 2), dot(columns, weights * signs))
    critical = compute_chi_square_quantile(1 - _BIAS_TEST_LEVEL, k)
    return dot(score, score) / (critical + _TOLERATED_R_SQUARED * n)


@jit_with_cache(3, 4)
def estimate_reweighted(
    data: PaddedData, biweight: Biweight, retained: Scalar, intercept: bool, is_adaptive: bool
) -> MEstimate:
    """Take the MM step from a raw fit that gives weight to the fraction `retained` of the rows."""
    n, p = stop_gradient(data.sample_weights.sum()), len(data.columns)
    levels = jnp.stack([jnp.minimum(retained, _MAX_FLOOR_QUANTILE), retained])
    quantile, max_retained = jax.vmap(select_order_statistic, (None, 0, None))(
        jnp.abs(data.response), levels * n - 0.5, stop_gradient(data.sample_weights)
    )
    # The bound keeps the scale from imploding when over half of the responses tie.
    min_scale = jnp.maximum(quantile / compute_normal_quantile((1 + levels[0]) / 2), MIN_SCALE)
    s_estimate, scale, _ = _refine_s_estimate(data, min_scale, min_scale)
    # Maronna and Yohai's (2010) correction.
    scale /= jnp.maximum(1 - (1.29 - 6.02 / n) * p / n, 0.1)
    # The bisquare's long ramp merges minima that differ from key to key.
    pilot = minimize_loss(data, _PILOT_BIWEIGHT, s_estimate, scale).beta
    if not is_adaptive:
        return estimate_coefficients(data, biweight, pilot, scale)
    evidence = _measure_bias(data, _compute_residuals(data, pilot) / scale, intercept)
    max_factor = biweight.half_weight_point * scale / jnp.maximum(max_retained, MIN_SCALE)
    factor = jnp.maximum(jnp.minimum(evidence, max_factor), 1)
    biweight = biweight._replace(cutoff=biweight.cutoff / factor)
    start = jnp.where(factor > 1, s_estimate, pilot)  # the pilot has the bias
    return estimate_coefficients(data, biweight, start, scale)._replace(is_narrowed=factor > 1)
