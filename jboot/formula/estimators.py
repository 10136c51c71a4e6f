"""The linear fits, `trimming_path` and `kernel_regression` for a formula."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from jboot._core.dataframes import check_indexes, is_frame, is_pandas
from jboot._core.status import require
from jboot._core.tracing import get_concrete_value
from jboot._core.validation import as_floats, as_vector, check_choice, get_time_kind
from jboot._robust import estimators, path
from jboot._robust.design import LabelColumns
from jboot._robust.fit import RegressionFit
from jboot.formula.columns import find_finite_rows, get_named_columns, import_module
from jboot.formula.matrices import Encoder, build_matrices, list_terms
from jboot.formula.syntax import USAGE, NameUsage, parse_formula, resolve_names
from jboot.schemes import Cluster
from jboot.smoothing import regression
from jboot.smoothing.fit import KernelFit


def _build_model(
    formula: str, data: Any, options: dict[str, Any], caller: FrameType, is_curve: bool = False
) -> tuple[Any, Any, bool, Encoder]:
    """Return X, y, whether there is an intercept, and the encoder. Omitted rows hold NaN.

    Column names among `options` are replaced by the columns.
    """
    check_choice(nan_policy := options.get("nan_policy", "raise"), "nan_policy", ("raise", "omit"))
    columns = get_named_columns(data, "data")
    terms = parse_formula(formula, list(columns), options.pop("intercept", True))
    usage, regressor_usage = NameUsage([*terms.lhs, *terms.rhs]), NameUsage(terms.rhs)
    require("Intercept" not in usage.bare, "rename the column 'Intercept': formulas add their own")
    table, variables = resolve_names(data, usage, caller)
    keeps_times = (
        is_curve
        and not regressor_usage.functions
        and regressor_usage.values == regressor_usage.bare
    )
    times = {
        k: table[k]
        for k in regressor_usage.bare
        if keeps_times and k in table and get_time_kind(table[k])
    }
    table = table.assign(**{name: as_floats(column, name) for name, column in times.items()})
    for name in usage.bare & set(table.select_dtypes(["datetime", "datetimetz"])):
        raise ValueError(
            f"column {name!r} holds dates; convert them to numbers, or write C({name})"
        )

    def check_rows(name: str, is_finite: np.ndarray) -> np.ndarray:
        if nan_policy == "raise" and not is_finite.all():
            raise ValueError(
                f"{name} holds missing or infinite values, first in row {is_finite.argmin()}; "
                "pass nan_policy='omit' to drop such rows"
            )
        return is_finite

    row_mask = np.ones(len(table), bool)
    for name in table:
        row_mask &= check_rows(f"column {name!r}", find_finite_rows(table[name]))
    for option in [name for name in ("weights", "variances") if options.get(name) is not None]:
        values = _resolve_column(options[option], option, columns)
        check_indexes({"data": data, option: values})
        values = options[option] = as_vector(values, option)
        require(len(values) == len(table), f"{option} must have {len(table)} rows, like data")
        if (concrete := get_concrete_value(values)) is not None:
            row_mask &= check_rows(option, np.isfinite(concrete))
    y, X, used_rows = build_matrices(terms, table, variables, usage, row_mask)
    check_rows(f"a term of {formula!r}", table.index.isin(X.index))
    require(y.shape[1] == 1 and not y.model_spec.factor_contrasts, USAGE)

    # All rows, under the caller's index, so that cluster labels align with them.
    has_intercept, index = "Intercept" in X.columns, data.index if is_pandas(data) else table.index
    regressors, response = (
        import_module("pandas")
        .DataFrame(as_floats(part, "data"), X.index, part.columns)
        .reindex(table.index)
        .set_axis(index)
        for part in (X.drop(columns=["Intercept"] * has_intercept), y)
    )
    for name in times.keys() & set(regressors):
        regressors[name] = times[name].set_axis(index)
    encoder = Encoder.from_design(X, used_rows, variables, regressor_usage)
    return regressors, response.iloc[:, 0], has_intercept, encoder


def _resolve_column(value: Any, name: str, columns: dict[str, Any]) -> Any:
    if not isinstance(value, str):
        return value
    require(value in columns, f"{name} names {value!r}, which is no column of data")
    return columns[value]


def _fit_regression(
    estimator: Callable[..., RegressionFit], formula: str, data: Any, options: Any
) -> RegressionFit:
    X, y, intercept, encoder = _build_model(formula, data, options, sys._getframe(2))
    fit, columns = estimator(X, y, intercept=intercept, **options), get_named_columns(data, "data")
    if not is_frame(data):  # a frame's columns are copied on write
        columns = {k: copy.copy(v) for k, v in columns.items() if hasattr(v, "__len__")}
    fields: dict[str, Any] = {
        "encode": encoder,
        "terms": list_terms(encoder.spec),
        "label_columns": LabelColumns(columns),
    }
    solution = dataclasses.replace(fit._solution, design=dataclasses.replace(fit._design, **fields))
    return dataclasses.replace(fit, _solution=solution)


def lws(key: Any, formula: str, data: Any, **options: Any) -> RegressionFit:
    """Fit `jboot.lws` to a formula such as "y ~ x + I(x**2) + C(group)".

    A formula is evaluated as Python code, so it must come from a trusted source. A name in it is a
    column of `data`, or else a variable of the caller. A variable with one value per row counts as
    a column. Time spans count as seconds.

    The fit's `predict` takes a frame or dict with the original columns, and casts each to its dtype
    in the fit. It rejects unseen levels, functions whose values have changed, and terms that depend
    on other rows, such as `lag(x)` or `I(x - x.mean())`. `center`, `scale`, `poly` and the splines
    keep their fitted parameters.

    The fit keeps a copy of `data`, so that a scheme such as `Cluster("firm")` can name any column.
    Pickling omits that copy.

    Args:
        key: A JAX random key or an integer seed.
        formula: In formulaic's grammar. Text and categorical columns are coded as dummies for the
            levels that occur, at most 2,000 per term; numbers only inside `C()`.
        data: A pandas, polars or Arrow data frame, or a dict of columns.
        **options: Those of `jboot.lws`. `weights` and `variances` may name columns.
            `intercept=False` equals `- 1` in the formula. `nan_policy="omit"` drops the rows in
            which a used column, a term, the weight or the variance is missing or infinite.
            Transforms such as `center` are fitted to the other rows, while plain code such as
            `x.mean()` or `lag(x)` sees every row.

    Returns:
        The fit, with coefficients named by the design's columns.

    Example:
        >>> import jboot
        >>> data = {"x": range(12), "y": [0, 3, 4, 6, 9, 10, 12, 15, 16, 18, 0, 0]}
        >>> jboot.formula.lws(0, "y ~ x + I(x**2)", data).names
        ('intercept', 'x', 'I(x ** 2)')
    """
    return _fit_regression(functools.partial(estimators.lws, key), formula, data, options)


def lts(key: Any, formula: str, data: Any, **options: Any) -> RegressionFit:
    """Fit `jboot.lts` to a formula.

    Args:
        key: A JAX random key or an integer seed.
        formula: As in `jboot.formula.lws`.
        data: A data frame or a dict of columns.
        **options: Those of `jboot.lts`. `weights` may name a column.

    Returns:
        The fit, with coefficients named by the design's columns.

    Example:
        >>> import jboot
        >>> data = {"x": range(12), "y": [0, 3, 4, 6, 9, 10, 12, 15, 16, 18, 0, 0]}
        >>> jboot.formula.lts(0, "y ~ x", data).names
        ('intercept', 'x')
    """
    return _fit_regression(functools.partial(estimators.lts, key), formula, data, options)


def soft_lws(key: Any, formula: str, data: Any, **options: Any) -> RegressionFit:
    """Fit `jboot.soft_lws` to a formula.

    Args:
        key: A JAX random key or an integer seed.
        formula: As in `jboot.formula.lws`.
        data: A data frame or a dict of columns.
        **options: Those of `jboot.soft_lws`. `weights` may name a column.

    Returns:
        The fit, with coefficients named by the design's columns.

    Example:
        >>> import jboot
        >>> data = {"x": range(12), "y": [0, 3, 4, 6, 9, 10, 12, 15, 16, 18, 0, 0]}
        >>> jboot.formula.soft_lws(0, "y ~ x", data).names
        ('intercept', 'x')
    """
    return _fit_regression(functools.partial(estimators.soft_lws, key), formula, data, options)


def mm(key: Any, formula: str, data: Any, **options: Any) -> RegressionFit:
    """Fit `jboot.mm` to a formula.

    Args:
        key: A JAX random key or an integer seed.
        formula: As in `jboot.formula.lws`.
        data: A data frame or a dict of columns.
        **options: Those of `jboot.mm`. `weights` may name a column.

    Returns:
        The fit, with coefficients named by the design's columns.

    Example:
        >>> import jboot
        >>> data = {"x": range(12), "y": [0, 3, 4, 6, 9, 10, 12, 15, 16, 18, 0, 0]}
        >>> jboot.formula.mm(0, "y ~ x", data).names
        ('intercept', 'x')
    """
    return _fit_regression(functools.partial(estimators.mm, key), formula, data, options)


def ols(formula: str, data: Any, **options: Any) -> RegressionFit:
    """Fit `jboot.ols` to a formula.

    Args:
        formula: As in `jboot.formula.lws`.
        data: A data frame or a dict of columns.
        **options: Those of `jboot.ols`. `weights` may name a column.

    Returns:
        The fit, with coefficients named by the design's columns.

    Example:
        >>> import jboot
        >>> jboot.formula.ols("y ~ x", {"x": [1, 2, 3], "y": [2, 4, 9]}).coef.round(6).tolist()
        [-2.0, 3.5]
    """
    return _fit_regression(estimators.ols, formula, data, options)


def trimming_path(key: Any, formula: str, data: Any, **options: Any) -> path.TrimmingPath:
    """Compute `jboot.trimming_path` for a formula.

    Args:
        key: A JAX random key or an integer seed.
        formula: As in `jboot.formula.lws`.
        data: A data frame or a dict of columns.
        **options: Those of `jboot.trimming_path`. `weights` may name a column.

    Returns:
        The path, with coefficients named by the design's columns.

    Example:
        >>> import jboot
        >>> data = {"x": range(12), "y": [0, 3, 4, 6, 9, 10, 12, 15, 16, 18, 0, 0]}
        >>> jboot.formula.trimming_path(0, "y ~ x", data).names
        ('intercept', 'x')
    """
    X, y, intercept, _ = _build_model(formula, data, options, sys._getframe(1))
    return path.trimming_path(key, X, y, intercept=intercept, **options)


def kernel_regression(formula: str, data: Any, **options: Any) -> KernelFit:
    """Fit `jboot.kernel_regression` to a formula such as "y ~ x" or "log(y) ~ a + log(b)".

    Args:
        formula: As in `jboot.formula.lws`. Each term is one axis of the curve or surface.
        data: A data frame or a dict of columns.
        **options: Those of `jboot.kernel_regression`. `weights` and the labels of a `Cluster`
            scheme may name columns.

    Returns:
        The fit. Its methods take a frame or dict with the original columns, or else values of the
        terms themselves, as in `fit.x`.

    Example:
        >>> import jboot
        >>> data = {"x": range(12), "y": range(0, 24, 2)}
        >>> jboot.formula.kernel_regression("y ~ x", data, bandwidth=4).predict([2.5]).round(3)
        array([5.])
    """
    X, y, _, encoder = _build_model(formula, data, options, sys._getframe(1), is_curve=True)
    require(
        not encoder.levels and all(term.degree < 2 for term in encoder.spec.terms),
        "a curve's terms must be numbers or dates, with no factor or interaction; "
        "fit each group alone, and compare them with difference()",
    )
    if isinstance(scheme := options.get("scheme"), Cluster):
        labels = _resolve_column(scheme.labels, "scheme", get_named_columns(data, "data"))
        options["scheme"] = Cluster(labels)
    fit = regression.kernel_regression(X, y, **options)
    is_identity = set(X.columns) == set(encoder.dtypes)
    sample = dataclasses.replace(fit.sample, encode=None if is_identity else encoder)
    return dataclasses.replace(fit, sample=sample)
