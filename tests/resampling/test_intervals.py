import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

import jboot
from jboot import Status, schemes, stats

FAILURE_TIMES = [3, 5, 7, 18, 43, 85, 91, 98, 100, 130, 230, 487]
SKEWED = np.random.default_rng(0).exponential(size=35)


def compute_scipy_interval(boot, data, statistic, method, alternative="two-sided", **options):
    class Replicates:
        bootstrap_distribution = boot.replicates

    return scipy_stats.bootstrap(
        data,
        statistic,
        n_resamples=0,
        bootstrap_result=Replicates,
        confidence_level=0.9,
        method=method,
        alternative=alternative,
        **options,
    ).confidence_interval


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize("method", ["percentile", "basic", "bca"])
def test_matches_scipy_on_the_same_replicates(method, alternative):
    boot = jboot.bootstrap(0, jnp.var, SKEWED)
    expected = compute_scipy_interval(boot, (SKEWED,), np.var, method, alternative)
    np.testing.assert_allclose(boot.interval(0.9, method, alternative), expected, rtol=1e-4)


def compute_difference(samples):
    return samples[0].mean() - samples[1].mean()


@pytest.mark.parametrize("split", [10, 20])
def test_independent_samples_of_either_size_order_match_scipy(split):
    data = (SKEWED[:split], SKEWED[split:30])
    boot = jboot.bootstrap(0, compute_difference, data, scheme=schemes.Independent())
    expected = compute_scipy_interval(boot, data, lambda a, b: a.mean() - b.mean(), "bca")
    np.testing.assert_allclose(boot.interval(0.9, "bca"), expected, rtol=1e-4)
    assert boot.standard_error == pytest.approx(sum(s.var() / len(s) for s in data) ** 0.5, 0.06)


def test_abc_matches_r():
    boot = jboot.bootstrap(0, lambda x, w: (x * w).sum(), FAILURE_TIMES, weighted=True)
    np.testing.assert_allclose(boot.interval(0.9, "abc"), [63.5749, 201.5467], rtol=1e-3)


def compute_weighted_variance(x, w):
    return (w * (x - (w * x).sum()) ** 2).sum()


@pytest.mark.parametrize("n", [200, 1500])
def test_abc_approximates_bca_of_a_nonlinear_statistic(n, random):
    boot = jboot.bootstrap(0, compute_weighted_variance, random.normal(size=n), 9999, weighted=True)
    np.testing.assert_allclose(
        boot.interval(0.9, "abc"), boot.interval(0.9, "bca"), atol=0.12 * boot.standard_error
    )


def test_studentized_is_the_bootstrap_t():
    def compute_mean_and_error(x):
        return jnp.stack([x.mean(), x.std() / len(x) ** 0.5])

    means, errors = jboot.bootstrap(0, compute_mean_and_error, SKEWED).replicates.T
    pivots = np.quantile((means - SKEWED.mean()) / errors, [0.95, 0.05])
    boot = jboot.bootstrap(
        0, stats.mean, SKEWED, standard_error=lambda x: compute_mean_and_error(x)[1]
    )
    np.testing.assert_allclose(
        boot.interval(0.9, "studentized"), SKEWED.mean() - pivots * SKEWED.std() / 35**0.5, 1e-4
    )


@pytest.mark.slow
def test_every_method_covers():
    methods = ("percentile", "basic", "normal", "bc", "bca", "studentized", "abc")

    def run_experiment(key):
        for_data, for_bootstrap = jax.random.split(key)
        data = jax.random.gumbel(for_data, (40,))
        boot = jboot.bootstrap(for_bootstrap, stats.mean, data, 199, weighted=True)
        return {method: boot.interval(0.9, method) for method in methods}

    for method, ends in jboot.simulate(1, run_experiment, 400).items():
        assert 0.85 < jboot.coverage(*ends, np.euler_gamma).hits < 0.94, method


@given(st.floats(0.5, 0.97), st.sampled_from(["percentile", "basic", "normal", "bc", "bca"]))
def test_p_value_inverts_the_interval(level, method):
    boot = jboot.bootstrap(0, jnp.var, SKEWED)
    for end in boot.interval(level, method):
        assert boot.p_value(end, method) == pytest.approx(1 - level, abs=0.004)


def test_simultaneous_interval_of_independent_means_is_sidak(random):
    boot = jboot.bootstrap(0, stats.mean, random.normal(size=(500, 8)), 4000)
    low, high = boot.interval(0.9, simultaneous=True)
    sidak = scipy_stats.norm.ppf((1 + 0.9 ** (1 / 8)) / 2)
    np.testing.assert_allclose((high - low) / 2 / boot.standard_error, sidak, rtol=0.03)
    np.testing.assert_allclose(boot.p_value(low, simultaneous=True), 0.1, atol=0.002)
    np.testing.assert_allclose(boot.covariance, np.cov(boot.replicates.T))


@pytest.mark.parametrize("statistic", [jnp.mean, lambda x: x.mean()])
def test_equal_values_give_a_point(statistic):
    boot = jboot.bootstrap(0, statistic, [0.1] * 35)
    assert boot.status == Status.DEGENERATE
    for method in ("percentile", "basic", "normal", "bca", "studentized"):
        low, high = boot.interval(0.95, method)
        assert low == high == pytest.approx(0.1)


@pytest.mark.parametrize(
    "statistic",
    [jnp.min, lambda x: stats.median(x.round()), lambda x: jnp.maximum(x.mean() - 1.5, 0)],
)
def test_bca_stays_finite_on_ties(statistic):
    boot = jboot.bootstrap(0, statistic, SKEWED)
    low, high = boot.interval(0.9, "bca")
    assert boot.replicates.min() <= low <= high <= boot.replicates.max()


def test_constant_jackknife_has_no_acceleration():
    assert jboot.bootstrap(0, stats.median, [1] * 9 + [2] * 9 + [3] * 9).acceleration == 0


def test_failed_component_does_not_affect_others():
    def statistic(x):
        return {"mean": x.mean(), "constant": 0 * x[0], "log": jnp.log(x.mean() - 0.9)}

    boot = jboot.bootstrap(0, statistic, SKEWED)
    assert boot.component_status == {
        "mean": 0,
        "constant": Status.DEGENERATE,
        "log": Status.FAILED_REPLICATES,
    }
    assert boot.n_failed == np.sum(boot.replicates["mean"] <= 0.9) > 0
    with pytest.warns(jboot.BootstrapWarning, match=f"{boot.n_failed} replicates"):
        low, _ = boot.interval(0.9)
    assert low["mean"] == pytest.approx(
        jboot.bootstrap(0, stats.mean, SKEWED).interval(0.9).low, 1e-4
    )
    assert np.isfinite(low["log"])


def test_too_few_resamples_are_reported():
    boot = jboot.bootstrap(0, stats.mean, SKEWED, 39)
    assert boot.interval_status(0.95, "percentile") == 0
    assert boot.interval_status(0.99, "percentile") == Status.TOO_FEW_RESAMPLES
    with pytest.warns(jboot.BootstrapWarning, match="at least 199"):
        boot.interval(0.99)


def test_lambda_does_not_prevent_pickling():
    boot = jboot.bootstrap(0, lambda x: x.std(), SKEWED)
    copy = pickle.loads(pickle.dumps(boot))
    assert copy.interval(0.9, "bca") == boot.interval(0.9, "bca")
    with pytest.raises(ValueError, match="pickling"):
        copy.interval(0.9, "studentized")


def test_abc_of_a_statistic_that_rejects_negative_weights():
    boot = jboot.bootstrap(0, stats.mean, FAILURE_TIMES, weighted=True)
    np.testing.assert_allclose(boot.interval(0.95, "abc"), [57.19, 226.72], rtol=1e-3)


def test_standard_error_receives_unshifted_data():
    def interval(statistic):
        errors = {"standard_error": lambda x: x.mean() / len(x) ** 0.5}
        return jboot.bootstrap(0, statistic, FAILURE_TIMES, **errors).interval(0.95, "studentized")

    np.testing.assert_allclose(interval(jnp.mean), interval(lambda x: x.mean()), 1e-5)
    np.testing.assert_allclose(interval(jnp.mean), [62, 249], 0.05)


@pytest.mark.parametrize("alternative", ["two-sided", "less", "greater"])
@pytest.mark.parametrize("method", ["percentile", "basic", "bc", "bca", "studentized"])
@pytest.mark.parametrize("statistic", [stats.mean, stats.median])
def test_p_values_agree_with_intervals_on_skewed_and_tied_data(statistic, method, alternative):
    data = np.random.default_rng(3).lognormal(0, 2, 20)
    boot = jboot.bootstrap(0, statistic, data if statistic is stats.mean else data.round())
    nulls = np.r_[-1e9, np.linspace(-3, 9, 25), np.geomspace(9, 900, 25), 1e9]
    p = np.array([boot.p_value(null, method, alternative) for null in nulls])
    for level in (0.6, 0.95, 0.99):
        low, high = boot.interval(level, method, alternative)
        np.testing.assert_array_equal(p < 1 - level, (nulls < low) | (nulls > high))
    floor = (2 if alternative == "two-sided" else 1) / 2000
    assert p[0 if alternative == "greater" else -1] == pytest.approx(floor)


def test_degenerate_interval_contains_only_the_estimate():
    boot = jboot.bootstrap(0, lambda x: x.max(), [0.1] * 35)
    assert [boot.p_value(null) for null in (0.1, 0.1001)] == [1, 0]
    assert boot.p_value(0.2, simultaneous=True) == 0


@pytest.mark.slow
def test_calibration_is_the_double_bootstrap(random):
    x = random.lognormal(size=12)
    boot = jboot.bootstrap(0, jboot.stats.mean, x + 1e6, 2000)
    outer = random.choice(x, (2000, 12))
    inner = np.take_along_axis(outer[:, None], random.integers(12, size=(2000, 250, 12)), axis=2)
    levels = np.quantile((inner.mean(axis=2) < x.mean()).mean(axis=1), [0.15, 0.85])
    ends = np.array(boot.interval(0.7, "calibrated"))
    actual = (boot.replicates[:, None] < ends).mean(axis=0)
    np.testing.assert_allclose(actual, levels, atol=0.025)
    assert actual[1] > 0.9  # well beyond the percentile interval's
    np.testing.assert_allclose([boot.p_value(end, "calibrated") for end in ends], 0.3, atol=0.01)
    mapped = boot.map(lambda mean: mean - 1e6).interval(0.7, "calibrated")
    np.testing.assert_allclose(mapped, ends - 1e6, 1e-3)
