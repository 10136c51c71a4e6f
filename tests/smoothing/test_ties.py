"""Replicates are information, and copies are none."""

import numpy as np
import pytest

import jboot

AT = np.linspace(0.05, 0.95, 19)
LEVELS = np.arange(7.0)
MEANS = np.array([100, 102, 101, 103, 110, 60, 50])


def error(x, y):
    return np.mean((jboot.kernel_regression(x, y).predict(AT) - np.sin(6 * AT)) ** 2)


@pytest.mark.parametrize("coarsen", [np.asarray, np.round])
def test_replicated_levels_keep_their_means_and_standard_errors(coarsen, random):
    y = coarsen(MEANS[:, None] + 3 * random.normal(size=(7, 35)))
    fit = jboot.kernel_regression(LEVELS.repeat(35), y.ravel())
    np.testing.assert_allclose(fit.predict(LEVELS), y.mean(axis=1), atol=0.5 * 3 / 35**0.5)
    low, high = fit.band(0, LEVELS)
    np.testing.assert_allclose(high - low, 2 * 1.96 * 3 / 35**0.5, rtol=0.3)
    assert fit.status == 0


@pytest.mark.slow
@pytest.mark.parametrize("decimals", [9, 2], ids=["distinct x", "tied x"])
def test_rows_given_twice_change_neither_the_fit_nor_its_band(decimals, random):
    x = random.random(250).round(decimals)
    y = np.sin(6 * x) + 0.1 * random.normal(size=250)
    once, twice = (
        jboot.kernel_regression(np.tile(x[:125], k), np.tile(y[:125], k)) for k in (1, 2)
    )
    np.testing.assert_allclose(twice.predict(AT), once.predict(AT), atol=0.01)
    widths = [np.ptp(fit.band(0, AT), axis=0).mean() for fit in (once, twice)]
    assert widths[1] == pytest.approx(widths[0], rel=0.1)


def test_rows_drawn_with_replacement_at_most_double_the_squared_error(random):
    errors = []
    for _ in range(60):
        x, rows = random.random(200), random.integers(0, 200, 200)
        y = np.sin(6 * x) + 0.1 * random.normal(size=200)
        errors.append([error(x, y), error(x[rows], y[rows])])
    original, drawn = np.mean(errors, axis=0)
    assert drawn < 2.4 * original


def test_bands_cover_on_noise_that_is_sorted_within_levels(random):
    hits = []
    for _ in range(60):
        y = np.sort(random.normal(size=(7, 35)), axis=1).ravel()
        low, high = jboot.kernel_regression(LEVELS.repeat(35), y).band(0, LEVELS)
        hits.append((low < 0) & (high > 0))
    assert np.mean(hits) > 0.92


@pytest.mark.parametrize("count", [2, 3, 4])
def test_very_few_levels(count, random):
    x = np.arange(240) % count
    y = 5 * (x % 2) + random.normal(size=240)
    fit, means = jboot.kernel_regression(x, y), np.bincount(x, y) / np.bincount(x)
    np.testing.assert_allclose(fit.predict(np.arange(count)), means, atol=0.1)


@pytest.mark.slow
def test_a_surface_ignores_copies_and_a_far_row(random):
    x, at = random.random((500, 2)), 0.1 + 0.8 * random.random((100, 2))
    y = np.sin(4 * x[:, 0]) * x[:, 1] + 0.05 * random.normal(size=500)
    far = np.where(np.arange(1000).reshape(500, 2) == 0, 999, x)
    clean, *others = (
        (jboot.kernel_regression(*data).predict(at) - np.sin(4 * at[:, 0]) * at[:, 1]).std()
        for data in ((x, y), (far, y), (x.repeat(2, axis=0), y.repeat(2)))
    )
    assert max(others) < 1.25 * clean
