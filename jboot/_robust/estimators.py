"""The linear estimators: `lws`, `lts`, `soft_lws`, `mm` and `ols`."""

from jboot._core.arrays import (
    Array,
    ArrayLike,
    KeyLike,
    cast_to_compute_dtype,
    get_namespace,
    get_padded_size,
    pad_rows,
    suppress_float_warnings,
)
from jboot._core.status import require
from jboot._core.tracing import convert_to_input_array_type
from jboot._core.validation import as_key_data, as_scalar, as_temperature
from jboot._robust.design import Design, as_design
from jboot._robust.fit import RegressionFit, as_efficiency, create_fit
from jboot._robust.m_estimation import Biweight, estimate_mm
from jboot._robust.search import minimize_lws, minimize_m_scale, run_search
from jboot._robust.soft import fit_soft_lws
from jboot._robust.solution import (
    Solution,
    compute_residuals,
    solve_m_estimate,
    solve_ols,
    solve_raw,
    solve_soft,
)
from jboot._robust.starts import SearchPlan
from jboot._robust.weights import RankTable, RankWeights, WeightsLike, as_profile

_DEFAULT_WEIGHTS = RankWeights()


def as_rank_table(design: Design, rank_weights: WeightsLike) -> tuple[RankTable, Array]:
    """Return the validated rank weights of a regression, and a status."""
    p, n = design.columns.shape
    profile, status = as_profile(rank_weights, n, design.used_count)
    message = f"rank_weights must keep more rows than the {p} coefficients"
    return RankTable.from_profile(profile), status | require((profile > 0).sum() > p, message)


def _as_trimming_table(design: Design, h: ArrayLike | None) -> tuple[RankTable, Array]:
    p, n = design.columns.shape
    h = (design.used_count + p + 1) // 2 if h is None else as_scalar(h, "h")
    status = require(
        (h > p) & (h <= design.used_count) & (h % 1 == 0),
        f"h must be a whole number of rows, above p = {p} and at most n",
    )
    profile = (get_namespace(h).arange(n, dtype=float) < h).astype(float)
    return RankTable.from_profile(profile, level_count=1), status


def _fit_raw(
    key_data: Array, design: Design, table: RankTable, status: Array, n_starts: int | None
) -> Solution:
    plan, is_weighted = SearchPlan.from_design(design, n_starts), design.sample_weights is not None
    minimum = run_search(design, minimize_lws, key_data, table, plan, is_weighted)
    return solve_raw(design, table, minimum, status)


@suppress_float_warnings
def lws(
    key: KeyLike,
    X: ArrayLike | None,
    y: ArrayLike,
    rank_weights: WeightsLike = _DEFAULT_WEIGHTS,
    intercept: bool = True,
    *,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    n_starts: int | None = None,
    nan_policy: str = "raise",
) -> RegressionFit:
    """Least weighted squares: minimise Σ w((k - 1) / (n - 1)) · r²₍ₖ₎ over the sorted residuals.

    This is equations (5) and (6) of Skuhrovec, *Bootstrapping Least Weighted Squares*.

    Args:
        key: A JAX random key or an integer seed, for the search's starts.
        X: Regressors (n, k) or (n,), without a column of ones; None for a location model.
        y: Responses (n,).
        rank_weights: A `RankWeights`, a non-increasing function on [0, 1], or n weights.
        intercept: Fit an intercept, which comes first in `coef`.
        weights: A row with twice the weight occupies twice as many ranks, and counts twice in the
            sum. A weight of 0 removes the row. For rows of unequal precision, pass `variances`.
        weight_type: "frequency" if `weights` count repeated rows; the fit then repeats them, so n
            is their sum. "sampling" if they are relative, and each row is one observation. That is
            the default, but inference refuses whole-number weights above 1 without a type.
        variances: Each row's error variance, up to a common factor. Residuals are divided by its
            root before they are ranked, summed or flagged. The fit's `residuals` stay in y's
            units, and its `scale` is the errors' standard deviation at a variance of 1.
        n_starts: Starts to try, in rounds of 256. By default rounds continue until several agree.
        nan_policy: "raise", or "omit" to leave out rows that hold NaN or inf.

    Returns:
        The raw fit. Its `reweighted()` is more precise.

    Example:
        >>> import jboot
        >>> x = list(range(12))
        >>> y = [1 + 2 * value for value in x[:10]] + [0, 0]
        >>> jboot.lws(0, x, y).coef.round(6).tolist()
        [1.0, 2.0]
    """
    key_data = as_key_data(key)
    design = as_design(X, y, intercept, weights, weight_type, variances, nan_policy)
    return create_fit(_fit_raw(key_data, design, *as_rank_table(design, rank_weights), n_starts))


@suppress_float_warnings
def lts(
    key: KeyLike,
    X: ArrayLike | None,
    y: ArrayLike,
    h: ArrayLike | None = None,
    intercept: bool = True,
    *,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    n_starts: int | None = None,
    nan_policy: str = "raise",
) -> RegressionFit:
    """Least trimmed squares: minimise the sum of the `h` smallest squared residuals.

    Args:
        key: As in `lws`.
        X: As in `lws`.
        y: As in `lws`.
        h: By default (n + p + 1) // 2, the most robust choice.
        intercept: As in `lws`.
        weights: As in `lws`.
        weight_type: As in `lws`.
        variances: As in `lws`.
        n_starts: As in `lws`.
        nan_policy: As in `lws`.

    Returns:
        The raw fit.

    Example:
        >>> import jboot
        >>> jboot.lts(0, range(12), [*range(1, 21, 2), 0, 0]).coef.round(6).tolist()
        [1.0, 2.0]
    """
    key_data = as_key_data(key)
    design = as_design(X, y, intercept, weights, weight_type, variances, nan_policy)
    return create_fit(_fit_raw(key_data, design, *_as_trimming_table(design, h), n_starts))


@suppress_float_warnings
def soft_lws(
    key: KeyLike,
    X: ArrayLike | None,
    y: ArrayLike,
    rank_weights: WeightsLike = _DEFAULT_WEIGHTS,
    intercept: bool = True,
    *,
    temperature: ArrayLike = 0.1,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    n_starts: int | None = None,
    nan_policy: str = "raise",
) -> RegressionFit:
    """The smooth LWS estimator: the minimum of the relaxed objective next to the `lws` fit.

    Args:
        key: As in `lws`.
        X: As in `lws`.
        y: As in `lws`.
        rank_weights: As in `lws`.
        intercept: As in `lws`.
        temperature: Rank weights are smoothed over this many robust variances of r². The fit tends
            to that of `lws` as it falls.
        weights: As in `lws`.
        weight_type: As in `lws`.
        variances: As in `lws`.
        n_starts: As in `lws`.
        nan_policy: As in `lws`.

    Returns:
        A fit that is twice differentiable in the data, the weights, the rank weights and the
        temperature.

    Example:
        >>> import jboot
        >>> jboot.soft_lws(0, range(12), [*range(1, 21, 2), 0, 0]).coef.round(6).tolist()
        [1.0, 2.0]
    """
    key_data, (temperature, status) = as_key_data(key), as_temperature(temperature)
    design = as_design(X, y, intercept, weights, weight_type, variances, nan_policy)
    raw = _fit_raw(key_data, design, *as_rank_table(design, rank_weights), n_starts)
    with design.use_precision():
        raw_weights = pad_rows(raw.weights, get_padded_size(len(raw.weights)))
        settings = design.used_count, cast_to_compute_dtype(temperature)
        minimum = fit_soft_lws(raw.pad_data(), raw.table, raw_weights, *settings)
        minimum = convert_to_input_array_type(minimum, raw.coef)
    return create_fit(solve_soft(design, raw, temperature, status, *minimum))


@suppress_float_warnings
def mm(
    key: KeyLike,
    X: ArrayLike | None,
    y: ArrayLike,
    efficiency: ArrayLike = 0.95,
    intercept: bool = True,
    *,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    n_starts: int | None = None,
    nan_policy: str = "raise",
) -> RegressionFit:
    """Yohai's MM estimator with Tukey's bisquare, the default of R's `lmrob`.

    An S-estimate with a breakdown point of 1/2 supplies the start and the scale of an M-estimate.

    Args:
        key: As in `lws`.
        X: As in `lws`.
        y: As in `lws`.
        efficiency: That of the M-estimate at normal errors, from 0.3 to 0.999.
        intercept: As in `lws`.
        weights: As in `lws`. `lmrob`'s weights are `1 / variances`.
        weight_type: As in `lws`.
        variances: As in `lws`.
        n_starts: As in `lws`.
        nan_policy: As in `lws`.

    Returns:
        The fit. Its `scale` is that of the S-estimate, and its inference needs no search.

    Example:
        >>> import jboot
        >>> jboot.mm(0, range(12), [*range(1, 21, 2), 0, 0]).coef.round(6).tolist()
        [1.0, 2.0]
    """
    key_data, (efficiency, status) = as_key_data(key), as_efficiency(efficiency)
    design = as_design(X, y, intercept, weights, weight_type, variances, nan_policy)
    table, plan = _as_trimming_table(design, None)[0], SearchPlan.from_design(design, n_starts)
    start, scale, *_ = run_search(design, minimize_m_scale, key_data, table, plan)
    with design.use_precision():
        data = design.pad_data(compute_residuals(design, start), scale)
        estimate = estimate_mm(data, Biweight.from_efficiency(efficiency, 0.0))
        estimate = convert_to_input_array_type(estimate, design.inputs)
    return create_fit(solve_m_estimate(design, table, start, scale, estimate, status, "mm"))


@suppress_float_warnings
def ols(
    X: ArrayLike | None,
    y: ArrayLike,
    intercept: bool = True,
    *,
    weights: ArrayLike | None = None,
    weight_type: str | None = None,
    variances: ArrayLike | None = None,
    nan_policy: str = "raise",
) -> RegressionFit:
    """Least squares, with the inference of the robust fits. It needs no key.

    Args:
        X: As in `lws`.
        y: As in `lws`.
        intercept: As in `lws`.
        weights: As in `lws`.
        weight_type: As in `lws`.
        variances: As in `lws`.
        nan_policy: As in `lws`.

    Returns:
        The fit. Its default standard errors estimate HC2's or, with clusters, CR3's.

    Example:
        >>> import jboot
        >>> jboot.ols([1, 2, 3], [2, 4, 9]).coef.round(6).tolist()
        [-2.0, 3.5]
    """
    design = as_design(X, y, intercept, weights, weight_type, variances, nan_policy)
    table, _ = _as_trimming_table(design, design.used_count)
    return create_fit(solve_ols(design, table))
