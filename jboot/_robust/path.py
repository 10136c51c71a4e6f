"""The fit as a function of the trimming level."""

import jax
import numpy as np

from jboot._core.arrays import (
    Array,
    ArrayLike,
    KeyLike,
    PyTree,
    Scalar,
    dot,
    get_namespace,
    stop_gradient,
    suppress_float_warnings,
)
from jboot._core.batching import map_items
from jboot._core.compilation import dispatch_by_array_type, jit_with_cache
from jboot._core.pytree import pytree_dataclass, static_field
from jboot._core.status import explain, require
from jboot._core.summary import Summary, format_repr
from jboot._core.tracing import copy_to_host
from jboot._core.validation import as_key_data, as_vector
from jboot._robust.design import Design, PaddedData, as_design, repeat_rows
from jboot._robust.estimators import as_rank_table
from jboot._robust.fit import create_fit
from jboot._robust.search import Minimum, minimize_lws, run_search
from jboot._robust.solution import solve_raw
from jboot._robust.starts import SearchPlan
from jboot._robust.weights import RankTable, RankWeights


@pytree_dataclass
class TrimmingPath:
    """The result of `trimming_path`.

    Attributes:
        t: The trimming levels.
        coef: The coefficients (levels, p).
        scale: The scale at each level.
        objective: The objective at each level.
        status: The status at each level.
        standardised: `coef` in comparable units: the change in y, in its interquartile ranges, over
            one such range of the column, or from 0 to 1 for a dummy. For the intercept it is the
            fit at the columns' medians, minus y's median.
        names: The coefficients' names.
    """

    t: Array
    coef: Array
    scale: Array
    objective: Array
    status: Array
    standardised: Array
    names: tuple[str, ...] = static_field()

    def summary(self) -> Summary:
        """Tabulate the path.

        Returns:
            A table with one row per level.
        """
        columns = dict(zip(self.names, self.coef.T, strict=True)) | {"(scale)": self.scale}
        rows = [f"t={t:.3g}" for t in self.t]
        return Summary("Trimming path", {"status": explain(self.status)}, rows, columns)

    def __repr__(self) -> str:
        return format_repr("TrimmingPath", self.status, t=self.t, scale=self.scale)


def _stack_trees(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: get_namespace(leaves).stack(leaves), *trees)


def _index_tree(tree: PyTree, index: Scalar) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


@jit_with_cache(4)
def _minimize_levels(
    data: PaddedData, key_data: Array, tables: RankTable, plan: SearchPlan, is_weighted: bool
) -> Minimum:
    def minimize_level(index: Array) -> Minimum:
        return minimize_lws(data, key_data, _index_tree(tables, index), plan, is_weighted)

    return map_items(minimize_level, len(tables.tail))


@dispatch_by_array_type()
def _solve_levels(design: Design, *by_level: PyTree) -> list[Array]:
    def solve_level(table: RankTable, minimum: Minimum, status: Array) -> list[Array]:
        fit = create_fit(solve_raw(design, table, minimum, status))
        return [fit.coef, fit.scale, fit.objective, fit.status]

    if get_namespace(design, by_level) is not np:
        return jax.vmap(solve_level)(*by_level)
    return _stack_trees([solve_level(*_index_tree(by_level, k)) for k in range(len(by_level[-1]))])


@dispatch_by_array_type()
def _compute_median_and_spread(columns: Array, is_used: Array) -> tuple[Array, Array]:
    """Summarise each column's used rows. The spread is the interquartile range, if positive."""
    xp, columns = get_namespace(columns, is_used), stop_gradient(columns)

    def compute_quartiles(values: Array, mask: Array) -> Array:
        ranks = (mask.sum(axis=0, dtype=np.int32)[None] * np.arange(1, 4)[:, None]) // 4
        return xp.take_along_axis(xp.sort(xp.where(mask, values, np.inf), axis=0), ranks, axis=0)

    is_used = xp.broadcast_to(is_used[:, None], columns.shape)
    low, median, high = compute_quartiles(columns, is_used)
    # Where most rows tie, as in a rare dummy, it is the median distance of the others.
    distances = xp.abs(columns - median[None])
    distance = compute_quartiles(distances, is_used & (distances > 0))[1]
    return median, xp.where(high > low, high - low, xp.where(distance < np.inf, distance, 1.0))


@dispatch_by_array_type(3)
def _standardize_coef(coef: Array, x_stats: PyTree, y_stats: PyTree, intercept: bool) -> Array:
    (x_median, x_spread), (y_median, y_spread) = x_stats, y_stats
    slopes = coef[:, int(intercept) :]
    changes = slopes * x_spread[None]
    if intercept:
        level = coef[:, 0] + dot(slopes, x_median) - y_median
        changes = get_namespace(changes).concatenate([level[:, None], changes], axis=1)
    return changes / y_spread[None]


@suppress_float_warnings
def trimming_path(
    key: KeyLike,
    X: ArrayLike | None,
    y: ArrayLike,
    t: ArrayLike | None = None,
    a: ArrayLike = 0.0,
    b: ArrayLike = 0.0,
    intercept: bool = True,
    *,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    nan_policy: str = "raise",
) -> TrimmingPath:
    """Fit `lws` with `RankWeights(a, b, t)` at many levels `t`, in one batched search.

    The coefficients are stable, and the scale grows slowly, until `t` admits outliers. Choose a
    level a little below that.

    Args:
        key: As in `lws`.
        X: As in `lws`.
        y: As in `lws`.
        t: The levels; by default 11, from about 1/2 to 1.
        a: As in `RankWeights`. The defaults of `a` and `b` give least trimmed squares.
        b: As in `RankWeights`.
        intercept: As in `lws`.
        weights: As in `lws`.
        weight_type: As in `lws`.
        variances: As in `lws`.
        nan_policy: As in `lws`.

    Returns:
        The coefficients and the scale at each level.

    Example:
        >>> import jboot
        >>> path = jboot.trimming_path(0, range(12), [*range(1, 21, 2), 0, 0], [0.75, 1])
        >>> path.coef[:, 1].round(1).tolist()
        [2.0, 0.5]
    """
    key_data = as_key_data(key)
    design = as_design(X, y, intercept, weights, weight_type, variances, nan_policy)
    p, n = design.columns.shape
    levels = np.linspace(0.5 + p / (2 * n), 1, 11) if t is None else copy_to_host(as_vector(t, "t"))
    require(len(levels) > 0, "t must hold at least one level")
    tables, statuses = _stack_trees([as_rank_table(design, RankWeights(a, b, x)) for x in levels])
    plan, is_weighted = SearchPlan.from_design(design, None), design.sample_weights is not None
    minima = run_search(design, _minimize_levels, key_data, tables, plan, is_weighted)
    coef, scale, objective, status = _solve_levels(design, tables, minima, statuses)
    x_stats, y_stats = (
        _compute_median_and_spread(repeat_rows(x, design.source_rows), design.row_weights > 0)
        for x in (design.X, design.y[:, None])
    )
    standardised = _standardize_coef(coef, x_stats, y_stats, design.standardization.intercept)
    return TrimmingPath(levels, coef, scale, objective, status, standardised, design.names)
