"""A kernel regression's data as given, and the way to and from units that float32 can hold."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    cast_to_compute_dtype,
    get_namespace,
    get_padded_size,
    pad_rows,
    stop_gradient,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import check_indexes, get_column_names, select_columns
from jboot._core.devices import check_memory
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.status import require
from jboot._core.tracing import convert_to_input_array_type, get_concrete_value, may_be_true
from jboot._core.units import as_times, compute_centre_and_scale, subsample_rows
from jboot._core.validation import (
    as_floats,
    as_matrix,
    as_setting,
    as_vector,
    check_weights,
    get_time_kind,
    normalize_weights,
    select_complete_rows,
)
from jboot.smoothing.curve import Curve, Query
from jboot.smoothing.rows import Frame, Rows, limits_of, within_reach
from jboot.smoothing.support import Support
from jboot.tuning.smoothing import FARTHEST_X, FARTHEST_Y, RARE_TIES, TILED_ROWS, WINSORISED

MAX_REGRESSORS = 3


@pytree_dataclass
class Given:
    """A bandwidth that the user gave: numbers, or a function of x."""

    value: Array
    function: Callable[[Array], ArrayLike] | None = static_field()


class CheckedBandwidth:
    """A bandwidth function that raises if its values at the points `at` have changed."""

    def __init__(self, function: Callable[[Array], ArrayLike], at: Array) -> None:
        self._function, self._at = function, get_concrete_value(at)
        self._seen = None if self._at is None else self._spot_check()

    def _spot_check(self) -> np.ndarray | None:
        return get_concrete_value(as_setting(self._function(np.array(self._at)), "bandwidth(x)"))

    def __call__(self, at: Array) -> ArrayLike:
        if self._seen is not None and (now := self._spot_check()) is not None:
            same = np.allclose(now, self._seen, rtol=1e-5, atol=0, equal_nan=True)
            require(same, "the bandwidth function has changed since the fit; fit again")
        return self._function(at)


@pytree_dataclass
class Sample:
    """x (n, d) and y (n, curves) as given, with their frames."""

    x: Array
    y: Array
    x_frame: Frame
    y_frame: Frame
    limits: Array  # (2, d): the range of the scaled x
    support: Support
    given: Given | None
    weighted: bool = static_field()
    one_curve: bool = static_field()
    columns: tuple[str, ...] | None = static_field()
    time_kind: str = static_field()
    encode: Callable[[Any], Any] | None = static_field(default=None)  # a formula, for new data

    def _regressors(self, at: Any) -> Any:
        """`at` without what a formula or a dict adds. A series may be a formula's one column."""
        if self.encode is not None:
            if hasattr(at, "columns") or isinstance(at, Mapping):
                return self.encode(at)
            name = get_column_names(at)
            return at if name is None or name == self.columns else self.encode({name[0]: at})
        if isinstance(at, Mapping) and self.columns is not None:
            lacking = [name for name in self.columns if name not in at]
            require(not lacking, f"at lacks the columns {lacking}")
            columns = [as_floats(at[name], "at") for name in self.columns]
            xp = get_namespace(columns)
            return xp.column_stack(xp.broadcast_arrays(*columns))
        return at

    def points(self, at: ArrayLike) -> tuple[Array, Array, tuple[int, ...]]:
        """`at` as scaled points (m, d), which are finite, and the shape of one value each."""
        at = select_columns(self._regressors(at), self.columns, "at")
        at, d = as_floats(at, "at"), self.x.shape[1]
        require(
            d == 1 or at.shape[-1:] == (d,), f"at must have shape (points, {d}), not {at.shape}"
        )
        shape = at.shape[:-1] if d > 1 or at.shape[1:] == (1,) else at.shape
        at, finite = _as_points(at, d)
        return self.x_frame.scaled(select_complete_rows({"at": at}, None)[0][0]), finite, shape

    def as_x(self, values: Array) -> Array:
        """Values of x as dates or time spans, if x was given so."""
        return as_times(values, self.time_kind)

    def as_span(self, values: Array) -> Array:
        """Distances in x as time spans, if x is a time."""
        return as_times(values, self.time_kind.lower())

    def some_points(self, curve: Curve) -> Array:
        """Scaled x of evenly spaced rows: sorted, unless a function must see them as given."""
        if self.given and self.given.function:
            return self.x_frame.scaled(subsample_rows(self.x))
        return subsample_rows(
            convert_to_input_array_type(curve.rows.x, curve.status, widen=False)[: len(self.x)]
        )

    def query(self, points: Array) -> tuple[Query, Array, Array]:
        """The query at scaled points, which of them are within the fit's reach, and a status."""
        points, inside = within_reach(points, self.limits, len(self.x))
        if self.given is None:
            return Query(points), inside, np.zeros((), np.int32)
        value, function = self.given.value, self.given.function
        if function is not None:
            at = self.x_frame.restored(points)
            value = as_setting(function(at[:, 0] if at.shape[1] == 1 else at), "bandwidth(x)")
            shapes = ((), (len(at),), at.shape)
            require(value.shape in shapes, "bandwidth(x) must give one bandwidth per point")
            value = value[:, None] if value.ndim == 1 else value
        bandwidth, stretch, valid = _scaled_bandwidth(value, self.x_frame.scale)
        status = require(valid, "bandwidth must be positive and finite")
        return Query(points, bandwidth, stretch), inside, status


@dispatch_by_array_type(1)
def _as_points(at: Array, d: int) -> tuple[Array, Array]:
    at = at.reshape(-1, d)
    return at, get_namespace(at).isfinite(at).all(axis=1)


@dispatch_by_array_type()
def _scaled_bandwidth(value: Array, scale: Array) -> tuple[Array, Array | None, Array]:
    """All windows take the shape of the first."""
    xp, valid = get_namespace(value), (value > 0) & (value < np.inf)
    scaled = xp.atleast_2d(xp.where(valid, value, 1.0)) / scale[None]
    stretch = scaled[0, 0] / scaled[0] if len(scaled) and len(scale) > 1 else None
    return scaled[:, :1], stretch, xp.all(valid)


def _winsorised_deviation(x: Array) -> Array:
    """Each column's standard deviation, with far rows drawn in unless no others vary."""
    xp = get_namespace(x)
    low, high = xp.quantile(x, xp.asarray([0.1, 0.9]), axis=0)
    reach = xp.where(high > low, WINSORISED * (high - low), xp.ptp(x, axis=0))
    return xp.clip(x, (low - reach)[None], (high + reach)[None]).std(axis=0)


@dispatch_by_array_type()
def _scaled_x(x: Array) -> tuple[Array, Frame]:
    frame = Frame(*compute_centre_and_scale(stop_gradient(x)))
    if x.shape[1] > 1:  # the axes' scales shape the windows, so they are part of the estimate
        frame = Frame(frame.centre, _winsorised_deviation(x - frame.centre[None]))
    return pad_rows(frame.scaled(x), get_padded_size(len(x))), frame


@dispatch_by_array_type(2)
def _design(x: Array, masses: Array | None, n: int) -> tuple[Array, ...]:
    """The fields of `Rows` that `n` scaled x and their masses decide; and whether x varies."""
    xp, first = get_namespace(x, masses), x[:n, 0]
    mass = pad_rows(xp.broadcast_to(1.0, (n,)) if masses is None else masses, len(x))
    n_used = xp.asarray(n if masses is None else (mass > 0).sum(), np.int32)
    in_order = xp.asarray((first[1:] >= first[:-1]).all() & (n_used == n))
    limits = limits_of(x[:n], masses).clip(-FARTHEST_X, FARTHEST_X)
    return mass, n_used, in_order, limits, (limits[1] > limits[0]).all()


@dispatch_by_array_type(1)
def _has_ties(x: Array, sort: bool) -> Array:
    """Whether neighbours are equal in the first regressor."""
    first = get_namespace(x).sort(x[:, 0]) if sort else x[:, 0]
    equal = get_namespace(x).count_nonzero(first[1:] == first[:-1])
    return get_namespace(x).asarray(equal > (int(RARE_TIES * len(x)) if len(x) > TILED_ROWS else 0))


@dispatch_by_array_type(2, 3)
def _scaled_y(y: Array, masses: Array | None, centred: bool, robust: bool) -> tuple[Array, Frame]:
    if not robust:
        frame = Frame.spanning(y, masses, centred)
        return pad_rows(frame.scaled(y), get_padded_size(len(y))), frame
    frame = Frame(
        *compute_centre_and_scale(stop_gradient(y), centred)
    )  # outliers must not set the units
    return pad_rows(frame.scaled(y).clip(-FARTHEST_Y, FARTHEST_Y), get_padded_size(len(y))), frame


def as_sample(
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    nan_policy: str = "raise",
    centred: bool = True,
    robust: bool = False,
) -> tuple[Sample, Rows, Array | None, Array]:
    """Convert and check the input. Also returns its scaled rows, which were kept, and a status."""
    check_indexes({"x": x, "y": y, "weights": weights})
    columns, y = get_column_names(x), as_floats(y, "y")
    arrays, kind = {"x": as_matrix(x, "x"), "y": as_matrix(y, "y")}, get_time_kind(x)
    if weights is not None:
        arrays["weights"] = as_vector(weights, "weights")
    (x, curves, *rest), kept, status = select_complete_rows(arrays, nan_policy)
    (n, d), k = x.shape, curves.shape[1]
    require(1 <= d <= MAX_REGRESSORS, f"x must have 1 to 3 columns, not {d}; the order is (x, y)")
    require(k > 0, "y has no columns")
    require(n >= 2, f"too few points: x has {n} rows")
    check_memory(k * (80 * n + 100_000), f"{k:,} curves of {n:,} rows", arrays)

    masses = None
    if rest:
        status = status | check_weights(rest[0])
        masses, _ = normalize_weights(rest[0])
    scaled_x, x_frame = _scaled_x(x)
    mass, n_used, in_order, limits, varies = _design(scaled_x, masses, n)
    status = status | require(varies, "x is constant, so there is no curve to fit")
    scaled_y, y_frame = _scaled_y(curves, masses, centred, robust)
    count, ones = np.asarray(n, np.int32), cast_to_compute_dtype(np.ones(k))
    tied: Array | None = None
    if may_be_true(_has_ties(x, may_be_true(~in_order))):
        in_order, tied = in_order & ~_has_ties(x, False), np.zeros((), bool)
    support = Support.of(curves, masses)
    support = support if centred else support.lifted()  # Priestley-Chao's fit may leave the range
    step = cast_to_compute_dtype(support.scaled(y_frame).step)
    rows = Rows(scaled_x, scaled_y, mass, count, n_used, in_order, tied, limits, ones, step)
    facts = bool(rest), y.ndim == 1, columns, kind if d == 1 else ""
    return Sample(x, curves, x_frame, y_frame, limits, support, None, *facts), rows, kept, status
