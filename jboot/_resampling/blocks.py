"""Block schemes for time series."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import Array, PyTree, dot, take
from jboot._core.devices import materialize_array
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import draw_integer_sequence
from jboot._core.sorting import compute_exclusive_cumsum
from jboot._core.status import require
from jboot._core.tracing import get_concrete_value
from jboot._core.validation import as_scalar
from jboot._resampling.jackknife import Deletions, create_series_deletions
from jboot._resampling.schemes import JackknifeScheme, Scheme, get_row_count

# An automatic length is at least this multiple of n^⅓, since the joins between blocks bias any
# statistic of lags; and at most this fraction of n, so that a resample has several blocks.
_MIN_LENGTH_FACTOR, _MAX_LENGTH_FRACTION = 1.5, 1 / 6


def get_automatic_length_range(n: int) -> tuple[int, int]:
    max_length = max(round(_MAX_LENGTH_FRACTION * n), 1)
    min_length = max(round(_MIN_LENGTH_FACTOR * n ** (1 / 3)), 2 * create_series_deletions(n).size)
    return min(min_length, max_length), max_length


@pytree_dataclass
class _BlockScheme(Scheme):
    block_length: Any = static_field(default=None)

    def prepare(self, data: PyTree, row_mask: Array | None) -> BlockSampler:
        return self._create_sampler(get_row_count(data))

    def indices(self, key: Array, n: int) -> Array:
        return self._create_sampler(n).indices(key, n)

    def _create_sampler(self, n: int) -> BlockSampler:
        kinds = (MovingBlock, CircularBlock, Stationary)
        kind = next(kind.__name__ for kind in kinds if isinstance(self, kind))
        if self.block_length is None:
            min_length = get_automatic_length_range(n)[0]
            return BlockSampler(np.float32(min_length), kind, min_length, is_automatic=True)
        length = as_scalar(self.block_length, "block_length").astype(np.float32)
        BlockSampler(length, kind).status(n)
        return BlockSampler(
            length, kind, 1 << int(get_concrete_value(length) or 1).bit_length() - 1
        )


@pytree_dataclass
class MovingBlock(_BlockScheme):
    """Draws overlapping blocks of consecutive rows.

    The default interval is "widened": it allows for the dependence that blocks of any length miss.

    Args:
        block_length: The rows per block. By default it follows from the autocorrelation of the
            statistic's influence values.

    Example:
        >>> import jboot
        >>> scheme = jboot.schemes.MovingBlock(4)
        >>> float(jboot.bootstrap(0, jboot.stats.mean, list(range(24)), 99, scheme).block_length)
        4.0
    """


@pytree_dataclass
class CircularBlock(_BlockScheme):
    """Like `MovingBlock`, but blocks wrap around the end, so that all rows are equally likely.

    Args:
        block_length: The rows per block; automatic by default.

    Example:
        >>> import jboot
        >>> scheme = jboot.schemes.CircularBlock()
        >>> jboot.bootstrap(0, jboot.stats.mean, list(range(24)), 99, scheme).default_method
        'widened'
    """


@pytree_dataclass
class Stationary(_BlockScheme):
    """Like `CircularBlock`, but the block lengths are geometric.

    Args:
        block_length: The mean length, which may be fractional; automatic by default.

    Example:
        >>> import jboot
        >>> scheme = jboot.schemes.Stationary(2.5)
        >>> float(jboot.bootstrap(0, jboot.stats.mean, list(range(24)), 99, scheme).block_length)
        2.5
    """


@pytree_dataclass
class BlockSampler(JackknifeScheme):
    """A prepared block scheme. Its `length` is an array, so that lengths share programs."""

    length: Any
    kind: str = static_field()  # the name of the public class
    min_length: int = static_field(default=1)  # a lower bound, which determines the shapes
    is_automatic: bool = static_field(default=False)

    default_method = "widened"
    is_centred = False

    @property
    def is_geometric(self) -> bool:
        return self.kind == "Stationary"

    def status(self, n: int) -> Array:
        length = self.length
        message = f"block_length must satisfy 1 <= block_length < {n}, the row count; got {length}"
        status = require((length >= 1) & (length < n), message)
        is_integer = (length % 1 == 0) | self.is_geometric
        return status | require(is_integer, f"block_length must be an integer; got {length}")

    def deletions(self, n: int) -> Deletions:
        return create_series_deletions(n)

    def indices(self, key: Array, n: int) -> Array:
        if self.is_geometric:
            return materialize_array(_wrap_rows(self._draw_geometric_blocks(key, n), n))
        length, wraps = jnp.clip(self.length, 1, n).astype(np.int32), self.kind == "CircularBlock"
        starts = draw_integer_sequence(
            key, -(-n // self.min_length), n if wraps else n - length + 1
        )
        positions = jnp.stack(jnp.divmod(jnp.arange(n, dtype=np.int32), length))
        blocks, offsets = materialize_array(positions)
        rows = take(materialize_array(starts), blocks) + offsets
        return _wrap_rows(rows, n) if wraps else rows

    def _draw_geometric_blocks(self, key: Array, n: int) -> Array:
        # Fewer than one resample in 10¹⁰ needs more blocks; its last block then runs to the end.
        expected_count = n / self.min_length
        count = min(n, int(expected_count + 6.5 * expected_count**0.5 + 8))
        uniform = (draw_integer_sequence(key, count, 2**23, 1).astype(np.float32) + 0.5) / 2**23
        rate = jnp.log1p(-1 / jnp.clip(self.length, 1, n))
        dtype = np.float32 if n <= 65536 else np.int32  # floats add faster, while they are exact
        lengths = jnp.minimum(1 + jnp.floor(jnp.log(uniform) / rate), n).astype(dtype)
        boundaries = jnp.asarray(_compute_cumsum(lengths) - lengths)
        if dtype is np.int32:  # sums far beyond the end overflow
            boundaries = jax.lax.cummax(boundaries)
        boundaries = jnp.minimum(boundaries, n).astype(np.int32)
        # A row is its position plus its block's shift, which changes at each boundary.
        changes = jnp.diff(draw_integer_sequence(key, count, n) - boundaries, prepend=0)
        changes = jnp.zeros(n, dtype).at[boundaries].add(changes.astype(dtype), mode="drop")
        return _compute_cumsum(changes).astype(np.int32) + jnp.arange(n, dtype=np.int32)


def _wrap_rows(rows: Array, n: int) -> Array:
    return jnp.where(rows >= n, rows - n, rows)


def _compute_cumsum(values: Array, width: int = 32) -> Array:
    """Compute `cumsum` by triangular products, which is several times faster on a CPU."""
    table = jnp.pad(values, (0, -len(values) % width)).reshape(-1, width)
    sums = dot(table, np.tri(width, dtype=values.dtype).T)
    return (sums + compute_exclusive_cumsum(sums[:, -1:])).reshape(-1)[: len(values)]
