"""How a fit and its undersmoothed companion vary from sample to sample, by the wild bootstrap.

Both are linear in y, so their variances over all resamples have a closed form. Only a simultaneous
band draws any. All is in scaled units.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    take,
)
from jboot._core.batching import map_batches, map_items
from jboot._core.compilation import jit_with_cache
from jboot._core.random import wrap_key
from jboot.smoothing.cells import Cells, merge, sums_by
from jboot.smoothing.curve import Curve
from jboot.smoothing.dependence import Clusters, Dependence
from jboot.smoothing.errors import Residuals
from jboot.smoothing.interpolation import broken_line
from jboot.smoothing.local import Method, n_terms, nearest, smoother, widened
from jboot.smoothing.partition import Partition, partition_at, partition_of
from jboot.smoothing.rows import limits_of
from jboot.smoothing.rules import Averaged
from jboot.smoothing.support import Support
from jboot.tuning import smoothing as tuning


class Window(NamedTuple):
    """A local fit with a bandwidth or, on a line, a mass of rows, for each point and curve."""

    method: Method
    bandwidth: Array | None = None
    mass: Array | None = None  # weighed by the kernel
    stretch: Array | None = None


class Spread(NamedTuple):
    """(points, curves). A truth of `centre + t` adds `2 tilt t - curl t²` to the variance."""

    centre: Array
    variance: Array
    tilt: Array
    curl: Array
    doubt: Array  # 1 / the variance's degrees of freedom
    draws: Array  # (points, resamples, curves), each of variance 1


def _partition(reference: Curve) -> Partition:
    """Cells that are finest where the reference's nodes are."""
    rows, size = reference.rows, len(reference.rows.x)
    if not isinstance(reference.rule, Averaged):
        return partition_of(rows, min(size, tuning.EXACT_SURFACE_ROWS))
    if size <= tuning.BAND_CELLS:
        return partition_of(rows, size)
    nodes, _, last = reference.rule.table
    places = np.linspace(0, 1, tuning.BAND_CELLS, dtype=nodes.dtype)[1:] * cast_to_compute_dtype(
        last
    )
    index = np.arange(len(nodes), dtype=nodes.dtype)
    return partition_at(rows, broken_line(index, nodes[:, None], places)[:, 0])


def _holding(offsets: Array, mass: Array, wanted: Array, fewest: int) -> Array:
    """The bandwidths at which windows hold the `wanted` mass, and the `fewest` cells."""
    distance, closest = jnp.abs(offsets[..., 0]), nearest(offsets, mass[None], max(fewest, 3))
    low = jnp.log(closest[:, 2] / 2)
    step = (jnp.log(3 * distance.max(axis=1)) - low) / (tuning.WINDOW_STEPS - 1)
    grid = low[:, None] + step[:, None] * np.arange(tuning.WINDOW_STEPS, dtype=low.dtype)[None]
    kernel = jnp.maximum(1 - (distance[:, None] * jnp.exp(-grid)[..., None]) ** 2, 0)
    held = jnp.log((kernel * mass[None, None]).sum(axis=-1) + 1e-9)
    passed = (jnp.log(wanted)[:, None] - held[:, :-1]) / (held[:, 1:] - held[:, :-1] + 1e-6)
    found = jnp.exp(low + step * passed.clip(0, 1).sum(axis=1))
    return jnp.maximum(found, 1.05 * closest[:, fewest - 1])


def _weights(
    cells: Cells, points: Array, window: Window, index: Array, curve: Array
) -> tuple[Array, Array]:
    """The window's smoother at some points, and how many times it had to be widened."""
    offsets, (method, bandwidth, mass, stretch) = cells.x[None] - points[:, None], window
    offsets = offsets if stretch is None else offsets * stretch[None, None]
    if mass is not None:
        wanted = jnp.maximum(take(mass[:, curve], index), method.degree + 1)
        fewest = method.degree + (4 if method.derivative else 1)  # an interpolant's slope is wild
        asked = used = _holding(offsets, cells.mass, wanted, fewest)
    else:
        asked = take(jnp.asarray(bandwidth)[:, curve], index)
        used = widened(offsets, cells.mass[None], asked, method)
    return smoother(offsets, cells.mass[None], used, method).weights, used / asked


def _by_cluster(weights: Array, sums: Array, masses: Array) -> tuple[Array, Array]:
    """Each cluster's part in the error, made up for what the fit absorbed; and their freedom."""
    parts, shares = dot(weights, sums), dot(weights, masses)
    whole = shares.sum(axis=1, keepdims=True)  # 1, or 0 for a derivative
    sizes = dot(jnp.abs(weights), masses)
    sizes = divide_or_zero(sizes, sizes.sum(axis=1, keepdims=True))
    shares = jnp.where(whole > 0.5, shares, sizes)
    parts = (parts - shares * parts.sum(axis=1, keepdims=True)) / jnp.sqrt(1 - shares.clip(0, 0.9))
    return parts, divide_or_zero((sizes**2).sum(axis=1) ** 2, (sizes**4).sum(axis=1)).clip(1) - 1


def _on_support(spread: Spread, per_unit: Array, support: Support) -> Spread:
    """For a discrete y, whose variance follows its mean. `per_unit` is the variance if y's is 1."""
    low, high, step = support
    centre, binary = spread.centre.clip(low, high), high < np.inf
    above, below = (jnp.where(jnp.isfinite(gap), gap, 0.0) for gap in (centre - low, high - centre))
    # A count's variance grows with its mean as Poisson's does, unless it is smaller.
    event = per_unit * step
    growth = jnp.minimum(divide_or_zero(spread.variance + event**2, event * (above + event)), 1)
    return spread._replace(
        centre=centre,
        variance=jnp.where(binary, per_unit * above * below, spread.variance),
        tilt=jnp.where(binary, per_unit * (below - above), event * growth) / 2,
        curl=jnp.where(binary, per_unit, 0.0),
        doubt=jnp.where(binary, 0.0, spread.doubt),
    )


@jit_with_cache(8)
def spreads(
    reference: Curve,
    outliers: Array | None,
    dependence: Dependence | None,
    support: Support,
    points: Array,
    fitted: Array,
    windows: tuple[Window, Window],
    words: Array,
    count: int,
) -> tuple[Spread, Spread]:
    """The spread of the fit, whose values are `fitted`, and of its companion."""
    residuals, (cell, first) = Residuals.of(reference, outliers, dependence), _partition(reference)
    rows, size = reference.rows, len(first)
    cells = merge(rows, Partition(cell, first))
    inverse, clustered = divide_or_zero(1.0, cells.mass), isinstance(dependence, Clusters)
    units = tuning.MOST_CLUSTERS if clustered else size
    normals = jax.random.normal(wrap_key(words), (units, count), inverse.dtype)

    def by_cluster(values: Array) -> Array:
        slots = cell * units + dependence.codes  # type: ignore[union-attr]
        sums = sums_by(slots, rows.mass * values, size * units)
        return sums.reshape(size, -1) * inverse[:, None]

    def one(curve: Array) -> tuple[Spread, ...]:
        errors, y = residuals.errors(curve, 1.0), cells.y[:, curve]
        effect = errors.copies if clustered else errors.effect
        variance, doubt = errors.variance(cells.x)
        variance = effect * variance * inverse
        # Of a cell's mean if each row's variance is 1: a discrete y's does not follow its weight.
        unit = effect * sums_by(cell, rows.mass**2, size) * inverse**2
        if clustered:
            totals = by_cluster(errors.residuals), by_cluster(jnp.ones_like(rows.mass))

        def spread(window: Window, own: bool, index: Array) -> Spread:
            weights, widening = _weights(cells, take(points, index), window, index, curve)
            centre = take(fitted[:, curve], index) if own else dot(weights, y)
            scores = weights * compute_safe_sqrt(variance)[None]
            independent = (scores**2).sum(axis=1)
            unsure = divide_or_zero(dot(scores**2, doubt), independent) * errors.copies
            found = Spread(centre, independent, 0 * centre, 0 * centre, unsure, centre)
            if not window.method.derivative:
                if not own:  # between far levels of x, a quadratic may leave the range of y
                    limits = limits_of(y[:, None], cells.mass)[:, 0]
                    found = found._replace(centre=centre.clip(*limits))
                limited = Support(*(part[curve] for part in support))
                found = _on_support(found, dot(weights**2, unit), limited)
            raised = widening if own and size < len(rows.x) else 1.0  # merged cells hide rows
            unsure = jnp.maximum(found.doubt, 1 / errors.effect_freedom)
            if clustered:
                scores, freedom = _by_cluster(weights, *totals)
                # Where a window holds few of the clusters, the others tell what to expect.
                lent = (errors.effect_freedom - freedom).clip(1e-3, tuning.LENT_CLUSTERS)
                here = freedom * divide_or_zero((scores**2).sum(axis=1), independent)
                raised *= jnp.maximum((here + lent * errors.effect / effect) / (freedom + lent), 1)
                unsure = 1 / (freedom + lent)
            draws = dot(
                divide_or_zero(scores, compute_safe_sqrt((scores**2).sum(axis=1, keepdims=True))),
                normals,
            )
            law = raised * found.variance, raised * found.tilt, raised * found.curl
            return Spread(found.centre, *law, unsure, draws)

        def chunk(index: Array) -> tuple[Spread, ...]:
            return spread(windows[0], True, index), spread(windows[1], False, index)

        return map_batches(chunk, len(points), 4 * size * n_terms(points.shape[1], 3))

    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), map_items(one, rows.y.shape[1]))
