"""A regression's validated and standardised data."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    Scalar,
    compute_safe_sqrt,
    get_compute_dtype,
    get_namespace,
    get_padded_size,
    pad_rows,
    stop_gradient,
    suppress_float_warnings,
    take,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import check_indexes, compute_index_digest, get_column_names
from jboot._core.devices import check_memory
from jboot._core.precision import needs_x64, use_x64
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.status import Status, require
from jboot._core.tracing import copy_to_host, get_concrete_value
from jboot._core.validation import (
    as_concrete,
    as_matrix,
    as_vector,
    check_choice,
    check_weights,
    normalize_weights,
    select_complete_rows,
)
from jboot._robust.standardization import (
    MAX_ENTRY,
    Standardization,
    WhitenedRegressors,
    equalize_variances,
    standardize_response,
    whiten_regressors,
)


class PaddedData(NamedTuple):
    """The input of the compiled code. Rows of weight 0 pad it, so that sizes share programs."""

    columns: Array  # (p, rows)
    response: Array
    sample_weights: Array


class Term(NamedTuple):
    """A formula's term: the ways to write it, and the indices of its coefficients."""

    spellings: tuple[str, ...]
    indices: tuple[int, ...]


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class LabelColumns:
    """The columns of a formula's data. Pickling and `jit` drop them.

    Text cannot be a leaf, and as part of the tree's structure it would recompile for each fit.
    A saved fit must not disclose columns that it never used.
    """

    columns: Mapping[str, Any] | None

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> LabelColumns:
        return cls(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return LabelColumns, (None,)


@pytree_dataclass
class Design:
    """`X`, `y` and `variances` have the caller's rows; in other fields, frequencies repeat them."""

    X: Array
    y: Array
    variances: Array | None
    columns: Array  # (p, n), standardised like `response`
    response: Array
    row_divisors: Scalar  # by which variances and `MAX_ENTRY` divided the standardised rows
    sample_weights: Array | None  # the positive ones have mean 1; None if all are equal
    used_count: Scalar  # of the rows with a positive weight
    source_rows: Array | None  # with frequencies, each row's index in `X`
    epsilon: Scalar  # the relative rounding error of the input
    row_mask: Array | None  # of the rows that `nan_policy` retained
    index_digest: Array | None  # of the rows' pandas index
    standardization: Standardization
    status: Array
    names: tuple[str, ...] = static_field()
    column_names: tuple[str, ...] | None = static_field()  # to match new frames by name
    has_ambiguous_weights: bool = static_field()
    encode: Callable[[Any], Any] | None = static_field(default=None)  # a formula, for new data
    terms: tuple[Term, ...] = static_field(default=())
    label_columns: LabelColumns | None = None

    @property
    def inputs(self) -> tuple[Array | None, ...]:
        """The arrays whose library and precision the results follow."""
        return self.X, self.y, self.sample_weights, self.variances

    @property
    def row_weights(self) -> Array:
        return np.ones(len(self.response)) if self.sample_weights is None else self.sample_weights

    @property
    def deviations(self) -> Scalar:
        """The standard deviations of the caller's rows, up to a common factor."""
        return 1.0 if self.variances is None else compute_safe_sqrt(self.variances)

    def use_precision(self) -> Any:
        """Return a context that applies the precision rule. Searches run outside it."""
        return use_x64(needs_x64(self.inputs))

    def pad_data(self, residuals: Array, unit: Scalar) -> PaddedData:
        """Return the data in the compute dtype, with `residuals / unit` as their response."""
        return _pad_data(self.columns, residuals, unit, self.row_weights)

    def get_labels(self, name: str) -> np.ndarray:
        """Return the column `name` of a formula's data, with the rows that were omitted."""
        subject, advice = f"scheme names the column {name!r}", "pass the labels themselves"
        if self.label_columns is None:
            raise ValueError(f"{subject}, but only fits by jboot.formula keep their data; {advice}")
        if (columns := self.label_columns.columns) is None:
            raise ValueError(
                f"{subject}, but a fit's data frame does not pass through jit, vmap or pickle; "
                f"use the original fit, or {advice}"
            )
        require(name in columns, lambda: f"{subject}, but data has only {list(columns)}")
        return np.array(columns[name])


def repeat_rows(values: Array, source_rows: Array | None) -> Array:
    return values if source_rows is None else take(values, source_rows)


@dispatch_by_array_type()
def _pad_data(columns: Array, residuals: Array, unit: Scalar, weights: Array) -> PaddedData:
    size, xp = get_padded_size(len(residuals)), get_namespace(columns)
    padding = xp.zeros((len(columns), size - len(residuals)), get_compute_dtype())
    response = (residuals / stop_gradient(unit)).clip(-MAX_ENTRY, MAX_ENTRY)
    padded_columns = xp.concatenate([columns, padding], axis=1, dtype=padding.dtype)
    return PaddedData(padded_columns, pad_rows(response, size), pad_rows(weights, size))


def _check_rank(regressors: WhitenedRegressors, names: tuple[str, ...]) -> Array:
    is_dependent = copy_to_host(regressors.is_dependent)

    def describe_dependence() -> str:
        k, triangle = int(is_dependent.argmax()), copy_to_host(regressors.triangle)
        factors = np.abs(np.linalg.solve(triangle[:k, :k], triangle[:k, k]))
        others = [repr(names[j]) for j in np.flatnonzero(factors > 1e-5 * factors.max(initial=0))]
        cause = f"collinear with {', '.join(others)}" if others else "constant"
        return (
            f"X column {names[k]!r} is {cause}, so its coefficient cannot be identified; "
            "drop it, or pass intercept=False if it stands for the intercept"
        )

    bits = Status.UNIDENTIFIED | Status.INVALID_ARGUMENT
    return require(~is_dependent, describe_dependence, bits)


def _estimate_epsilon(X: Array, y: Array) -> float:
    if get_namespace(X if X.size else None, y) is not np:
        return max(float(np.finfo(get_compute_dtype()).eps), 1e-15)
    # Fractions that float32 holds exactly have probably passed through it.
    sample = y[:64]
    is_float32 = (sample == sample.astype(np.float32)).all() and (sample != sample.round()).any()
    return 1e-7 if is_float32 else 1e-15


def _resolve_frequencies(weights: Array, weight_type: str | None) -> tuple[np.ndarray | None, bool]:
    """Return the counts if `weights` are frequencies, and whether they might be meant as such."""
    if weight_type == "frequency":
        weights = as_concrete(weights, "frequency weights must be concrete: close over them")
    values = get_concrete_value(weights)
    if values is None or weight_type == "sampling":
        return None, False
    is_whole = bool((values == values.round()).all())
    if weight_type is None:
        return None, is_whole and bool(values.max() > 1)
    require(is_whole, "weights must be whole numbers with weight_type='frequency'")
    return values.astype(float), False


@suppress_float_warnings
def as_design(
    X: ArrayLike | None,
    y: ArrayLike,
    intercept: bool = True,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    nan_policy: str = "raise",
) -> Design:
    """Convert and validate a regression's input. `X=None` is the location model."""
    check_choice(weight_type, "weight_type", (None, "frequency", "sampling"))
    options = {"weights": weights, "variances": variances}
    index_digest = compute_index_digest(check_indexes({"X": X, "y": y} | options))
    arrays = {"y": as_vector(y, "y")}
    arrays = {"X": np.empty((len(arrays["y"]), 0)) if X is None else as_matrix(X, "X")} | arrays
    arrays |= {name: as_vector(v, name) for name, v in options.items() if v is not None}
    column_names, intercept = get_column_names(X), bool(intercept)
    complete, row_mask, status = select_complete_rows(arrays, nan_policy)
    arrays = dict(zip(arrays, complete, strict=True))
    X, y, weights, variances = arrays["X"], arrays["y"], *map(arrays.get, options)

    counts, is_ambiguous = None, False
    if weights is not None and len(y):
        status = status | check_weights(weights)
        counts, is_ambiguous = _resolve_frequencies(weights, weight_type)
    n, p = len(y) if counts is None else int(counts.sum()), X.shape[1] + intercept
    require(p > 0, "X has no columns and intercept is False: there is nothing to fit")
    require(n > p, f"X must have more rows than coefficients, but n = {n} and p = {p}")
    check_memory(48 * n * (p + 4) + 6000 * p * p, f"a fit with n = {n:,} and p = {p:,}", (X, y))
    slope_names = column_names or tuple(f"x{j + 1}" for j in range(X.shape[1]))
    names = ("intercept", *slope_names) if intercept else slope_names

    source_rows = sample_weights = is_used = None
    used_count: Scalar = np.float64(n)
    if counts is not None:
        source_rows = np.repeat(np.arange(len(y), dtype=np.int32), counts.astype(int))
    elif weights is not None:
        sample_weights, used_count = normalize_weights(weights)
        used_count, is_used = copy_to_host(used_count), sample_weights > 0
        if isinstance(X, np.ndarray):  # X stays in float64, even if that ignores traced weights
            is_used = get_concrete_value(is_used)
        message = f"weights must be positive in more than p = {p} rows"
        status = status | require(used_count > p, message)

    regressors = whiten_regressors(repeat_rows(X, source_rows), is_used, intercept)
    status = status | _check_rank(regressors, names)
    typical: Scalar = np.float64(1)
    if variances is not None:
        message = "variances must be positive; to omit a row, give it a weight of 0"
        status = status | require(variances > 0, message)
        repeated = repeat_rows(variances, source_rows)
        repeated = copy_to_host(repeated) if isinstance(X, np.ndarray) else repeated
        regressors, typical = equalize_variances(regressors, repeated, is_used)
    divisors = regressors.row_divisors
    y_centre, y_scale, response = standardize_response(
        repeat_rows(y, source_rows), divisors, intercept
    )
    return Design(
        X=X,
        y=y,
        variances=variances,
        columns=regressors.columns,
        response=response,
        row_divisors=divisors * typical,
        sample_weights=sample_weights,
        used_count=used_count,
        source_rows=source_rows,
        epsilon=np.float64(_estimate_epsilon(X, y)),
        row_mask=row_mask,
        index_digest=index_digest,
        standardization=Standardization(
            *regressors[:3], y_centre / typical, y_scale / typical, intercept, typical
        ),
        status=status,
        names=names,
        column_names=column_names,
        has_ambiguous_weights=is_ambiguous,
    )
