"""scikit-learn estimators. Each keeps jboot's own result, with its inference, as `result_`."""

from typing import Any, Self

import numpy as np

import jboot
from jboot._core.arrays import Array
from jboot._core.extras import import_extra
from jboot.smoothing.sample import MAX_REGRESSORS

import_extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, RegressorMixin  # noqa: E402
from sklearn.cross_decomposition import PLSRegression  # noqa: E402
from sklearn.utils import check_random_state  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["KernelRegressor", "LTSRegressor", "LWSRegressor"]


class _Regressor(RegressorMixin, BaseEstimator):
    def _fit(self, X: Array, y: Array) -> Any:
        raise NotImplementedError

    def _regressors(self, X: Array) -> Array:
        return X

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to X (n, k) and y (n,)."""
        X, y = validate_data(self, X, y, y_numeric=True, ensure_min_samples=2, dtype=np.float64)
        self.result_ = self._fit(X, y)
        return self

    def predict(self, X: Any) -> Array:
        """The fit at new rows."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        return self.result_.predict(self._regressors(X))


class _Linear(_Regressor):
    reweight: bool
    fit_intercept: bool
    random_state: Any

    def _key(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def _keep(self, fit: jboot.RegressionFit) -> jboot.RegressionFit:
        fit = fit.reweighted() if self.reweight else fit
        self.coef_ = fit.coef[int(self.fit_intercept) :]
        self.intercept_ = float(fit.coef[0]) if self.fit_intercept else 0.0
        self.scale_, self.outliers_ = float(fit.scale), fit.outliers
        return fit


class LWSRegressor(_Linear):
    """`jboot.lws` with `RankWeights(a, b, t)`; `reweight=True` adds the efficient second stage."""

    def __init__(
        self,
        a: float = 1.0,
        b: float = 1.0,
        t: float = 0.7,
        reweight: bool = False,
        fit_intercept: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.a, self.b, self.t = a, b, t
        self.reweight, self.fit_intercept, self.random_state = reweight, fit_intercept, random_state

    def _fit(self, X: Array, y: Array) -> jboot.RegressionFit:
        weights = jboot.RankWeights(self.a, self.b, self.t)
        return self._keep(jboot.lws(self._key(), X, y, weights, self.fit_intercept))


class LTSRegressor(_Linear):
    """`jboot.lts`; `reweight=True` adds the efficient second stage."""

    def __init__(
        self,
        h: int | None = None,
        reweight: bool = False,
        fit_intercept: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.h = h
        self.reweight, self.fit_intercept, self.random_state = reweight, fit_intercept, random_state

    def _fit(self, X: Array, y: Array) -> jboot.RegressionFit:
        return self._keep(jboot.lts(self._key(), X, y, self.h, self.fit_intercept))


class KernelRegressor(_Regressor):
    """`jboot.kernel_regression`; `bandwidth=None` is the adaptive default.

    Kernel regression takes at most three regressors. More are first reduced to their three partial
    least squares components, by the transformer `reducer_`; otherwise that is None.
    """

    def __init__(
        self,
        bandwidth: Any = None,
        degree: int | None = None,
        kernel: str = "epanechnikov",
        robust: bool = False,
    ) -> None:
        self.bandwidth, self.degree, self.kernel, self.robust = bandwidth, degree, kernel, robust

    def _regressors(self, X: Array) -> Array:
        return X if self.reducer_ is None else self.reducer_.transform(X)

    def _fit(self, X: Array, y: Array) -> jboot.KernelFit:
        self.reducer_ = None
        if X.shape[1] > MAX_REGRESSORS:
            self.reducer_ = PLSRegression(MAX_REGRESSORS).set_output(transform="default").fit(X, y)
        X = self._regressors(X)
        bandwidth = jboot.bandwidth.Adaptive() if self.bandwidth is None else self.bandwidth
        return jboot.kernel_regression(
            X, y, bandwidth, self.degree, self.kernel, robust=self.robust
        )
