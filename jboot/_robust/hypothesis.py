"""A linear hypothesis about a fit's coefficients, from a matrix, names or text."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jboot._core.arrays import Array, ArrayLike, dot, get_namespace, suppress_float_warnings
from jboot._core.status import require
from jboot._core.tracing import get_concrete_value
from jboot._core.validation import as_setting
from jboot._robust.design import Design

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def index_names(design: Design) -> dict[str, tuple[int, ...]]:
    """Return the indices of the coefficients for each name of a coefficient or a term."""
    indices = {name: term.indices for term in design.terms for name in term.spellings}
    if design.standardization.intercept:
        indices["Intercept"] = (0,)
    return indices | {name: (index,) for index, name in enumerate(design.names)}


class _SymbolTable:
    """The names that a hypothesis may use, and the coefficients for which each stands."""

    def __init__(self, design: Design) -> None:
        names = self.names = design.names
        self.indices = index_names(design)
        self.description = f"the coefficients are {list(names)}"
        if terms := [term.spellings[0] for term in design.terms if term.spellings[0] not in names]:
            self.description += f", and the terms {terms}"

    def get_rows(self, name: str) -> np.ndarray:
        """Return a row (p,) of the identity for each coefficient under `name`."""
        message = f"hypothesis has the unknown name {name!r}; {self.description}"
        require(name in self.indices, message)
        require(self.names.count(name) < 2, f"several coefficients are named {name!r}; rename them")
        return np.eye(len(self.names))[list(self.indices[name])]

    def substitute_symbols(self, text: str) -> tuple[str, list[str]]:
        """Replace names, which need not be identifiers, by `_0`, `_1`, ...; also return them."""
        # Longest first, so that "a:b" is not read as "a". A name like "2" needs its backticks.
        names = sorted(self.indices, key=len, reverse=True)
        patterns = {x: _create_name_pattern(x) for x in names if not re.fullmatch(_NUMBER, x)}
        choices = "|".join([*filter(None, patterns.values()), "`[^`]*`"])
        unknown = r"[^\W\d][\w.:]*(?:\([^()]*\))?(?:\[[^][]*\])?"
        used_names: list[str] = []

        def replace_name(match: re.Match[str]) -> str:
            token = match[0]
            matches = (name for name, pattern in patterns.items() if re.fullmatch(pattern, token))
            used_names.append(token if token in self.indices else next(matches, token.strip("`")))
            return f" _{len(used_names) - 1} "

        any_name = rf"(?<![\w.])(?:(?:{choices})(?![\w.:[(])|{unknown})"
        return re.sub(any_name, replace_name, text), used_names


def _create_name_pattern(name: str) -> str:
    """Return a pattern for `name` with any spacing, since formulas respace "I(x**2)"."""
    tokens = re.findall(r"\w+(?:\s+\w+)*|\S", name)
    return r"\s*".join(map(re.escape, tokens))


def _evaluate_linear_form(node: ast.AST, symbols: list[np.ndarray], one: np.ndarray) -> np.ndarray:
    """Convert to multiples of (coef, 1): one row, or one for each coefficient of a term."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return float(number) * one
        case ast.Name(symbol):
            return np.pad(symbols[int(symbol[1:])], ((0, 0), (0, 1)))
        case ast.UnaryOp(ast.UAdd() | ast.USub() as sign, operand):
            form = _evaluate_linear_form(operand, symbols, one)
            return -form if isinstance(sign, ast.USub) else form
        case ast.BinOp(first, operator, second):
            left, right = (_evaluate_linear_form(side, symbols, one) for side in (first, second))
            match operator:
                case ast.Add() | ast.Sub() if 1 in (len(left), len(right)):
                    return left + right if isinstance(operator, ast.Add) else left - right
                case ast.Mult() if not left[:, :-1].any():
                    return left[:, -1:] * right
                case ast.Mult() | ast.Div() if not right[:, :-1].any():
                    factor = right[:, -1:]
                    return left * factor if isinstance(operator, ast.Mult) else left / factor
    raise SyntaxError


def _parse_text(text: str, symbol_table: _SymbolTable) -> np.ndarray:
    """Return the rows (q, p + 1) whose products with (coef, 1) are 0 under the hypothesis."""
    if text in symbol_table.indices:
        return np.pad(symbol_table.get_rows(text), ((0, 0), (0, 1)))
    expression, names = symbol_table.substitute_symbols(text)
    symbols = [symbol_table.get_rows(name) for name in names]
    rows, one = [], np.eye(len(symbol_table.names) + 1)[-1:]
    try:
        for equation in expression.split(","):
            sides = [ast.parse(s.strip(), mode="eval").body for s in re.split("==?", equation)]
            for left, right in zip(sides, sides[1:] or [ast.Constant(0)], strict=False):
                rows.append(_evaluate_linear_form(ast.BinOp(left, ast.Sub(), right), symbols, one))
    except SyntaxError:
        raise ValueError(
            f"hypothesis {text!r} must be a name, or linear equations such as "
            f"'a + 2*b = 1, c = 0'; {symbol_table.description}"
        ) from None
    return np.concatenate(rows)


def _convert_matrix(hypothesis: Any, symbol_table: _SymbolTable) -> Array:
    """Return the contrast matrix (q, p). Coefficients that its labels omit get a 0."""
    labels, p = getattr(hypothesis, "columns", None), len(symbol_table.names)
    if isinstance(hypothesis, Mapping):
        labels, hypothesis = list(hypothesis), list(hypothesis.values())
    elif labels is None and hasattr(hypothesis, "iloc"):
        labels = hypothesis.index
    array = as_setting(hypothesis, "hypothesis")
    require(
        array.ndim in (1, 2)
        and array.size > 0
        and array.shape[-1] == (p if labels is None else len(labels)),
        f"hypothesis must have shape ({p},) or (rows, {p}), not {array.shape}; "
        + symbol_table.description,
    )
    matrix = array.reshape(-1, array.shape[-1])
    if labels is None:
        return matrix
    selection = np.concatenate([symbol_table.get_rows(str(label)) for label in labels])
    require(
        len(selection) == len(labels) and selection.sum(axis=0).max() == 1,
        f"hypothesis must have one label per coefficient that it uses; {symbol_table.description}",
    )
    return dot(matrix, selection)


def _drop_redundant_rows(
    matrix: np.ndarray, values: Array, tolerance: float
) -> tuple[Array, Array]:
    """Drop equations that follow from earlier ones. Contradictory traced values become NaN."""
    xp, sizes = get_namespace(values), np.abs(matrix).max(axis=0)
    rows = matrix / np.where(sizes > 0, sizes, 1.0)  # so that the coefficients' units do not matter
    lengths = np.linalg.norm(rows, axis=1)
    rows, independent = rows / lengths[:, None], [0]
    if np.linalg.matrix_rank(rows, tolerance) == len(rows):
        return matrix, values
    for k in range(1, len(rows)):
        if np.linalg.matrix_rank(rows[[*independent, k]], tolerance) > len(independent):
            independent.append(k)
    factors, targets = rows @ np.linalg.pinv(rows[independent]), values / lengths
    selection = np.array(independent)
    max_error = max(tolerance, 10 * float(np.finfo(values.dtype).eps)) * xp.abs(targets).max()
    errors = xp.abs(dot(factors, targets[selection]) - targets)
    is_consistent = errors <= max_error * np.abs(factors).sum(axis=1)
    message = "hypothesis contradicts itself: row {} cannot hold with the others"
    require(is_consistent, lambda: message.format(is_consistent.argmin()))
    return matrix[selection], xp.where(is_consistent.all(), values[selection], np.nan)


@suppress_float_warnings
def as_contrasts(design: Design, hypothesis: Any, value: ArrayLike = 0.0) -> tuple[Array, Array]:
    """Return `matrix` (q, p) and `values` (q,) of the hypothesis that `matrix @ coef = values`.

    `hypothesis` is a contrast matrix or vector, which may be labelled with coefficients' names; a
    coefficient's or term's name; equations such as "a + 2*b = 1, c = d = 0"; or a list of such
    strings. `value`, a number or one per row, is added to the right side.

    Rows that follow from earlier ones are dropped. A traced matrix is returned unchanged.
    """
    symbol_table = _SymbolTable(design)
    texts = [hypothesis] if isinstance(hypothesis, str) else hypothesis
    is_sequence = isinstance(texts, list | tuple) or (
        getattr(texts, "ndim", None) == 1 and not hasattr(texts, "iloc")
    )
    matrix: Array
    if is_sequence and len(texts) and isinstance(texts[0], str):
        require(all(isinstance(text, str) for text in texts), "hypothesis mixes text and numbers")
        forms = np.concatenate([_parse_text(str(text), symbol_table) for text in texts])
        matrix, constants = forms[:, :-1] + 0.0, 0.0 - forms[:, -1]  # without negative zeros
    else:
        matrix = _convert_matrix(hypothesis, symbol_table)
        constants = np.zeros(len(matrix))
    offsets, q = as_setting(value, "value"), len(matrix)
    require(
        offsets.shape in ((), (q,)),
        f"value must be one number, or one for each of the {q} rows, not of shape {offsets.shape}",
    )
    require(get_namespace(offsets).isfinite(offsets), "value holds NaN or inf")
    values = constants + offsets
    if (concrete_matrix := get_concrete_value(matrix)) is None:
        return matrix, values
    require(np.isfinite(np.append(concrete_matrix, constants)), "hypothesis holds NaN or inf")
    is_nonzero = concrete_matrix.any(axis=1)
    require(
        is_nonzero,
        f"hypothesis row {is_nonzero.argmin()} involves no coefficient; {symbol_table.description}",
    )
    is_float32 = any(getattr(part, "dtype", None) == np.float32 for part in (hypothesis, value))
    return _drop_redundant_rows(concrete_matrix, values, 1e-6 if is_float32 else 1e-11)
