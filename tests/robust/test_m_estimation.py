"""`reweighted()`, `mm` and `ols`, against their definitions and published values."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, optimize, stats
from statsmodels.datasets import grunfeld, stackloss

import jboot
from jboot import Status


def fit_reweighted(X, y, key=0, **options):
    return jboot.lws(key, X, y, **options).reweighted()


def compute_biweights(scores, half_weight_point, flat_fraction):
    cutoff = half_weight_point / (flat_fraction + (1 - flat_fraction) * np.sqrt(1 - 0.5**0.5))
    ramp = (np.abs(scores) / cutoff - flat_fraction) / (1 - flat_fraction)
    return (1 - np.clip(ramp, 0, 1) ** 2) ** 2


def test_reweighted_solves_its_estimating_equations(mixture):
    X, y = mixture()
    fit = fit_reweighted(X, y)
    weights = compute_biweights(fit.residuals / fit.scale, fit.cutoff, 0.5)
    np.testing.assert_allclose(fit.weights, weights, atol=1e-5)
    np.testing.assert_allclose(fit.coef, sm.WLS(y, sm.add_constant(X), fit.weights).fit().params)


@pytest.mark.parametrize("efficiency", [0.3, 0.7, 0.95, 0.999])
def test_efficiency_is_that_at_normal_errors(efficiency, mixture):
    fits = jboot.mm(0, *mixture(), efficiency), jboot.lws(0, *mixture()).reweighted(efficiency)
    for fit, flat_fraction in zip(fits, (0, 0.5), strict=True):
        u = np.linspace(-9, 9, 20001)
        psi = u * compute_biweights(u, fit.cutoff, flat_fraction)
        slope, square = (integrate.trapezoid(x * stats.norm.pdf(u), u) for x in (psi * u, psi**2))
        assert slope**2 / square == pytest.approx(efficiency, abs=1e-4)
    with pytest.raises(ValueError, match="write 0.95 for 95%"):
        fits[1].reweighted(100 * efficiency)


def test_mm_equals_lmrob_on_stack_loss():
    """The values are those of robustbase 0.99."""
    data = stackloss.load_pandas()
    fit = jboot.mm(0, data.exog, data.endog)
    np.testing.assert_allclose(fit.coef, [-41.52461, 0.93885, 0.57955, -0.11292], 1e-4)
    np.testing.assert_allclose([fit.scale, fit.r_squared], [1.91235, 0.9593], 1e-4)


@given(st.integers(0, 999))
def test_scale_of_mm_is_the_minimum_m_scale(seed):
    y = np.random.default_rng(seed).standard_cauchy(40)

    def compute_m_scale(location):
        def compute_excess(scale):
            ramp = np.minimum(np.abs(y - location) / (1.54764 * scale), 1)
            return np.sum(1 - (1 - ramp**2) ** 3) - 39 / 2

        return optimize.brentq(compute_excess, 1e-3, 1e3)

    minimum = min(map(compute_m_scale, np.linspace(-1.5, 1.5, 151)))
    assert jboot.mm(seed, None, y).scale == pytest.approx(minimum, 2e-4)


@given(st.integers(0, 999))
def test_equivariance(mixture, seed):
    (X, y), random = mixture(share=0.1), np.random.default_rng(seed)
    mixing, shift = random.normal(size=(2, 2)) + 3 * np.eye(2), random.normal(size=2)
    order = random.permutation(60)
    for estimator in (fit_reweighted, lambda X, y: jboot.mm(0, X, y), jboot.ols):
        transformed = estimator((X @ mixing + 5)[order], (-3 * y + X @ shift)[order])
        expected = -3 * estimator(X, y).residuals[order]
        np.testing.assert_allclose(transformed.residuals, expected, atol=1e-4)


@pytest.mark.parametrize("intercept", [True, False])
def test_ols_equals_statsmodels(intercept, mixture, random):
    (X, y), variances = mixture(), random.uniform(1, 9, 60)
    fit = jboot.ols(X + 100, y, intercept, variances=variances)
    expected = sm.WLS(y, sm.add_constant(X + 100) if intercept else X + 100, 1 / variances).fit()
    np.testing.assert_allclose(fit.coef, expected.params, 1e-9)
    np.testing.assert_allclose([fit.scale**2, fit.r_squared], [expected.scale, expected.rsquared])
    with pytest.raises(ValueError, match="robust start"):
        fit.reweighted()


def test_ols_allows_for_a_row_of_extreme_leverage(mixture):
    X, y = mixture()
    X[0] = 1e6, 3e6
    fit, expected = jboot.ols(X, y), sm.OLS(y, sm.add_constant(X)).fit()
    np.testing.assert_allclose(fit.coef, expected.params, 1e-6)
    np.testing.assert_allclose(fit.bootstrap(0).standard_error, expected.HC0_se, 0.1)


def test_outliers_that_share_a_level_do_not_capture_the_fit(random):
    for key in range(20):
        area, is_central = random.uniform(30, 120, 60), np.arange(60) < 20
        rent = 200 + 9 * area + 150 * is_central + 60 * random.normal(size=60)
        area[:6] *= 10.76
        fit = fit_reweighted(np.c_[area, is_central], rent, key)
        assert fit.coef[1] == pytest.approx(9, abs=1.3) and not fit.weights[:6].any()


def test_counts_that_are_mostly_zero_do_not_collapse(random):
    results = []
    for key in range(20):
        x = random.normal(size=256)
        fit = fit_reweighted(x, random.poisson(np.maximum(0.5 + 0.15 * x, 0)), key)
        results.append([fit.coef[1], fit.scale])
    slopes, scales = np.transpose(results)
    assert scales.min() > 0.6 and slopes.min() > 0.02 and slopes.mean() > 0.11


@pytest.mark.slow
def test_cutoff_narrows_only_for_outliers_that_bias_the_slopes(mixture, random):
    slopes = []
    for seed in range(20):
        X, y = mixture(1000, 2, seed=seed)
        raw = jboot.lws(0, X, y)
        adapted, fixed = raw.reweighted(), raw.reweighted(0.9)
        slopes.append([adapted.coef[1], fixed.coef[1]])
        assert np.sum(adapted.weights == 0) <= np.sum(raw.weights == 0)
    adapted_bias, fixed_bias = np.abs(np.mean(slopes, axis=0) - 1)
    assert adapted_bias < fixed_bias / 2
    assert "narrowed" in str(adapted.summary()) and "narrowed" not in str(fixed.summary())
    for errors in (random.standard_t(2, 1000), random.exponential(size=1000)):
        assert fit_reweighted(X, X[:, 0] + errors).cutoff == fixed.cutoff


def test_duplicated_rows_do_not_narrow_the_cutoff(random):
    fits = [fit_reweighted(x.repeat(4), y.repeat(4)) for x, y in random.normal(size=(40, 2, 64))]
    assert np.mean([fit.cutoff for fit in fits]) > 0.98 * fits[0].reweighted(0.9).cutoff


@pytest.mark.slow
def test_keys_agree_on_a_model_with_many_dummies():
    data, formula = grunfeld.load_pandas().data, "invest ~ value + capital + C(firm) + C(year)"
    fits = [jboot.formula.lws(key, formula, data).reweighted() for key in range(4)]
    assert not any(fit.status & Status.NOT_CONVERGED for fit in fits)
    spreads = np.ptp([fit.coef for fit in fits], axis=0)
    assert (spreads < 0.5 * fits[0].bootstrap(0).standard_error).all()
    assert fits[0].coef[2] == pytest.approx(0.079, abs=0.01)  # lmrob's


@pytest.mark.slow
def test_derivatives_include_the_weights_and_the_scale(mixture):
    X, y = mixture()
    step = 0.02 * np.eye(60)[np.abs(fit_reweighted(X, y).weights - 0.5).argmin()]
    slope = jax.jvp(lambda y: fit_reweighted(X, y).coef, (y,), (step,))[1]
    expected = (fit_reweighted(X, y + step).coef - fit_reweighted(X, y - step).coef) / 2
    np.testing.assert_allclose(slope, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("estimator", [fit_reweighted, jboot.ols])
def test_frequencies_equal_repeated_rows(estimator, mixture):
    (X, y), counts, labels = mixture(40), np.tile([3, 0, 1, 2], 10), np.arange(40) % 7
    fit = estimator(X, y, weights=counts, weight_type="frequency")
    repeated = estimator(X.repeat(counts, 0), y.repeat(counts))

    def compute_results(fit, labels):
        boot, test = fit.bootstrap(0, 99), fit.test(0, "x1, x2", 1, jboot.schemes.Cluster(labels))
        return np.r_[fit.coef, fit.scale, fit.r_squared, *boot.interval(), test.p_value]

    expected = compute_results(repeated, labels.repeat(counts))
    np.testing.assert_allclose(compute_results(fit, labels), expected)
    np.testing.assert_allclose(fit.residuals, y - repeated.predict(X))
    np.testing.assert_array_equal(fit.outliers.repeat(counts), repeated.outliers)
    np.testing.assert_allclose((fit.weights / counts.clip(1)).repeat(counts), repeated.weights)
    assert fit.summary().facts["outliers"].endswith("of 60 rows") and fit.status == 0


def test_whole_number_weights_need_a_type_for_inference(mixture):
    (X, y), counts = mixture(), np.tile([1, 3], 30)
    untyped, sampling = (jboot.ols(X, y, weights=counts, weight_type=x) for x in (None, "sampling"))
    np.testing.assert_allclose(untyped.coef, sampling.coef)
    for call in (untyped.summary, lambda: untyped.test(0, "x1"), lambda: untyped.band(0, X)):
        with pytest.raises(ValueError, match="weight_type='frequency'"):
            call()
    expected = sm.WLS(y, sm.add_constant(X), counts).fit().HC2_se
    np.testing.assert_allclose(sampling.bootstrap(0, 20_000).standard_error, expected, 0.02)
    for weights, weight_type, message in [
        (counts / 2, "frequency", "whole numbers"),
        (counts * 1e14, "frequency", "GiB"),
        (counts, "count", "weight_type must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            jboot.ols(X, y, weights=weights, weight_type=weight_type)


def test_dependent_rows_are_flagged_unless_a_scheme_allows_for_them(random):
    x, noise = random.normal(size=(2, 256))
    y = x + pd.Series(noise).ewm(alpha=0.3).mean().to_numpy()
    for fit in (jboot.ols(x, y), fit_reweighted(x, y)):
        assert fit.status == fit.bootstrap(0).status == Status.DEPENDENT_ERRORS
        assert fit.test(0, "x1").status == Status.DEPENDENT_ERRORS
        assert "dependent" in fit.summary().facts["status"]
        assert (
            fit.summary(scheme=jboot.schemes.Cluster(np.arange(256) // 16)).facts["status"] == "ok"
        )
    for order in (np.arange(256), np.argsort(x), np.argsort(x + noise)):
        assert jboot.ols(x[order], (x + noise)[order]).status == 0
