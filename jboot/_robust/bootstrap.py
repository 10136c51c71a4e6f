"""`fit.bootstrap`: from a fit to a `BootstrapResult`."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jboot import schemes
from jboot._core.arrays import (
    Array,
    KeyLike,
    cast_to_compute_dtype,
    compute_safe_sqrt,
    divide_or_zero,
    dot,
    get_compute_dtype,
    get_namespace,
    get_padded_size,
    pad_rows,
    suppress_float_warnings,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import check_index_digest, get_columns, is_frame
from jboot._core.devices import check_memory
from jboot._core.runner import Runner
from jboot._core.status import OK, Status, flag_status, require, set_nan_if_invalid
from jboot._core.tracing import convert_to_input_array_type
from jboot._core.validation import as_concrete, as_count, as_key_data
from jboot._resampling.blocks import BlockSampler
from jboot._resampling.groups import Groups
from jboot._resampling.intervals import NESTED_METHODS
from jboot._resampling.jackknife import create_series_deletions
from jboot._resampling.result import BootstrapResult
from jboot._resampling.schemes import check_scheme, trace_scheme
from jboot._resampling.time_series import SeriesModel
from jboot._resampling.widening import Widening, choose_cluster_method
from jboot._robust.clusters import ClusterCodes, find_cluster_specific
from jboot._robust.design import Design, PaddedData
from jboot._robust.influence import Influence, WildSampler, compute_influence
from jboot._robust.m_estimation import DEFAULT_EFFICIENCY
from jboot._robust.pool import Pool
from jboot._robust.replicates import Refit, compute_replicates, create_pool
from jboot._robust.solution import (
    Solution,
    find_affected_outputs,
    remove_rounding,
    reweight,
    sum_squares,
)
from jboot._robust.sources import FitSource, compute_unit_influences
from jboot._robust.starts import SearchPlan

_CENTRED_SCHEMES = (schemes.Residual, schemes.Wild, schemes.Linearised)  # on the fit
_UNSUPPORTED_SCHEMES = (schemes.Independent, schemes.MOutOfN, schemes.Parametric)
_DESCENT_COUNTS = ((256, 16), (4096, 4), (np.inf, 2))  # per resample, by maximum row count
_MAX_DESCENTS = 64


class LinearStatistic(NamedTuple):
    """A statistic's value (k,), and its derivative (k, p) with respect to β in `Solution.unit`s."""

    estimate: Array
    linear_map: Array


class SearchEffort(NamedTuple):
    n_descents: int | None = None
    n_starts: int | None = None


@dispatch_by_array_type()
def create_statistic(solution: Solution, whitened_rows: Array | None) -> LinearStatistic:
    """Return the predictions at `whitened_rows`, or else the coefficients."""
    units = solution.design.standardization
    if whitened_rows is None:
        return LinearStatistic(solution.coef, solution.unit * units.coef_jacobian)
    estimate = set_nan_if_invalid(units.predict(whitened_rows, solution.beta), solution.status)
    jacobian = units.y_scale * whitened_rows
    return LinearStatistic(remove_rounding(estimate, jacobian, solution), solution.unit * jacobian)


def _split_dimensions(labels: Any, row_count: int) -> list[Any]:
    """Return one label column for each dimension of clustering."""
    if is_frame(labels):
        return [column for _, column in get_columns(labels)]
    if getattr(labels, "ndim", None) == 2:
        return list(labels.T)
    is_column_list = isinstance(labels, list | tuple) and len(labels) < min(row_count, 5)
    return list(labels) if is_column_list else [labels]


def _resolve_labels(labels: Any, design: Design) -> Array:
    """Return the labels of the design's rows, given a column's name or a label for each row."""
    labels = design.get_labels(labels) if isinstance(labels, str) else labels
    check_index_digest(design.index_digest, labels)
    codes = Groups.from_labels(labels, "the scheme's labels", len(design.y), design.row_mask).codes
    if design.source_rows is None:
        return codes
    message = "labels need concrete frequencies; create the fit inside the traced function"
    return codes[as_concrete(design.source_rows, message)]


def _prepare_scheme(
    scheme: Any, solution: Solution, is_direct: bool
) -> tuple[schemes.Scheme, list[Groups]]:
    """Validate `scheme`. Also return its clusters: none, one grouping, or two and their cells."""
    scheme = check_scheme(schemes.Wild() if is_direct and scheme is None else scheme)
    if isinstance(scheme, _UNSUPPORTED_SCHEMES):
        raise ValueError(f"scheme {type(scheme).__name__} does not suit a fit; use jboot.bootstrap")
    if is_direct and type(scheme) is schemes.Cluster:  # the wild form retains every level
        scheme = schemes.Wild(clusters=scheme.labels)
    field = "clusters" if isinstance(scheme, schemes.Wild) else "labels"
    is_labelled = isinstance(scheme, schemes.Wild | schemes.Cluster | schemes.Stratified)
    if not is_labelled or (labels := getattr(scheme, field)) is None:
        return scheme.prepare(solution.residuals, solution.design.row_mask), []
    columns = _split_dimensions(labels, len(solution.design.y))
    codes = [_resolve_labels(column, solution.design) for column in columns]
    require(len(codes) in (1, 2), f"the scheme's labels must have 1 or 2 columns; got {len(codes)}")
    if len(codes) == 2:
        message = "two-way clusters need Cluster or Wild, and a fit by reweighted(), mm or ols"
        require(is_direct and isinstance(scheme, schemes.Wild), message)
        codes.append(codes[0].astype(np.int64) * len(codes[0]) + codes[1])
    prepared = [
        dataclasses.replace(scheme, **{field: column}).prepare(solution.residuals, None)  # type: ignore[type-var]
        for column in codes
    ]
    is_stratified = isinstance(scheme, schemes.Stratified)
    return prepared[0], [] if is_stratified else [getattr(each, field) for each in prepared]


def _linearize(solution: Solution, data: PaddedData, clusters: list[Groups]) -> Influence:
    assert solution.biweight is not None
    codes = tuple(map(ClusterCodes.from_groups, clusters))
    influence = compute_influence(data, solution.biweight, solution.compute_relative_scale(), codes)
    return convert_to_input_array_type(influence, solution.coef, widen=False)


@dispatch_by_array_type()
def _compute_linear_gain(solution: Solution, efficient: Solution) -> Array:
    """Return how far the fit moves per unit of a least-squares step with its weights.

    That is E[w] / E[ψ'], for ψ(r) = w r. For normal errors E[ψ'] = E[w r²] / σ² (Stein).
    """
    mean_square, efficient_square = (
        divide_or_zero(sum_squares(fit.weights, fit.residuals), fit.weights.sum())
        for fit in (solution, efficient)
    )
    n, p = solution.design.used_count, len(solution.beta)
    variance = efficient.compute_variance_factor() * efficient_square * n / (n - p)
    return get_namespace(variance).maximum(divide_or_zero(variance, mean_square), 1.0)


@dispatch_by_array_type(3)
def _compute_errors_to_draw(
    solution: Solution, efficient: Solution, influence: Influence | None, is_centred: bool
) -> Array:
    """A raw fit's residuals concentrate at 0, so refits to those would hardly move."""
    errors = efficient.residuals
    if influence is not None:  # a fit absorbs much of the errors of few clusters
        roots = compute_safe_sqrt(influence.sample_weights * influence.weights)
        corrections = divide_or_zero(influence.errors - influence.residuals, roots)
        return errors + efficient.unit * corrections[: len(errors)]
    mean = divide_or_zero(dot(solution.weights, errors), solution.weights.sum())
    return errors - mean if is_centred else errors


@dispatch_by_array_type()
def _convert_fit(solution: Solution) -> tuple[Array, Array, Array]:
    """Return the padded weights, the same per unit of sample weight, and the robust start."""
    size, weights = get_padded_size(len(solution.weights)), solution.weights
    relative = divide_or_zero(weights, solution.design.row_weights)
    start = cast_to_compute_dtype(solution.start_offset / solution.unit)
    return pad_rows(weights, size), pad_rows(relative, size), start


def _get_loss(solution: Solution) -> Any:
    return solution.biweight and (solution.biweight, solution.compute_relative_scale())


def _run_refits(
    solution: Solution,
    data: PaddedData,
    key_data: Array,
    count: int,
    scheme: schemes.Scheme,
    runner: Runner,
    effort: SearchEffort,
) -> tuple[Array, Array]:
    """Return the change in β (count, p) in each resample, and the resamples' null vectors."""
    design, n, (_, weights, start) = solution.design, len(solution.weights), _convert_fit(solution)
    efficient, is_linear = solution, isinstance(scheme, schemes.Linearised)
    if solution.biweight is None and isinstance(scheme, _CENTRED_SCHEMES):
        efficient = reweight(solution, DEFAULT_EFFICIENCY, OK)
    starts: Pool | SearchPlan | None = None
    if effort.n_starts is not None:
        require(effort.n_descents is None, "pass n_starts or n_descents, not both")
        require(not is_linear, "n_starts needs a scheme that searches, which Linearised does not")
        starts = SearchPlan.from_design(design, effort.n_starts)
    elif not is_linear and (solution.biweight is None or effort.n_descents is not None):
        starts = create_pool(key_data, data, solution.table, np.int32(n), start)
    if isinstance(scheme, schemes.Residual | schemes.Wild):
        clusters = getattr(scheme, "clusters", None)
        influence = clusters and _linearize(efficient, efficient.pad_data(), [clusters])
        is_centred = isinstance(scheme, schemes.Residual) and design.standardization.intercept
        errors = _compute_errors_to_draw(solution, efficient, influence, is_centred)
        data = design.pad_data(errors, solution.unit)
    descents = next(value for size, value in _DESCENT_COUNTS if len(data.response) <= size)
    descents = descents if effort.n_descents is None else as_count(effort.n_descents, "n_descents")
    refit = Refit(
        key_data=key_data,
        data=data,
        table=solution.table,
        n=np.int32(n),
        scheme=trace_scheme(scheme, jax.ShapeDtypeStruct((n,), get_compute_dtype()), weighted=True),
        starts=starts,
        linear_weights=weights if is_linear else None,
        temperature=solution.temperature if solution.kind == "soft" else None,
        loss=_get_loss(solution),
        static_n=None if type(scheme) in (schemes.Iid, *_CENTRED_SCHEMES) else n,
        descent_count=min(1 << (descents - 1).bit_length(), _MAX_DESCENTS),
    )
    results = runner.compute_results(compute_replicates, refit, count, *refit.batch_sizing)
    changes, null_vectors = convert_to_input_array_type(results, solution.coef)
    if is_linear:
        changes = _compute_linear_gain(solution, efficient) * changes
    return changes, null_vectors


@dispatch_by_array_type()
def _map_replicates(
    statistic: LinearStatistic, changes: Array, null_vectors: Array, scale: Array, is_unknown: Array
) -> Array:
    xp, (estimate, linear_map) = get_namespace(statistic, changes, is_unknown), statistic
    changes = xp.where(scale > 0, changes, changes * (xp.abs(changes) > 1e-4))  # rounding errors
    has_failed = find_affected_outputs(linear_map, null_vectors.T).T | is_unknown[None]
    return xp.where(has_failed, xp.nan, estimate[None] + dot(changes, linear_map.T))


def _describe_scheme(scheme: schemes.Scheme, clusters: list[Groups]) -> str:
    if isinstance(scheme, BlockSampler):
        return scheme.kind
    name = "pairs" if type(scheme) is schemes.Iid else type(scheme).__name__
    counts = " and ".join(str(len(groups.sizes)) for groups in clusters[:2])
    return f"{name}, {counts} clusters" if counts and name == "Wild" else name


def _list_refusals(
    scheme: schemes.Scheme, is_linear: bool, is_direct: bool, is_two_way: bool
) -> tuple:
    refusals = dict.fromkeys(scheme.refused, scheme.reason)
    for method in ("calibrated",) if is_linear else NESTED_METHODS:
        refusals[method] = "it would need a bootstrap inside every resample's refit"
    if is_two_way:
        refusals |= dict.fromkeys(("bca", "studentized"), "it needs independent units")
    if is_direct:
        refusals["second_mode"] = "bootstrap the raw fit, or pass n_descents=16"
    return tuple(refusals.items())


@suppress_float_warnings
def bootstrap_fit(
    solution: Solution,
    statistic: LinearStatistic,
    key: KeyLike,
    n_resamples: int,
    scheme: Any,
    runner: Runner,
    effort: SearchEffort,
) -> BootstrapResult:
    """Bootstrap a linear `statistic` of the fit."""
    design, (estimate, linear_map) = solution.design, statistic
    p, n = design.columns.shape
    key_data, count = as_key_data(key), as_count(n_resamples, "n_resamples", 2)
    require(
        not design.has_ambiguous_weights,
        "weights are whole numbers, so inference depends on their meaning: fit with "
        "weight_type='frequency' if they count repeated rows, or else weight_type='sampling'",
    )
    request = f"{count:,} replicates of {len(linear_map):,} values"
    check_memory(40 * count * (p + len(linear_map)), request, solution.coef)
    is_direct = solution.biweight is not None and effort == SearchEffort()  # needs no search
    with design.use_precision() if is_direct else contextlib.nullcontext():
        scheme, clusters = _prepare_scheme(scheme, solution, is_direct)
        data, weights = solution.pad_data(), _convert_fit(solution)[0]
        matrix = cast_to_compute_dtype(linear_map)
        method, unit_scheme, status = "percentile", scheme, solution.status
        null_vectors: Array = np.zeros((1, p))
        sampler = widening = series = acceleration = None
        if clusters or isinstance(scheme, BlockSampler):
            status = status & ~int(Status.DEPENDENT_ERRORS)
        if isinstance(scheme, BlockSampler):
            # The length follows the coefficients, so that all statistics share their resamples.
            units = create_series_deletions(n).pad_units()
            coef_influences, influences = (
                convert_to_input_array_type(
                    compute_unit_influences(data, weights, units, each), estimate
                )
                for each in (cast_to_compute_dtype(design.standardization.coef_jacobian), matrix)
            )
            series = SeriesModel.from_influences(scheme, n, [solution.residuals], coef_influences)
            scheme, method = dataclasses.replace(scheme, length=series.length), "widened"
            acceleration, widening = series.compute_corrections(influences, estimate)
        if is_direct and isinstance(scheme, schemes.Wild):
            influence = _linearize(solution, data, clusters)
            sampler = WildSampler(key_data, influence, scheme.distribution)
            sizing = count, 8 * len(influence.contributions), 16
            changes = runner.compute_results(WildSampler.compute_replicates, sampler, *sizing)
            dof = influence.compute_degrees_of_freedom(matrix)
            changes, dof = convert_to_input_array_type((changes, dof), estimate)
            widening, method = Widening(dof), "widened"
            unit_scheme = schemes.Cluster(clusters[0]) if clusters else schemes.Iid()
        else:
            arguments = key_data, count, scheme, runner, effort
            changes, null_vectors = _run_refits(solution, data, *arguments)
            if clusters:
                widening = Widening.from_cluster_sizes(clusters[0].sizes)
                method = choose_cluster_method(clusters[0].sizes, method)
                if isinstance(scheme, schemes.Wild):  # its errors already correct the variance
                    widening = Widening(widening.degrees_of_freedom)
        is_unknown: Array = np.zeros(len(matrix), bool)
        if clusters:  # which rows a raw fit trims is too arbitrary to decide this
            row_weights = data.sample_weights if solution.biweight is None else weights
            codes = tuple(map(ClusterCodes.from_groups, clusters[:2]))
            is_unknown = find_cluster_specific(data.columns, row_weights, codes, matrix)
            is_unknown = convert_to_input_array_type(is_unknown, estimate)
        replicates = _map_replicates(statistic, changes, null_vectors, solution.scale, is_unknown)
        source = FitSource(
            data=data,
            table=solution.table,
            weights=weights,
            temperature=cast_to_compute_dtype(solution.temperature),
            loss=_get_loss(solution),
            sampler=sampler,
            units=deletions.pad_units() if (deletions := unit_scheme.deletions(n)) else None,
            changes=changes,
            linear_map=matrix,
            estimate=estimate,
            n=n,
            has_smooth_centre=solution.kind == "raw" and not isinstance(scheme, _CENTRED_SCHEMES),
        )
        status = status | flag_status(is_unknown.any(), Status.TOO_FEW_CLUSTERS)
        return BootstrapResult(
            estimate=estimate,
            replicates=set_nan_if_invalid(replicates, scheme.status(n)),
            stored_acceleration=acceleration,
            input_status=status | scheme.status(n),
            source=source,
            scheme=_describe_scheme(scheme, clusters),
            default_method=method,
            refusals=_list_refusals(unit_scheme, sampler is not None, is_direct, len(clusters) > 1),
            widening=widening,
            series=series,
        )
