"""The map from a regression's units to centred, scaled and whitened ones."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, dot, get_namespace, stop_gradient
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.units import compute_centre_and_scale, subsample_rows

MAX_ENTRY = 1e12  # in robust scales; squares and their sums must stay finite in float32
_HOST_BLOCK_ROWS = 8192


def compute_shrink_factors(rows: Array, limit: float) -> Array:
    """Return the divisor of each row that brings its entries within `limit`."""
    xp = get_namespace(rows)
    return xp.maximum(xp.abs(stop_gradient(rows)).max(axis=1) / limit, 1.0)


def list_row_blocks(rows: Array) -> list[slice]:
    """Return slices that fit a CPU cache for NumPy, which fuses nothing; for JAX, one slice."""
    step = _HOST_BLOCK_ROWS if isinstance(rows, np.ndarray) else len(rows)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def clip_to_finite(values: Array) -> Array:
    """Clip `values`, so that their sums cannot overflow."""
    limit = 1e30 if values.dtype == np.float32 else 1e300
    return get_namespace(values).clip(values, -limit, limit)


@pytree_dataclass
class Standardization:
    """Converts between `coef` and `beta`, the coefficients of the standardised data.

    With variances, each standardised row is also divided by its standard deviation. `y_centre` and
    `y_scale` are then those of y / `typical_deviation`, so that `y_scale` converts residuals to
    those of a row of variance 1, whatever the variances' common factor is.
    """

    x_centre: Array
    x_scale: Array
    whitener: Array
    y_centre: Scalar
    y_scale: Scalar
    intercept: bool = static_field()
    typical_deviation: Scalar = 1.0

    def drop_response(self) -> Standardization:
        """Remove y's fields, so that NumPy's new X stay in float64 beside a y from JAX."""
        return dataclasses.replace(self, y_centre=0.0, y_scale=1.0)

    def scale_regressors(self, X: Array) -> Array:
        return clip_to_finite((X - self.x_centre[None]) / self.x_scale[None])

    def whiten_rows(self, X: Array) -> Array:
        rows = dot(self.scale_regressors(X), self.whitener[int(self.intercept) :])
        return self.typical_deviation * (rows + self.whitener[:1] if self.intercept else rows)

    def predict(self, whitened_rows: Array, beta: Array) -> Array:
        return self.typical_deviation * self.y_centre + self.y_scale * dot(whitened_rows, beta)

    @property
    def coef_jacobian(self) -> Array:
        """The derivative (p, p) of `coef` with respect to `beta`."""
        y_scale = self.typical_deviation * self.y_scale
        slopes = self.whitener[int(self.intercept) :] * (y_scale / self.x_scale)[:, None]
        if not self.intercept:
            return slopes
        level = y_scale * self.whitener[:1] - dot(self.x_centre[None], slopes)
        return get_namespace(level).concatenate([level, slopes])

    def compute_coef(self, beta: Array) -> Array:
        coef, centre = dot(self.coef_jacobian, beta), self.typical_deviation * self.y_centre
        return coef + centre * (np.arange(len(beta)) == 0).astype(coef.dtype)


def _factorize_rows(rows: Array) -> tuple[Array, Array]:
    """Return R of the QR of the shrunk rows, and which columns depend on earlier ones."""
    xp, shrunk_rows = get_namespace(rows), rows / compute_shrink_factors(rows, 4.0)[:, None]
    triangle = xp.linalg.qr(shrunk_rows, mode="r") / len(rows) ** 0.5
    tolerance = 2e-5 if triangle.dtype == np.float32 else 3e-7
    return triangle, xp.abs(xp.diag(triangle)) <= tolerance * xp.linalg.norm(triangle, axis=0)


def _compute_whitener(rows: Array, is_used: Array | None) -> tuple[Array, Array, Array]:
    """Return a matrix that decorrelates the bulk of the rows, and `_factorize_rows`."""
    xp = get_namespace(rows, is_used)
    rows = rows if is_used is None else xp.where(is_used[:, None], rows, 0.0)
    triangle, is_dependent = _factorize_rows(sample := subsample_rows(rows) if xp is np else rows)
    if len(sample) < len(rows) and is_dependent.any():  # the subsample may lack a rare level
        triangle, is_dependent = _factorize_rows(sample := rows)
    identity = xp.eye(len(is_dependent))
    first = xp.linalg.inv(xp.where(is_dependent.any(), identity, triangle))
    # Outliers may have hidden a direction of small variance from the first pass.
    second, is_singular = _factorize_rows(dot(sample, first))
    whitener = dot(first, xp.linalg.inv(xp.where(is_singular.any(), identity, second)))
    return whitener, triangle, is_dependent


def _scale_columns(X: Array, centre: Array, scale: Array, intercept: bool) -> tuple[Array, Scalar]:
    """Return the scaled columns (p, n), and the divisors that bring rows within `MAX_ENTRY`."""
    if isinstance(X, np.ndarray):  # in place, since this is the host's main work on many rows
        table = np.empty((X.shape[1] + intercept, len(X)))
        table[:intercept], regressors, max_entry = 1, table[intercept:], 0.0
        for rows in list_row_blocks(X):
            block = np.subtract(X[rows].T, centre[:, None], out=regressors[:, rows])
            block *= 1 / scale[:, None]
            max_entry = max(max_entry, block.max(initial=0), -block.min(initial=0))
        if max_entry <= MAX_ENTRY:
            return table, np.float64(1)
        columns = clip_to_finite(table)
    else:
        scaled = clip_to_finite((X - centre[None]) / scale[None])
        columns = jnp.concatenate([jnp.ones((int(intercept), len(X))), scaled.T])
    divisors = compute_shrink_factors(columns.T, MAX_ENTRY)  # y is divided too
    return columns / divisors[None], divisors


class WhitenedRegressors(NamedTuple):
    centre: Array
    scale: Array
    whitener: Array
    triangle: Array
    is_dependent: Array
    columns: Array  # (p, n)
    row_divisors: Scalar


@dispatch_by_array_type(2)
def whiten_regressors(X: Array, is_used: Array | None, intercept: bool) -> WhitenedRegressors:
    centre, scale = compute_centre_and_scale(stop_gradient(X), intercept)
    columns, divisors = _scale_columns(X, centre, scale, intercept)
    whitener, triangle, is_dependent = _compute_whitener(stop_gradient(columns.T), is_used)
    if isinstance(columns, np.ndarray):
        for rows in list_row_blocks(X):
            columns[:, rows] = whitener.T @ columns[:, rows]
    else:
        columns = dot(whitener.T, columns)
    return WhitenedRegressors(centre, scale, whitener, triangle, is_dependent, columns, divisors)


@dispatch_by_array_type()
def equalize_variances(
    regressors: WhitenedRegressors, variances: Array, is_used: Array | None
) -> tuple[WhitenedRegressors, Scalar]:
    """Divide the rows by their relative standard deviations. Also return the typical deviation."""
    xp = get_namespace(variances)
    deviations = xp.sqrt(xp.where(variances > 0, variances, 1.0))
    _, (typical,) = compute_centre_and_scale(stop_gradient(deviations)[:, None], False)
    rows = clip_to_finite(regressors.columns.T / (deviations / typical)[:, None])
    divisors = compute_shrink_factors(rows, MAX_ENTRY)
    rows = rows / divisors[:, None]
    whitener, _, _ = _compute_whitener(stop_gradient(rows), is_used)
    return regressors._replace(
        whitener=dot(regressors.whitener, whitener),
        columns=dot(whitener.T, rows.T),
        row_divisors=regressors.row_divisors * divisors * deviations / typical,
    ), typical


@dispatch_by_array_type(2)
def standardize_response(y: Array, divisors: Scalar, centred: bool) -> tuple[Scalar, Scalar, Array]:
    """Return the centre and scale of y, and the standardised y over the rows' `divisors`."""
    (centre,), (scale,) = compute_centre_and_scale(stop_gradient(y)[:, None], centred)
    return centre, scale, clip_to_finite((y - centre) / scale) / divisors
