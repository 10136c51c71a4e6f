import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import jboot
from jboot import RankWeights, schemes


@pytest.mark.slow
def test_each_resample_is_searched(mixture):
    X, y = mixture(100, 3, 0.45)
    rows = jboot.bootstrap(1, jnp.asarray, np.arange(100), 200).replicates.astype(int)
    searched = [jboot.lts(0, X[r], y[r]) for r in rows]
    replicates = jboot.lts(0, X, y).bootstrap(1, 200).replicates
    reached = [
        np.sort((y[r] - coef[0] - X[r] @ coef[1:]) ** 2)[:52].sum() / best.objective
        for r, coef, best in zip(rows, replicates, searched, strict=True)
    ]
    assert np.mean(reached) < 1.003
    np.testing.assert_allclose(
        replicates.std(axis=0), np.std([f.coef for f in searched], axis=0), 0.05
    )


@pytest.mark.slow
def test_a_full_search_reaches_each_resamples_minimum(mixture):
    X, y = mixture(15, 3, 0.3)
    rows = jboot.bootstrap(1, jnp.asarray, np.arange(15), 40).replicates.astype(int)
    subsets = np.eye(15)[list(itertools.combinations(range(15), 12))].sum(axis=1)
    replicates = jboot.lts(0, X, y, 12).bootstrap(1, 40, n_starts=512).replicates
    for drawn, coef in zip(rows, replicates, strict=True):
        Z, v = sm.add_constant(X)[drawn], y[drawn]
        fits = np.linalg.pinv(subsets[:, :, None] * Z[None]) @ v
        best = (subsets * (v - fits @ Z.T) ** 2).sum(axis=1).min()
        assert np.sort((v - Z @ coef) ** 2)[:12].sum() == pytest.approx(best, 1e-3)


@pytest.mark.slow
def test_replicates_do_not_depend_on_chunks_or_devices(mixture):
    fit = jboot.lws(0, *mixture())
    split = fit.bootstrap(
        1, 40, batch_size=3, mesh=jax.make_mesh((4,), ("devices",), devices=jax.devices("cpu"))
    )
    np.testing.assert_allclose(split.replicates, fit.bootstrap(1, 40).replicates, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "covariance"),
    [
        (None, "HC0"),
        (schemes.Linearised(), "HC0"),
        (schemes.Wild("mammen"), "HC0"),
        (schemes.Residual(), "nonrobust"),
        (schemes.Cluster(np.arange(120) // 2), "cluster"),
    ],
)
def test_least_squares_standard_errors_match_theory(scheme, covariance, random):
    x = random.normal(size=60).repeat(2)
    y = x + (1 + np.abs(x)) * random.uniform(-1, 1, 60).repeat(2)
    options = (
        {"groups": scheme.labels, "use_correction": False} if covariance == "cluster" else None
    )
    theory = sm.OLS(y, sm.add_constant(x)).fit(cov_type=covariance, cov_kwds=options)
    boot = jboot.lws(0, x, y, RankWeights(0, 0, 1)).bootstrap(0, 1000, scheme)
    np.testing.assert_allclose(boot.standard_error, theory.bse, rtol=0.1)


@pytest.mark.slow
def test_bands_follow_from_the_coefficients(mixture):
    X, y = mixture()
    fit = jboot.lws(0, X, y)
    replicates = fit.bootstrap(1, 40).replicates
    expected = np.quantile(replicates[:, :1] + replicates[:, 1:] @ X[:3].T, [0.1, 0.9], axis=0)
    np.testing.assert_allclose(fit.band(1, X[:3], 0.8, n_resamples=40), expected)


@pytest.mark.slow
def test_default_intervals_cover(mixture):
    ends = {"raw": [], "bca": [], "reweighted": []}
    for seed in range(60):
        fit = jboot.lws(seed, *mixture(100, 3, 0.1, seed))
        boot = fit.bootstrap(seed, 200)
        ends["raw"].append(boot.interval(0.9))
        ends["bca"].append(boot.interval(0.9, "bca"))
        ends["reweighted"].append(fit.reweighted().bootstrap(seed, 200).interval(0.9))
    results = {name: jboot.coverage(*np.swapaxes(pairs, 0, 1), 1) for name, pairs in ends.items()}
    assert min(result.hits for result in results.values()) > 0.83
    assert results["reweighted"].width < 0.7 * results["raw"].width


@pytest.mark.slow
def test_second_mode_detects_only_a_contaminating_plane(mixture):
    def bootstrap(share, seed):
        fit = jboot.lws(0, *mixture(100, 3, share, seed), RankWeights(1, 1, 0.5))
        return fit.bootstrap(0, 200)

    boots = [bootstrap(0.45, seed) for seed in range(12)]
    results = [np.sign(b.estimate.sum()) * m.coef for b in boots if (m := b.second_mode()).found]
    assert len(results) >= 6
    # At 45% the fit itself may be the contaminating plane; the mode is then the true one.
    np.testing.assert_allclose(np.median(results, axis=0), -1, atol=0.35)
    assert sum(bootstrap(0, seed).second_mode().found for seed in range(40)) <= 2


@pytest.mark.slow
def test_fixed_design_schemes_estimate_the_variance_of_a_raw_fit(mixture):
    fits = [jboot.lws(0, *mixture(100, 3, 0, seed)) for seed in range(60)]
    spread = np.std([fit.coef for fit in fits], axis=0).mean()
    for scheme in (schemes.Residual(), schemes.Wild()):
        errors = [fit.bootstrap(1, 64, scheme).standard_error for fit in fits[:20]]
        assert 0.75 < np.mean(errors) / spread < 1.2


@pytest.mark.slow
def test_abc_of_least_squares_is_the_general_abc(mixture):
    X, y = mixture(32, 2, 0)
    Z = sm.add_constant(X)

    def least_squares(data, weights):
        weighted = data[0].T * weights[None]
        return jnp.linalg.solve(weighted @ data[0], weighted @ data[1])

    general = jboot.bootstrap(0, least_squares, (Z, y), weighted=True).interval(0.9, "abc")
    fitted = jboot.lws(0, X, y, RankWeights(0, 0, 1)).bootstrap(0, 9).interval(0.9, "abc")
    np.testing.assert_allclose(fitted, general, atol=2e-3)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_an_exact_fit_finds_no_effect_in_rounding(offset, mixture):
    X = mixture()[0] + offset
    fit = jboot.lts(0, X, 2 * X[:, 0])
    table = fit.summary().to_frame()
    assert table["estimate"].tolist() == [0, pytest.approx(2), 0]
    assert table["p-value"].tolist() == [1, 0, 1]
    assert fit.bootstrap(0, at=[[0.0, 3.0]]).p_value() == 1
