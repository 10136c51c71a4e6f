"""Finding the outliers of a kernel regression, by least trimmed squares of its residuals."""

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    stop_gradient,
    take,
)
from jboot._core.batching import map_items
from jboot._core.sorting import invert_permutation, sort_values
from jboot._robust.weights import RankTable, RankWeights, compute_expected_objective
from jboot.bandwidth import Adaptive
from jboot.smoothing.curve import Query, fit_curve, reference_method
from jboot.smoothing.noise import pseudo_residuals
from jboot.smoothing.rows import Rows, Sizes, within_reach
from jboot.smoothing.ties import levels
from jboot.tuning.smoothing import (
    MEDIAN_WINDOW,
    OUTLIER_CUTOFF,
    OUTLIER_ROUNDS,
    SCALE_WINDOW,
    TRIMMING,
)

# Below, vectors follow the sorted rows, of which the first n are in use.


def _lws_scale(residuals: Array, n: Array) -> Array:
    """The consistent scale, from the rank-weighted squares."""
    rank, n = jnp.arange(len(residuals), dtype=float), cast_to_compute_dtype(n)
    profile = jnp.where(rank < n, RankWeights(0, 0, TRIMMING)(jnp.minimum(rank / (n - 1), 1)), 0.0)
    ordered = sort_values(jnp.where(rank < n, jnp.abs(residuals), np.inf))
    squares = jnp.where(profile > 0, ordered, 0.0) ** 2
    return compute_safe_sqrt(
        dot(profile, squares) / compute_expected_objective(RankTable.from_profile(profile), n)
    )


def _running_quantile(values: Array, n: Array, window: int, level: float, stride: int) -> Array:
    """Quantiles over windows that stay inside the rows, computed at every `stride`-th row."""
    index, held = jnp.arange(len(values), dtype=np.int32), jnp.minimum(window, n)
    first = jnp.clip(index[::stride] + stride // 2 - held // 2, 0, n - held)
    rows = first[None] + index[:window, None]
    ordered = sort_values(jnp.where(rows < n, take(values, jnp.minimum(rows, n - 1)), np.inf))
    return jnp.repeat(ordered[round(10 * level) * held // 10], stride)[: len(values)]


def _running_scale(values: Array, n: Array, level: float = 0.5) -> Array:
    return _running_quantile(jnp.abs(values), n, SCALE_WINDOW, level, SCALE_WINDOW // 4)


def _mixed(rows: Rows) -> Array:
    """An order of sorted rows in which those that share an x are well mixed, not ascending in y."""
    level, first = levels(rows)
    rank = jnp.arange(len(level), dtype=np.int32) - take(first, level)
    turns = (rank * 40_503 + 12_345 * level) & 0xFFFF  # steps of the golden ratio around a circle
    return jnp.lexsort((turns, level, rows.mass == 0))


def _suspects(x: Array, y: Array, n: Array) -> Array:
    """Rows that may be outliers, judged by no fit that an outlier could drag."""
    row = jnp.arange(len(y), dtype=np.int32)
    if x.shape[1] > 1:
        ordered = sort_values(jnp.where(row < n, y, np.inf))
        away = jnp.abs(y - (ordered[(n - 1) // 2] + ordered[n // 2]) / 2)
        scale = _lws_scale(away, n)
        return (away > OUTLIER_CUTOFF * scale) & (scale > 0)
    x, half, level = x[:, 0], MEDIAN_WINDOW // 2, _running_quantile(y, n, MEDIAN_WINDOW, 0.5, 1)
    # Near the ends the median lags on a slope, so a line through it may do.
    anchor = jnp.where(n > MEDIAN_WINDOW + half, jnp.clip(row, half, n - 1 - half), row)
    inward = anchor + half * jnp.sign(anchor - row)
    slope = divide_or_zero(level[inward] - level[anchor], x[inward] - x[anchor])
    deviation: Array = y - level
    offset: Array = x - x[anchor]
    away = jnp.minimum(jnp.abs(deviation), jnp.abs(deviation - slope * offset))
    rough = pseudo_residuals(
        cast_to_compute_dtype(row), (y - level[0])[:, None], jnp.ones_like(y), n, 2
    )
    rough = jnp.abs(rough[:, 0])
    # One outlier spoils three differences, hence a low quantile; and on a slope `away` is often 0.
    scale = jnp.maximum(1.6 * _running_scale(rough, n, 0.3), 1.4 * _running_scale(away, n))
    # A sharp peak is far from its running median, but unlike an outlier it is near its neighbours.
    before = jnp.where(row == 0, away, jnp.roll(rough, 1))
    after = jnp.where(row == n - 1, away, jnp.roll(rough, -1))
    return (away > 3 * scale) & (jnp.maximum(rough, jnp.maximum(before, after)) > 0.2 * away)


def _judged(rows: Rows, fitted: Array, noise: Array) -> Array:
    """The rows of one curve that lie too far from a fit, by the LWS scale of all."""
    n, on_a_line = rows.n_used, rows.x.shape[1] == 1
    if on_a_line:  # where the curve moves fast from row to row, the fit is less sure
        row, steps = jnp.arange(len(fitted), dtype=np.int32), jnp.abs(fitted[1:] - fitted[:-1])
        before, after = (take(steps, jnp.clip(row - back, 0, n - 2)) for back in (1, 0))
        noise = jnp.hypot(noise, 0.4 * (before + after) / 2)
    residuals = divide_or_zero(rows.y[:, 0] - fitted, noise) * jnp.sqrt(rows.mass)
    if on_a_line:  # an outlier that slipped through has inflated the noise near it
        residuals /= jnp.clip(2 * _running_scale(residuals, n), 0.2, 1.0)
    return jnp.abs(residuals) > OUTLIER_CUTOFF * jnp.maximum(_lws_scale(residuals, n), 1.0)


def _without(rows: Rows, outliers: Array, kernel: str, sizes: Sizes) -> tuple[Array, Array]:
    """The fit of one curve without its outliers, and the noise, at all its rows."""
    kept, frame = rows.with_mass(jnp.where(outliers, 0.0, rows.mass)).rescaled()
    curve = fit_curve(kept, Adaptive(), reference_method(kernel, rows.x.shape[1]), sizes)
    points, _ = within_reach(rows.x, kept.limits, rows.n)
    fitted = frame.restored(curve.values(Query(points))[0])
    return fitted[:, 0], curve.noise(points)[:, 0] * frame.scale[0]


def replace_outliers(given: Rows, kernel: str, sizes: Sizes) -> tuple[Rows, Array]:
    """The rows with each outlier moved onto the curve, where it has no pull; and which they are.

    Each round refits without the outliers and judges every row afresh. Moving them, not dropping
    them, lets all curves share one design.
    """

    def one(index: Array) -> tuple[Array, Array]:
        own = {
            name: getattr(given, name)[..., index, None] for name in ("y", "noise_factor", "step")
        }
        rows, order = given._replace(**own).sorted()
        mixed = stop_gradient(rows).if_tied(_mixed, lambda _: jnp.arange(len(order)))
        x, y, mass, place = (take(part, mixed) for part in (*rows[:3], order))
        rows, y = rows._replace(x=x, y=y, mass=mass), y[:, 0]

        def refit(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            outliers = state[0]
            fitted, noise = _without(rows, outliers, kernel, sizes)
            # Rare events are not outliers.
            beyond = jnp.abs(y - fitted) > OUTLIER_CUTOFF * rows.step[0]
            return _judged(*stop_gradient((rows, fitted, noise))) & beyond, outliers, fitted

        suspects = _suspects(*stop_gradient((rows.x, y, rows.n_used))) & (rows.mass > 0)
        # The last turn only fits, without the rows that the one before it judged.
        _, outliers, fitted = jax.lax.fori_loop(
            0, OUTLIER_ROUNDS + 1, refit, (suspects, suspects, y)
        )
        return invert_permutation(jnp.where(outliers, fitted, y), place), invert_permutation(
            outliers, place
        )

    y, outliers = (part.T for part in map_items(one, given.y.shape[1]))
    # The replaced rows hide their share of the noise, and carry no information either.
    factor = 1 / (1 - outliers.sum(axis=0, dtype=y.dtype) / cast_to_compute_dtype(given.n))
    return given._replace(y=y, noise_factor=factor), outliers
