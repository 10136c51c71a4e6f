"""The values that a response can take, as far as its data show: two, the counts, or any."""

from typing import NamedTuple

import numpy as np

from jboot._core.arrays import Array, get_namespace, stop_gradient
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.tracing import may_be_true
from jboot.smoothing.rows import Frame, limits_of


class Support(NamedTuple):
    """For each curve the limits, which may be infinite, and the step between values, or 0."""

    low: Array
    high: Array
    step: Array

    @staticmethod
    def of(y: Array, masses: Array | None) -> Support:
        """The first rows mostly show that y is continuous, and save looking at all."""
        if masses is not None or len(y) < 3 or may_be_true(_may_be_discrete(y[:3])):
            return _support(y, masses)
        return _unbounded(y[0])

    def lifted(self) -> Support:
        """The same curves with no limits."""
        return _unbounded(self.step)

    @dispatch_by_array_type()
    def scaled(self, frame: Frame) -> Support:
        low, high = ((end - frame.centre) / frame.scale for end in self[:2])
        return stop_gradient(Support(low, high, self.step / frame.scale))

    def clip(self, values: Array) -> Array:
        """`values` (..., curves), held within the limits."""
        xp, shape = get_namespace(self, values), (*[1] * (values.ndim - 1), -1)
        low, high = self.low.reshape(shape), self.high.reshape(shape)
        return xp.where(values < low, low, xp.where(values > high, high, values))


@dispatch_by_array_type()
def _may_be_discrete(y: Array) -> Array:
    alike = (y[0] == y[1]) | (y[1] == y[2]) | (y[2] == y[0])

    return get_namespace(y).asarray((alike | (y[0] % 1 == 0)).any())


@dispatch_by_array_type()
def _unbounded(row: Array) -> Support:
    zero = get_namespace(row).zeros_like(row)
    return Support(zero - np.inf, zero + np.inf, zero)


@dispatch_by_array_type()
def _support(y: Array, masses: Array | None) -> Support:
    y = stop_gradient(y)
    xp, (low, high) = get_namespace(y, masses), limits_of(y, masses)

    def throughout(holds: Array) -> Array:
        return xp.all(holds if masses is None else holds | (masses[:, None] == 0), axis=0)

    # A constant 0 or 1 is an event that never, or always, happened.
    steady = low >= high
    binary = xp.where(
        steady, (low == 0) | (low == 1), throughout((y == low[None]) | (y == high[None]))
    )
    low, high = xp.where(steady, 0.0, low), xp.where(steady, 1.0, high)
    counts = (low >= 0) & ~steady & throughout(y == xp.round(y))
    return Support(
        xp.where(binary, low, xp.where(counts, 0.0, -np.inf)),
        xp.where(binary, high, np.inf),
        xp.where(binary, high - low, counts.astype(y.dtype)),
    )
