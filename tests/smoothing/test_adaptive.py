import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jboot
from jboot import bandwidth
from jboot.datasets import bimodal, sine

X = (np.arange(200) + 0.5) / 200
AT = np.linspace(0.03, 0.97, 40)


def noisy(random, curve, noise, count=40):
    return curve(X)[:, None] + np.reshape(noise, (-1, 1)) * random.normal(size=(200, count))


def error(fit, truth, derivative=0):
    return np.mean((fit.predict(AT, derivative) - truth[:, None]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(("curve", "noise"), [(sine, 0.1), (bimodal, 0.8), (np.zeros_like, 1)])
def test_beats_kims_selector(curve, noise, random):
    y = noisy(random, curve, noise)
    kim = jboot.kernel_regression(X, y, bandwidth.Bootstrap(), degree=0)
    assert error(jboot.kernel_regression(X, y), curve(AT)) < 0.8 * error(kim, curve(AT))


def test_windows_follow_curvature_and_noise(random):
    peak, flat = (
        jboot.kernel_regression(X, noisy(random, bimodal, 0.8)).bandwidth_at([0.25, 0.9]).mean(1)
    )
    assert peak < 0.6 * flat
    quiet, loud = (
        jboot.kernel_regression(X, noisy(random, sine, 0.02 + 0.6 * X**2))
        .bandwidth_at([0.125, 0.625])
        .mean(1)
    )
    assert quiet < 0.8 * loud


@given(st.integers(0, 10**6))
def test_equivariant_and_indifferent_to_row_order(seed):
    random = np.random.default_rng(seed)
    x, order = random.random(200), random.permutation(200)
    y = sine(x) + 0.3 * random.normal(size=200)
    stretch, factor = 10 ** random.uniform(-12, 12, 2)
    moved = jboot.kernel_regression(stretch * (x[order] + 3), factor * (y[order] - 9))
    np.testing.assert_allclose(
        moved.predict(stretch * (AT + 3)) / factor + 9,
        jboot.kernel_regression(x, y).predict(AT),
        atol=1e-3,
    )


def test_lines_and_constants_are_reproduced(random):
    x = random.random(200)
    np.testing.assert_allclose(jboot.kernel_regression(x, 2 * x + 1).predict(AT), 2 * AT + 1, 1e-4)
    assert (jboot.kernel_regression(x, np.full(200, 7)).predict(AT) == 7).all()


@pytest.mark.slow
@pytest.mark.parametrize(("derivative", "tolerance"), [(1, 0.02), (2, 0.15)])
def test_derivatives(derivative, tolerance, random):
    truth = (4 * np.pi) ** derivative * np.sin(4 * np.pi * AT + derivative * np.pi / 2)
    fit = jboot.kernel_regression(X, noisy(random, sine, 0.1))
    assert error(fit, truth, derivative) < tolerance * np.mean(truth**2)


@pytest.mark.slow
def test_error_keeps_falling_with_many_rows(random):
    x = random.beta(1, 3, 200_001)
    fit = jboot.kernel_regression(x, sine(x) + 0.3 * random.normal(size=len(x)))
    assert np.abs(fit.predict(0.8 * AT) - sine(0.8 * AT)).max() < 0.02


@pytest.mark.slow
def test_surface_beats_a_global_bandwidth(random):
    x = random.random((250, 2))
    truth = np.exp(-20 * ((x - 0.4) ** 2).sum(axis=1))[:, None]
    y = truth + 0.1 * random.normal(size=(250, 4))
    local, constant = (
        jboot.kernel_regression(x, y, b, 1).fitted
        for b in (bandwidth.Adaptive(), bandwidth.CrossValidation())
    )
    assert np.mean((local - truth) ** 2) < np.mean((constant - truth) ** 2) < 0.004


@pytest.mark.slow
def test_bands_cover(random):
    truth = sine(AT)[:, None]
    hits = []
    for key in range(8):
        fit = jboot.kernel_regression(X, noisy(random, sine, 0.1 + 0.2 * X, 10))
        ends = [fit.band(key, AT, 0.95, together, n_resamples=100) for together in (False, True)]
        ends.append(fit.prediction_interval(key, AT, 0.9, n_resamples=100))
        new = truth + (0.1 + 0.2 * AT[:, None]) * random.normal(size=(40, 10))
        hits.append(
            [
                (low <= t) & (t <= high)
                for (low, high), t in zip(ends, (truth, truth, new), strict=True)
            ]
        )
    pointwise, simultaneous, predicted = np.concatenate(hits, axis=-1)
    assert 0.93 < pointwise.mean() < 0.985
    assert simultaneous.all(axis=0).mean() > 0.89
    assert 0.87 < predicted.mean() < 0.93


@pytest.mark.slow
def test_band_of_many_rows_has_the_right_size(random):
    x = random.random(20_000)
    fit = jboot.kernel_regression(x, x + random.normal(size=len(x)), 0.1)
    low, high = fit.band(0, AT[5:-5])
    assert np.mean(high - low) / (2 * 1.96) == pytest.approx((0.6 / (20_000 * 0.1)) ** 0.5, 0.12)


@pytest.mark.slow
def test_robust_fit_ignores_gross_outliers(random):
    y = noisy(random, bimodal, 0.8, 20)
    spoiled = random.random(y.shape) < 0.1
    fit = jboot.kernel_regression(X, y + spoiled * random.uniform(6, 20, y.shape), robust=True)
    assert error(fit, bimodal(AT)) < 1.5 * error(jboot.kernel_regression(X, y), bimodal(AT))
    assert np.mean(fit.outliers != spoiled) < 0.01
    near, far = (
        jboot.kernel_regression(X, y[:, 0] + size * spoiled[:, 0], robust=True)
        for size in (1e3, 1e300)
    )
    np.testing.assert_allclose(far.band(0, AT), near.band(0, AT), atol=1e-3)


DESIGNS = {
    "few rows": lambda random: random.random(6),
    "few values": lambda random: random.integers(0, 7, 120).astype(float),
    "skewed": lambda random: random.lognormal(0, 3, 120),
    "one far row": lambda random: np.append(random.random(119), 1e6),
    "one less far": lambda random: np.append(random.random(119), 100),
    "clusters": lambda random: random.integers(0, 3, 120) + 0.01 * random.random(120),
}


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_awkward_designs_give_a_tame_curve(design, random):
    overshoots = []
    for _ in range(30):
        x = np.sort(DESIGNS[design](random))
        # The curve rises, so it lies between its values at the rows on either side.
        reach, at = np.ptp(x) / 10, np.linspace(x[0] - np.ptp(x), x[-1] + np.ptp(x), 600)
        truth = np.tanh(np.r_[x[0] - reach, x, x[-1] + reach] - np.median(x))
        fit = jboot.kernel_regression(x, truth[1:-1] + 0.03 * random.normal(size=len(x)))
        curve, after = fit.predict(at), np.searchsorted(x, at)
        overshoots.append(np.maximum(truth[after] - curve, curve - truth[after + 1]).max())
        assert np.abs(fit.fitted - truth[1:-1]).max() < 0.15
    assert np.mean(overshoots) < 0.1 and max(overshoots) < 0.4


def test_tied_rows_are_joined_without_overshoot(random):
    x, at = random.integers(0, 7, 120), np.linspace(0, 6, 600)
    fit = jboot.kernel_regression(x, np.sin(0.8 * x)[:, None] + 0.2 * random.normal(size=(120, 20)))
    assert np.abs(fit.predict(at) - np.sin(0.8 * at)[:, None]).max() < 0.35
