"""`BootstrapResult.map`: a user's function of a statistic, and the source of the mapped result.

Values are flattened to (..., k). NumPy values are mapped in float64, whichever library the
function is written in.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jboot._core.arrays import (
    Array,
    PyTree,
    cast_to_float,
    compute_norm,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    get_jax_leaves,
    get_namespace,
    stop_gradient,
    suppress_float_warnings,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.devices import get_committed_device
from jboot._core.functions import check_unchanged, use_full_precision
from jboot._core.precision import use_x64
from jboot._core.pytree import (
    StaticReference,
    TreeLayout,
    flatten_tree,
    pytree_dataclass,
    static_field,
)
from jboot._core.status import require
from jboot._core.tracing import (
    convert_to_input_array_type,
    copy_to_host,
    is_traced,
    is_under_transformation,
    may_be_true,
)
from jboot._resampling.intervals import Distribution
from jboot._resampling.source import InnerSummary, Source

# In standard errors: short enough to be local, and long enough for a second difference to survive
# a large offset.
_FINITE_DIFFERENCE_STEP = 1 / 32


def _map_in_python(function: Callable[..., PyTree], values: PyTree) -> PyTree:
    leaves, structure = flatten_tree(jax.tree.map(np.array, copy_to_host(values)))  # writable
    outputs = [function(structure.unflatten(row)) for row in zip(*leaves, strict=True)]
    xp = jnp if is_traced(outputs[0]) else np
    return jax.tree.map(lambda *parts: xp.asarray(parts, dtype=float), *outputs)


def _map_in_jax(function: Callable[..., PyTree], values: PyTree) -> PyTree:
    if isinstance(function, np.ufunc):
        function = getattr(jnp, function.__name__, function)
    try:
        with use_full_precision():
            return jax.vmap(lambda value: jax.tree.map(cast_to_float, function(value)))(values)
    except (TypeError, IndexError) as error:  # the base classes of JAX's tracing errors
        if not is_traced(values):
            return _map_in_python(function, values)
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            raise ValueError(
                "function cannot be traced by JAX, as jit, vmap and grad need: write it with "
                "jax.numpy, and replace `if` and boolean indexing by jnp.where"
            ) from error
        raise


def _map_rows(function: Callable[..., PyTree], values: PyTree) -> PyTree:
    """Apply `function` along the first axis of `values`, and keep their array library."""
    if get_jax_leaves(values):
        outputs = _map_in_jax(function, values)
        device = get_committed_device(values)
        return outputs if get_jax_leaves(outputs) else jax.device_put(outputs, device)
    with use_x64(True):
        returns_jax = get_jax_leaves(function(jax.tree.map(lambda leaf: leaf[0].copy(), values)))
        return copy_to_host((_map_in_jax if returns_jax else _map_in_python)(function, values))


@dispatch_by_array_type()
def _choose_fill_values(replicates: Array) -> Array:
    """Return (3, k): a random point in each component's range, and the two ends of that range."""
    xp = get_namespace(replicates)
    is_finite = xp.isfinite(replicates)
    low = xp.where(is_finite.any(axis=0), xp.where(is_finite, replicates, xp.inf).min(axis=0), 0.25)
    high = xp.where(is_finite, replicates, -xp.inf).max(axis=0)
    high = xp.where(high > low, high, xp.where(low == 0, 0.5, low / 2))
    fractions = cast_to_float(np.random.default_rng(0).uniform(size=len(low)), xp)
    return xp.stack([low + fractions * (high - low), low, high])


@pytree_dataclass
class Transform:
    """A composition of users' functions, from the k components of a statistic to m."""

    estimate: Array  # (k,)
    replicates: Array  # (B, k)
    functions: tuple[StaticReference, ...] = static_field()
    input_layout: TreeLayout = static_field()
    output_layout: TreeLayout = static_field()

    @staticmethod
    def from_function(function: Callable[..., PyTree], estimate: PyTree, replicates: PyTree) -> Any:
        layout = TreeLayout.from_tree(estimate)
        point, rows = layout.flatten(estimate), layout.flatten(replicates)
        xp = get_namespace(point, rows)
        example = xp.where(xp.isfinite(point), point, _choose_fill_values(stop_gradient(rows))[0])
        output = TreeLayout.from_tree(_map_rows(function, layout.unflatten(example[None])), 1)
        require(bool(output.shapes), "function must return an array or a pytree of arrays")
        return Transform(point, rows, (StaticReference(function),), layout, output)

    def _apply_functions(self, rows: Array) -> Array:
        values = self.input_layout.unflatten(rows)
        for function in self.functions:
            values = _map_rows(function.value, values)
        return self.output_layout.flatten(values)

    @suppress_float_warnings
    def __call__(self, points: Array) -> Array:
        """Map `points` (..., k) to (..., m).

        NaN does not propagate correctly: `b > 0` hides it, and `contrasts @ b` spreads it to every
        output. So an output is NaN if it depends on the values that fill the failed inputs.
        """
        rows = points.reshape(-1, points.shape[-1])
        has_failed = ~get_namespace(rows).isfinite(rows)
        if not may_be_true(has_failed.any()):
            return self._apply_functions(rows).reshape(*points.shape[:-1], -1)
        fills = _choose_fill_values(stop_gradient(self.replicates))
        xp = get_namespace(rows, fills)
        values, low, high = (
            self._apply_functions(xp.where(has_failed, x[None], rows)) for x in fills
        )
        is_valid = (values == low) & (values == high) | ~has_failed.any(axis=1, keepdims=True)
        return get_namespace(values).where(is_valid, values, np.nan).reshape(*points.shape[:-1], -1)

    def map_tree(self, values: PyTree) -> PyTree:
        return self.output_layout.unflatten(self(self.input_layout.flatten(values)))

    @suppress_float_warnings
    def differentiate_along(self, points: Array, directions: Array) -> tuple[Array, Array]:
        """Return two derivatives (..., m) along `directions` about one standard error long."""
        xp = get_namespace(points, directions)
        points, directions = xp.broadcast_arrays(points, xp.nan_to_num(directions))

        def compute_slope(at: Array) -> Array:
            return jax.jvp(self, (at,), (directions,))[1]

        if xp is jnp:
            try:
                return jax.jvp(compute_slope, (points,), (directions,))
            except ValueError:  # the function is written in NumPy
                if is_under_transformation():
                    raise
        h, points, directions = _FINITE_DIFFERENCE_STEP, *copy_to_host((points, directions))
        below, at, above = copy_to_host(self)(
            np.stack([points + s * directions for s in (-h, 0, h)])
        )
        return (above - below) / (2 * h), ((above - at) - (at - below)) / h**2

    def compute_jacobian(self, point: Array, standard_errors: Array) -> Array:
        """Return the Jacobian (m, k) at `point` (k,)."""
        xp = get_namespace(point, standard_errors)
        steps = xp.nan_to_num(stop_gradient(standard_errors))
        slopes, _ = self.differentiate_along(point[None], xp.diag(steps))
        return divide_or_zero(slopes, steps[:, None]).T


@pytree_dataclass
class TransformedSource(Source):
    """The source of `transform` of the statistic of `source`."""

    source: Source
    transform: Transform
    estimate: Array  # (m,), at the time of `map`

    @staticmethod
    def from_source(source: Source, transform: Transform, estimate: Array) -> TransformedSource:
        if isinstance(source, TransformedSource):
            functions, layout = (
                source.transform.functions + transform.functions,
                transform.output_layout,
            )
            transform = dataclasses.replace(
                source.transform, functions=functions, output_layout=layout
            )
            source = source.source
        return TransformedSource(source, transform, estimate)

    def get_checked_transform(self) -> Transform:
        check_unchanged(self.transform(self.transform.estimate), self.estimate, "map's function")
        return self.transform

    def _flatten_input(self, values: PyTree) -> Array:
        values = convert_to_input_array_type(values, self.transform.estimate)
        return self.transform.input_layout.flatten(values)

    def compute_influences(self) -> PyTree | None:
        if (influences := self.source.compute_influences()) is None:
            return None
        transform, flat = self.get_checked_transform(), self._flatten_input(influences)
        flat = get_namespace(flat).nan_to_num(flat)
        jacobian = transform.compute_jacobian(transform.estimate, compute_norm(flat))
        return transform.output_layout.unflatten(dot(flat, jacobian.T))

    def compute_acceleration(self) -> PyTree | None:
        if self.estimate.ndim > 1:  # a batch of results
            return jax.vmap(Source.compute_acceleration)(self)
        return Source.compute_acceleration(self)

    def compute_centre_shift(self) -> PyTree | None:
        if self.estimate.ndim > 1:
            return jax.vmap(TransformedSource.compute_centre_shift)(self)
        if (shift := self.source.compute_centre_shift()) is None:
            return None
        transform = self.get_checked_transform()
        centre = transform(transform.estimate + self._flatten_input(shift))
        return transform.output_layout.unflatten(centre - self.estimate)

    def compute_component_dof(self) -> PyTree:
        transform = self.transform
        errors = Distribution.from_replicates(
            transform.replicates, transform.estimate
        ).standard_error
        jacobian = transform.compute_jacobian(transform.estimate, errors)
        dof = self.source.compute_degrees_of_freedom(get_namespace(jacobian).nan_to_num(jacobian))
        return transform.output_layout.unflatten(convert_to_input_array_type(dof, self.estimate))

    def compute_standard_errors(self, count: int) -> tuple[PyTree, PyTree] | None:
        """Apply the delta method, with the correlation matrix of the replicates."""
        if (input_errors := self.source.compute_standard_errors(count)) is None:
            return None
        transform = self.get_checked_transform()
        in_resamples, in_data = map(self._flatten_input, input_errors)
        xp, k = get_namespace(transform, in_data), len(transform.estimate)
        deviations = Distribution.from_replicates(
            transform.replicates, transform.estimate
        ).deviations
        scores = divide_or_zero(deviations, compute_norm(deviations)[None])
        correlation = xp.where(np.eye(k, dtype=bool), 1.0, dot(scores.T, scores))
        points = xp.concatenate([transform.replicates, transform.estimate[None]])
        steps = xp.concatenate([in_resamples, in_data[None]])[:, None] * xp.eye(k)[None]
        slopes, _ = transform.differentiate_along(points[:, None], steps)  # (B + 1, k, m)
        errors = compute_safe_sqrt((slopes * dot(correlation[None], slopes)).sum(axis=1))
        unflatten = transform.output_layout.unflatten
        return unflatten(errors[:-1]), unflatten(errors[-1])

    def compute_nested(self, count: int, inner_count: int, summary: InnerSummary | None) -> PyTree:
        assert summary is not None  # transforms are composed, so none is the source of another
        inner = self._flatten_input(self.source.compute_nested(count, inner_count, None))
        values = self.get_checked_transform()(inner).swapaxes(0, 1)
        return self.transform.output_layout.unflatten(summary(values, self.estimate[None]))

    def get_weighted_statistic(self) -> tuple[Callable[[Array], PyTree], int, Any]:
        return self.source.get_weighted_statistic()

    def get_regression(self) -> Any:
        return self.source.get_regression()
