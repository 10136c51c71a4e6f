"""The padded path for `jboot.stats`, against NumPy and SciPy on the same resamples."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

import jboot
from jboot import stats

LEVELS = [0.0, 0.37, 0.8, 1.0]
PAIRS = {
    "mean": (stats.mean, functools.partial(np.mean, axis=0)),
    "median": (stats.median, functools.partial(np.median, axis=0)),
    "quantiles": (
        functools.partial(stats.quantile, q=LEVELS),
        functools.partial(np.quantile, q=LEVELS, axis=0),
    ),
    "trimmed": (
        functools.partial(stats.trimmed_mean, proportion=0.25),
        functools.partial(scipy_stats.trim_mean, proportiontocut=0.25),
    ),
}


@functools.cache
def get_drawn_rows(n):
    return jboot.bootstrap(3, lambda x: x, np.arange(n), 50).replicates.astype(int)


def check_against_plain(name, x):
    fast, plain = PAIRS[name]
    boot = jboot.bootstrap(3, fast, x, 50)
    np.testing.assert_allclose(boot.estimate, plain(x), atol=1e-12)
    np.testing.assert_allclose(
        boot.replicates, [plain(x[rows]) for rows in get_drawn_rows(len(x))], atol=1e-5
    )
    left_out = np.array([plain(np.delete(x, row, axis=0)) for row in range(len(x))])
    influence = (left_out.mean(axis=0) - left_out).round(12)
    skew = (influence**3).sum(axis=0) / (6 * (influence**2).sum(axis=0) ** 1.5 + 1e-300)
    np.testing.assert_allclose(boot.acceleration, skew, atol=1e-6)


@pytest.mark.slow
@given(
    st.sampled_from(list(PAIRS)), st.sampled_from([2, 21, 32]), st.integers(0, 3), st.integers(0)
)
def test_replicates_and_jackknife_match_numpy(name, n, decimals, seed):
    check_against_plain(name, np.random.default_rng(seed).exponential(size=n).round(decimals))


@pytest.mark.parametrize("name", ["mean", "median"])
def test_columns_are_reduced_separately(name, random):
    check_against_plain(name, random.exponential(size=(21, 2, 3)))


def test_rounding_does_not_break_ties_with_the_estimate():
    x = np.repeat([-70.1, 0.1, 0.3], [11, 5, 5])
    boot = jboot.bootstrap(3, PAIRS["quantiles"][0], x, 50)
    tied = np.isclose(boot.replicates, boot.estimate[None], atol=1e-3)
    assert tied[:, 2].any()
    assert (tied == (boot.replicates == boot.estimate[None])).all()
