"""Fitted curves in scaled units: the program that fits them, and their values anywhere."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    PyTree,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    get_namespace,
    get_padded_size,
    pad_rows,
)
from jboot._core.compilation import dispatch_by_array_type, jit_with_cache
from jboot._core.pytree import pytree_dataclass
from jboot._core.status import Status, flag_status
from jboot._core.tracing import convert_to_input_array_type, copy_to_host, may_be_true
from jboot.bandwidth import Adaptive, Selector
from jboot.smoothing.local import AVERAGED, PRIESTLEY_CHAO, Method
from jboot.smoothing.pointwise import Fits, local_fits
from jboot.smoothing.rows import Rows, Sizes
from jboot.smoothing.rules import Averaged, OnGrid
from jboot.tuning.smoothing import FARTHEST_FIT, FEWEST_CELLS


class Query(NamedTuple):
    """Scaled points (m, d) within the fit's reach, with any bandwidths that the user gave."""

    points: Array
    bandwidth: Array | None = None  # (m or 1, 1), along the first axis
    stretch: Array | None = None  # (d,): the factors that make the given window's sides equal


@pytree_dataclass
class Curve:
    """Values are (points, curves). With no selector there is no rule, and queries give bandwidths.

    The sorted rows stay on the device. The rest, and so the values, are in the data's library.
    """

    rows: Rows
    order: Array
    selector: Selector | None
    method: Method
    sizes: Sizes
    rule: Averaged | OnGrid | None
    status: Array

    def delivered(self, data: PyTree) -> Curve:
        rule, status = convert_to_input_array_type((self.rule, self.status), data, widen=False)
        return dataclasses.replace(self, rule=rule, status=status)

    def adaptive(self, method: Method) -> Curve:
        """The adaptive fit to the same rows."""
        if isinstance(self.selector, Adaptive) and method == self.method:
            return self
        return fit_curve(self.rows, Adaptive(), method, self.sizes).delivered(self.status)

    def reference(self) -> Curve:
        """The fit that best estimates the truth, whatever method the user chose."""
        return self.adaptive(reference_method(self.method.kernel, self.rows.x.shape[1]))

    def for_derivative(self, derivative: int) -> Curve:
        """The curve whose values are this one's derivative, with bandwidths selected for that."""
        kernel, degree = self.method.kernel, self.method.degree
        if not derivative:
            return self
        if self.rule is None:
            method = Method(kernel, degree if degree >= derivative else derivative + 1, derivative)
            return dataclasses.replace(self, method=method)
        degree = degree if isinstance(self.rule, Averaged) else AVERAGED
        return self.adaptive(Method(kernel, degree, derivative))

    def _local(self, query: Query) -> Fits:
        (points, bandwidth, stretch), m = query, len(query.points)
        if bandwidth is not None and len(bandwidth) != 1:
            bandwidth = pad_rows(bandwidth, get_padded_size(m))
        asked = Query(pad_rows(points, get_padded_size(m)), bandwidth, stretch)
        fits = convert_to_input_array_type(
            _local(self.rows, self.rule, asked, self.method), (self.status, query)
        )
        return Fits(*(part[:m] for part in fits))

    def values(self, query: Query) -> tuple[Array, Array]:
        """The curves at the points, and a status."""
        if isinstance(self.rule, Averaged):
            return _tamed(self.rule.at(query.points), np.zeros((), bool), self.method)
        fits = self._local(query)
        return _tamed(fits.values, fits.mended, self.method)

    def bandwidths(self, query: Query) -> Array:
        """The bandwidths in use along the first axis, widening included: (m, curves or 1)."""
        if isinstance(self.rule, Averaged):
            return self.rule.bandwidths(query.points)
        return self._local(query).bandwidths

    def leverages(self, points: Array) -> Array:
        """The weight in the fit of a unit mass at each point itself. For programs."""
        if isinstance(self.rule, Averaged):
            return self.rule.leverages(points)
        return self._local(Query(points)).leverages

    def residuals(self) -> tuple[Array, Array]:
        """Of the sorted rows, and the leverage of a unit mass at each. For programs."""
        x, y = self.rows[:2]
        if isinstance(self.rule, Averaged):
            return y - self.rule.at(x), self.rule.leverages(x)
        fits = self._local(Query(x))
        return y - fits.values, fits.leverages

    def noise(self, points: Array) -> Array:
        """The standard deviation of a row of mean weight, by an adaptive fit. For programs."""
        if isinstance(self.rule, Averaged):
            return compute_safe_sqrt(self.rule.variances(points))
        # On a surface: a wide local mean of the squared residuals.
        rows = self.rows
        squares = rows.mass[:, None] * self.residuals()[0] ** 2
        wide = jnp.full((1, 1), 4 * cast_to_compute_dtype(rows.n) ** (-1 / (4 + points.shape[1])))
        mean = local_fits(rows._replace(y=squares), points, wide, Method("biweight", 0)).values
        return 1.1 * compute_safe_sqrt(mean) * rows.noise_factor[None]


def reference_method(kernel: str, d: int) -> Method:
    return Method(kernel, AVERAGED if d == 1 else 2)


def fit_curve(rows: Rows, selector: Selector | None, method: Method, sizes: Sizes) -> Curve:
    """Sort the rows and select the bandwidth. The loop that zooms is compiled only if need be."""
    curve = _fit_curve(rows, selector, method, sizes, False)
    if not isinstance(curve.rule, Averaged) or len(rows.x) <= FEWEST_CELLS:
        return curve
    unresolved = (copy_to_host(curve.status) & int(Status.GRID_EDGE)) != 0
    return _fit_curve(rows, selector, method, sizes, True) if may_be_true(unresolved) else curve


@jit_with_cache(4)
def _fit_curve(
    rows: Rows, selector: Selector | None, method: Method, sizes: Sizes, closer: bool
) -> Curve:
    rows, order = rows.sorted()
    rule: Averaged | OnGrid | None
    status: Array
    if selector is None:
        rule, status = None, np.zeros((), np.int32)
    elif isinstance(selector, Adaptive) and rows.x.shape[1] == 1:
        rule, status = Averaged.of(rows, method, sizes, closer)
    else:
        rule, status = OnGrid.of(rows, order, selector, method, sizes)
    return Curve(rows, order, selector, method, sizes, rule, status)


@jit_with_cache()
def _local(rows: Rows, rule: Averaged | OnGrid | None, query: Query, method: Method) -> Fits:
    points, bandwidth, stretch = query
    if stretch is not None:
        points, x, limits = (part * stretch[None] for part in (points, rows.x, rows.limits))
        rows = rows._replace(x=x, limits=limits)
    bandwidth = jnp.asarray(bandwidth if rule is None else rule.bandwidths(points))
    return local_fits(rows, points, bandwidth, method)


@dispatch_by_array_type()
def _tamed(values: Array, mended: Array, method: Method) -> tuple[Array, Array]:
    if not method.derivative and method.degree != PRIESTLEY_CHAO:
        values = get_namespace(values).clip(values, -FARTHEST_FIT, FARTHEST_FIT)
    return values, flag_status(get_namespace(mended).any(mended), Status.WIDENED_WINDOW)
