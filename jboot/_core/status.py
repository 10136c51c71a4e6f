"""The status of a result, and checks that raise on concrete values but set it on traced ones."""

import enum
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, Scalar, get_namespace
from jboot._core.tracing import is_traced


class Status(enum.IntFlag):
    """The bits of a result's `status`, which is 0 if no problem was detected.

    Example:
        >>> import jboot
        >>> boot = jboot.bootstrap(0, jboot.stats.mean, [2.0, 2.0, 2.0])
        >>> bool(boot.status & jboot.Status.DEGENERATE)
        True
    """

    OK = 0
    NON_FINITE_INPUT = 1
    INVALID_ARGUMENT = 2
    UNIDENTIFIED = 4
    EXACT_FIT = 8
    NOT_CONVERGED = 16
    DEGENERATE = 32
    FAILED_REPLICATES = 64
    TOO_FEW_RESAMPLES = 128
    GRID_EDGE = 256
    WIDENED_WINDOW = 512
    LOST_PRECISION = 1024  # occurs only in statuses that checkpoints of release 0.2 hold
    DEPENDENT_ERRORS = 2048
    BIASED_REPLICATES = 4096
    TOO_FEW_CLUSTERS = 8192


_DESCRIPTIONS = {
    Status.NON_FINITE_INPUT: "the data hold NaN or inf",
    Status.INVALID_ARGUMENT: "a weight, level, bandwidth or other setting is out of range",
    Status.UNIDENTIFIED: "the data do not identify a coefficient (collinear or constant columns)",
    Status.EXACT_FIT: "exact fit: the kept points lie on one plane, so the scale is 0",
    Status.NOT_CONVERGED: "the iteration stopped before it converged",
    Status.DEGENERATE: "all replicates of a component are equal",
    Status.FAILED_REPLICATES: "some replicates, or the estimate, are not finite",
    Status.TOO_FEW_RESAMPLES: "too few resamples for the level asked",
    Status.GRID_EDGE: "the best bandwidth is on the edge of the grid",
    Status.WIDENED_WINDOW: "a window with too few distinct x was widened",
    Status.LOST_PRECISION: "the data's offset is too large for their float type",
    Status.DEPENDENT_ERRORS: "the errors look dependent along x or the rows; pass a scheme",
    Status.BIASED_REPLICATES: "the replicates are centred far from the estimate",
    Status.TOO_FEW_CLUSTERS: "one cluster determines a component, so its variance is unknown",
}
_INVALID_INPUT = int(Status.NON_FINITE_INPUT | Status.INVALID_ARGUMENT)

OK: Array = np.int32(0)  # type: ignore[assignment]  # a scalar, which `|` treats as an array


class BootstrapWarning(UserWarning):
    """An interval is based on failed, biased or too few replicates.

    Example:
        >>> import warnings, jboot
        >>> with warnings.catch_warnings(action="ignore", category=jboot.BootstrapWarning):
        ...     interval = jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6], 9).interval()
    """


def explain(status: Array) -> str:
    """Describe a status in words.

    Args:
        status: The `status` of a result, or of a batch of results.

    Returns:
        "ok", or a description of each bit that is set. For a batch, each has its count.

    Example:
        >>> import jboot
        >>> jboot.explain([0, jboot.Status.NON_FINITE_INPUT])
        'the data hold NaN or inf (1 of 2)'
    """
    bits = np.asarray(status)
    descriptions = [
        description + (f" ({count} of {bits.size})" if bits.ndim else "")
        for bit, description in _DESCRIPTIONS.items()
        if (count := np.count_nonzero(bits & int(bit)))
    ]
    return "; ".join(descriptions) or "ok"


def flag_status(condition: Array | np.bool_, bit: Status) -> Array:
    """Return `bit` where `condition` holds, else 0."""
    return get_namespace(condition).asarray(condition).astype(np.int32) * np.int32(bit)


def set_nan_if_invalid(values: Array, status: Array) -> Array:
    """Return `values`, or NaN if `status` reports invalid input."""
    xp = get_namespace(values, status)
    if xp is np and not np.count_nonzero(status):  # saves a copy
        return values[()]
    return xp.where((status & _INVALID_INPUT) != 0, np.nan, values)[()]


def require(
    is_valid: Scalar | np.bool_,
    message: str | Callable[[], str],
    bit: Status = Status.INVALID_ARGUMENT,
) -> Array:
    """Raise `ValueError(message)` unless all of `is_valid` holds. If it is traced, return `bit`."""
    if is_valid is True or is_valid is np.True_:
        return OK
    if is_traced(is_valid):
        return flag_status(~jnp.all(is_valid), bit)
    if not np.asarray(is_valid).all():
        raise ValueError(message if isinstance(message, str) else message())
    return OK


def require_single(status: Array) -> None:
    """Reject a batch of results, on which a method would confuse the axes."""
    require(not np.ndim(status), "this is a batch of results; call the method inside jax.vmap")
