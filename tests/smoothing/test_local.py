import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jboot
from jboot import Status

KERNELS = {
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "biweight": lambda u: np.maximum(1 - u**2, 0) ** 2,
    "tricube": lambda u: np.maximum(1 - np.abs(u) ** 3, 0) ** 3,
    "triangular": lambda u: np.maximum(1 - np.abs(u), 0),
    "uniform": lambda u: 1.0 * (np.abs(u) <= 1),
}
AT = np.linspace(0.02, 0.98, 9)


def least_squares_row(x, at, h, degree, kernel="epanechnikov", weights=1, derivative=0):
    root = np.sqrt(weights * KERNELS[kernel]((x - at) / h))
    inverse = np.linalg.pinv(np.vander((x - at) / h, degree + 1, increasing=True) * root[:, None])
    return math.factorial(derivative) / h**derivative * inverse[derivative] * root


@pytest.mark.parametrize(
    ("kernel", "degree", "derivative"),
    list(zip(KERNELS, (3, 2, 1, 3, 0, 1), (0, 2, 1, 1, 0, 0), strict=True)),
)
def test_fit_is_weighted_least_squares_on_tied_unsorted_data(kernel, degree, derivative, random):
    x, y, weights = random.random(120).round(2), random.normal(size=120), random.integers(0, 4, 120)
    fit = jboot.kernel_regression(x, y, lambda x: 0.203 + x / 7, degree, kernel, weights=weights)
    expected = [
        least_squares_row(x, a, 0.203 + a / 7, degree, kernel, weights, derivative) @ y for a in AT
    ]
    np.testing.assert_allclose(fit.predict(AT, derivative), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("h", [0.002, 0.3])
def test_merging_rows_costs_under_a_tenth_of_a_standard_error(h, random):
    x = random.lognormal(size=100_003)
    y = np.sin(3 * x) + 0.3 * random.normal(size=len(x))
    rows = np.array([least_squares_row(x, a, h, 1) for a in 0.1 + 3 * AT])
    error = jboot.kernel_regression(x, y, h).predict(0.1 + 3 * AT) - rows @ y
    assert (np.abs(error) < 0.1 * 0.3 * np.linalg.norm(rows, axis=1)).all()


@pytest.mark.slow
@given(st.integers(0, 10**6), st.sampled_from([0.004, jboot.bandwidth.Adaptive()]))
def test_gaps_and_points_outside_are_never_wild(seed, bandwidth):
    random = np.random.default_rng(seed)
    x = np.r_[random.random(30) * 0.1, 0.5, 0.5001, 0.9 + 0.1 * random.random(30)]
    fit = jboot.kernel_regression(x, 10 * x + random.uniform(-0.1, 0.1, 62), bandwidth, degree=3)
    # The line rises, so it lies between its values at the rows on either side.
    at, edges = np.linspace(-1, 2, 601), np.r_[x.min() - 0.1, np.sort(x), x.max() + 0.1]
    after = np.searchsorted(np.sort(x), at)
    curve = fit.predict(at)
    assert (curve > 10 * edges[after] - 1).all() and (curve < 10 * edges[after + 1] + 1).all()
    assert fit.predict(5) == fit.predict(1e30)
    assert fit.predict(5, derivative=1) == 0


def test_an_empty_window_widens():
    fit = jboot.kernel_regression([0, 1, 2, 10, 11], [0, 2, 4, 20, 22], 0.5)
    assert fit.status == Status.WIDENED_WINDOW
    assert fit.bandwidth_at(6) > 4
    assert fit.predict(6) == pytest.approx(12, 1e-4)


@pytest.mark.parametrize(("h", "degree"), [([0.4, 3.0], 2), ([0.5, 4.0, 0.6], 1)])
def test_product_kernel(h, degree, random):
    units = np.array([1, 10, 1])[: len(h)]
    x, y, at = random.random((200, len(h))) * units, random.normal(size=200), 0.4 * units
    root = np.sqrt(KERNELS["epanechnikov"]((x - at) / h).prod(axis=1))
    powers = [p for p in itertools.product(range(3), repeat=len(h)) if sum(p) <= degree]
    basis = np.stack([((x - at) ** p).prod(axis=1) for p in powers], axis=1)
    fit = jboot.kernel_regression(x, y, h, degree)
    assert fit.predict([at])[0] == pytest.approx(
        np.linalg.lstsq(basis * root[:, None], y * root)[0][0], abs=1e-4
    )
    np.testing.assert_allclose(fit.bandwidth_at([at]), [h], 1e-5)
