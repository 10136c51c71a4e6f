"""A traced statistic with its data and scheme, and the programs that evaluate it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jboot._core.arrays import Array, PyTree, Scalar, get_compute_dtype, get_namespace, take
from jboot._core.batching import map_items, vectorize_over
from jboot._core.compilation import jit_with_cache
from jboot._core.devices import get_device, target_device
from jboot._core.functions import TracedFunction, check_unchanged, get_shapes, trace_function
from jboot._core.precision import get_epsilon
from jboot._core.pytree import StaticReference, pytree_dataclass, static_field
from jboot._core.random import derive_key
from jboot._core.runner import BatchFunction, Runner
from jboot._core.status import require
from jboot._core.tracing import convert_to_input_array_type
from jboot._resampling.jackknife import Deletions, Jackknife, remove_rounding_noise
from jboot._resampling.relabeling import RelabelingCluster
from jboot._resampling.schemes import (
    Scheme,
    get_row_count,
    runs_user_code,
    split_samples,
    trace_scheme,
)
from jboot._resampling.source import InnerSummary, Source, check_nesting

_INNER_STREAM = 2**31 - 1  # above every replicate index


@pytree_dataclass
class Resampler:
    """Generates the statistic's arguments, `(data,)` or `(data, weights)`."""

    key_data: Array
    data: PyTree
    scheme: Scheme
    weighted: bool = static_field()

    def map_samples(self, function: Callable[[int, PyTree], PyTree]) -> PyTree:
        """Apply `function(index, sample)` to each independent sample of the data."""
        samples, structure = split_samples(self.data, self.scheme)
        return structure.unflatten(function(*pair) for pair in enumerate(samples))

    def draw_arguments(self, index: Scalar) -> tuple[PyTree, ...]:
        key = derive_key(self.key_data, index)
        if not self.weighted:
            return (self.scheme.resample(key, self.data),)
        return self.data, self.scheme.weights(key, self.data)

    def create_inner(self, index: Scalar) -> Resampler:
        """Return the resampler whose data are resample `index`."""
        key, scheme = derive_key(self.key_data, index), self.scheme
        key_data = jax.random.key_data(jax.random.fold_in(key, _INNER_STREAM))
        inner = scheme.reindex_to_resample(key) if isinstance(scheme, RelabelingCluster) else scheme
        return Resampler(key_data, scheme.resample(key, self.data), inner, self.weighted)

    def delete_unit(
        self, deletions: Deletions, sample_index: int, unit: Array
    ) -> tuple[PyTree, ...]:
        """Return the arguments without one jackknife unit of one sample."""

        def get_weights(index: int, sample: PyTree) -> Array:
            if index != sample_index:
                return _create_equal_weights(sample)
            mask = deletions.get_retained_mask(unit).astype(float)
            return jnp.zeros(len(mask)).at[deletions.order].set(mask) / mask.sum()

        def get_rows(index: int, sample: PyTree) -> PyTree:
            if index != sample_index:
                return sample
            return jax.tree.map(lambda x: take(x, deletions.get_retained_rows(unit)), sample)

        if self.weighted:
            return self.data, self.map_samples(get_weights)
        return (self.map_samples(get_rows),)

    def get_argument_shapes(self, sample_index: int = 0, deleted_count: int = 0) -> tuple[Any, ...]:
        def get_weight_shape(_: int, sample: PyTree) -> Any:
            return jax.ShapeDtypeStruct((get_row_count(sample),), get_compute_dtype())

        def get_sample_shapes(index: int, sample: PyTree) -> PyTree:
            n = get_row_count(sample) - deleted_count * (index == sample_index)
            return jax.tree.map(lambda x: x.update(shape=(n, *x.shape[1:])), get_shapes(sample))

        if self.weighted:
            return get_shapes(self.data), self.map_samples(get_weight_shape)
        return (self.map_samples(get_sample_shapes),)

    def trace_statistic(
        self, function: Callable[..., PyTree], shapes: Any = None
    ) -> TracedFunction:
        with target_device(get_device(self.data)):
            return trace_function(function, *shapes or self.get_argument_shapes())


def _create_equal_weights(sample: PyTree) -> Array:
    n = get_row_count(sample)
    return get_namespace(sample).full(n, 1 / n, float)


def get_full_arguments(data: PyTree, scheme: Scheme, weighted: bool) -> tuple[PyTree, ...]:
    """Return the statistic's arguments for the estimate."""
    samples, structure = split_samples(data, scheme)
    return (data, structure.unflatten(map(_create_equal_weights, samples))) if weighted else (data,)


def _evaluate_as_float(function: TracedFunction, *arguments: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(float), function(*arguments))


@jit_with_cache()
def _compute_estimate(resampler: Resampler, function: TracedFunction) -> PyTree:
    arguments = get_full_arguments(resampler.data, resampler.scheme, resampler.weighted)
    return _evaluate_as_float(function, *arguments)


def _compute_replicate(resampler: Resampler, function: TracedFunction, index: Array) -> PyTree:
    return _evaluate_as_float(function, *resampler.draw_arguments(index))


def _compute_replicates(arguments: PyTree, indices: Array) -> PyTree:
    return vectorize_over(functools.partial(_compute_replicate, *arguments), indices)


@functools.cache
def _get_nested_function(inner_count: int, summary: InnerSummary | None) -> BatchFunction:
    def summarize_resample(resampler: Resampler, function: TracedFunction, index: Array) -> PyTree:
        inner = resampler.create_inner(index)
        values = map_items(functools.partial(_compute_replicate, inner, function), inner_count)
        if summary is None:
            return values
        return jax.tree.map(summary, values, _compute_estimate(resampler, function))

    return lambda args, indices: vectorize_over(
        functools.partial(summarize_resample, *args), indices
    )


@functools.cache
def _get_jackknife_function(sample_index: int) -> BatchFunction:
    def evaluate_unit(resampler: Resampler, function: Any, deletions: Any, unit: Array) -> PyTree:
        return _evaluate_as_float(function, *resampler.delete_unit(deletions, sample_index, unit))

    return lambda args, indices: vectorize_over(functools.partial(evaluate_unit, *args), indices)


class Traces(NamedTuple):
    """One function, traced for the data and for a resample, whose shapes may differ."""

    on_data: TracedFunction
    on_resample: TracedFunction

    @staticmethod
    def from_function(function: Callable[..., PyTree], resampler: Resampler) -> Traces:
        shapes = resampler.get_argument_shapes()
        on_data = resampler.trace_statistic(function, shapes)
        if resampler.weighted or (drawn := resampler.scheme.shapes(shapes[0])) == shapes[0]:
            return Traces(on_data, on_data)
        return Traces(on_data, resampler.trace_statistic(function, (drawn,)))


@pytree_dataclass
class Experiment(Source):
    """Can draw any replicate again, with the functions as they were at the time of the call."""

    resampler: Resampler
    functions: tuple[StaticReference, ...]  # the statistic, `standard_error` and a user's scheme
    traces: tuple[Traces, Traces | None] | None = None  # of the first two
    estimate: PyTree = None

    @staticmethod
    def from_functions(resampler: Resampler, statistic: Any, standard_error: Any) -> Experiment:
        scheme = resampler.scheme if runs_user_code(resampler.scheme) else None
        return Experiment(
            resampler, tuple(map(StaticReference, (statistic, standard_error, scheme)))
        )

    def trace_functions(self) -> Experiment:
        """Trace the functions, unless the traces exist and suit the current precision."""
        resampler = self.resampler
        if self.traces and self.statistic.accepts_dtypes(*resampler.get_argument_shapes()):
            return self
        statistic, error, scheme = (reference.value for reference in self.functions)
        scheme = trace_scheme(scheme or resampler.scheme, resampler.data, resampler.weighted)
        resampler = dataclasses.replace(resampler, scheme=scheme)
        traces = Traces.from_function(statistic, resampler)
        estimate = _compute_estimate(resampler, traces.on_data)
        if self.estimate is not None:
            check_unchanged(estimate, self.estimate, "statistic")
        error_traces = error and Traces.from_function(error, resampler)
        estimate = convert_to_input_array_type(estimate, resampler.data)
        return Experiment(resampler, self.functions, (traces, error_traces), estimate)

    def __reduce__(self) -> tuple[Any, ...]:
        """Traces cannot be pickled, so the copy traces its functions again when it needs them."""
        scheme = self.functions[2].value or self.resampler.scheme
        resampler = dataclasses.replace(self.resampler, scheme=scheme)
        return Experiment, (resampler, self.functions, None, self.estimate)

    @property
    def data(self) -> PyTree:
        return self.resampler.data

    @property
    def statistic(self) -> TracedFunction:
        assert self.traces is not None
        return self.traces[0].on_data

    @property
    def epsilon(self) -> float:
        return get_epsilon(self.statistic.output_shapes if self.traces else self.data)

    def replace_scheme(self, scheme: Scheme) -> Experiment:
        return dataclasses.replace(
            self, resampler=dataclasses.replace(self.resampler, scheme=scheme)
        )

    def _run_batches(
        self, runner: Runner, function: BatchFunction, count: int, *arguments: Any, repeats: int = 1
    ) -> PyTree:
        """The first of `arguments` is a `TracedFunction`, which one index calls `repeats` times."""
        data_bytes = max(leaf.nbytes for leaf in jax.tree.leaves(self.data))
        item_bytes = repeats * max(arguments[0].max_array_bytes, data_bytes)
        return runner.compute_results(function, (self.resampler, *arguments), count, item_bytes)

    def compute_replicates(self, count: int, runner: Runner) -> tuple[PyTree, list[str]]:
        """Return the replicates and, like `HostExperiment`, a list of errors."""
        assert self.traces is not None
        return self._run_batches(runner, _compute_replicates, count, self.traces[0].on_resample), []

    def compute_standard_errors(self, count: int) -> tuple[PyTree, PyTree] | None:
        traced = self.trace_functions()
        if not (errors := traced.traces and traced.traces[1]):
            return None
        in_resamples = traced._run_batches(Runner(), _compute_replicates, count, errors.on_resample)
        return in_resamples, _compute_estimate(traced.resampler, errors.on_data)

    def compute_nested(self, count: int, inner_count: int, summary: InnerSummary | None) -> PyTree:
        traced = self.trace_functions()
        scheme, shapes = traced.resampler.scheme, get_shapes(traced.data)
        check_nesting(scheme.needs_weights)
        check_nesting("they differ in shape from the data" * (scheme.shapes(shapes) != shapes))
        function = _get_nested_function(inner_count, summary)
        return traced._run_batches(Runner(), function, count, traced.statistic, repeats=inner_count)

    def get_weighted_statistic(self) -> tuple[Callable[[Array], PyTree], int, Any]:
        require(
            self.resampler.weighted,
            "method 'abc' differentiates the statistic with respect to row weights: "
            "write it as statistic(data, weights) and pass weighted=True",
        )
        function = self.trace_functions().statistic.include_derivative_rules()
        statistic = jax.tree_util.Partial(_evaluate_as_float, function, self.data)
        return statistic, get_row_count(self.data), 0.0

    def compute_jackknife(self) -> Jackknife | None:
        return self.evaluate_deletions()

    def evaluate_deletions(self) -> Jackknife | None:
        """Return None if the scheme has no jackknife, or the statistic needs all of the rows."""
        traced, jackknife = self.trace_functions(), Jackknife([], [])
        resampler, function = traced.resampler, traced.statistic
        for index, sample in enumerate(split_samples(resampler.data, resampler.scheme)[0]):
            if (deletions := resampler.scheme.deletions(get_row_count(sample))) is None:
                return None
            if not resampler.weighted:
                shapes = resampler.get_argument_shapes(index, deletions.size)
                try:
                    function = resampler.trace_statistic(self.functions[0].value, shapes)
                except TypeError, ValueError, IndexError:
                    return None
            if function.output_shapes != traced.statistic.output_shapes:
                return None
            batch_function = _get_jackknife_function(index)
            values = traced._run_batches(
                Runner(), batch_function, len(deletions), function, deletions
            )
            values = jax.tree.map(lambda x: remove_rounding_noise(x, traced.epsilon), values)
            jackknife.deletions.append(deletions)
            jackknife.values.append(values)
        return jackknife
