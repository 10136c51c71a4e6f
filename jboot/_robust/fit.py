"""The result of a linear regression."""

import dataclasses
import itertools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jboot._core.arrays import (
    Array,
    ArrayLike,
    KeyLike,
    Scalar,
    divide_or_zero,
    dot,
    get_namespace,
    get_padded_size,
    pad_rows,
    suppress_float_warnings,
)
from jboot._core.compilation import dispatch_by_array_type
from jboot._core.dataframes import select_columns
from jboot._core.pytree import pytree_dataclass
from jboot._core.runner import Runner
from jboot._core.status import OK, require, require_single, set_nan_if_invalid
from jboot._core.summary import Summary, format_repr
from jboot._core.tracing import convert_to_input_array_type, copy_to_host
from jboot._core.validation import as_matrix, as_scalar, select_complete_rows
from jboot._resampling.intervals import Interval
from jboot._resampling.result import BootstrapResult
from jboot._robust.bootstrap import SearchEffort, bootstrap_fit, create_statistic
from jboot._robust.design import Design
from jboot._robust.distances import compute_robust_distances, find_varied_columns
from jboot._robust.prediction import compute_prediction_interval
from jboot._robust.solution import Solution, reweight, sum_squares
from jboot._robust.standardization import Standardization
from jboot._robust.wald import HypothesisTest, run_wald_test
from jboot.schemes import Scheme

_TITLES = {
    "raw": "Least weighted squares",
    "soft": "Smooth LWS",
    "reweighted": "Reweighted LWS",
    "mm": "MM estimate",
    "ols": "Least squares",
}


def as_efficiency(value: ArrayLike) -> tuple[Array, Array]:
    """Return the validated `efficiency` and a status."""
    efficiency = as_scalar(value, "efficiency")
    is_valid = (efficiency >= 0.3) & (efficiency <= 0.999)
    status = require(is_valid, "efficiency must be between 0.3 and 0.999: write 0.95 for 95%")
    return get_namespace(efficiency).where(is_valid, efficiency, 0.5), status


@pytree_dataclass
class RegressionFit:
    """A fit by `lws`, `lts`, `soft_lws`, `mm` or `ols`, or by `reweighted()`.

    Attributes:
        coef: The coefficients, intercept first.
        objective: The sum of `weights * residuals**2 / variances`.
        scale: The errors' standard deviation at variance 1, consistent at the normal; 0 for an
            exact fit. Outliers inflate it by a bounded factor, except in `ols`.
        residuals: y minus the fit, for each row that `nan_policy` retained.
        weights: Each row's weight in the objective.
        outliers: Whether each residual exceeds 2.5 of its standard deviations.
        cutoff: After `reweighted()` and `mm`, the residual, in scales, at which a row's weight is
            halved. It is infinite for `ols`, and 0 for the other fits.
        r_squared: The fraction of y's variance that the fit explains, among the rows with weight.
            It is Renaud and Victoria-Feser's, as in `lmrob`, and the usual R² for `ols`.
        unidentified: Whether each coefficient is undetermined by the weighted rows; it is then NaN.
        status: 0 if no problem was detected; see `jboot.explain`.

    Example:
        >>> import jboot
        >>> fit = jboot.mm(0, range(10), [0.1, 2, 4.1, 5.9, 8, 10.1, 11.9, 14, 16, 0])
        >>> fit.coef.round(1).tolist(), fit.outliers.nonzero()[0].tolist()
        ([0.1, 2.0], [9])
    """

    coef: Array
    objective: Array
    scale: Array
    residuals: Array
    weights: Array
    outliers: Array
    cutoff: Scalar
    r_squared: Array
    unidentified: Array
    status: Array
    _solution: Solution

    @property
    def _design(self) -> Design:
        return self._solution.design

    @property
    def names(self) -> tuple[str, ...]:
        """The coefficients' names, from the data frame if there was one."""
        return self._design.names

    @property
    def fitted(self) -> Array:
        """The fit at each row."""
        return self._design.y - self.residuals

    def _whiten_rows(self, X: ArrayLike) -> tuple[Array, Array]:
        require_single(self.status)
        design, width = self._design, self._design.X.shape[1]
        X = X if design.encode is None else design.encode(X)
        X = as_matrix(select_columns(X, design.column_names, "X"), "X")
        require(X.shape[1] == width, f"X must have shape (rows, {width}), not {X.shape}")
        (finite_X,), _, _ = select_complete_rows({"X": X}, None)
        return _whiten_finite_rows(design.standardization.drop_response(), finite_X, X)

    def predict(self, X: ArrayLike) -> Array:
        """Evaluate the fit at new rows.

        Args:
            X: The regressors. A data frame's columns are matched by name.

        Returns:
            One value for each row.

        Example:
            >>> import jboot
            >>> jboot.ols([1, 2, 3], [2, 4, 9]).predict([4]).round(1)
            array([12.])
        """
        units, beta = self._design.standardization, self._solution.beta
        return _predict_rows(units, *self._whiten_rows(X), beta, self.status)

    def band(
        self,
        key: KeyLike,
        X: ArrayLike,
        confidence_level: ArrayLike = 0.95,
        simultaneous: bool = False,
        **options: Any,
    ) -> Interval:
        """Compute confidence intervals for the mean at new rows.

        Args:
            key: A JAX random key or an integer seed.
            X: The new rows, as in `predict`.
            confidence_level: The nominal coverage, between 0 and 1.
            simultaneous: Cover all rows jointly.
            **options: Those of `bootstrap`.

        Returns:
            `(low, high)`, each with one value per row.

        Example:
            >>> import jboot
            >>> low, high = jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11]).band(0, [3])
            >>> bool(low[0] < 6 < high[0])
            True
        """
        boot = self.bootstrap(key, at=X, **options)
        return boot.interval(confidence_level, simultaneous=simultaneous)

    def prediction_interval(
        self,
        key: KeyLike,
        X: ArrayLike,
        confidence_level: ArrayLike = 0.95,
        *,
        variances: ArrayLike | None = None,
        **options: Any,
    ) -> Interval:
        """Compute an interval for a new observation at each row, unless that is an outlier.

        It combines the fit's error with the residuals' distribution, whose variance may depend on
        the fitted value.

        Args:
            key: A JAX random key or an integer seed.
            X: The new rows, as in `predict`.
            confidence_level: The nominal coverage, between 0 and 1.
            variances: Those of the new rows, if the fit has `variances`.
            **options: Those of `bootstrap`.

        Returns:
            `(low, high)`, each with one value per row.

        Example:
            >>> import jboot
            >>> low, high = jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11]).prediction_interval(0, [3])
            >>> bool(low[0] < 4 and 8 < high[0])
            True
        """
        boot, rows = self.bootstrap(key, at=X, **options), self._whiten_rows(X)[0]
        solution = self._compute_m_estimate()
        return compute_prediction_interval(solution, rows, boot, confidence_level, variances)

    def test(
        self,
        key: KeyLike,
        hypothesis: Any,
        value: ArrayLike = 0,
        scheme: Scheme | None = None,
        *,
        n_resamples: int = 1999,
    ) -> HypothesisTest:
        """Test a linear hypothesis about the coefficients. A raw fit is reweighted first.

        The resamples are those of `bootstrap`. So with equal `key`, `scheme` and `n_resamples`, one
        coefficient has the p-value of `summary`, which agrees with its interval.

        Args:
            key: A JAX random key or an integer seed.
            hypothesis: A contrast matrix R, for R @ coef = value; the name of a coefficient or of
                a formula's term, for all its dummies; or equations such as "a = b, c = 1".
            value: One number, or one for each row of the hypothesis.
            scheme: As in `bootstrap`. A hypothesis that the clusters cannot test is refused.
            n_resamples: The number of resamples.

        Returns:
            The p-value and Wald's statistic.

        Example:
            >>> import jboot
            >>> X, y = jboot.datasets.contaminated_regression(0)
            >>> bool(jboot.lws(0, X, y).test(1, "x1 = x2").p_value > 0.05)
            True
        """
        require_single(self.status)
        return run_wald_test(
            self._compute_m_estimate(), key, hypothesis, value, scheme, n_resamples
        )

    @suppress_float_warnings
    def reweighted(self, efficiency: ArrayLike | None = None) -> RegressionFit:
        """Take an MM step from this fit: keep its robustness, and gain precision.

        Args:
            efficiency: Fixes the cutoff by its efficiency at normal errors, from 0.3 to 0.999. By
                default it is 0.9, and lower only if outliers near the fit would bias the slopes.

        Returns:
            An M-estimate with a fixed robust scale, whose inference needs no search.

        Example:
            >>> import jboot
            >>> raw = jboot.lws(0, *jboot.datasets.contaminated_regression(0))
            >>> round(float(raw.reweighted(efficiency=0.95).cutoff), 1)
            2.7
        """
        require_single(self.status)
        require(self._solution.kind != "ols", "reweighted() needs a robust start; use jboot.mm")
        efficiency, status = (None, OK) if efficiency is None else as_efficiency(efficiency)
        return create_fit(reweight(self._solution, efficiency, status))

    def _compute_m_estimate(self) -> Solution:
        return (self.reweighted() if self._solution.biweight is None else self)._solution

    def bootstrap(
        self,
        key: KeyLike,
        n_resamples: int = 1000,
        scheme: Scheme | None = None,
        batch_size: int | None = None,
        *,
        at: ArrayLike | None = None,
        n_descents: int | None = None,
        n_starts: int | None = None,
        mesh: Mesh | None = None,
        progress: bool = False,
    ) -> BootstrapResult:
        """Bootstrap the fit. Only the resamples of `lws`, `lts` and `soft_lws` need a search.

        Args:
            key: A JAX random key or an integer seed.
            n_resamples: The number of replicates.
            scheme: By default pairs (`Iid`) for a fit that searches, and otherwise `Wild`. Also
                `Residual`, `Cluster`, `Stratified`, `Bayesian`, the block schemes and `Linearised`.
                After a formula, labels may name a column. A fit that needs no search also takes
                two-way clusters, as in `Cluster(["firm", "year"])`.
            batch_size: Resamples computed at once; by default as many as fit a memory budget.
            at: Bootstrap the predictions at these rows instead of the coefficients.
            n_descents: Descents per resample, rounded up to a power of 2, at most 64. With this or
                `n_starts`, the resamples of every fit are searched, and are pairs by default.
            n_starts: Search every resample afresh from this many starts, as the paper does, in
                rounds of 256. By default resamples descend from a shared pool of minima.
            mesh: Split the resamples over these devices.
            progress: Show a progress bar.

        Returns:
            The replicates, with the fit's status. They are NaN for what one cluster determines.

        Example:
            >>> import jboot
            >>> jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11]).bootstrap(0).replicates.shape
            (1000, 2)
        """
        require_single(self.status)
        statistic = create_statistic(
            self._solution, None if at is None else self._whiten_rows(at)[0]
        )
        runner, effort = Runner(batch_size, mesh, progress), SearchEffort(n_descents, n_starts)
        boot = bootstrap_fit(self._solution, statistic, key, n_resamples, scheme, runner, effort)
        return dataclasses.replace(boot, names=self.names if at is None else None)

    @suppress_float_warnings
    def _pad_points(self) -> tuple[Array, Scalar]:
        X = self._design.X
        points = self._design.standardization.scale_regressors(X).clip(-1e9, 1e9)
        return pad_rows(points, get_padded_size(len(X))), np.int32(len(X))

    def robust_distances(self) -> Array:
        """Measure each row's distance from the bulk of X, by the minimum covariance determinant.

        Columns in which half of the rows tie, such as dummies, are left out.

        Returns:
            One distance per row. For normal regressors the squares are chi-square, with as many
            degrees of freedom as there are other columns.

        Example:
            >>> import jboot
            >>> int(jboot.ols([1, 2, 3, 4, 50], [2, 3, 7, 7, 11]).robust_distances().argmax())
            4
        """
        require_single(self.status)
        design, (points, n) = self._design, self._pad_points()
        require(points.shape[1] > 0, "a location model has no regressors to measure distances in")
        counts = pad_rows(_sum_copies(design, design.row_weights > 0), len(points))
        distances = convert_to_input_array_type(
            compute_robust_distances(points, n, counts), self.coef
        )
        return set_nan_if_invalid(distances[: len(design.y)], self.status)

    def varied_columns(self) -> Array:
        """Find the columns of X that count in `robust_distances`.

        Returns:
            One boolean per column.

        Example:
            >>> import jboot
            >>> jboot.ols([0, 0, 0, 1, 1], [2, 3, 7, 7, 11]).varied_columns().tolist()
            [False]
        """
        return convert_to_input_array_type(find_varied_columns(*self._pad_points()), self.coef)

    def summary(
        self,
        key: KeyLike = 0,
        confidence_level: float = 0.95,
        method: str | None = None,
        **options: Any,
    ) -> Summary:
        """Tabulate the coefficients with their standard errors, intervals and p-values.

        Args:
            key: A JAX random key or an integer seed.
            confidence_level: The nominal coverage, between 0 and 1.
            method: As in `BootstrapResult.interval`.
            **options: Those of `bootstrap`.

        Returns:
            A table to print, display or convert with `to_frame()`.

        Example:
            >>> import jboot
            >>> jboot.ols([1, 2, 3, 4, 5], [2, 3, 7, 7, 11]).summary().facts["R²"]
            '0.931'
        """
        table = self.bootstrap(key, **options).summary(confidence_level, method)
        solution = self._solution
        residuals, threshold = copy_to_host((solution.residuals, solution.outlier_threshold))
        facts = {"scale": f"{float(self.scale):.4g}", "R²": f"{float(self.r_squared):.3f}"}
        facts["outliers"] = f"{np.sum(np.abs(residuals) > threshold)} of {len(residuals)} rows"
        if solution.biweight is not None and solution.kind != "ols":
            efficiency = copy_to_host(solution.biweight).efficiency
            facts["cutoff"] = f"{float(self.cutoff):.3g} scales ({100 * efficiency:.3g}% efficient)"
            if solution.is_narrowed:
                facts["cutoff"] += ", narrowed because outliers near the fit bias the slopes"
        if self.unidentified.any():
            facts["not identified"] = ", ".join(itertools.compress(self.names, self.unidentified))
        return dataclasses.replace(
            table, title=_TITLES[solution.kind], facts=facts | dict(table.facts)
        )

    def __repr__(self) -> str:
        fields = {"kind": self._solution.kind, "coef": self.coef, "scale": self.scale}
        return format_repr("RegressionFit", self.status, **fields)


@dispatch_by_array_type()
def _whiten_finite_rows(units: Standardization, finite_X: Array, X: Array) -> tuple[Array, Array]:
    return units.whiten_rows(finite_X), get_namespace(X).isfinite(X).all(axis=1)


@dispatch_by_array_type()
def _predict_rows(
    units: Standardization, rows: Array, is_finite: Array, beta: Array, status: Array
) -> Array:
    values = units.predict(rows, beta)
    return set_nan_if_invalid(get_namespace(values).where(is_finite, values, np.nan), status)


def _sum_copies(design: Design, values: Array) -> Array:
    """Sum `values` over the rows that frequencies made of each of the caller's rows."""
    if design.source_rows is None:
        return values
    if get_namespace(values, design.source_rows) is np:
        return np.bincount(design.source_rows, values, len(design.y))
    return jax.ops.segment_sum(values.astype(float), design.source_rows, len(design.y))


@dispatch_by_array_type()
def _convert_solution(solution: Solution) -> dict[str, Any]:
    """Return the public fields, in the caller's units and rows."""
    xp, design, units = get_namespace(solution), solution.design, solution.design.standardization
    residuals = solution.residuals * (design.row_divisors * units.y_scale)
    is_outlier = xp.abs(solution.residuals) > solution.outlier_threshold
    if design.source_rows is not None:  # a row of frequency 0 has a residual too
        residuals = design.y - units.predict(units.whiten_rows(design.X), solution.beta)
        is_outlier = (
            xp.abs(residuals) > solution.outlier_threshold * units.y_scale * design.deviations
        )
    squares, biweight = sum_squares(solution.weights, solution.residuals), solution.biweight
    # Whitening is triangular, so the first column is the intercept's.
    fitted, constant = dot(solution.beta, design.columns), design.columns[0]
    if units.intercept:
        weighted = solution.weights * constant
        fitted = fitted - constant * divide_or_zero(dot(weighted, fitted), dot(weighted, constant))
    is_rounding = (solution.scale == 0) & (xp.abs(fitted) <= solution.outlier_threshold)
    explained = sum_squares(solution.weights, xp.where(is_rounding, 0.0, fitted))
    fields = {
        "objective": squares * units.y_scale**2,
        "scale": solution.scale * units.y_scale,
        "residuals": residuals,
        "weights": _sum_copies(design, solution.weights),
        "r_squared": divide_or_zero(
            explained, explained + solution.compute_variance_factor() * squares
        ),
    }
    fields = {name: set_nan_if_invalid(value, solution.status) for name, value in fields.items()}
    cutoff = xp.zeros(()) if biweight is None else biweight.half_weight_point
    return fields | {"outliers": is_outlier, "cutoff": cutoff}


def create_fit(solution: Solution) -> RegressionFit:
    return RegressionFit(
        coef=solution.coef,
        unidentified=solution.unidentified,
        status=solution.status,
        _solution=solution,
        **_convert_solution(solution),
    )
