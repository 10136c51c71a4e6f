"""The block schemes' automatic length and default interval."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import signal

import jboot
from jboot import schemes, stats
from jboot._resampling.autocorrelation import estimate_autocorrelation


def draw_autoregression(random, phi, *shape):
    noise = random.normal(size=(*shape[:-1], shape[-1] + 100))
    return signal.lfilter([1], [1, -phi], noise)[..., 100:]


def compute_autocorrelation(x):
    centred = x - x.mean()
    return centred[1:] @ centred[:-1] / (centred @ centred)


@pytest.mark.parametrize("phi", [-0.5, 0.0, 0.6, 0.9])
def test_long_run_variance_of_an_autoregression(phi, random):
    series = draw_autoregression(random, phi, 60, 1000).T
    actual = estimate_autocorrelation(series - series.mean(axis=0), 1000)
    assert np.median(actual.inflation) == pytest.approx((1 + phi) / (1 - phi), 0.15)
    # The logarithm of χ²/ν has a variance of about 2 / ν.
    variances = actual.inflation * series.var(axis=0)
    assert np.log(variances).var() == pytest.approx(np.mean(2 / actual.degrees_of_freedom), 0.6)


@pytest.mark.parametrize("period", [7, 12])
def test_long_run_variance_of_a_seasonal_series(period, random):
    series = draw_autoregression(random, 0.7, 60, period, 30).transpose(2, 1, 0).reshape(-1, 60)
    actual = estimate_autocorrelation(series - series.mean(axis=0), len(series))
    assert np.median(actual.inflation) == pytest.approx(1.7 / 0.3, 0.3)


@pytest.mark.parametrize(
    "scheme", [schemes.Stationary, pytest.param(schemes.MovingBlock, marks=pytest.mark.slow)]
)
def test_default_covers_where_joins_bias_the_replicates(scheme, random):
    series = jnp.asarray(draw_autoregression(random, 0.8, 200, 100))

    def run_experiment(key, x):
        boot = jboot.bootstrap(
            key, lambda x: jnp.stack([compute_autocorrelation(x), x.mean()]), x, 199, scheme()
        )
        return boot.estimate, boot.interval(), boot.block_length, boot.p_value(jnp.array([0.8, 0]))

    keys = jax.random.split(jax.random.key(0), len(series))
    estimate, (low, high), lengths, p_values = jax.jit(jax.vmap(run_experiment))(keys, series)
    covered = np.asarray((low <= np.array([[0.8, 0]])) & (np.array([[0.8, 0]]) <= high))
    assert (covered.mean(axis=0) > 0.9).all() and ((low < estimate) & (estimate < high)).all()
    assert (np.median(high - low, axis=0) < 2 * 3.92 * estimate.std(axis=0)).all()
    np.testing.assert_array_equal(covered, p_values >= 0.05)
    _, eager, length, _ = run_experiment(keys[0], np.asarray(series[0]))
    assert length == lengths[0] and len(np.unique(lengths)) > 3
    np.testing.assert_allclose(eager, (low[0], high[0]), 1e-3)


@pytest.mark.slow
def test_length_follows_the_statistic_and_is_shown(random):
    returns = np.exp(0.08 * draw_autoregression(random, 0.98, 3000)) * random.normal(size=3000)
    of_mean, of_spread = (
        jboot.bootstrap(0, statistic, returns, 400, schemes.Stationary())
        for statistic in (stats.mean, jnp.var)
    )
    assert of_spread.block_length > 3 * of_mean.block_length
    batch_means = (returns**2).reshape(15, -1).mean(axis=1).std(ddof=1) / 15**0.5
    assert of_spread.standard_error == pytest.approx(batch_means, 0.25)
    assert f"mean block length {of_spread.block_length:.0f}" in str(of_spread.summary())
    given = jboot.bootstrap(0, jnp.var, returns, 400, schemes.Stationary(of_spread.block_length))
    np.testing.assert_array_equal(given.replicates, of_spread.replicates)


def test_tied_values_do_not_hide_the_dependence(random):
    rounded = draw_autoregression(random, 0.9, 300).round()
    boot = jboot.bootstrap(0, np.median, rounded, 99, schemes.CircularBlock(), jit=False)
    assert not boot.jackknife.compute_influences().any() and boot.block_length > 20


def test_function_of_the_statistic_is_widened_as_if_it_were_the_statistic(random):
    x, scheme = 5 + draw_autoregression(random, 0.7, 60), schemes.CircularBlock(6)
    mapped = jboot.bootstrap(0, np.var, x, 99, scheme, jit=False).map(np.log)
    direct = jboot.bootstrap(0, lambda x: np.log(x.var()), x, 99, scheme, jit=False)
    for method in (None, "bca"):
        np.testing.assert_allclose(mapped.interval(0.8, method), direct.interval(0.8, method))
    sums = (x - x.mean()).reshape(-1, 6).sum(axis=1)
    skew = jboot.bootstrap(0, np.mean, x, 99, scheme, jit=False).acceleration
    assert skew == pytest.approx((sums**3).sum() / (sums @ sums) ** 1.5 / 6)


@pytest.mark.slow
def test_length_may_be_traced(random):
    x = draw_autoregression(random, 0.7, 80)

    def compute_error(x, length=None):
        length = jboot.optimal_block_length(x) if length is None else length
        return jboot.bootstrap(0, stats.mean, x, 99, schemes.MovingBlock(length)).standard_error

    assert jax.jit(compute_error)(x) == pytest.approx(compute_error(x), 1e-4)
    actual = jax.vmap(compute_error, (None, 0))(x, jnp.array([5, 80]))
    np.testing.assert_allclose(actual, [compute_error(x, 5), np.nan], 1e-4)


@pytest.mark.slow
def test_fit_chooses_its_blocks_under_jit_too(random):
    x, errors = draw_autoregression(random, 0.8, 2, 120)

    def run_bootstrap(x, y):
        fit = jboot.lws(0, x, y).reweighted()
        boot = fit.bootstrap(0, 199, schemes.Stationary())
        return boot.block_length, boot.interval(), boot.map(lambda coef: coef[1]).interval()

    length, (low, high), slope = run_bootstrap(x, errors)
    np.testing.assert_allclose(slope, (low[1], high[1]), 1e-3)
    traced = jax.jit(run_bootstrap)(x, errors)
    assert traced[0] == length > 7
    np.testing.assert_allclose(traced[1], (low, high), 0.02, 0.01)
