"""The result of a kernel regression."""

from typing import NamedTuple

import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    KeyLike,
    Scalar,
    cast_to_compute_dtype,
    cast_to_float,
    get_namespace,
    get_padded_size,
    pad_rows,
    take,
)
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.status import explain, require, require_single, set_nan_if_invalid
from jboot._core.summary import Summary, format_repr
from jboot._core.tracing import convert_to_input_array_type, copy_to_host
from jboot._core.units import choose_time_unit
from jboot._core.validation import as_count, as_key_data, as_level, check_choice
from jboot._resampling.intervals import Interval
from jboot.bandwidth import AICc, Bootstrap, CrossValidation
from jboot.smoothing import bands
from jboot.smoothing.curve import Curve, Query
from jboot.smoothing.dependence import Dependence
from jboot.smoothing.errors import new_errors
from jboot.smoothing.form import Form
from jboot.smoothing.local import AVERAGED, PRIESTLEY_CHAO
from jboot.smoothing.rules import Averaged, OnGrid
from jboot.smoothing.sample import Sample
from jboot.smoothing.spread import Spread
from jboot.tuning.smoothing import FEWEST_RESAMPLES, GRID_EXACT_ROWS


class Selection(NamedTuple):
    """What the selector saw, in the data's units. With many curves, arrays end in an axis of them.

    Where the adaptive fit zoomed in, this is what it saw before.

    Attributes:
        grid: The bandwidths tried.
        criterion: (bandwidths,) for a global selector, (bandwidths, points) for a local one.
        points: Where a local criterion was computed; None for a global one.
        pilot_bandwidth: The global bandwidth that the selector started from.
    """

    grid: Array
    criterion: Array
    points: Array | None
    pilot_bandwidth: Array


@pytree_dataclass
class KernelFit:
    """A fit by `kernel_regression`. With y of shape (n, k), values end in an axis of k curves.

    Attributes:
        status: 0 when all is well; see `jboot.explain`.
    """

    sample: Sample
    curve: Curve
    flagged: Array | None  # padded
    dependence: Dependence | None
    status: Array
    names: tuple[str, str] = static_field()

    def _shaped(self, values: Array) -> Array:
        return values[..., 0][()] if self.sample.one_curve else values

    @property
    def _curves(self) -> tuple[int, ...]:
        """The shape of the values at one point."""
        return () if self.sample.one_curve else self.sample.y.shape[1:]

    @property
    def _axes(self) -> tuple[int, ...]:
        """The shape of one point."""
        return () if self.sample.x.shape[-1] == 1 else self.sample.x.shape[-1:]

    def _query(self, at: ArrayLike, derivative: int) -> tuple[Query, Form, tuple[int, ...]]:
        require_single(self.status)
        sample = self.sample
        check_choice(derivative, "derivative", (0, 1, 2))
        require(not derivative or sample.x.shape[1] == 1, "derivative needs one regressor")
        points, finite, shape = sample.points(at)
        query, inside, status = sample.query(points)
        units = sample.x_frame.scale, sample.y_frame, sample.support
        return query, Form(*units, inside, finite, self.status | status), shape

    @property
    def x(self) -> Array:
        """The regressors of the rows that `nan_policy` kept."""
        x = self.sample.x
        return self.sample.as_x(x[..., 0]) if x.shape[-1] == 1 else x

    @property
    def y(self) -> Array:
        """The responses of those rows."""
        return self._shaped(self.sample.y)

    @property
    def fitted(self) -> Array:
        """The fit at each row."""
        require_single(self.status)
        sample, rule, n = self.sample, self.curve.rule, len(self.sample.x)
        # These selectors have fitted the rows already, so no second program is compiled.
        on_grid = isinstance(self.curve.selector, AICc | Bootstrap | CrossValidation)
        if on_grid and isinstance(rule, OnGrid) and n <= GRID_EXACT_ROWS and not sample.weighted:
            scaled = take(rule.selected.fitted, rule.cell_by_row[:n])
            values = sample.support.clip(sample.y_frame.restored(scaled))
            return self._shaped(set_nan_if_invalid(values, self.status))
        return self.predict(sample.x)

    @property
    def residuals(self) -> Array:
        """y less the fit."""
        return self.y - self.fitted

    @property
    def outliers(self) -> Array:
        """Which rows `robust=True` took the weight from."""
        shape = self.sample.y.shape
        if self.flagged is None:
            return self._shaped(get_namespace(self.status).zeros(shape, bool))
        return self._shaped(self.flagged[..., : shape[-2], :])

    def predict(self, at: ArrayLike, derivative: int = 0) -> Array:
        """The curve, or its first or second derivative, at any points.

        The fit continues for five mean spacings beyond the data, and is constant further out. If
        the bandwidth was selected, a derivative gets its own, from the adaptive rule. If x is a
        time, a derivative is per second.
        """
        query, form, shape = self._query(at, derivative)
        scaled, status = self.curve.for_derivative(derivative).values(query)
        return form.shaped(form.values(scaled, None, derivative), status, shape + self._curves)

    def bandwidth_at(self, at: ArrayLike, derivative: int = 0) -> Array:
        """The bandwidth at each point, in x's units; with several regressors, one for each.

        For the adaptive fit it is the geometric mean over the averaged candidates.
        """
        query, form, shape = self._query(at, derivative)
        scaled = self.curve.for_derivative(derivative).bandwidths(query)
        shape += self._axes + self._curves
        return self.sample.as_span(form.bandwidths(scaled, query.stretch, shape))

    @property
    def selection(self) -> Selection | None:
        """The selector's grid and criterion; None if the bandwidth was given."""
        require_single(self.status)
        rule, sample, n = self.curve.rule, self.sample, len(self.sample.x)
        if rule is None:
            return None
        seen = rule.overview if isinstance(rule, Averaged) else rule.selected
        criterion, points = cast_to_float(seen.criterion), None
        if isinstance(rule, Averaged):
            points = sample.x_frame.restored(rule.overview.nodes[:, None])
        elif rule.local and n <= GRID_EXACT_ROWS:
            criterion, points = criterion[:, rule.cell_by_row[:n]], sample.x
        elif rule.local:
            points = sample.x_frame.restored(rule.cells)
        unit = sample.y_frame.scale.reshape(*[1] * (criterion.ndim - 1), -1)
        with np.errstate(over="ignore"):
            if isinstance(self.curve.selector, AICc):
                criterion = criterion + 2 * get_namespace(unit).log(unit)
            else:
                criterion = criterion * unit**2
        width = sample.x_frame.scale[0]
        return Selection(
            sample.as_span(cast_to_float(seen.grid) * width),
            self._shaped(criterion),
            points if points is None else sample.as_x(points.reshape(-1, *self._axes)),
            sample.as_span(self._shaped(cast_to_float(seen.pilot_bandwidth) * width)),
        )

    def _sorted(self) -> tuple[Array | None, Dependence | None]:
        """The outliers and the dependence, in the order of the curve's rows."""
        require(len(self.sample.x) > 2, "too few points: an interval needs at least 3 rows")
        flagged, dependence, order = self.flagged, self.dependence, self.curve.order
        flagged = None if flagged is None else take(flagged, order)
        return flagged, None if dependence is None else dependence.sorted(order)

    def _spreads(
        self, query: Query, derivative: int, words: Array, count: int
    ) -> tuple[Spread, Spread]:
        support = self.sample.support.scaled(self.sample.y_frame)
        return bands.spreads_of(
            self.curve, *self._sorted(), support, query, derivative, words, count
        )

    def band(
        self,
        key: KeyLike,
        at: ArrayLike,
        confidence_level: Scalar = 0.95,
        simultaneous: bool = False,
        *,
        derivative: int = 0,
        n_resamples: int = 400,
    ) -> Interval:
        """A confidence band for the true curve, by the wild bootstrap.

        It holds the fit, and reaches further on the side to which smoothing has biased it.

        Args:
            key: A JAX random key or an integer seed.
            at: The points.
            confidence_level: The coverage wanted, between 0 and 1.
            simultaneous: Cover at all the points at once, not at each alone.
            derivative: 1 or 2 for a band around that derivative.
            n_resamples: For a simultaneous band. A pointwise one has a closed form.
        """
        return _band((self,), key, at, confidence_level, simultaneous, derivative, n_resamples)

    def prediction_interval(
        self,
        key: KeyLike,
        at: ArrayLike,
        confidence_level: Scalar = 0.95,
        *,
        n_resamples: int = 400,
    ) -> Interval:
        """Where a new observation of mean weight at each point will fall, if it is no outlier.

        It has the shape of the residuals and the local variance. Every residual is used once, so
        neither `key` nor `n_resamples` changes it.
        """
        query, form, shape = self._query(at, 0)
        (level, status), m = as_level(confidence_level), len(query.points)
        as_key_data(key), as_count(n_resamples, "n_resamples", FEWEST_RESAMPLES)
        reference, points = self.curve.reference(), pad_rows(query.points, get_padded_size(m))
        errors = convert_to_input_array_type(
            new_errors(reference, *self._sorted(), points, cast_to_compute_dtype(level)),
            (form, level),
        )
        ends = form.observed(reference.values(Query(query.points))[0], errors[:, :m], level)
        return Interval(*(form.shaped(end, status, shape + self._curves) for end in ends))

    def difference(self, other: KernelFit) -> CurveDifference:
        """This curve less that of an independent sample, such as another group's."""
        require(isinstance(other, KernelFit), "other must be a fit by kernel_regression")
        forms = [(fit._axes, fit._curves, fit.sample.time_kind) for fit in (self, other)]
        require(
            forms[0] == forms[1], "the two fits must have the same regressors and number of curves"
        )
        own, others = self.sample.columns or (), other.sample.columns or ()
        reordered = own != others and set(own) == set(others)
        require(not reordered, "the two fits have their regressors in different orders")
        return CurveDifference(self, other)

    @property
    def _selector_name(self) -> str:
        return "given" if self.curve.selector is None else type(self.curve.selector).__name__

    def summary(self) -> Summary:
        """For each curve, the range of its bandwidths and the size of its residuals."""
        require_single(self.status)
        sample, method, (n, k) = self.sample, self.curve.method, self.sample.y.shape
        widths = self.curve.bandwidths(sample.query(sample.some_points(self.curve))[0])
        widths, unit, outliers, residuals = copy_to_host(
            (widths, sample.x_frame.scale, self.outliers, self.residuals)
        )
        quantiles = np.quantile(widths * unit[0], [0, 0.5, 1], axis=0)
        spread = np.broadcast_to(quantiles, (3, k))
        name, seconds = choose_time_unit(np.median(spread)) if sample.time_kind else ("", 1)
        labels = (f"{word} h{name}" for word in ("least", "median", "greatest"))
        columns = dict(zip(labels, spread / seconds, strict=True))
        squares = np.where(outliers, np.nan, residuals).reshape(n, k) ** 2
        columns["residual rms"] = np.sqrt(np.nanmean(squares, axis=0))
        if self.flagged is not None:
            columns["outliers"] = outliers.reshape(n, k).sum(axis=0)
        degrees = {AVERAGED: "1 and 3, averaged", PRIESTLEY_CHAO: "Priestley-Chao"}
        degree = degrees.get(method.degree, method.degree)
        facts = {
            "regressor": self.names[0],
            "rows": str(n),
            "method": f"{method.kernel} kernel, degree {degree}, bandwidth {self._selector_name}",
            "status": explain(self.status),
        }
        rows = [self.names[1] + ("" if sample.one_curve else f"[{j}]") for j in range(k)]
        return Summary("Kernel regression", facts, rows, columns)

    def __repr__(self) -> str:
        n, k = getattr(self.sample.y, "shape", (0, 0))[-2:]
        return format_repr("KernelFit", self.status, n=n, curves=k, bandwidth=self._selector_name)


@pytree_dataclass
class CurveDifference:
    """One curve less another, from `KernelFit.difference`."""

    first: KernelFit
    second: KernelFit

    @property
    def status(self) -> Array:
        """The conditions of both fits."""
        return self.first.status | self.second.status

    def predict(self, at: ArrayLike, derivative: int = 0) -> Array:
        """The difference of the curves, or of their derivatives."""
        return self.first.predict(at, derivative) - self.second.predict(at, derivative)

    def band(
        self,
        key: KeyLike,
        at: ArrayLike,
        confidence_level: Scalar = 0.95,
        simultaneous: bool = False,
        *,
        derivative: int = 0,
        n_resamples: int = 400,
    ) -> Interval:
        """A confidence band for the true difference, with the arguments of `KernelFit.band`."""
        fits = self.first, self.second
        return _band(fits, key, at, confidence_level, simultaneous, derivative, n_resamples)

    def __repr__(self) -> str:
        return format_repr("CurveDifference", self.status)


def _band(
    fits: tuple[KernelFit, ...],
    key: KeyLike,
    at: ArrayLike,
    confidence_level: Scalar,
    simultaneous: bool,
    derivative: int,
    n_resamples: int,
) -> Interval:
    """The band of one fit, or of the first less the second."""
    queries, forms, shapes = zip(*(fit._query(at, derivative) for fit in fits), strict=True)
    (level, status), words = as_level(confidence_level), as_key_data(key)
    count = as_count(n_resamples, "n_resamples", FEWEST_RESAMPLES) * bool(simultaneous)
    if simultaneous:
        enough = (1 - level) * (count + 1) >= 1 - 1e-6
        status = status | require(enough, "n_resamples is too small for this confidence_level")
    spreads = [
        fit._spreads(query, derivative, words ^ np.uint32(place << 31), count)
        for place, (fit, query) in enumerate(zip(fits, queries, strict=True))
    ]
    margins = bands.margins(spreads, [form.unit(derivative) for form in forms], level, bool(count))
    if len(fits) == 1:
        centre = fits[0].curve.for_derivative(derivative).values(queries[0])[0]
        ends = [forms[0].values(centre, margin, derivative) for margin in margins]
    else:
        centre = CurveDifference(*fits).predict(at, derivative).reshape(margins[0].shape)
        ends = [centre + margin for margin in margins]
    return Interval(*(forms[0].shaped(end, status, shapes[0] + fits[0]._curves) for end in ends))
