"""The inference of M-estimates. Bounded errors leave all weights at 1, as in least squares."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jboot
from jboot.schemes import Cluster, Iid, Wild

FIRMS = np.arange(60) // 6


def fit_reweighted(X, y, **options):
    return jboot.lws(0, X, y, **options).reweighted()


@pytest.fixture(scope="module")
def bounded(mixture):
    X, random = mixture()[0], np.random.default_rng(1)
    y = 1 + X @ [1, 0.2] + random.choice([-1, 1], 60) * random.uniform(0.6, 1, 60)
    fit = fit_reweighted(X, y)
    assert (fit.weights == 1).all()
    return X, y, fit, sm.OLS(y, sm.add_constant(X))


def test_errors_are_the_sandwiches_of_least_squares(bounded):
    X, _, fit, model = bounded
    boot = fit.bootstrap(0, 20_000)
    np.testing.assert_allclose(boot.standard_error, model.fit(cov_type="HC2").bse, 0.02)
    np.testing.assert_allclose(boot.interval(), model.fit().conf_int().T, atol=0.03)
    slopes = np.linalg.pinv(model.exog) ** 2
    shares = slopes / slopes.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        boot.widening.degrees_of_freedom[1:], 1 / (shares**2).sum(axis=1)[1:], 1e-3
    )


def test_second_mode_requires_searched_resamples(bounded):
    with pytest.raises(ValueError, match="bootstrap the raw fit"):
        bounded[2].bootstrap(0).second_mode()


def test_cluster_errors_are_the_jackknifes(bounded):
    _, y, fit, model = bounded
    without = [sm.OLS(y[g != FIRMS], model.exog[g != FIRMS]).fit().params for g in range(10)]
    expected = np.linalg.norm(without - fit.coef, axis=0)
    boot = fit.bootstrap(0, 20_000, Cluster(FIRMS))
    np.testing.assert_allclose(boot.standard_error, expected, 0.02)
    wild = fit.bootstrap(0, 20_000, Wild(clusters=FIRMS.astype(str)))
    np.testing.assert_array_equal(wild.replicates, boot.replicates)


def test_a_mapped_contrast_is_the_band(bounded):
    X, y, _, _ = bounded
    fit = fit_reweighted(X + 2000, y)
    mapped = fit.bootstrap(0).map(lambda coef: coef[0] + coef[1:] @ [2001, 2002])
    np.testing.assert_allclose(mapped.interval(), np.ravel(fit.band(0, [[2001, 2002]])), 1e-3)


def test_tests_agree_with_least_squares(bounded):
    _, _, fit, model = bounded
    contrasts, value = [[0, 1, 0], [0, 0, 1]], [0.9, 0.1]
    test = fit.test(0, contrasts, value)
    theory = model.fit(cov_type="HC2").f_test((contrasts, value))
    assert test.statistic == pytest.approx(theory.fvalue, 0.01)
    assert test.p_value == pytest.approx(theory.pvalue, abs=0.04)
    assert fit.test(0, "x1 = 0.9, x2 = 0.1").p_value == test.p_value
    assert fit.test(0, "x1, x2").p_value == 1 / 2000


@given(st.integers(0, 999), st.sampled_from([None, Cluster(FIRMS)]))
def test_summary_test_and_interval_agree(mixture, seed, scheme):
    X, y = mixture(seed=seed)
    fit = fit_reweighted(X, y - X[:, 0])
    boot, test = fit.bootstrap(seed, 1999, scheme), fit.test(seed, "x1", scheme=scheme)
    summary = fit.summary(seed, n_resamples=1999, scheme=scheme)
    assert test.p_value == pytest.approx(summary.columns["p-value"][1])
    for level in (0.5, 0.9, 0.99):
        low, high = boot.interval(level)
        assert (low[1] < 0 < high[1]) == (test.p_value > 1 - level)


def test_joint_cluster_test_is_hotellings(bounded):
    _, y, fit, model = bounded
    changes = [sm.OLS(y[g != FIRMS], model.exog[g != FIRMS]).fit().params for g in range(10)]
    changes, gaps = (changes - fit.coef)[:, 1:], fit.coef[1:] - [0.85, 0.05]
    statistic = gaps @ np.linalg.solve(changes.T @ changes, gaps) / 2
    test = fit.test(0, "x1, x2", [0.85, 0.05], Cluster(FIRMS), n_resamples=20_000)
    assert test.statistic == pytest.approx(statistic, 0.01)
    dof = stats.hmean(fit.bootstrap(0, scheme=Cluster(FIRMS)).widening.degrees_of_freedom[1:])
    assert test.p_value == pytest.approx(
        stats.f.sf(statistic * (dof - 1) / dof, 2, dof - 1), abs=0.03
    )
    with pytest.raises(ValueError, match="needs more than 2 clusters"):
        fit.test(0, "x1, x2", scheme=Cluster(FIRMS % 2))


@pytest.mark.parametrize("cluster_count", [2, 3, 10])
def test_one_treated_cluster_is_flagged_and_refused(bounded, cluster_count):
    (X, y, _, _), scheme = bounded, Cluster(FIRMS % cluster_count)
    fit = fit_reweighted(np.c_[X[:, 0], scheme.labels == 0], y)
    boot = fit.bootstrap(0, scheme=scheme)
    assert boot.status & jboot.Status.TOO_FEW_CLUSTERS
    with pytest.warns(jboot.BootstrapWarning, match="one cluster determines"):
        assert np.isnan(boot.interval().low[1:]).tolist() == [False, True]
    with pytest.raises(ValueError, match="one cluster determines"):
        fit.test(0, "x2", scheme=scheme)
    assert fit.test(0, "x1", scheme=scheme).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("create_scheme", [Cluster, lambda labels: Wild(clusters=labels)])
def test_one_treated_cluster_is_flagged_in_a_raw_fit(bounded, create_scheme):
    X, y, _, _ = bounded
    boot = jboot.lws(0, np.c_[X[:, 0], FIRMS == 0], y).bootstrap(0, 40, create_scheme(FIRMS))
    assert boot.status & jboot.Status.TOO_FEW_CLUSTERS
    assert np.isnan(boot.standard_error).tolist() == [False, False, True]


def test_cluster_dummies_leave_the_slopes_testable(bounded):
    (X, y, _, _), scheme = bounded, Cluster("firm")
    fit = jboot.formula.ols("y ~ x + C(firm)", {"y": y, "x": X[:, 0], "firm": FIRMS})
    summary = fit.summary(scheme=scheme, n_resamples=20_000)
    assert np.isfinite(summary.columns["std. error"]).nonzero()[0].tolist() == [1]
    assert summary.facts["status"] == jboot.explain(jboot.Status.TOO_FEW_CLUSTERS)
    x, y = (v - np.bincount(FIRMS, v)[FIRMS] / 6 for v in (X[:, 0], y))
    slopes = [np.polyfit(x[g != FIRMS], y[g != FIRMS], 1)[0] for g in range(10)]
    expected = np.linalg.norm(slopes - fit.coef[1])
    assert summary.columns["std. error"][1] == pytest.approx(expected, 0.02)
    with pytest.raises(ValueError, match="one cluster determines"):
        fit.test(0, "C(firm)", scheme=scheme)


def test_two_way_errors_are_cameron_gelbach_and_millers(random):
    firm, year = np.divmod(np.arange(400) // 2, 10)
    x, y = random.normal(size=(2, 20))[:, firm] + random.normal(size=(2, 10))[:, year]
    data = pd.DataFrame({"x": x, "y": y, "firm": firm, "year": year.astype(str)})
    fit, scheme = jboot.formula.ols("y ~ x", data), Cluster(["firm", "year"])

    def compute_jackknife_variance(labels):
        lines = [np.polyfit(x[labels != g], y[labels != g], 1)[::-1] for g in np.unique(labels)]
        return np.sum((lines - fit.coef) ** 2, axis=0)

    first, second, cells = map(compute_jackknife_variance, (firm, year, 10 * firm + year))
    boot = fit.bootstrap(0, 20_000, scheme)
    np.testing.assert_allclose(boot.standard_error, np.sqrt(first + second - cells), 0.02)
    for labels in ((firm, year), np.c_[firm, year], data[["firm", "year"]]):
        np.testing.assert_array_equal(
            fit.bootstrap(0, 20_000, Cluster(labels)).replicates, boot.replicates
        )
    # Equal dimensions are one dimension.
    one_way, repeated = (fit.bootstrap(0, 20_000, Cluster(x)) for x in ("firm", ["firm", "firm"]))
    np.testing.assert_allclose(repeated.standard_error, one_way.standard_error, 0.03)
    with pytest.raises(ValueError, match="two-way clusters need"):
        fit.bootstrap(0, scheme=scheme, n_descents=4)
    with pytest.raises(ValueError, match="1 or 2 columns; got 3"):
        fit.bootstrap(0, scheme=Cluster(["firm", "year", "x"]))


def test_fit_status_reaches_all_inference(bounded):
    fit, status = bounded[2], np.int32(jboot.Status.NOT_CONVERGED)
    solution = dataclasses.replace(fit._solution, status=status)
    fit = dataclasses.replace(fit, status=status, _solution=solution)
    assert fit.bootstrap(0).status == fit.test(0, "x1").status == status
    assert fit.summary().facts["status"] == jboot.explain(status)


def test_a_level_of_one_row_leaves_other_errors_unchanged(bounded):
    X, y, _, _ = bounded
    frame = pd.DataFrame({"y": y, "x": X[:, 0], "rare": np.arange(60) == 0, "firm": FIRMS})
    fit = jboot.formula.lws(0, "y ~ x + rare", frame).reweighted()
    boot, theory = (
        fit.bootstrap(0),
        sm.OLS(y, sm.add_constant(frame[["x", "rare"]].astype(float))).fit(),
    )
    assert boot.n_failed == 0
    np.testing.assert_allclose(boot.standard_error, theory.bse, 0.15)
    named, given = (fit.bootstrap(0, 99, Cluster(labels)) for labels in ("firm", FIRMS))
    np.testing.assert_array_equal(named.replicates, given.replicates)
    with pytest.raises(ValueError, match="only fits by jboot.formula keep their data"):
        bounded[2].bootstrap(0, scheme=Wild(clusters="firm"))


def test_prediction_intervals_follow_a_variance_that_grows_with_the_fit(random):
    at, coverages = np.array([0.2, 0.5, 0.95]), []
    for key in range(40):
        x = random.uniform(size=256)
        fit = fit_reweighted(x, 5 * x + (0.2 + x) ** 1.5 * random.normal(size=256))
        low, high = fit.prediction_interval(key, at, 0.9)
        truth = stats.norm(5 * at, (0.2 + at) ** 1.5)
        coverages.append(truth.cdf(high) - truth.cdf(low))
    np.testing.assert_allclose(np.mean(coverages, axis=0), 0.9, atol=0.04)


def test_prediction_intervals_hold_new_rows_and_ignore_gross_outliers(mixture):
    shares = []
    for seed in range(60):
        X, y = mixture(share=0, seed=seed)
        y[:6] += 100
        low, high = fit_reweighted(X, y).prediction_interval(seed, [[1, 2]], 0.9)
        shares.append(stats.norm.cdf(high - 4) - stats.norm.cdf(low - 4))
    assert np.mean(shares) == pytest.approx(0.9, abs=0.02)


def test_a_new_rows_variance_widens_its_interval(bounded):
    X, y, plain, _ = bounded
    fit = fit_reweighted(X, y, variances=np.full(60, 4.0))
    low, high = fit.prediction_interval(0, [[0, 0]] * 2, variances=[4, 400])
    np.testing.assert_allclose([low[:1], high[:1]], plain.prediction_interval(0, [[0, 0]]), 1e-3)
    assert (high - low)[1] / (high - low)[0] == pytest.approx(10, 0.02)
    with pytest.raises(ValueError, match="new rows' variances"):
        fit.prediction_interval(0, [[0, 0]])


def test_an_exact_fit_decides_every_test(bounded):
    X = bounded[0]
    fit = fit_reweighted(X, 2 * X[:, 0])
    assert [fit.test(0, text).p_value for text in ("x1 = 2, x2", "x1, x2")] == [1, 1 / 2000]
    np.testing.assert_allclose(fit.prediction_interval(0, [[1, 1]]), 2)


@pytest.mark.slow
def test_every_method_and_pairs_agree_where_it_is_least_squares(bounded):
    _, _, fit, model = bounded
    theory, wild = model.fit(cov_type="HC2"), fit.bootstrap(0, 4000)
    for method in ("percentile", "bca", "studentized", "abc"):
        np.testing.assert_allclose(wild.interval(0.9, method), theory.conf_int(0.1).T, atol=0.025)
    np.testing.assert_allclose(fit.bootstrap(0, scheme=Iid()).standard_error, theory.bse, 0.15)
    expected = theory.f_test("x2 = 0").pvalue
    assert fit.test(0, "x2", scheme=Iid()).p_value == pytest.approx(expected, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.2])
def test_table_3(share, mixture):
    fits = [fit_reweighted(*mixture(100, 5, share, seed)) for seed in range(1000)]
    ends = [fit.bootstrap(seed).interval(0.9) for seed, fit in enumerate(fits)]
    coverage = jboot.coverage(*np.swapaxes(ends, 0, 1), 1)
    assert 0.87 < coverage.hits < 0.94 and coverage.width < (0.49 if share else 0.38)
    p_values = np.array([fit.test(seed, "x1 = x2 = x3").p_value for seed, fit in enumerate(fits)])
    assert 0.02 < np.mean(p_values <= 0.05) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("labels", [np.arange(60) // 10, np.maximum(np.arange(60) // 6 - 4, 0)])
def test_six_clusters_are_enough(labels, random):
    ends = []
    for seed in range(500):
        shared, individual = random.normal(size=(3, 6))[:, labels], random.normal(size=(3, 60))
        fit = fit_reweighted(np.c_[shared[0] + individual[0], shared[1]], shared[2] + individual[2])
        ends.append(fit.bootstrap(seed, scheme=Cluster(labels)).interval())
    low, high = np.swapaxes(ends, 0, 1)
    assert np.mean((low < 0) & (high > 0), axis=0).min() >= 0.92
