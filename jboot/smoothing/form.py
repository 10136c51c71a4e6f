"""The way from scaled values at some points to results in the data's units."""

from typing import NamedTuple

import numpy as np

from jboot._core.arrays import Array, divide_or_zero, get_namespace
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.status import set_nan_if_invalid
from jboot.smoothing.rows import Frame
from jboot.smoothing.support import Support


class Form(NamedTuple):
    """Values are (points, curves)."""

    x_scale: Array
    y_frame: Frame
    support: Support
    inside: Array  # the fit's reach
    finite: Array
    status: Array

    @dispatch_by_array_type(3)
    def shaped(self, values: Array, status: Array, shape: tuple[int, ...]) -> Array:
        values = get_namespace(self, values).where(self.finite[:, None], values, np.nan)
        return set_nan_if_invalid(values, self.status | status).reshape(shape)[()]

    @dispatch_by_array_type(1)
    def unit(self, derivative: int) -> Array:
        """That of each curve's `derivative`: (points, curves), and 0 beyond the fit's reach."""
        unit = self.y_frame.scale[None] / self.x_scale[0] ** derivative
        return get_namespace(self).where(self.inside[:, None] | (not derivative), unit, 0.0)

    @dispatch_by_array_type(3)
    def values(self, scaled: Array, margin: Array | None, derivative: int) -> Array:
        """`margin` is in the data's units already."""
        if derivative:
            return scaled * self.unit(derivative) + (0 if margin is None else margin)
        fitted = self.support.clip(self.y_frame.restored(scaled))
        return fitted if margin is None else self.support.clip(fitted + margin)

    @dispatch_by_array_type()
    def observed(self, scaled: Array, errors: Array, level: Array) -> tuple[Array, Array]:
        """The ends of a prediction interval. A discrete y's are values that it can take."""
        xp, (low, high, step) = get_namespace(self, errors), (part[None] for part in self.support)
        mean, rare = self.values(scaled, None, 0), step * (1 - level) / 2
        ends = mean[None] + errors * self.y_frame.scale[None, None]
        origin = xp.where(step > 0, low, 0.0)[None]
        whole = origin + step[None] * xp.round(divide_or_zero(ends - origin, step[None]))
        ends = self.support.clip(xp.where(step[None] > 0, whole, ends))
        # Any event that is likely enough must be inside, however the residuals are shaped.
        binary = high < np.inf
        least = xp.where(binary, xp.where(high - mean > rare, low, high), ends[0])
        greatest = xp.where(binary, low, ends[1])
        return least, xp.where(mean - low > rare, xp.maximum(greatest, low + step), greatest)

    @dispatch_by_array_type(3)
    def bandwidths(self, scaled: Array, stretch: Array | None, shape: tuple[int, ...]) -> Array:
        units = self.x_scale if stretch is None else self.x_scale / stretch
        widths = scaled[:, None] * units[None, :, None]
        m, d, k = len(scaled), len(units), len(self.y_frame.scale)
        widths = get_namespace(self).broadcast_to(widths, (m, d, k)).reshape(m, d * k)
        return self.shaped(widths, self.status, shape)
