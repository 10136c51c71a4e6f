"""The result of a bootstrap."""

import contextlib
import dataclasses
import functools
import operator
import pickle
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    PyTree,
    cast_to_compute_dtype,
    cast_to_float,
    dot,
    get_namespace,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.distributions import compute_normal_quantile
from jboot._core.precision import get_epsilon, use_x64
from jboot._core.pytree import TreeLayout, flatten_components, pytree_dataclass, static_field
from jboot._core.status import (
    BootstrapWarning,
    Status,
    explain,
    flag_status,
    require,
    require_single,
    set_nan_if_invalid,
)
from jboot._core.summary import Summary, format_repr
from jboot._core.tracing import (
    convert_to_input_array_type,
    copy_to_host,
    is_traced,
    is_under_transformation,
)
from jboot._core.validation import as_level, as_setting, check_choice
from jboot._resampling.abc import compute_abc_ends, compute_plain_abc_ends
from jboot._resampling.data import name_components
from jboot._resampling.intervals import (
    ALTERNATIVES,
    METHODS,
    NESTED_METHODS,
    Distribution,
    Interval,
    compute_inner_error,
    compute_inner_level,
    compute_quantiles,
    create_interval,
)
from jboot._resampling.jackknife import Jackknife
from jboot._resampling.modes import SecondMode, find_second_mode
from jboot._resampling.source import UNAVAILABLE, Source, StoredSource
from jboot._resampling.time_series import SeriesModel
from jboot._resampling.transform import Transform, TransformedSource
from jboot._resampling.widening import Widening

# Inner resamples per resample. A calibrated level lies far in the tail, so it needs more.
_STUDENTIZED_INNER_COUNT, _CALIBRATED_INNER_COUNT = 50, 250
_COMPONENT_BITS = (Status.FAILED_REPLICATES, Status.DEGENERATE, Status.BIASED_REPLICATES)


@dispatch_by_array_type(0, 1, 2, 3)
def _map_distributions(
    attribute: str,
    options: tuple[Any, ...],
    batch_rank: int,
    epsilon: float,
    fields: dict[str, PyTree],
    arguments: tuple[Any, ...],
    leaf_arguments: tuple[PyTree, ...],
) -> PyTree:
    """Read or call an `attribute` of the `Distribution` of each array of the statistic."""
    xp = get_namespace(fields)

    def evaluate_leaf(*leaves: Any) -> Any:
        arrays = {name: cast_to_float(x, xp) for name, x in zip(fields, leaves, strict=False)}
        arrays["replicates"] = xp.moveaxis(arrays["replicates"], batch_rank, 0)
        distribution = Distribution(xp, epsilon, **arrays)
        if "degrees_of_freedom" in fields:
            distribution = distribution.widen_replicates()
        value = getattr(distribution, attribute)
        return value(*options, *arguments, *leaves[len(fields) :]) if callable(value) else value

    return jax.tree.map(evaluate_leaf, *fields.values(), *leaf_arguments)


def _reduce_any(masks: list[Array], batch_rank: int) -> Array:
    """Return whether any component is set, for each entry of the first `batch_rank` axes."""
    reduced: list[Any] = [x.reshape(*x.shape[:batch_rank], -1).any(axis=-1) for x in masks]
    return functools.reduce(operator.or_, reduced)


@dispatch_by_array_type(1)
def _count_failed(is_finite: PyTree, batch_rank: int) -> Array:
    return _reduce_any([~mask for mask in jax.tree.leaves(is_finite)], 1 + batch_rank).sum(axis=0)


@dispatch_by_array_type()
def _combine_statuses(status: Array, components: PyTree) -> Array:
    for bit in _COMPONENT_BITS:
        masks = [(leaf & int(bit)) != 0 for leaf in jax.tree.leaves(components)]
        status = status | flag_status(_reduce_any(masks, np.ndim(status)), bit)
    return status


def _use_result_precision[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    """Run a method in the precision of the call that created the result."""

    @functools.wraps(method)
    def call_method(*args: P.args, **kwargs: P.kwargs) -> T:
        result: Any = args[0]
        # A result that passed through `jit` with x64 disabled has lost its 64-bit leaves.
        is_wide = any(getattr(leaf, "itemsize", 0) == 8 for leaf in jax.tree.leaves(result))
        with use_x64(result.x64 and (is_wide or jax.enable_x64.value)), np.errstate(all="ignore"):
            return method(*args, **kwargs)

    return call_method


def _compute_tails(confidence_level: ArrayLike, alternative: str) -> tuple[Array, Array]:
    level, status = as_level(confidence_level)
    tail = (1 - level) / (2 if alternative == "two-sided" else 1)
    return get_namespace(tail).stack([tail, 1 - tail]), status


@pytree_dataclass
class BootstrapResult:
    """The replicates of a statistic, with their intervals and tests.

    `jboot.bootstrap` and `fit.bootstrap` create it.

    Attributes:
        estimate: The statistic on the data: an array or a pytree.
        replicates: The statistic on each resample, along a new first axis. Failed ones are NaN.
        default_method: The method that `interval` and `p_value` use by default.
        names: The names of a regression's coefficients.
        first_error: With `jit=False`, the first error that the statistic raised on a resample.

    Example:
        >>> import jboot
        >>> boot = jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6, 7], 999)
        >>> float(boot.estimate), boot.replicates.shape
        (4.0, (999,))
    """

    estimate: PyTree
    replicates: PyTree
    input_status: Array
    source: Source
    scheme: str = static_field()
    default_method: str = static_field()
    refusals: tuple[tuple[str, str], ...] = static_field(default=())  # (method, reason)
    names: tuple[str, ...] | None = static_field(default=None)
    component_names: tuple[str, ...] | None = static_field(default=None)
    first_error: str | None = static_field(default=None)
    is_centred: bool = static_field(default=False)  # whether the scheme should give no bias
    shrinkage: float = static_field(default=1.0)  # by which the scheme scaled the replicates
    x64: bool = static_field(default_factory=lambda: jax.enable_x64.value)
    epsilon: float = static_field(default_factory=lambda: get_epsilon(None))
    jackknife: Jackknife | None = None
    stored_acceleration: PyTree = None  # otherwise `source` computes it
    widening: Widening | None = None
    series: SeriesModel | None = None

    @property
    def _batch_rank(self) -> int:
        return int(np.ndim(self.input_status))

    @property
    def n_resamples(self) -> int:
        """The number of replicates, including failed ones."""
        return int(jax.tree.leaves(self.replicates)[0].shape[self._batch_rank])

    @property
    def block_length(self) -> Array | None:
        """The given or chosen length of a block scheme; for `Stationary`, the mean length."""
        return self.series.length if self.series else None

    @_use_result_precision
    def _evaluate_leaves(
        self,
        attribute: str,
        method: str | None = None,
        options: tuple[Any, ...] = (),
        arguments: tuple[Any, ...] = (),
        leaf_arguments: tuple[PyTree, ...] = (),
    ) -> PyTree:
        """Evaluate an `attribute` of `Distribution`, with the fields that `method` needs."""
        fields = {"estimate": self.estimate, "replicates": self.replicates}
        if method == "widened" and self.widening:
            fields |= self.widening.broadcast_fields(self.estimate)
        elif method in ("bc", "bca", *NESTED_METHODS):
            fields |= self._get_corrections(method)
        epsilon = max(self.epsilon, get_epsilon(None))
        static = attribute, options, self._batch_rank, epsilon
        return _map_distributions(*static, fields, arguments, leaf_arguments)

    def _get_corrections(self, method: str) -> dict[str, PyTree]:
        """Return the fields of `Distribution` for `method`. Cached, except in a transformation."""
        if (fields := vars(self).get(f"_{method}")) is not None:
            return fields
        source, count = self.source, self.n_resamples
        if method == "studentized":
            errors = source.compute_standard_errors(count) or [
                source.compute_nested(count, _STUDENTIZED_INNER_COUNT, compute_inner_error)
            ]
            fields = dict(zip(("replicate_errors", "estimate_error"), errors, strict=False))
        elif method == "calibrated":
            levels = source.compute_nested(count, _CALIBRATED_INNER_COUNT, compute_inner_level)
            fields = {"inner_levels": levels}
        else:
            shift = source.compute_centre_shift()
            fields = {} if shift is None else {"centre_shift": shift}
            if method == "bca":
                fields["acceleration"] = self.acceleration
                require(fields["acceleration"] is not None, UNAVAILABLE)
        fields = convert_to_input_array_type(fields, self.estimate)
        if not is_under_transformation():
            vars(self)[f"_{method}"] = fields
        return fields

    @property
    @_use_result_precision
    def acceleration(self) -> PyTree:
        """BCa's skewness correction, or None if the scheme has no jackknife."""
        if self.stored_acceleration is not None:
            return self.stored_acceleration
        return convert_to_input_array_type(self.source.compute_acceleration(), self.estimate)

    @property
    def standard_error(self) -> PyTree:
        """The standard deviation of the finite replicates."""
        return self._evaluate_leaves("standard_error")

    @property
    def bias(self) -> PyTree:
        """The mean of the finite replicates minus the estimate."""
        return self._evaluate_leaves("bias")

    @property
    @_use_result_precision
    def covariance(self) -> Array:
        """The covariance matrix of the components, in the order of `labels()`."""
        require_single(self.input_status)
        root = flatten_components(self._evaluate_leaves("covariance_root"), 1)
        return dot(root.T, root)

    @property
    def n_failed(self) -> Array:
        """The number of replicates in which some component is not finite."""
        return _count_failed(self._evaluate_leaves("is_finite"), self._batch_rank)

    @property
    def component_status(self) -> PyTree:
        """A status for each component, with the structure of the estimate."""
        return self._evaluate_leaves("compute_status", options=(self.is_centred,))

    @property
    def status(self) -> Array:
        """The `Status` bits of the input and of all components; 0 if there is no problem."""
        return _combine_statuses(self.input_status, self.component_status)

    @_use_result_precision
    def map(self, function: Callable[[PyTree], PyTree]) -> BootstrapResult:
        """Bootstrap a function of the statistic, from the same resamples.

        Args:
            function: Maps the estimate to an array or a pytree. It may be written in NumPy, except
                under `jit`, `vmap` and `grad`. Some interval methods call it again later, and raise
                if its value has changed.

        Returns:
            A result with the same methods. A failed replicate fails only the outputs that use it.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.mean, [[1, 2], [2, 5], [3, 5]])
            >>> float(boot.map(lambda means: means[1] / means[0]).estimate)
            2.0
        """
        require(callable(function), "function must be a function of the estimate")
        if self._batch_rank:
            return jax.vmap(lambda member: member.map(function))(self)
        transform = Transform.from_function(function, self.estimate, self.replicates)
        value, replicates = transform(transform.estimate), transform.replicates
        if self.shrinkage == 1:
            replicates = transform(replicates)
        else:  # the shrinkage applies after the function
            original = transform.estimate[None]
            replicates = transform(original + (replicates - original) / self.shrinkage)
            replicates = value[None] + self.shrinkage * (replicates - value[None])
        estimate, replicates = (
            transform.output_layout.unflatten(set_nan_if_invalid(x, self.input_status))
            for x in (value, replicates)
        )
        source = TransformedSource.from_source(self.source, transform, value)
        jackknife = self.jackknife
        if jackknife is None and "bca" not in dict(self.refusals):
            jackknife = convert_to_input_array_type(self.source.compute_jackknife(), self.estimate)
        if jackknife:
            jackknife = Jackknife(
                jackknife.deletions, list(map(transform.map_tree, jackknife.values))
            )
        acceleration, widening = jackknife and jackknife.compute_acceleration(), self.widening
        if self.series:
            influences = (jackknife or source).compute_influences()
            acceleration, widening = self.series.compute_corrections(influences, estimate)
        elif widening and any(map(np.ndim, jax.tree.leaves(widening.degrees_of_freedom))):
            widening = Widening(source.compute_component_dof(), widening.variance_ratio)
        fields: dict[str, Any] = {"estimate": estimate, "replicates": replicates, "source": source}
        fields |= {
            "jackknife": jackknife,
            "stored_acceleration": acceleration,
            "widening": widening,
        }
        return dataclasses.replace(self, **fields, names=None, component_names=None)

    def _choose_method(self, method: str | None, alternative: str, simultaneous: bool) -> str:
        check_choice(alternative, "alternative", ALTERNATIVES)
        message = "simultaneous=True has its own method (max-t); leave method unset"
        require(method is None or not simultaneous, message)
        method = self.default_method if method is None else method
        method = method.lower() if isinstance(method, str) else method
        check_choice(method, "method", METHODS)
        if reason := dict(self.refusals).get(method):
            raise ValueError(f"method {method!r} is not available with {self.scheme}: {reason}")
        message = "method 'widened' needs clusters, blocks, or a fit by reweighted(), mm or ols"
        require(method != "widened" or self.widening is not None, message)
        if simultaneous or method in (*NESTED_METHODS, "abc"):
            require_single(self.input_status)
        return "percentile" if simultaneous and method != "widened" else method

    def _warn_if_unreliable(self, tail: Any) -> None:
        if is_traced(self.replicates, self.estimate, tail):
            return
        statuses = jax.tree.leaves(self.component_status)
        status, messages = np.bitwise_or.reduce(np.concatenate(statuses, axis=None)), []
        if np.any(self.input_status & int(Status.TOO_FEW_CLUSTERS)):
            messages += [f"{explain(Status.TOO_FEW_CLUSTERS)} and its interval is NaN"]  # type: ignore[arg-type]
        elif status & Status.FAILED_REPLICATES and (count := np.sum(self.n_failed)):
            messages += [f"{count} replicates are not finite; each component uses its finite ones"]
        if status & Status.BIASED_REPLICATES:
            messages += [
                f"{explain(Status.BIASED_REPLICATES)}, so intervals are unreliable; if the "  # type: ignore[arg-type]
                "statistic groups rows by an id, pass scheme=Cluster(labels, relabel=[...])"
            ]
        if (self.n_resamples + 1) * tail < 1 - 1e-9:
            minimum = np.ceil(1 / tail - 1.000001)
            messages += [f"too few resamples: this level needs at least {minimum:.0f}"]
        for message in messages:
            warnings.warn(message, BootstrapWarning, stacklevel=4)

    def _compute_max_scores(self, method: str, alternative: str) -> Array:
        scores = self._evaluate_leaves("compute_scores", method, (alternative,))
        return flatten_components(scores, 1).max(axis=1)

    def _compute_abc_ends(self, tails: Array) -> PyTree:
        statistic, n, offset = self.source.get_weighted_statistic()
        scores = cast_to_compute_dtype(compute_normal_quantile(tails))
        if isinstance(self.source, TransformedSource):
            ends = compute_abc_ends(
                statistic, n, offset, scores, self.source.get_checked_transform()
            )
        else:
            ends = compute_plain_abc_ends(statistic, n, scores)
            ends = convert_to_input_array_type(ends, self.estimate)
            ends = ends + get_namespace(ends, offset).broadcast_to(offset, ends.shape)
        return TreeLayout.from_tree(self.estimate).unflatten(ends)

    @_use_result_precision
    def interval(
        self,
        confidence_level: ArrayLike = 0.95,
        method: str | None = None,
        alternative: str = "two-sided",
        simultaneous: bool = False,
    ) -> Interval:
        """Compute a confidence interval for each component.

        Args:
            confidence_level: The nominal coverage, between 0 and 1.
            method: "percentile", "basic", "normal", "bc", "bca", "abc", "studentized",
                "calibrated" (the double bootstrap) or, for clusters, blocks and M-estimates,
                "widened"; by default `default_method`.
            alternative: "two-sided"; "less" for (-inf, high); or "greater" for (low, inf).
            simultaneous: Cover all components jointly, by the maximum standardised error.

        Returns:
            `(low, high)`, each with the structure of the estimate.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.median, [1, 2, 3, 4, 5])
            >>> [float(end) for end in boot.interval(0.99, "percentile")]
            [1.0, 5.0]
        """
        method = self._choose_method(method, alternative, simultaneous)
        tails, status = _compute_tails(confidence_level, alternative)
        if simultaneous:
            level = as_level(confidence_level)[0].reshape(1)
            critical = compute_quantiles(self._compute_max_scores(method, alternative), level)[0]
            arguments: Any = (alternative,), (critical, status)
            ends = self._evaluate_leaves("compute_max_t_interval", None, *arguments)
        elif method == "abc":
            ends, status = self._compute_abc_ends(tails), status | self.input_status
            ends = jax.tree.map(lambda pair: create_interval(pair, alternative, status), ends)
        else:
            arguments = (method, alternative), (tails, status)
            ends = self._evaluate_leaves("compute_interval", method, *arguments)
        if method != "abc":
            self._warn_if_unreliable(tails[0])
        outer, inner = map(jax.tree.structure, (self.estimate, Interval(0, 0)))
        return jax.tree.transpose(outer, inner, ends)

    def interval_status(
        self,
        confidence_level: ArrayLike = 0.95,
        method: str | None = None,
        alternative: str = "two-sided",
    ) -> PyTree:
        """Compute the status of each component's interval.

        Args:
            confidence_level: As in `interval`.
            method: As in `interval`.
            alternative: As in `interval`.

        Returns:
            `component_status`, plus `TOO_FEW_RESAMPLES` where an end lies beyond the replicates.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6, 7], 39)
            >>> jboot.explain(boot.interval_status(0.99))
            'too few resamples for the level asked'
        """
        method = self._choose_method(method, alternative, False)
        tails, status = _compute_tails(confidence_level, alternative)
        levels = self._evaluate_leaves(
            "compute_level_status", method, (method, alternative), (tails,)
        )
        return jax.tree.map(lambda x, y: x | y | status, levels, self.component_status)

    @_use_result_precision
    def p_value(
        self,
        null: PyTree = 0.0,
        method: str | None = None,
        alternative: str = "two-sided",
        simultaneous: bool = False,
    ) -> PyTree:
        """Compute one minus the confidence level at which `interval` first excludes `null`.

        Args:
            null: The hypothesised value: one number, or with the structure of the estimate.
            method: As in `interval`, except "abc".
            alternative: As in `interval`.
            simultaneous: As in `interval`.

        Returns:
            A p-value for each component, of at least 1 / (n_resamples + 1) per side.

        Example:
            >>> import jboot
            >>> float(jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6, 7], 999).p_value(0.0))
            0.002
        """
        method = self._choose_method(method, alternative, simultaneous)
        require(method != "abc", "method 'abc' gives intervals only; use 'bca' for p-values")
        if jax.tree_util.all_leaves([null]) or hasattr(self.estimate, "shape"):
            null = jax.tree.broadcast(as_setting(null, "null"), self.estimate)
        scores = self._compute_max_scores(method, alternative) if simultaneous else None
        options = method, alternative
        return self._evaluate_leaves("compute_p_value", method, options, (scores,), (null,))

    def default_errors(self) -> PyTree:
        """Compute the errors of the replicates.

        Returns:
            The replicates minus the estimate; widened, if the default interval is.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.mean, [[1, 2], [2, 5], [3, 5]], 99)
            >>> boot.default_errors().shape
            (99, 2)
        """
        return self._evaluate_leaves("errors", "widened" * (self.default_method == "widened"))

    @_use_result_precision
    def replicate_matrix(self) -> Array:
        """Flatten the replicates.

        Returns:
            An array (resamples, components), in the order of `labels()`.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.mean, [[1, 2], [2, 5], [3, 5]], 99)
            >>> boot.replicate_matrix().shape
            (99, 2)
        """
        require_single(self.input_status)
        return flatten_components(self.replicates, 1)

    def labels(self) -> list[str]:
        """Name the components.

        Returns:
            One name for each, in the order of the flattened estimate.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.mean, [[1, 2], [2, 5], [3, 5]], 99)
            >>> boot.labels()
            ['statistic[0]', 'statistic[1]']
        """
        return list(self.names or self.component_names or name_components(self.estimate))

    @_use_result_precision
    def second_mode(self) -> SecondMode:
        """Test whether the replicates have a second mode.

        A robust fit's replicates form clumps even on clean data. So its mode must also be a plane
        through the fit's outliers, which halves the 0.85 quantile of the absolute residuals.

        Returns:
            Whether there is a second mode, its share of the replicates and its position.

        Example:
            >>> import jboot
            >>> boot = jboot.bootstrap(0, jboot.stats.median, [0] * 10 + [9] * 11)
            >>> bool(boot.second_mode().found)
            True
        """
        if advice := dict(self.refusals).get("second_mode"):
            raise ValueError(f"only resamples that are searched can find a second mode; {advice}")
        estimate, regression = flatten_components(self.estimate), self.source.get_regression()
        return find_second_mode(self.replicate_matrix(), estimate, self.input_status, regression)

    def summary(self, confidence_level: float = 0.95, method: str | None = None) -> Summary:
        """Tabulate estimates, standard errors and intervals; for a regression, also p-values.

        Args:
            confidence_level: As in `interval`.
            method: As in `interval`.

        Returns:
            A table to print, display or convert with `to_frame()`.

        Example:
            >>> import jboot
            >>> jboot.bootstrap(0, jboot.stats.mean, [1, 2, 6, 7]).summary(0.9).facts["interval"]
            '90% bca'
        """
        require_single(self.input_status)
        boot, method = self._copy_to_host(), self._choose_method(method, "two-sided", False)
        with warnings.catch_warnings(action="ignore", category=BootstrapWarning):
            low, high = boot.interval(confidence_level, method)
        columns = {"estimate": boot.estimate, "std. error": boot.standard_error}
        columns |= {"low": low, "high": high}
        floors, finite_counts = {}, flatten_components(boot._evaluate_leaves("count"))
        if self.names is not None and method != "abc":
            columns["p-value"] = boot.p_value(method=method)
            floors = {} if method == "normal" else {"p-value": 2 / (finite_counts + 1)}
        columns = {label: flatten_components(column) for label, column in columns.items()}
        leaves = jax.tree.leaves(boot.interval_status(confidence_level, method))
        statuses, failed_count = np.concatenate(leaves, axis=None), int(boot.n_failed)
        if boot.input_status & int(Status.TOO_FEW_CLUSTERS):  # it explains the NaN components
            statuses, replicates = statuses[finite_counts > 0], np.asarray(boot.replicate_matrix())
            failed_count = int(np.isnan(replicates[:, finite_counts > 0]).any(axis=1).sum())
        if failed_count:
            columns["failed"] = self.n_resamples - finite_counts.astype(int)
        facts = {
            "interval": f"{100 * confidence_level:g}% {method}",
            "resamples": f"{self.n_resamples} ({self.scheme}), {failed_count} failed",
            "status": explain(np.bitwise_or.reduce(statuses) | boot.input_status),
        }
        if boot.widening and method == "widened":
            dof = flatten_components(boot.widening.degrees_of_freedom)
            ends = dict.fromkeys(f"{float(x):.{int(x < 10)}f}" for x in (dof.min(), dof.max()))
            facts["interval"] += f" ({' to '.join(ends)} degrees of freedom)"
        if series := boot.series:
            facts["resamples"] += f"; {'mean ' * series.is_geometric}block length {series.length:g}"
        if self.first_error:
            facts["first error"] = self.first_error
        return Summary("Bootstrap", facts, self.labels(), columns, floors)

    def _copy_to_host(self) -> BootstrapResult:
        """For text output, since NumPy's arithmetic compiles nothing."""
        if get_namespace(self.replicates) is np:
            return self
        host_copy = copy_to_host(dataclasses.replace(self, source=StoredSource(None, None)))
        return dataclasses.replace(host_copy, source=self.source)

    def __repr__(self) -> str:
        if is_under_transformation() or not hasattr(self.input_status, "dtype"):
            return "BootstrapResult(<traced>)"
        boot = self._copy_to_host()
        fields = {"estimate": boot.estimate, "standard_error": boot.standard_error}
        return format_repr("BootstrapResult", boot.status, **fields, n_resamples=self.n_resamples)

    @_use_result_precision
    def __getstate__(self) -> dict[str, Any]:
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            pickle.dumps(self.source)
            return vars(self)
        source = StoredSource(None, None)  # it holds a lambda or a local function
        with contextlib.suppress(ValueError):  # that function has changed, so BCa will raise
            source = StoredSource(self.acceleration, self.source.compute_centre_shift())
        return vars(self) | {"source": source}
