"""`jboot.bootstrap`: validate the arguments, run an experiment, and wrap the result."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jboot._core.arrays import Array, KeyLike, PyTree, get_jax_leaves
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.devices import get_committed_device
from jboot._core.precision import use_x64
from jboot._core.runner import Runner
from jboot._core.status import BootstrapWarning, require, set_nan_if_invalid
from jboot._core.tracing import convert_to_input_array_type
from jboot._core.validation import as_count, as_key_data
from jboot._resampling.blocks import BlockSampler
from jboot._resampling.calling import adapt_arguments, explain_statistic_errors, get_library
from jboot._resampling.data import list_numeric_columns, name_by_column
from jboot._resampling.groups import Cluster
from jboot._resampling.host import HostExperiment
from jboot._resampling.jackknife import MAX_UNITS
from jboot._resampling.order_statistics import bootstrap_location, find_location_statistic
from jboot._resampling.preparation import (
    ARRAY_LIBRARIES,
    Request,
    prepare_jitted,
    prepare_on_host,
)
from jboot._resampling.relabeling import find_id_names, relabel_clusters, resolve_label_column
from jboot._resampling.result import BootstrapResult
from jboot._resampling.schemes import Iid, Scheme, check_scheme, get_row_count
from jboot._resampling.time_series import SeriesModel
from jboot._resampling.widening import Widening, choose_cluster_method

_NO_JACKKNIFE = "the statistic does not run on fewer rows, which the jackknife needs; use 'bc'"
_NO_DERIVATIVES = "it differentiates the statistic, which must then be jitted; use 'bca'"


def bootstrap(
    key: KeyLike,
    statistic: Callable[..., PyTree],
    data: Any,
    n_resamples: int = 1999,
    scheme: Scheme | None = None,
    batch_size: int | None = None,
    *,
    weighted: bool = False,
    standard_error: Callable[..., PyTree] | None = None,
    nan_policy: str = "raise",
    mesh: Mesh | None = None,
    progress: bool = False,
    jit: bool = True,
    vectorized: bool | None = None,
) -> BootstrapResult:
    """Bootstrap any statistic.

    An eager call on host data computes in float64, unless all of the data are float32. JAX arrays,
    and calls under a transformation, compute in their own dtype.

    Args:
        key: A JAX random key or an integer seed.
        statistic: `statistic(data)` returns an array or a pytree of arrays. For a tuple of data, it
            may take one argument for each member.
        data: An array, a data frame, or a pytree of them with a common first axis. A jitted
            statistic reads a frame's columns by name.
        n_resamples: The number of replicates. Replicate i depends only on `key` and i.
        scheme: One of `jboot.schemes`; by default `Iid()`.
        batch_size: The number of resamples computed at once; by default it fits a memory budget.
        weighted: Call `statistic(data, weights)`, with row weights that sum to 1.
        standard_error: A function like `statistic` that returns its standard error, for
            studentized intervals. Without it they use 50 inner resamples.
        nan_policy: "raise", or "omit" to drop rows that hold NaN or inf. A frame's unread columns
            do not count. With `jit=False`, "propagate" keeps such rows.
        mesh: Distribute the resamples over these devices.
        progress: Show a progress bar.
        jit: True for a statistic written in JAX. False for any Python function: it is called on
            the same resamples, in the data's own types. Those on which it raises count as failed.
        vectorized: With `jit=False`, True calls `statistic(..., axis=-1)` on vectors stacked as
            (resamples, rows), and expects the resamples along the last axis of its value. By
            default only the scalar-valued functions of NumPy and SciPy are called that way.

    Returns:
        The estimate and its replicates, with methods for intervals and tests.

    Example:
        >>> import jboot
        >>> boot = jboot.bootstrap(0, jboot.stats.median, [3, 5, 7, 18, 43, 85, 91, 98, 100])
        >>> float(boot.estimate)
        43.0
    """
    key_data, scheme = as_key_data(key), check_scheme(scheme)
    require(callable(statistic), "statistic must be a function: bootstrap(key, statistic, data)")
    count, runner = as_count(n_resamples, "n_resamples", 2), Runner(batch_size, mesh, progress)
    location, data = find_location_statistic(statistic, data, scheme)
    id_names = [] if location else find_id_names(scheme, data, weighted)
    scheme, data = resolve_label_column(scheme, data, location is not None, jit)
    is_location = jit and location is not None
    function: Any = location if is_location else adapt_arguments(statistic, data, weighted)
    error = standard_error and adapt_arguments(standard_error, data, weighted)
    request = Request(key_data, function, error, scheme, weighted, nan_policy, runner, statistic)
    with explain_statistic_errors(data):
        if jit:
            prepared = prepare_jitted(request, data, is_location)
        else:
            prepared = prepare_on_host(request, data, vectorized)

    with use_x64(prepared.x64):
        experiment, status = relabel_clusters(prepared, getattr(scheme, "relabel", None), id_names)
        boot = _create_result(experiment, prepared.scheme, type(scheme).__name__)
        if is_location and type(scheme) is Iid:
            boot = bootstrap_location(boot, key_data, function, experiment.data, count, runner)
        else:
            boot = _run_experiment(boot, experiment, prepared.scheme, count, runner)
        estimate, names = boot.estimate, boot.component_names
        if get_jax_leaves(prepared.data) and not get_jax_leaves(estimate):  # unequal clusters
            estimate = jax.device_put(estimate, get_committed_device(prepared.data))
        if get_library(statistic) in ARRAY_LIBRARIES:
            names = name_by_column(estimate, data) or names
        status = status | prepared.status | boot.input_status
        estimate, replicates = _finalize_values(estimate, boot.replicates, status, boot.shrinkage)
        fields = {"estimate": estimate, "replicates": replicates, "component_names": names}
        return dataclasses.replace(boot, input_status=status, **fields)


def _create_result(experiment: Any, scheme: Scheme, scheme_name: str) -> BootstrapResult:
    """Return a result without replicates, whose methods follow from the prepared `scheme`."""
    refusals, default = dict.fromkeys(scheme.refused, scheme.reason), scheme.default_method
    n, widening, names = get_row_count(experiment.data), None, None
    if isinstance(scheme, Cluster):
        widening = Widening.from_cluster_sizes(scheme.labels.sizes)
        default = choose_cluster_method(scheme.labels.sizes, default)
    if isinstance(experiment, HostExperiment):
        refusals.setdefault("abc", _NO_DERIVATIVES)
        names = experiment.statistic.layout.names
    return BootstrapResult(
        experiment.estimate,
        None,
        input_status=scheme.status(n),
        source=experiment,
        scheme=scheme_name,
        default_method=default,
        refusals=tuple(refusals.items()),
        component_names=names,
        is_centred=scheme.is_centred,
        shrinkage=scheme.shrinkage(n),
        epsilon=experiment.epsilon,
        widening=widening,
    )


def _run_experiment(
    boot: BootstrapResult, experiment: Any, scheme: Scheme, count: int, runner: Runner
) -> BootstrapResult:
    """Add the jackknife, the block length that follows from it, and the replicates."""
    n, fields = get_row_count(experiment.data), dict[str, Any]()
    # On the host the jackknife is deferred, unless it is needed by default and is cheap enough to
    # at most double the number of calls. Two deletions then show whether it can run.
    is_cheap = boot.default_method == "bca" and min(n, MAX_UNITS) <= count
    is_needed = is_cheap or isinstance(scheme, BlockSampler)
    is_deferred = isinstance(experiment, HostExperiment) and not is_needed
    trial = (
        experiment.evaluate_deletions(max_units=2)
        if is_deferred
        else experiment.evaluate_deletions()
    )
    jackknife = None if is_deferred else convert_to_input_array_type(trial, boot.estimate)
    if trial is None and "bca" not in scheme.refused:
        fields["refusals"] = *boot.refusals, ("bca", _NO_JACKKNIFE)
        fields["default_method"] = "bc" if boot.default_method == "bca" else boot.default_method
    if isinstance(scheme, BlockSampler):
        influences = jackknife and jackknife.compute_influences()
        series = SeriesModel.from_influences(
            scheme, n, list_numeric_columns(experiment.data), influences
        )
        experiment = experiment.replace_scheme(dataclasses.replace(scheme, length=series.length))
        acceleration, widening = series.compute_corrections(influences, boot.estimate)
        fields |= {"series": series, "stored_acceleration": acceleration, "widening": widening}
    elif jackknife:
        fields["stored_acceleration"] = jackknife.compute_acceleration()

    replicates, errors = experiment.compute_replicates(count, runner)
    if errors:
        message = f"statistic raised on {len(errors)} of {count} resamples; first {errors[0]}"
        warnings.warn(message, BootstrapWarning, stacklevel=3)
        fields["first_error"] = errors[0]
    fields["replicates"] = convert_to_input_array_type(replicates, boot.estimate)
    return dataclasses.replace(boot, source=experiment, jackknife=jackknife, **fields)


@dispatch_by_array_type(3)
def _finalize_values(estimate: PyTree, replicates: PyTree, status: Array, shrinkage: float) -> Any:
    if shrinkage != 1:
        replicates = jax.tree.map(
            lambda e, r: e[None] + shrinkage * (r - e[None]), estimate, replicates
        )
    return jax.tree.map(lambda leaf: set_nan_if_invalid(leaf, status), (estimate, replicates))
