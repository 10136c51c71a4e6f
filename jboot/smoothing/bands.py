"""Confidence bands: the fit's own interval, stretched to the side on which the fit is biased.

A companion, a local quadratic in narrower windows, has little bias but more noise. The band also
holds its two one-sided limits, of which mostly one can miss: the one that points away from the fit.
This is Pratt's (1961) interval, which is shortest where the truth is near the fit.
"""

from collections.abc import Sequence

import jax

from jboot._core.arrays import (
    Array,
    compute_norm,
    compute_safe_sqrt,
    divide_or_zero,
    get_namespace,
    get_padded_size,
    pad_rows,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.devices import check_memory
from jboot._core.distributions import compute_normal_quantile, compute_t_quantile
from jboot._core.tracing import convert_to_input_array_type
from jboot._resampling.intervals import compute_quantiles
from jboot.smoothing.curve import Curve, Query
from jboot.smoothing.dependence import Dependence
from jboot.smoothing.kernels import relative_width
from jboot.smoothing.local import Method
from jboot.smoothing.rules import Averaged
from jboot.smoothing.spread import Spread, Window, spreads
from jboot.smoothing.support import Support
from jboot.tuning.smoothing import CUBIC_WINDOW, FEWEST_IN_WINDOW, UNDERSMOOTHING, WIDEST_WINDOW

_KERNEL = "epanechnikov"
# The bandwidth, in deviations, that would hold all the mass of an even design.
_EVEN = 0.75 * 12**0.5


@dispatch_by_array_type()
def _companion_mass(leverages: Array, typical: Array, n: Array) -> Array:
    """The fit's window, but no wider than is typical: noise may have hidden a feature."""
    xp, own = get_namespace(leverages, typical, n), 1 / leverages
    widest = xp.minimum(typical, WIDEST_WINDOW * n.astype(own.dtype))
    return xp.maximum(xp.minimum(own, widest[None]), xp.minimum(2 * own, FEWEST_IN_WINDOW))


def _windows(curve: Curve, reference: Curve, query: Query) -> tuple[Window, Window]:
    """One whose variance is the fit's, and the companion's."""
    method, points = curve.method, query.points
    cubic = Method(_KERNEL, 3, method.derivative)
    if not isinstance(curve.rule, Averaged):
        method = Method(method.kernel, max(method.degree, 0), method.derivative)
        own = Window(method, curve.bandwidths(query), stretch=query.stretch)
    elif method.derivative:
        own = Window(cubic, mass=CUBIC_WINDOW / curve.rule.leverages(points))
    else:
        own = Window(Method(_KERNEL, 0), mass=1 / curve.rule.leverages(points))
    if not isinstance(rule := reference.rule, Averaged):
        widest = _EVEN * relative_width(method.kernel) * WIDEST_WINDOW ** (1 / points.shape[1])
        narrower = UNDERSMOOTHING * reference.bandwidths(Query(points))
        return own, Window(reference.method, narrower.clip(max=widest))
    n = convert_to_input_array_type(curve.rows.n_used, curve.status)
    mass = _companion_mass(rule.leverages(points), rule.overview.window, n)
    if method.derivative:
        return own, Window(cubic, mass=UNDERSMOOTHING * CUBIC_WINDOW * mass)
    return own, Window(Method(_KERNEL, 2), mass=mass)


@dispatch_by_array_type(1, 2)
def _filled(window: Window, m: int, k: int) -> Window:
    """With a size for each of k curves at m points, and at those that pad them."""
    bandwidth, mass = jax.tree.map(
        lambda size: pad_rows(
            get_namespace(size).broadcast_to(size, (m, k)), get_padded_size(m), 1.0
        ),
        window[1:3],
    )
    return window._replace(bandwidth=bandwidth, mass=mass)


def spreads_of(
    curve: Curve,
    outliers: Array | None,
    dependence: Dependence | None,
    support: Support,
    query: Query,
    derivative: int,
    key: Array,
    count: int,
) -> tuple[Spread, Spread]:
    """The spreads of a curve's `derivative` and of its companion, with `count` resamples."""
    m, k = len(query.points), curve.rows.y.shape[1]
    request = f"a band from {count:,} resamples of {k:,} curves at {m:,} points"
    check_memory(40 * (count + 10) * (m * k + 2048), request, curve.rows)
    reference, derived = curve.reference(), curve.for_derivative(derivative)
    guide = derived if reference is curve else reference.for_derivative(derivative)
    own, companion = (_filled(window, m, k) for window in _windows(derived, guide, query))
    points, fitted = (
        pad_rows(part, get_padded_size(m)) for part in (query.points, derived.values(query)[0])
    )
    found = spreads(
        reference, outliers, dependence, support, points, fitted, (own, companion), key, count
    )
    return jax.tree.map(
        lambda leaf: leaf[:m], convert_to_input_array_type(found, (curve.status, query))
    )


def _margins(spread: Spread, score: Array) -> Array:
    """How far below and above the centre the truth may be, (2, points, curves), by Wilson."""
    squared = compute_t_quantile(score, 1 / (spread.doubt + 1e-6)) ** 2
    shift, lead = squared * spread.tilt, 1 + squared * spread.curl
    half = compute_safe_sqrt(shift**2 + lead * squared * spread.variance)
    xp = get_namespace(spread, score)
    # Few events are skewed: a count may exceed its mean by more than a normal error would.
    skew = (
        xp.maximum(squared - 1, 0)[None] / 3 * xp.maximum(xp.stack([spread.tilt, -spread.tilt]), 0)
    )
    return (xp.stack([half - shift, half + shift]) + skew) / lead[None]


def _greatest(parts: Sequence[Spread], units: Sequence[Array], level: Array) -> Array:
    """The `level` quantile of the greatest standard score over the points, of the parts' sum."""
    xp = get_namespace(parts, level)
    sizes = [
        compute_safe_sqrt(part.variance + part.tilt**2) * unit
        for part, unit in zip(parts, units, strict=True)
    ]
    whole = compute_norm(xp.stack(sizes))
    scores = sum(
        part.draws * divide_or_zero(size, whole)[:, None]
        for part, size in zip(parts, sizes, strict=True)
    )
    greatest = xp.abs(scores).max(axis=0, initial=0)
    return compute_quantiles(greatest, xp.broadcast_to(level, (1, greatest.shape[1])))


@dispatch_by_array_type(3)
def margins(
    curves: Sequence[tuple[Spread, Spread]],
    units: Sequence[Array],
    level: Array,
    simultaneous: bool,
) -> tuple[Array, Array]:
    """How far a band reaches below and above a fit, or the difference of two, in `units`.

    The margins of a difference are joined as Newcombe (1998) joins those of two proportions.
    """
    xp, ends = get_namespace(curves, units, level), []
    for side, tail in enumerate(((1 + level) / 2, xp.maximum(level, 0.5))):
        parts = [pair[side] for pair in curves]
        score = xp.reshape(compute_normal_quantile(tail), (1, 1))
        if simultaneous:
            score = xp.maximum(_greatest(parts, units, level), score)
        reaches, shift = [], xp.zeros(())
        for sign, pair, unit in zip((1, -1), curves, units, strict=False):
            reaches.append(_margins(pair[side], score)[::sign] * unit[None])
            shift = shift + sign * (pair[side].centre - pair[0].centre) * unit
        below, above = compute_norm(xp.stack(reaches))
        ends.append((shift - below, shift + above))
    return xp.minimum(ends[0][0], ends[1][0]), xp.maximum(ends[0][1], ends[1][1])
