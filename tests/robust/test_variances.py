"""Rows of unequal precision, against weighted least squares and rows divided by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import jboot
import jboot.formula


def draw_data(seed=0):
    random = np.random.default_rng(seed)
    X, variances = random.normal(size=(60, 2)), np.exp(2 * random.normal(size=60))
    return X, 1 + X.sum(axis=1) + variances**0.5 * random.normal(size=60) / 2, variances


X, Y, VARIANCES = draw_data()


def test_without_trimming_it_is_weighted_least_squares():
    fit = jboot.lts(0, X, Y, 60, variances=VARIANCES)
    truth = sm.WLS(Y, sm.add_constant(X), 1 / VARIANCES).fit()
    np.testing.assert_allclose(fit.coef, truth.params)
    np.testing.assert_allclose(fit.residuals, truth.resid)
    np.testing.assert_allclose([fit.fitted, fit.predict(X)], [truth.fittedvalues] * 2)
    np.testing.assert_allclose([fit.scale**2, fit.objective], [truth.scale, truth.ssr], 1e-4)


@pytest.mark.parametrize("factor", [1, 1e-12, 1e12, 1e60])
@pytest.mark.parametrize("weights", [None, np.arange(60) % 4])
def test_it_is_the_fit_of_rows_divided_by_their_deviations(factor, weights):
    deviations = VARIANCES**0.5
    y = Y + 10 * deviations * (np.arange(60) < 8)
    fit = jboot.lws(0, X, y, weights=weights, variances=factor * VARIANCES)
    rows = sm.add_constant(X) / deviations[:, None]
    truth = jboot.lws(0, rows, y / deviations, intercept=False, weights=weights)
    np.testing.assert_allclose(fit.coef, truth.coef)
    assert fit.scale * factor**0.5 == pytest.approx(truth.scale) and fit.status == 0
    assert (fit.outliers == truth.outliers).all() and fit.outliers[:8].all()


def test_few_clean_rows_are_flagged():
    fits = [jboot.lws(0, X, y, variances=v) for X, y, v in map(draw_data, range(20))]
    assert np.mean([fit.outliers for fit in fits]) < 0.035
    assert np.mean([fit.scale for fit in fits]) == pytest.approx(0.5, 0.1)


def test_an_exact_fit_is_detected():
    fit = jboot.lws(0, X, X.sum(axis=1) + (np.arange(60) < 8), variances=1e-20 * VARIANCES)
    assert fit.status == jboot.Status.EXACT_FIT and fit.outliers.sum() == 8


def test_bad_variances_are_refused():
    for invalid, message in ((0, "positive"), (-1, "positive"), (np.nan, "variances holds NaN")):
        with pytest.raises(ValueError, match=message):
            jboot.lws(0, X, Y, variances=np.append(VARIANCES[1:], invalid))
    with pytest.raises(ValueError, match="variances has 59 rows"):
        jboot.lws(0, X, Y, variances=VARIANCES[1:])


def test_a_formula_names_the_column_and_omits_missing_values():
    incomplete = np.append(np.nan, VARIANCES[1:])
    data = pd.DataFrame({"y": Y, "a": X[:, 0], "b": X[:, 1], "v": incomplete})
    fit = jboot.formula.lws(0, "y ~ a + b", data, variances="v", nan_policy="omit")
    np.testing.assert_allclose(fit.coef, jboot.lws(0, X[1:], Y[1:], variances=incomplete[1:]).coef)
    with pytest.raises(ValueError, match="variances names 'w'"):
        jboot.formula.lws(0, "y ~ a + b", data, variances="w")


@pytest.mark.slow
def test_the_path_and_the_smooth_fit_take_variances():
    data = {"y": Y, "a": X[:, 0], "b": X[:, 1], "v": VARIANCES}
    path = jboot.formula.trimming_path(0, "y ~ a + b", data, variances="v")
    assert path.names == ("intercept", "a", "b")
    np.testing.assert_allclose(path.coef[-1], jboot.lts(0, X, Y, 60, variances=VARIANCES).coef)
    rows, y = sm.add_constant(X) / VARIANCES[:, None] ** 0.5, Y / VARIANCES**0.5
    np.testing.assert_allclose(
        jboot.formula.soft_lws(0, "y ~ a + b", data, variances="v").coef,
        jboot.soft_lws(0, rows, y, intercept=False).coef,
        1e-4,
    )


@pytest.mark.slow
def test_traced_variances_have_a_gradient_and_a_status(random):
    direction = random.normal(size=60)

    def slope(step, xp=jnp):
        fit = jboot.lws(0, X, Y, variances=1e12 * VARIANCES * (1 + step * xp.asarray(direction)))
        return fit.coef[1], fit.status

    compiled = jax.jit(jax.value_and_grad(slope, has_aux=True))
    (value, status), gradient = compiled(0.0)
    assert status == 0 and value == pytest.approx(slope(0, np)[0], 1e-5)
    assert gradient == pytest.approx((slope(1e-6, np)[0] - slope(-1e-6, np)[0]) / 2e-6, 1e-3)
    (value, status), _ = compiled(10.0)
    assert np.isnan(value) and status & jboot.Status.INVALID_ARGUMENT
