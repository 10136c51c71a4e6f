"""Parses a formula, rejects terms that would silently vanish, and resolves its names."""

import ast
import contextlib
import copy
import re
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np

from jboot._core.dataframes import check_indexes, is_pandas
from jboot._core.status import require
from jboot.formula.columns import create_table, get_named_columns, import_module, normalize_dtype

USAGE = "formula must be a string such as 'y ~ x + g', with one numeric response"


@contextlib.contextmanager
def convert_formula_errors() -> Iterator[None]:
    """Raise `ValueError` for formulaic's errors, and where it would code unknown levels as 0."""
    errors = import_module("formulaic.errors")
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", errors.DataMismatchWarning)
            yield
    except (errors.FormulaicError, errors.DataMismatchWarning) as error:
        raise ValueError(f"cannot evaluate the formula: {error}") from error


def _list_product_factors(node: Any) -> list[str]:
    """Return the factors of a term or a product of terms, and check all products below `node`."""
    if not hasattr(node, "operator"):
        return [str(node)]
    symbol, operands = node.operator.symbol, [_list_product_factors(x) for x in node.args]
    factors = [factor for operand in operands for factor in operand]
    if symbol in ("**", "^") and operands[0] and factors[-1] != "1":
        term = "*".join(operands[0])
        power = f"{term if len(operands[0]) == 1 else f'({term})'}**{factors[-1]}"
        raise ValueError(
            f"{symbol} in a formula expands interactions; for a power write I({power})"
        )
    if symbol not in ("*", ":"):
        return []
    for factor in factors:
        message = f"{factor}{symbol}{factor} in a formula equals {factor}; write I({factor}**2)"
        require(factors.count(factor) == 1, message)
    return factors if all(operands) else []


def parse_formula(formula: str, column_names: list[str], intercept: bool) -> Any:
    """Return formulaic's formula, with one response and one list of terms."""
    require(isinstance(formula, str) and "~" in formula, USAGE)
    formulaic, context = (
        import_module("formulaic"),
        {"__formulaic_variables_available__": column_names},
    )
    parser = import_module("formulaic.parser").DefaultFormulaParser()
    with convert_formula_errors():
        require(
            not any(
                token.token == "|" and token.kind.value == "operator"
                for token in parser.get_tokens(formula)
            ),
            "formulas do not support `|` for fixed or random effects; for a fixed effect write "
            "'y ~ x + C(firm)', and for dependence within groups pass scheme=Cluster('firm')",
        )
        terms = formulaic.Formula.from_spec(
            formula if intercept else f"{formula} - 1", context=context
        )
        _list_product_factors(parser.get_ast(formula))
    sides = [getattr(terms, side, None) for side in ("lhs", "rhs")]
    require(all(isinstance(side, formulaic.SimpleFormula) for side in sides), USAGE)
    responses = {factor.expr for term in terms.lhs for factor in term.factors}
    if len(variables := NameUsage(terms.lhs).values & set(column_names)) == 1:
        responses |= variables  # y for log(y), but neither of I(after - before)
    for name in responses & {factor.expr for term in terms.rhs for factor in term.factors}:
        raise ValueError(f"the response {name!r} is also among the regressors of {formula!r}")
    return terms


class NameUsage:
    """The names in a formula's terms, by how they are used."""

    def __init__(self, terms: Any) -> None:
        self.values: set[str] = set()
        self.functions: set[str] = set()
        self.bare: set[str] = set()  # g
        self.categorical: set[str] = set()  # C(g)
        self.subscripts: set[str] = set()  # table[g]
        for factor in (factor for term in terms for factor in term.factors):
            if factor.eval_method.value == "lookup":
                self.bare.add(factor.expr)
                self.values.add(factor.expr)
            else:
                self._visit_node(
                    ast.parse(re.sub("`(.*?)`", lambda m: f"Q({m[1]!r})", factor.expr))
                )

    def _visit_node(self, node: ast.AST) -> set[str]:
        """Record the names under `node`, and return those that are values."""
        match node:
            case ast.Name(name) | ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                self.values.add(name)
                return {name}
            case ast.Call(ast.Name(name), arguments, keywords):
                self.functions.add(name)
                for first in arguments[:1] if name == "C" else ():
                    if re.fullmatch(r"\w+|Q\('[^']*'\)", ast.unparse(first)):
                        self.categorical |= self._visit_node(first)
                return set().union(*map(self._visit_node, [*arguments, *keywords]))
            case ast.Subscript(_, index):
                self.subscripts |= self._visit_node(index)
        return set().union(*map(self._visit_node, ast.iter_child_nodes(node)))


def _get_visible_variables(frame: FrameType) -> Mapping[str, Any]:
    """A comprehension or lambda has its own frame, and also sees the enclosing one."""
    scopes = [frame.f_locals]
    while frame.f_back and frame.f_code in frame.f_back.f_code.co_consts:
        frame = frame.f_back
        scopes.append(frame.f_locals)
    return ChainMap(*scopes, frame.f_globals)


def resolve_names(data: Any, usage: NameUsage, caller: FrameType) -> tuple[Any, dict[str, Any]]:
    """Return the formula's columns as a table, and the caller's variables that it uses."""
    available, visible, variables = (
        get_named_columns(data, "data"),
        _get_visible_variables(caller),
        {},
    )
    columns = {name: column for name, column in available.items() if name in usage.values}
    n = len(create_table(columns or dict(list(available.items())[:1])))
    for name in sorted(((usage.values | usage.functions) - set(columns)) & set(visible)):
        value = visible[name]
        shape = (len(value),) if isinstance(value, list | tuple) else getattr(value, "shape", None)
        if name in usage.values and isinstance(shape, tuple) and shape[:1] == (n,):
            check_indexes({"data": data, name: value})
            if np.ndim(value) == 1:  # it is a column, which new data must have too
                columns[name] = value
                continue
            value = value.reset_index(drop=True) if is_pandas(value) else value
        if name in usage.values or callable(value):  # a number named `scale` hides no transform
            is_data = isinstance(shape, tuple) or isinstance(value, dict)
            variables[name] = copy.copy(value) if is_data else value
    table = create_table(columns).reindex(range(n))
    for name in table:
        table[name] = normalize_dtype(table[name], name in usage.categorical | usage.subscripts)
    return table, variables
