"""The units of regression data: robust standardisation, and seconds as dates or time spans."""

import jax
import numpy as np

from jboot._core.arrays import Array, get_namespace

_SUBSAMPLE_SIZE = 2048  # estimates a median to about 3% of the spread
_SECONDS_PER_UNIT = {"years": 31_557_600, "days": 86_400, "hours": 3600, "minutes": 60}


def subsample_rows(rows: Array) -> Array:
    """Return at most `_SUBSAMPLE_SIZE` evenly spaced rows."""
    return rows[:: -(-len(rows) // _SUBSAMPLE_SIZE)]


def compute_centre_and_scale(columns: Array, centred: bool = True) -> tuple[Array, Array]:
    """Return each column's median (or 0) and median non-zero distance from it (or 1)."""
    xp, sample = get_namespace(columns), subsample_rows(columns)
    centre = xp.sort(sample, axis=0)[len(sample) // 2] if centred else xp.zeros(columns.shape[1])
    distances = xp.sort(xp.abs(sample - centre[None]), axis=0)
    median_rank = ((distances == 0).sum(axis=0, dtype=np.int32) + len(sample) - 1) // 2
    scale = distances[median_rank, xp.arange(len(centre))]
    if xp is np and scale.all():
        return centre, scale
    max_distance = xp.abs(columns - centre[None]).max(axis=0)
    return centre, xp.where(scale > 0, scale, xp.where(max_distance > 0, max_distance, 1.0))


def as_times(seconds: Array, kind: str) -> Array:
    """Convert to dates (`kind` "M") or time spans ("m"). JAX arrays stay numbers."""
    if not kind or isinstance(seconds, jax.Array):
        return seconds
    fits_nanoseconds = kind == "m" and not (np.abs(seconds) > 9e9).any()
    unit, ticks = ("ns", 1e9) if fits_nanoseconds else ("us", 1e6)
    return np.round(np.asarray(seconds, float) * ticks).astype(f"{kind}8[{unit}]")[()]


def choose_time_unit(seconds: float) -> tuple[str, float]:
    """Return the label and length of the longest unit that fits three times into `seconds`."""
    name = next((name for name, unit in _SECONDS_PER_UNIT.items() if seconds >= 3 * unit), None)
    return f" ({name or 'seconds'})", _SECONDS_PER_UNIT.get(name or "", 1)
