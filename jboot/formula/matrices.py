"""A formula's design matrix, for the data and for new rows."""

import contextlib
import dataclasses
import functools
import importlib
import itertools
import math
import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from jboot._core.status import require
from jboot._core.validation import as_floats
from jboot._robust.design import Term
from jboot.formula.columns import (
    cast_to_fitted_dtype,
    create_table,
    find_finite_rows,
    get_named_columns,
    import_module,
)
from jboot.formula.syntax import NameUsage, convert_formula_errors

# Of one term. The design is dense, and a fit's time grows with the cube of its column count.
_MAX_LEVEL_COUNT = 2000


@dataclasses.dataclass
class _ModuleReference:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.name,)


@dataclasses.dataclass(eq=False)
class Encoder:
    """Converts new rows to the columns of the fitted design.

    Encoders that compute the same are equal, so that `jit` compiles once for all of their fits.
    """

    spec: Any
    variables: dict[str, Any]
    dtypes: dict[str, Any]
    levels: dict[str, list[Any]]
    samples: list[tuple[str, Any, Any, float]]  # a term, one row of data, its values, their scale

    @staticmethod
    def from_design(X: Any, table: Any, variables: dict[str, Any], usage: NameUsage) -> Encoder:
        table, spec = table[[name for name in table if name in usage.values]], X.model_spec
        levels, samples = {}, []
        for name, column in table.items():
            if column.dtype == "category":
                levels[name] = column.cat.categories.tolist()
            elif name in usage.categorical or (name in usage.bare and column.dtype == object):
                levels[name] = column.drop_duplicates().tolist()
        # A term such as x - x.mean() changes when one of its extreme rows is evaluated alone.
        for term, indices in spec.term_indices.items():
            if indices and {factor.expr for factor in term.factors} - {"1", *table}:
                values = X.iloc[:, indices]
                values = import_module("pandas").DataFrame(
                    as_floats(values, "data"), X.index, values.columns
                )
                last, scale = values.iloc[:, -1], np.abs(values.to_numpy()).max()
                for row in {last.idxmin(), last.idxmax()}:
                    samples.append(
                        (str(term), table.loc[[row]].set_axis([0]), values.loc[row].copy(), scale)
                    )
        used = {k: v for k, v in variables.items() if k in usage.values | usage.functions}
        return Encoder(spec, used, dict(table.dtypes), levels, samples)

    def __call__(self, data: Any) -> Any:
        columns = get_named_columns(data, "X")
        missing = [name for name in self.dtypes if name not in columns]
        require(not missing, f"X lacks the columns {missing}")
        table = create_table({name: columns[name] for name in self.dtypes or list(columns)[:1]})
        for name, dtype in self.dtypes.items():
            table[name] = cast_to_fitted_dtype(table[name], dtype, self.levels.get(name))
        for term, row, stored, scale in self.samples:
            try:
                values = as_floats(self._build_matrix(row)[stored.index], "X")
            except ValueError as error:
                raise ValueError(f"cannot predict, as a single row fails: {error}") from error
            require(
                np.allclose(values, stored, atol=1e-9 * scale),
                f"cannot predict: {term} depends on other rows, or on a variable that has changed "
                "since the fit; use a transform such as center(x), or make it a column",
            )
        return self._build_matrix(table[list(self.dtypes)])

    def _build_matrix(self, table: Any) -> Any:
        with convert_formula_errors():
            return self.spec.get_model_matrix(table, context=self.variables, na_action="raise")

    def _get_identity(self) -> tuple[Any, ...]:
        try:
            transform_state: Any = pickle.dumps(self.spec.transform_state)
        except pickle.PicklingError, TypeError, AttributeError:
            transform_state = id(self)
        return (
            [*map(str, self.spec.terms), *self.spec.column_names, transform_state],
            self.dtypes,
            # A categorical column's order sets its coding; that of others is only as first seen.
            {k: v if self.dtypes[k] == "category" else set(v) for k, v in self.levels.items()},
            {name: id(value) for name, value in self.variables.items()},
            # A term such as C(x > 0) has levels that only the spec holds.
            [list(state.get("categories", ())) for _, state in self.spec.encoder_state.values()],
        )

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Encoder) and self._get_identity() == other._get_identity()
        )

    def __hash__(self) -> int:
        return hash(tuple(self.spec.column_names))

    def __getstate__(self) -> dict[str, Any]:
        modules = {k: v for k, v in self.variables.items() if isinstance(v, ModuleType)}
        references = {name: _ModuleReference(module.__name__) for name, module in modules.items()}
        return vars(self) | {"variables": self.variables | references}


def _restrict_fitting(transform: Any, row_mask: np.ndarray, is_usable: np.ndarray) -> Callable:
    """Make a stateful `transform` fit only to `row_mask`, and clear `is_usable` at bad inputs."""

    @functools.wraps(transform)
    def fit_and_apply(values: Any, *arguments: Any, **options: Any) -> Any:
        options.setdefault("_state", {})
        is_column = np.shape(values)[:1] == row_mask.shape
        if is_column and not (rows := row_mask & find_finite_rows(values)).all():
            np.logical_and(is_usable, rows, out=is_usable)
            transform(values[rows], *arguments, **options)
            with contextlib.suppress(ValueError):
                return transform(values, *arguments, **options)
            values = np.where(rows, np.transpose(values), np.nan).T  # beyond a spline's bounds
        return transform(values, *arguments, **options)

    return fit_and_apply


def _check_level_counts(terms: Any, table: Any, variables: dict[str, Any]) -> None:
    """Reject a term with too many levels, before its dummy columns are allocated."""
    formulaic, pd = import_module("formulaic"), import_module("pandas")

    def count_levels(factor: Any) -> int:
        if factor.eval_method.value == "lookup" and factor.expr in table:
            return table[factor.expr].nunique() if table[factor.expr].dtype.kind == "O" else 1
        if not factor.expr.startswith("C("):
            return 1
        context = variables | {"C": lambda values, *_, **__: pd.factorize(pd.Series(values))[0]}
        term = import_module("formulaic.parser.types").Term([factor])
        codes = formulaic.Formula([term]).get_model_matrix(table, context=context)
        return int(codes.to_numpy().max(initial=0)) + 1

    for term in [*terms.lhs, *terms.rhs] if len(table) > 1 else ():
        count = math.prod(map(count_levels, term.factors))
        require(
            count <= _MAX_LEVEL_COUNT,
            f"the term {term} has {count:,} levels, and the limit is {_MAX_LEVEL_COUNT:,}; for an "
            "id, pass scheme=Cluster(...) to the inference, or subtract the groups' means",
        )


def build_matrices(
    terms: Any, table: Any, variables: dict[str, Any], usage: NameUsage, row_mask: np.ndarray
) -> tuple[Any, Any, Any]:
    """Return y, X and `table` at those rows of `row_mask` that the transforms leave finite.

    Terms are evaluated on all rows, so that a lag does not skip an omitted one.
    """
    functions = import_module("formulaic.transforms").TRANSFORMS | variables
    with convert_formula_errors():
        _check_level_counts(terms, table, variables)
    for _ in range(3):  # one pass finds the rows to which the next must not fit
        require(row_mask.any(), "data has no row in which all of the formula's terms are finite")
        is_usable, pruned = row_mask.copy(), table.copy()
        for name in table.select_dtypes("category").columns.intersection(
            usage.bare | usage.categorical
        ):
            levels = table[name][row_mask].cat.remove_unused_categories().cat.categories
            pruned[name] = table[name].cat.set_categories(levels)
        context = variables | {
            name: _restrict_fitting(function, row_mask, is_usable)
            for name, function in functions.items()
            if getattr(function, "__is_stateful_transform__", False) is True
        }
        with convert_formula_errors():
            materializer = import_module("formulaic.materializers").PandasMaterializer(
                pruned, context
            )
            y, X = materializer.get_model_matrix(terms, drop_rows=set(np.flatnonzero(~row_mask)))
        is_usable &= table.index.isin(X.index[find_finite_rows(X) & find_finite_rows(y)])
        if (is_usable == row_mask).all():
            return y, X, pruned[row_mask]
        row_mask = is_usable
    raise ValueError("each omitted row makes others NaN, as in log(center(x)); make that a column")


def list_terms(spec: Any) -> tuple[Term, ...]:
    """Return the terms that have coefficients. "x:C(g)" may also be written "x:g" or "g:x"."""
    terms = []
    for term, indices in spec.term_indices.items():
        if indices and term.degree:
            products = itertools.product(*map(_list_spellings, term.factors))
            spellings = [":".join(factors[::step]) for factors in products for step in (1, -1)]
            terms.append(Term(tuple(dict.fromkeys(spellings)), tuple(indices)))
    full_names = {term.spellings[0] for term in terms}  # these are never another term's alias
    return tuple(
        Term((name, *(alias for alias in aliases if alias not in full_names)), indices)
        for (name, *aliases), indices in terms
    )


def _list_spellings(factor: Any) -> list[str]:
    """Return the factor's text; and g and C(g), if it is C(g) with any contrasts."""
    term = import_module("formulaic.parser.types").Term([factor])
    names = sorted(NameUsage([term]).categorical) if factor.expr.startswith("C(") else []
    return [factor.expr, *(text for name in names for text in (name, f"C({name})"))]
