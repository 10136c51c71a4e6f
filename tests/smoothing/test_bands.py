"""Coverage where the usual assumptions fail. Most tests fit many curves of one shape at once."""

import numpy as np
import pytest
from scipy import signal, stats

import jboot
from jboot import Status, schemes

N, K = 200, 150
X = np.sort(np.random.default_rng(0).random(N))
AT = np.linspace(0.03, 0.97, 32)


def covered(ends, truth):
    return (ends[0] <= truth[:, None]) & (truth[:, None] <= ends[1])


def serial(random, rho, shape=(N, K)):
    noise = random.normal(size=(shape[0] + 50, *shape[1:]))
    return signal.lfilter([(1 - rho**2) ** 0.5], [1, -rho], noise, axis=0)[50:]


@pytest.mark.slow
def test_a_feature_as_weak_as_the_noise(random):
    def curve(x):
        return 1 / (1 + np.exp(-20 * (x - 0.5)))

    fit = jboot.kernel_regression(X, curve(X)[:, None] + 0.8 * random.normal(size=(N, K)))
    ends, fitted = fit.band(0, AT), fit.predict(AT)
    hits = covered(ends, curve(AT))
    assert hits.mean() > 0.93 and hits.mean(axis=1).min() > 0.85
    assert (ends.low < fitted).all() and (fitted < ends.high).all()
    assert np.mean(ends.high - ends.low) < 0.75 * 0.8
    assert covered(fit.band(0, AT, simultaneous=True), curve(AT)).all(axis=0).mean() > 0.92


@pytest.mark.slow
def test_the_band_of_an_oversmoothed_fit_reaches_the_truth_on_one_side(random):
    fit = jboot.kernel_regression(X, np.sin(6 * X)[:, None] + 0.1 * random.normal(size=(N, K)), 0.3)
    (low, high), fitted = fit.band(0, [0.26]), fit.predict([0.26])
    assert np.mean(high > np.sin(6 * 0.26)) > 0.9
    assert np.mean(high - fitted) > 4 * np.mean(fitted - low)


@pytest.mark.slow
@pytest.mark.parametrize("errors", [stats.norm(), stats.t(3), stats.expon(-1)], ids=range(3))
def test_new_rows_are_covered_in_quiet_and_noisy_parts(errors, random):
    def noise(x):
        return np.where(x < 0.25, 0.05, 1)[:, None]

    y = np.sin(6 * X)[:, None] + noise(X) * errors.rvs((N, K), random)
    ends = np.array(jboot.kernel_regression(X, y).prediction_interval(0, AT))
    share = np.diff(errors.cdf((ends - np.sin(6 * AT)[:, None]) / noise(AT)), axis=0)[0]
    assert 0.93 < share[AT < 0.25].mean() < 0.975 and 0.93 < share[AT > 0.25].mean() < 0.97


@pytest.mark.slow
@pytest.mark.parametrize("mean", [lambda x: 0.01 + 0 * x, lambda x: x**3], ids=["rare", "rising"])
@pytest.mark.parametrize("binary", [True, False])
def test_binary_and_count_responses(mean, binary, random):
    means = np.tile(mean(X)[:, None], K)
    y = random.random((N, K)) < means if binary else random.poisson(means)
    fit = jboot.kernel_regression(X, y)
    ends, new = fit.band(0, AT), fit.prediction_interval(0, AT)
    values = np.array([fit.predict(AT), *ends, *new])
    assert values.min() >= 0 and (not binary or values.max() <= 1)
    hits = covered(ends, mean(AT))
    assert hits.mean() > 0.93 and hits.mean(axis=1).min() > 0.85
    law = stats.bernoulli(mean(AT)[:, None]) if binary else stats.poisson(mean(AT)[:, None])
    assert np.mean(law.cdf(new.high) - law.cdf(new.low - 1)) > 0.95


@pytest.mark.slow
def test_an_event_that_never_happened_gets_wilsons_limit():
    low, high = jboot.kernel_regression(np.arange(N) % 2, np.zeros(N), 0.5, 0).band(0, [0, 1])
    assert (low == 0).all()
    np.testing.assert_allclose(
        high, stats.binomtest(0, N // 2).proportion_ci(method="wilson").high, 0.01
    )


@pytest.mark.slow
def test_rare_events_are_no_outliers(random):
    y = np.stack([random.random(N) < 0.05, random.poisson(0.1, N), random.poisson(0.1, N)], axis=1)
    y[100, 2] = 40
    fit = jboot.kernel_regression(X, y, robust=True)
    assert np.argwhere(fit.outliers).tolist() == [[100, 2]]
    np.testing.assert_allclose(
        fit.fitted[:, :2], jboot.kernel_regression(X, y).fitted[:, :2], atol=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["serial", "intercepts", "slopes"])
def test_a_scheme_mends_the_bandwidth_and_the_band(kind, random):
    subjects = random.permutation(N) % 20
    effects = random.normal(size=(20, K))[subjects] * (
        1 if kind == "intercepts" else 3 * X[:, None]
    )
    noise = serial(random, 0.7) if kind == "serial" else effects + 0.5 * random.normal(size=(N, K))
    y, truth = np.sin(6 * X)[:, None] + 0.3 * noise, np.sin(6 * AT)
    fit = jboot.kernel_regression(
        X, y, scheme=schemes.Stationary() if kind == "serial" else schemes.Cluster(subjects)
    )
    assert 0.92 < covered(fit.band(0, AT), truth).mean() < 0.985 and fit.status == 0
    errors = [
        (one.predict(AT) - truth[:, None]).std() for one in (fit, jboot.kernel_regression(X, y))
    ]
    assert errors[0] < (0.65 if kind == "serial" else 1.1) * errors[1]


@pytest.mark.parametrize("n", [N, pytest.param(5000, marks=pytest.mark.slow)])
def test_dependence_sets_a_status_and_independence_seldom_does(n, random):
    def share(rho, runs):
        x = np.linspace(0, 1, n)
        fits = (
            jboot.kernel_regression(x, np.sin(6 * x) + 0.3 * serial(random, rho, (n,)))
            for _ in range(runs)
        )
        return np.mean([fit.status & Status.DEPENDENT_ERRORS > 0 for fit in fits])

    assert share(0, 200) < 0.05 and share(0.7, 20) > 0.9


@pytest.mark.slow
def test_the_difference_of_two_curves(random):
    first = jboot.kernel_regression(X, np.sin(6 * X)[:, None] + 0.3 * random.normal(size=(N, K)))
    other = 1 - X**2
    second = jboot.kernel_regression(other, 5 + other[:, None] + 0.3 * random.normal(size=(N, K)))
    change, truth = first.difference(second), np.sin(6 * AT) - 5 - AT
    assert np.abs(change.predict(AT).mean(axis=1) - truth).max() < 0.1
    assert 0.93 < covered(change.band(0, AT), truth).mean() < 0.98
    assert covered(change.band(0, AT, simultaneous=True), truth).all(axis=0).mean() > 0.92
    assert covered(change.band(0, AT, derivative=1), 6 * np.cos(6 * AT) - 1).mean() > 0.93


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (X, {"scheme": schemes.Bayesian()}, "scheme must be"),
        (X, {"scheme": schemes.Cluster(np.arange(7))}, "labels have shape"),
        (X, {"scheme": schemes.MovingBlock(N)}, "block_length"),
        (X, {"scheme": schemes.Stationary(), "bandwidth": jboot.bandwidth.AICc()}, "independent"),
        (np.stack([X, X**2], axis=1), {"scheme": schemes.Stationary()}, "one regressor"),
        (X, {"bandwidth": np.timedelta64(3, "D")}, "x must be dates"),
    ],
)
def test_what_makes_no_sense_is_refused(x, options, words):
    with pytest.raises(ValueError, match=words):
        jboot.kernel_regression(x, X, **options)
