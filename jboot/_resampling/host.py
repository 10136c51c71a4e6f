"""The bootstrap of a function on the host: for `jit=False`, and for clusters of unequal size."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import PyTree
from jboot._core.compilation import jit_with_cache
from jboot._core.devices import check_memory
from jboot._core.functions import TracedFunction, check_unchanged, get_shapes, trace_function
from jboot._core.precision import get_epsilon
from jboot._core.runner import Runner, map_in_threads, show_progress
from jboot._core.sorting import invert_permutation
from jboot._resampling.host_data import ValueLayout
from jboot._resampling.host_draws import Arguments, Calls, HostResampler
from jboot._resampling.jackknife import Jackknife
from jboot._resampling.schemes import Scheme, get_row_count
from jboot._resampling.source import InnerSummary, Source, check_nesting

_ROWS_PER_CALL = 1 << 16  # of a vectorised call, so that its arrays stay in the cache

_call_traced = jit_with_cache()(TracedFunction.__call__)


def compile_for_each_length(function: Callable[[PyTree], PyTree], data: PyTree) -> Any:
    """Wrap a traceable function, unless it runs on NumPy arrays without calling JAX at all."""

    def call_on_numpy() -> None:
        function(jax.tree.map(np.copy, data))

    with contextlib.suppress(Exception):
        if not jax.make_jaxpr(call_on_numpy)().eqns:
            return function
    traces: dict[int, TracedFunction] = {}  # only the latest, since resamples come sorted by length

    def call_compiled(data: PyTree) -> PyTree:
        if (n := get_row_count(data)) not in traces:
            traces.clear()
            traces[n] = trace_function(function, get_shapes(data))
        return _call_traced(traces[n], data)

    return call_compiled


@dataclasses.dataclass
class HostFunction:
    """A user's function and its flattened value on the data."""

    function: Callable[..., PyTree]
    layout: ValueLayout
    estimate: np.ndarray
    is_vectorized: bool = False
    is_thread_safe: bool = False

    @staticmethod
    def from_arguments(function: Callable[..., PyTree], arguments: Arguments) -> HostFunction:
        layout = ValueLayout(value := function(*arguments))
        return HostFunction(function, layout, np.atleast_1d(layout.flatten_value(value)))

    def evaluate_batch(
        self, calls: Calls, advance: Any, batch: list[np.ndarray]
    ) -> tuple[Any, Any]:
        """Return the values (B, k), with NaN where the function raises, and the errors."""
        function, flatten, count = self.function, self.layout.flatten_value, len(batch[0])
        if self.is_vectorized and calls.can_stack:
            try:
                value = function(*calls.get_arguments(*batch), axis=-1)
            except Exception:  # single calls will show which resamples fail
                pass
            else:
                advance(count)
                return flatten(value, (count,)), []
        values, errors = np.full((count, self.layout.size), np.nan), []
        for index, arguments in enumerate(map(calls.get_arguments, *batch, strict=True)):
            try:
                values[index] = flatten(function(*arguments))
            except MemoryError:
                raise
            except Exception as error:
                errors.append(f"{type(error).__name__}: {error}")
            advance(1)
        return values, errors


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class HostExperiment(Source):
    """The counterpart of `Experiment`. Later calls first check that the function is unchanged."""

    resampler: HostResampler
    statistic: HostFunction
    standard_error: HostFunction | None
    runner: Runner

    @property
    def data(self) -> PyTree:
        return self.resampler.data

    @property
    def estimate(self) -> PyTree:
        return self._unflatten_values(self.statistic.estimate)

    @property
    def epsilon(self) -> float:
        return get_epsilon(None)

    def _unflatten_values(self, values: np.ndarray) -> PyTree:
        return self.statistic.layout.tree.unflatten(values)

    def replace_scheme(self, scheme: Scheme) -> HostExperiment:
        return dataclasses.replace(
            self, resampler=dataclasses.replace(self.resampler, scheme=scheme)
        )

    def _evaluate_calls(
        self, function: HostFunction, calls: Calls, count: int, progress: bool
    ) -> tuple[np.ndarray, list[str]]:
        check_memory(16 * count * function.layout.size, f"{count:,} results")
        step = self.runner.batch_size or max(_ROWS_PER_CALL // sum(self.resampler.row_counts), 1)
        batches = (
            [x[i : i + step] for x in b] for b in calls.blocks for i in range(0, len(b[0]), step)
        )
        uses_threads = function.is_thread_safe and calls.can_stack and count > step
        mapper: Any = map_in_threads if uses_threads else map
        with show_progress(count, progress) as advance:
            outputs = list(
                mapper(functools.partial(function.evaluate_batch, calls, advance), batches)
            )
        values: Any = np.concatenate([part for part, _ in outputs])
        values = values if calls.order is None else invert_permutation(values, calls.order)
        return values, list(itertools.chain(*(errors for _, errors in outputs)))

    def compute_replicates(self, count: int, runner: Runner) -> tuple[PyTree, list[str]]:
        calls = self.resampler.list_resamples(count)
        values, errors = self._evaluate_calls(self.statistic, calls, count, runner.progress)
        return self._unflatten_values(values), errors

    def _check_function(self, function: HostFunction) -> HostFunction:
        current = HostFunction.from_arguments(function.function, self.resampler.copy_arguments())
        check_unchanged(current.estimate, function.estimate, "statistic")
        return function

    def evaluate_deletions(self, max_units: int | None = None) -> Jackknife | None:
        """Run the jackknife, or its first units. Return None if the statistic always raises."""
        jackknife, progress = Jackknife([], []), self.runner.progress and not max_units
        for index, n in enumerate(self.resampler.row_counts):
            if (deletions := self.resampler.scheme.deletions(n)) is None:
                return None
            count = min(len(deletions), max_units or n)
            calls = self.resampler.list_deletions(deletions, index, count)
            values, errors = self._evaluate_calls(self.statistic, calls, count, progress)
            if len(errors) == count:
                return None
            jackknife.deletions.append(deletions)
            jackknife.values.append(self._unflatten_values(values))
        return jackknife

    @functools.cached_property
    def _deferred_jackknife(self) -> Jackknife | None:
        self._check_function(self.statistic)
        return self.evaluate_deletions()

    def compute_jackknife(self) -> Jackknife | None:
        return self._deferred_jackknife

    def compute_standard_errors(self, count: int) -> tuple[PyTree, PyTree] | None:
        if self.standard_error is None:
            return None
        function, calls = (
            self._check_function(self.standard_error),
            self.resampler.list_resamples(count),
        )
        values, _ = self._evaluate_calls(function, calls, count, self.runner.progress)
        return self._unflatten_values(values), self._unflatten_values(function.estimate)

    def compute_nested(self, count: int, inner_count: int, summary: InnerSummary | None) -> PyTree:
        check_nesting(self.resampler.scheme.needs_weights)
        function, outputs = self._check_function(self.statistic), []
        with show_progress(count, self.runner.progress) as advance:
            for index in np.arange(count, dtype=np.int32):
                calls = self.resampler.list_resamples(inner_count, index)
                values, _ = self._evaluate_calls(function, calls, inner_count, False)
                outputs.append(values if summary is None else summary(values, function.estimate))
                advance(1)
        return self._unflatten_values(np.stack(outputs))
