"""Random row indices, several per Threefry block; `jax.random.randint` uses two blocks for one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from jboot._core.arrays import Array, Scalar, get_padded_size, take
from jboot._core.devices import dispatch_by_backend

MULTIPLIERS = ("rademacher", "mammen", "webb")
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_VECTOR_WIDTH = 16  # XLA vectorises the generator only over whole registers
# (maximum row count, draws per 64-bit block), so that rows ** draws is far below 2⁶⁴.
_DRAWS_PER_BLOCK = ((1024, 4), (12288, 3), (float("inf"), 2))


def wrap_key(key_data: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(key_data), impl="threefry2x32")


@functools.cache
def get_key_shape() -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((), jax.eval_shape(wrap_key, np.zeros(2, np.uint32)).dtype)


def derive_key(key_data: Array, index: Scalar) -> jax.Array:
    """Return the key of replicate `index`, which is independent of batches and devices."""
    return jax.random.fold_in(wrap_key(key_data), index)


def _multiply_high(left: Array, right: Array, is_short: bool) -> Array:
    """Return the upper 32 bits of a product without 64-bit integers. A short `right` is < 2¹⁶."""
    left_low, left_high = left & 0xFFFF, left >> 16
    if is_short:
        return (left_high * right + (left_low * right >> 16)) >> 16
    right_low, right_high = right & 0xFFFF, right >> 16
    middle = left_high * right_low + (left_low * right_low >> 16)
    carry = ((middle & 0xFFFF) + left_low * right_high) >> 16
    return left_high * right_high + (middle >> 16) + carry


def _draw_digits(key: Array, size: int, bound: Scalar, stream: Scalar, digits: int) -> list[Array]:
    """Draw at least `size` uniform int32 in [0, bound), as `digits` arrays of equal length.

    Each 64-bit block of the generator is read as a fraction, whose first `digits` digits in base
    `bound` are as many draws, uniform to within a relative bound ** digits / 2⁶⁴. Padding `size`
    only appends draws. The streams of one key are independent.
    """
    key_data = jax.random.key_data(key)
    block_count = _VECTOR_WIDTH * -(-get_padded_size(size) // (digits * _VECTOR_WIDTH))
    # JAX's `split` and `fold_in` use counters whose upper half is 0, so these never collide.
    upper = jnp.full(block_count, jnp.asarray(stream).astype(np.uint32) | np.uint32(1 << 31))
    # Adding 0 batches both halves alike, which the primitive requires under vmap.
    lower = jnp.arange(block_count, dtype=np.uint32) + 0 * upper
    high, low = threefry2x32_p.bind(key_data[0], key_data[1], upper, lower)
    bound = jnp.asarray(bound).astype(np.uint32)
    if bound.ndim:
        bound = jnp.pad(bound, (0, digits * block_count - size)).reshape(digits, block_count)
    draws = []
    for digit in range(digits):
        base = bound[digit] if bound.ndim else bound
        carry = _multiply_high(low, base, digits > 2)
        fraction = high * base + carry
        draws.append(_multiply_high(high, base, digits > 2) + (fraction < carry).astype(np.uint32))
        high, low = fraction, low * base
    return [part.astype(np.int32) for part in draws]


def draw_integers(
    key: Array, size: int, bound: Scalar, stream: Scalar = 0, digits: int = 2
) -> jax.Array:
    """Draw `size` uniform int32 in [0, bound), where `bound` is a scalar or has shape (size,)."""
    return jnp.concatenate(_draw_digits(key, size, bound, stream, digits))[:size]


def draw_integer_sequence(key: Array, size: int, bound: Scalar, stream: Scalar = 0) -> jax.Array:
    """Draw like `draw_integers`, in an order in which any larger `size` only appends draws."""
    return jnp.stack(_draw_digits(key, size, bound, stream, 2), axis=1).reshape(-1)[:size]


def _draw_row_parts(key: Array, size: int, n: Scalar) -> list[Array]:
    digits = next(count for max_rows, count in _DRAWS_PER_BLOCK if size <= max_rows)
    return _draw_digits(key, size, n, 0, digits)


def draw_rows(key: Array, size: int, n: Scalar) -> jax.Array:
    """Draw `size` indices with replacement from `n <= size` rows."""
    return jnp.concatenate(_draw_row_parts(key, size, n))[:size]


def sum_drawn_rows(key: Array, values: Array, n: Scalar) -> jax.Array:
    """Sum the padded `values` over the first `n` indices of `draw_rows`."""

    def sum_parts(parts: list[Array]) -> jax.Array:
        masks = jnp.arange(len(parts) * len(parts[0]), dtype=np.int32).reshape(len(parts), -1) < n
        pairs = zip(masks, parts, strict=True)
        terms = [jnp.where(mask, take(values, rows), 0) for mask, rows in pairs]
        return functools.reduce(jnp.add, terms).sum()

    # A CPU is twice as fast with the parts concatenated, and a GPU with them separate.
    parts = _draw_row_parts(key, len(values), n)
    return dispatch_by_backend(lambda parts: sum_parts([jnp.concatenate(parts)]), sum_parts, parts)


def count_rows(rows: Array, size: int, increments: Scalar = 1.0) -> jax.Array:
    """Count how often each of `size` indices occurs in `rows`."""
    reference = jnp.zeros(size).at[rows]
    return reference.add(increments, mode="promise_in_bounds", wrap_negative_indices=False)


def draw_multipliers(key: Array, size: int, distribution: str) -> jax.Array:
    """Draw wild-bootstrap multipliers, which have mean 0 and variance 1."""
    if distribution == "mammen":
        is_negative = draw_integers(key, size, 1 << 24) < round(_GOLDEN_RATIO / 5**0.5 * (1 << 24))
        return jnp.where(is_negative, 1 - _GOLDEN_RATIO, _GOLDEN_RATIO).astype(float)
    magnitudes = np.sqrt([0.5, 1.0, 1.5] if distribution == "webb" else [1.0])
    values = jnp.asarray(np.concatenate([-magnitudes, magnitudes]), dtype=float)
    return values[draw_integers(key, size, len(values))]
