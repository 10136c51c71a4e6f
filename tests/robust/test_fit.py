import functools
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.datasets import longley, stackloss

import jboot
from jboot import RankWeights, Status

OLS = RankWeights(0, 0, 1)


def add_intercept(X):
    return np.column_stack([np.ones(len(X)), X])


def minimize_by_enumeration(X, y, weights):
    """The least weighted sum of squares over every row of `weights`, and its coefficients."""
    Z = add_intercept(X)
    grams = np.einsum("kn,ni,nj->kij", weights, Z, Z)
    coefs = np.linalg.solve(grams, ((weights * y) @ Z)[..., None])[..., 0]
    sums = (weights * (y - coefs @ Z.T) ** 2).sum(axis=1)
    return sums.min(), coefs[sums.argmin()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rank_weights", [RankWeights(), RankWeights(1, 2, 1), lambda x: np.exp(-4 * x)]
)
@pytest.mark.parametrize("n", [6, 8])
def test_lws_is_the_minimum_over_all_permutations(n, rank_weights, mixture):
    orders = np.array(list(itertools.permutations(range(n))))
    for seed in range(5):
        X, y = mixture(n, 2, 0.3, seed)
        objective, coef = minimize_by_enumeration(
            X, y, rank_weights(np.arange(n) / (n - 1))[orders]
        )
        fit = jboot.lws(seed, X, y, rank_weights)
        assert fit.objective == pytest.approx(objective, 1e-9)
        np.testing.assert_allclose(fit.coef, coef, 1e-7)


@given(st.integers(0, 10**6), st.integers(8, 13))
def test_lts_is_the_minimum_over_all_subsets(mixture, seed, h):
    X, y = mixture(15, 3, 0.3, seed)
    subsets = np.eye(15)[list(itertools.combinations(range(15), h))].sum(axis=1)
    assert jboot.lts(seed, X, y, h).objective == pytest.approx(
        minimize_by_enumeration(X, y, subsets)[0], 1e-9
    )


def test_stack_loss_reaches_robustbase_objective():
    data = stackloss.load_pandas()
    fit = jboot.lts(0, data.exog, data.endog)
    assert fit.objective == pytest.approx(2.93239124612, 1e-9)
    assert fit.outliers[[0, 2, 3, 20]].all()
    assert fit.robust_distances()[:3].min() > 3.06


def test_weights_are_the_papers():
    assert np.count_nonzero(RankWeights(1, 1, 0.7)(np.arange(101) / 100)) == 70
    assert OLS(np.arange(5) / 4).tolist() == [1] * 5


@pytest.mark.slow
def test_longley_matches_the_certified_values():
    data = longley.load_pandas()
    fit = jboot.lws(0, data.exog, data.endog, OLS)
    np.testing.assert_allclose(
        fit.coef[[0, 1, 6]], [-3482258.63459582, 15.0618722713733, 1829.15146461355], 1e-7
    )
    assert fit.scale == pytest.approx(304.854073561965, 1e-3)


def fit_original_and_transformed(mixture, seed, **options):
    """A fit, the fit after a shift, a mixing of X and a scaling of y, and that scaling."""
    random, (X, y) = np.random.default_rng(seed), mixture(seed=seed)
    mixing = random.normal(size=(2, 2)) * 10.0 ** random.uniform(-4.5, 4.5, 2)
    shift, factor = random.normal(size=3), -(10.0 ** random.uniform(-6, 6))
    transformed = jboot.lws(0, (X + 5) @ mixing, factor * (y + add_intercept(X) @ shift), **options)
    return jboot.lws(0, X, y, **options), transformed, factor


# 122534 has two fixed points that are one swap of neighbouring ranks, and 3e-8 of S, apart.
@pytest.mark.parametrize("seed", [*range(15), 122534, 137438])
def test_regression_scale_and_affine_equivariance(mixture, seed):
    fit, transformed, factor = fit_original_and_transformed(mixture, seed)
    np.testing.assert_allclose(
        transformed.residuals, factor * fit.residuals, atol=1e-6 * abs(factor)
    )
    assert transformed.scale == pytest.approx(-factor * fit.scale)


@given(st.integers(0, 10**6))
def test_the_minimum_is_equivariant(mixture, seed):
    """One data set in a hundred has near twins several swaps apart, so this compares objectives."""
    fit, transformed, factor = fit_original_and_transformed(mixture, seed, n_starts=2048)
    assert transformed.objective == pytest.approx(factor**2 * fit.objective, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "p"), [(300, 3), (5001, 4), (400, 40)])
def test_large_fits_resist_bad_leverage_and_are_fixed_points(n, p, mixture):
    X, y = mixture(n, p, 0)
    y += 2 * X[:, 0] * (p > 10)  # with many coefficients, a weak slope is cheaper to give up
    X[: n // 5, 0] += 30
    fit = jboot.lts(0, X, y)
    kept = np.argsort(fit.residuals**2)[: (n + p + 1) // 2]
    np.testing.assert_allclose(fit.coef, np.linalg.lstsq(add_intercept(X)[kept], y[kept])[0], 1e-7)
    assert fit.outliers[: n // 5].all()


@pytest.mark.slow
def test_outliers_in_every_other_row_do_not_mislead_the_search(mixture):
    X, y = mixture(256, 3, 0)
    X[:200:2, 0] += 30
    np.testing.assert_allclose(
        jboot.lts(0, X, y + 4 * X[:, 0] * (X[:, 0] < 9)).coef, [1, 5, 1], atol=0.4
    )


@pytest.mark.slow
def test_location_and_no_intercept(random):
    y = np.sort(random.normal(size=31))
    windows = np.lib.stride_tricks.sliding_window_view(y, 16)
    assert jboot.lts(0, None, y).coef[0] == pytest.approx(
        windows[windows.var(axis=1).argmin()].mean()
    )
    x = random.normal(size=31)
    assert jboot.lws(0, x, y, OLS, intercept=False).coef == pytest.approx([x @ y / (x @ x)])


@pytest.mark.slow
@pytest.mark.parametrize("n", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_rare_levels_are_fitted_and_their_loss_is_counted(n, random):
    dummies = np.eye(n)[:, :4] @ [[1, 0], [1, 0], [1, 0], [0, 1]]
    x = random.normal(size=n)
    y = x + dummies @ [50, -70] + 0.1 * random.normal(size=n)
    fit = jboot.lts(0, np.c_[x, dummies], y)
    np.testing.assert_allclose(fit.coef, [0, 1, 50, -70], atol=0.4)
    boot = fit.bootstrap(0, 200)
    lost = np.isnan(boot.replicates).mean(axis=0)
    np.testing.assert_allclose(lost, [0, 0, np.exp(-3), np.exp(-1)], atol=0.08)
    assert not lost[:2].any()
    assert np.nanmax(np.abs(boot.replicates - fit.coef)) < 1


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_exact_fit(unit, mixture):
    X, y = mixture()
    y[20:] = add_intercept(X[20:]) @ [1, 2, 3]
    fit = jboot.lts(0, X, unit * y)
    for stage in (fit, fit.reweighted(), jboot.mm(0, X, unit * y)):
        np.testing.assert_allclose(stage.coef / unit, [1, 2, 3], 1e-10)
        assert (stage.scale, stage.status) == (0, Status.EXACT_FIT)
        assert stage.outliers.tolist() == [True] * 20 + [False] * 40


def test_small_noise_is_not_an_exact_fit(mixture):
    X, y = mixture()
    steep = jboot.lts(0, X, y + X @ [1e8, 1e7])
    assert steep.status == 0
    assert steep.objective == pytest.approx(jboot.lts(0, X, y).objective, 1e-6)


@pytest.mark.parametrize("noise", [1e-4, 1e-10])
def test_small_noise_beside_gross_outliers_is_ranked(noise, mixture):
    X, y = mixture(share=0)
    errors = np.where(np.arange(60) < 12, 3 / noise, y - 1 - X.sum(axis=1))
    for estimator in (jboot.lts, jboot.mm):
        expected, fit = (
            estimator(0, X, errors.clip(max=1e3)),
            estimator(0, X, X @ [2, 1] + noise * errors),
        )
        assert fit.status == 0 and fit.scale == pytest.approx(noise * expected.scale, 1e-3)
        np.testing.assert_allclose(fit.weights, expected.weights, atol=1e-3)


@pytest.mark.slow
def test_traced_fits_rank_noise_down_to_their_precision(mixture):
    X, y = mixture(share=0)
    noise = np.where(np.arange(60) < 12, 3, 1e-4 * (y - 1 - X.sum(axis=1)))
    fit_traced = jax.jit(functools.partial(jboot.lts, 0, X))
    expected = jboot.lts(0, X, X @ [2, 1] + noise).scale
    assert fit_traced(X @ [2, 1] + noise).scale == pytest.approx(expected, 0.01)
    assert fit_traced(X @ [2, 1]).status == Status.EXACT_FIT


@pytest.mark.slow
def test_observation_weights(mixture, random):
    X, y = mixture()
    counts = np.tile([2, 1, 1, 0], 15)
    fit = jboot.lws(0, X, y, OLS, weights=counts)
    root = np.sqrt(counts)
    np.testing.assert_allclose(
        fit.coef, np.linalg.lstsq(add_intercept(X) * root[:, None], y * root)[0]
    )
    used = counts > 0
    np.testing.assert_allclose(
        jboot.lws(0, X, y, weights=0.3 * used).coef, jboot.lws(0, X[used], y[used]).coef
    )
    # Weights of 1/2 and 3/2 are one and three copies of a row.
    copies = np.tile([1, 3], 30)
    repeated = jboot.lts(0, X.repeat(copies, 0), y.repeat(copies), 80)
    np.testing.assert_allclose(jboot.lts(0, X, y, 40, weights=copies).coef, repeated.coef)


@pytest.mark.parametrize(
    "rank_weights", [RankWeights(), RankWeights(0, 0, 0.55), RankWeights(1, 3, 1)]
)
def test_scale_is_unbiased_in_small_samples(rank_weights, mixture):
    scales = [jboot.lws(0, *mixture(40, 3, 0, seed), rank_weights).scale for seed in range(100)]
    assert np.mean(scales) == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_reweighting_has_less_bias_than_mm_from_overlapping_outliers(mixture):
    errors = []
    for seed in range(100):
        X, y = mixture(120, 2, seed=seed)
        errors.append([jboot.lws(0, X, y).reweighted().coef - 1, jboot.mm(0, X, y).coef - 1])
    reweighted_bias, mm_bias = np.abs(np.mean(errors, axis=0))
    assert (reweighted_bias < 0.9 * mm_bias).all()


@pytest.mark.slow
def test_reweighting_is_efficient_on_clean_data(mixture):
    errors = []
    for seed in range(2000):
        X, y = mixture(100, 3, 0, seed)
        errors.append(
            [jboot.lts(0, X, y).reweighted().coef - 1, np.linalg.lstsq(add_intercept(X), y)[0] - 1]
        )
    robust, best = np.mean(np.square(errors), axis=(0, 2))
    assert best / robust == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
def test_path_is_lws_at_each_level(mixture):
    X, y = mixture()
    path = jboot.trimming_path(0, X, y, [0.6, 0.75, 1.0], a=1, b=1)
    for t, coef in zip(path.t, path.coef, strict=True):
        np.testing.assert_allclose(coef, jboot.lws(0, X, y, RankWeights(1, 1, t)).coef)
