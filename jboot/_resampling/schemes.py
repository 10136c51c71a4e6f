"""The base class of resampling schemes, and the schemes without groups or blocks."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from jboot._core.arrays import Array, PyTree, take
from jboot._core.functions import TracedFunction, get_shapes, trace_function
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.random import count_rows, draw_integers, draw_rows, get_key_shape
from jboot._core.status import OK, require
from jboot._core.validation import as_count
from jboot._resampling.jackknife import Deletions, create_row_deletions


def get_row_count(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


class Scheme:
    """The base class. Override `indices` to select rows, or `resample` to generate new data.

    Both run under `jit` and `vmap`, so the shapes that they return must not depend on the key.

    Example:
        >>> import jax, jboot
        >>> class Half(jboot.schemes.Scheme):
        ...     def indices(self, key, n):
        ...         return jax.random.permutation(key, n)[: n // 2]
        >>> jboot.bootstrap(0, lambda x: x[0] * 0 + len(x), [1, 2, 3, 4], 2, Half()).replicates
        array([2., 2.])
    """

    default_method: ClassVar[str] = "percentile"
    refused: ClassVar[tuple[str, ...]] = ("bca", "abc")  # interval methods
    reason: ClassVar[str] = "it defines no jackknife, so there is no acceleration; use 'bc'"
    is_centred: ClassVar[bool] = False  # whether replicates should centre on the estimate

    def indices(self, key: Array, n: int) -> Array:
        """Select the rows of one resample.

        Args:
            key: The resample's JAX random key.
            n: The row count of the data.

        Returns:
            Integers in [0, n).
        """
        raise ValueError(f"this call needs row indices, which scheme {type(self).__name__} lacks")

    def resample(self, key: Array, data: PyTree) -> PyTree:
        """Draw one resample.

        Args:
            key: The resample's JAX random key.
            data: A pytree of arrays with a common first axis.

        Returns:
            A pytree with the structure of `data`.
        """
        rows = self.indices(key, get_row_count(data))
        return jax.tree.map(lambda leaf: take(leaf, rows), data)

    def weights(self, key: Array, data: PyTree) -> PyTree:
        """Draw one resample for `weighted=True`.

        Args:
            key: The resample's JAX random key.
            data: A pytree of arrays with a common first axis.

        Returns:
            Row weights that sum to 1.
        """
        rows = self.indices(key, get_row_count(data))
        return count_rows(rows, get_row_count(data)) / len(rows)

    # The remaining methods connect the built-in schemes to the engine.

    def shapes(self, data: PyTree) -> PyTree:
        return data  # those of a resample, given those of the data

    def prepare(self, data: PyTree, row_mask: Array | None) -> Scheme:
        return self  # validated for `data`; `row_mask` marks the rows that `nan_policy` retained

    def status(self, n: int) -> Array:
        return OK  # of settings that are traced, and so could not raise

    def deletions(self, n: int) -> Deletions | None:
        return None

    def shrinkage(self, n: int) -> float:
        return 1.0  # scales the spread of the replicates to that for n rows

    @property
    def needs_weights(self) -> str | None:
        return None  # or why a program can represent a resample only by weights


class JackknifeScheme(Scheme):
    default_method = "bca"
    refused: ClassVar[tuple[str, ...]] = ("abc",)
    reason = "ABC expands the statistic around one sample of independent rows; use 'bca'"
    is_centred = True

    def deletions(self, n: int) -> Deletions:
        return create_row_deletions(n)


@pytree_dataclass
class Iid(JackknifeScheme):
    """Draws n rows with replacement. For a regression fit, the rows are pairs (x, y).

    Example:
        >>> import jboot
        >>> jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6], 99, jboot.schemes.Iid()).default_method
        'bca'
    """

    refused = ()

    def indices(self, key: Array, n: int) -> Array:
        return draw_rows(key, n, n)


@pytree_dataclass
class Independent(JackknifeScheme):
    """Resamples each member of a tuple or dict separately. Their sizes may differ.

    Example:
        >>> import jboot
        >>> data, scheme = ([4, 5, 9], [1, 3]), jboot.schemes.Independent()
        >>> float(jboot.bootstrap(0, lambda x, y: x.max() - y.max(), data, 99, scheme).estimate)
        6.0
    """

    def _map_samples(self, method: Callable[..., PyTree], key: Array, data: PyTree) -> PyTree:
        samples, structure = split_samples(data, self)
        keys = jax.random.split(key, len(samples))
        return structure.unflatten(map(method, keys, samples, strict=True))

    def resample(self, key: Array, data: PyTree) -> PyTree:
        return self._map_samples(Iid().resample, key, data)

    def weights(self, key: Array, data: PyTree) -> PyTree:
        return self._map_samples(Iid().weights, key, data)


def split_samples(data: PyTree, scheme: Scheme) -> tuple[list[PyTree], Any]:
    """Return the samples that `scheme` resamples separately, and the structure that joins them."""
    is_single = not isinstance(scheme, Independent)
    return jax.tree.flatten(data, is_leaf=lambda node: is_single or node is not data)


@pytree_dataclass
class MOutOfN(Scheme):
    """Draws m < n rows with replacement, for extremes and other non-smooth statistics.

    The replicates are moved towards the estimate by the factor (m / n) ** rate.

    Args:
        m: The row count of a resample.
        rate: The statistic's error decreases as n ** -rate.

    Example:
        >>> import jax.numpy as jnp, jboot
        >>> scheme = jboot.schemes.MOutOfN(3, rate=1)
        >>> jboot.bootstrap(0, jnp.max, list(range(9)), 99, scheme).default_method
        'basic'
    """

    m: int = static_field()
    rate: float = static_field(default=0.5)

    default_method = "basic"
    refused = ("bc", "bca", "abc", "studentized", "calibrated")
    reason = "its corrections assume resamples of the full size; use 'basic'"

    def prepare(self, data: PyTree, row_mask: Array | None) -> Scheme:
        m, n = as_count(self.m, "m"), get_row_count(data)
        require(m < n, f"m must be below {n}, the row count of data; got {m}")
        require(self.rate > 0, f"rate must be positive; got {self.rate}")
        return self

    def indices(self, key: Array, n: int) -> Array:
        return draw_integers(key, self.m, n)

    def shapes(self, data: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((self.m, *x.shape[1:]), x.dtype), data)

    def shrinkage(self, n: int) -> float:
        return float((self.m / n) ** self.rate)


@pytree_dataclass
class Subsampling(MOutOfN):
    """Like `MOutOfN` without replacement, and with the finite-population factor (1 - m/n) ** -½.

    Args:
        m: The row count of a resample.
        rate: The statistic's error decreases as n ** -rate.

    Example:
        >>> import jboot
        >>> scheme = jboot.schemes.Subsampling(3)
        >>> jboot.bootstrap(0, jboot.stats.median, list(range(9)), 99, scheme).scheme
        'Subsampling'
    """

    def indices(self, key: Array, n: int) -> Array:
        return jax.random.permutation(key, n)[: self.m]

    def shrinkage(self, n: int) -> float:
        return super().shrinkage(n) / (1 - self.m / n) ** 0.5


@pytree_dataclass
class Bayesian(Scheme):
    """Draws flat Dirichlet row weights. The statistic must take weights.

    Example:
        >>> import jboot
        >>> scheme = jboot.schemes.Bayesian()
        >>> jboot.bootstrap(0, lambda x, w: x @ w, [1, 2, 6], 99, scheme, weighted=True).scheme
        'Bayesian'
    """

    refused = ("bc", "bca", "abc", "studentized", "calibrated")
    reason = "its replicates are posterior draws, not resamples; use 'percentile'"
    is_centred = True

    @property
    def needs_weights(self) -> str:
        return "its weights are not integers"

    def weights(self, key: Array, data: PyTree) -> PyTree:
        draws = jax.random.exponential(key, (get_row_count(data),), np.float32).astype(float)
        return draws / draws.sum()


@pytree_dataclass
class Parametric(Scheme):
    """Generates new data from a model.

    Args:
        sample: `sample(key, data)` fits the model to `data` and draws one data set from it.

    Example:
        >>> import jax, jboot
        >>> def draw_exponential(key, x):
        ...     return x.mean() * jax.random.exponential(key, x.shape)
        >>> scheme = jboot.schemes.Parametric(draw_exponential)
        >>> jboot.bootstrap(0, jboot.stats.median, [1, 2, 6], 99, scheme).default_method
        'percentile'
    """

    sample: Callable[[Array, PyTree], PyTree] = static_field()

    def resample(self, key: Array, data: PyTree) -> PyTree:
        return self.sample(key, data)


@pytree_dataclass
class _TracedScheme(Scheme):
    """The draws of a user's scheme, traced for data of one shape."""

    traced_resample: TracedFunction | None
    traced_weights: TracedFunction | None
    stored_deletions: Deletions | None
    weights_reason: str | None = static_field()

    def resample(self, key: Array, data: PyTree) -> PyTree:
        return self.traced_resample and self.traced_resample(key, data)

    def weights(self, key: Array, data: PyTree) -> PyTree:
        return self.traced_weights and self.traced_weights(key, data)

    def shapes(self, data: PyTree) -> PyTree:
        return self.traced_resample and self.traced_resample.output_shapes

    def deletions(self, n: int) -> Deletions | None:
        return self.stored_deletions

    @property
    def needs_weights(self) -> str | None:
        return self.weights_reason


def runs_user_code(scheme: Scheme) -> bool:
    return isinstance(scheme, Parametric) or not type(scheme).__module__.startswith("jboot.")


def trace_scheme(scheme: Scheme, data: PyTree, weighted: bool) -> Scheme:
    """Return a scheme that can be a program's argument, with any user code as it is now."""
    if not runs_user_code(scheme):
        return scheme
    shapes, resample = (get_key_shape(), get_shapes(data)), None
    # With weights only nested intervals draw rows, so the scheme need not define them.
    with contextlib.suppress(*[ValueError] * weighted):
        resample = trace_function(scheme.resample, *shapes)
    weights = trace_function(scheme.weights, *shapes) if weighted else None
    deletions = scheme.deletions(get_row_count(data))
    return _TracedScheme(resample, weights, deletions, scheme.needs_weights)


def check_scheme(scheme: Any) -> Scheme:
    """Return `scheme`, or `Iid()` for None."""
    if not isinstance(scheme, Scheme | None):
        raise ValueError(f"scheme must be an instance from jboot.schemes; got {scheme!r}")
    return scheme or Iid()
