"""No result depends on the order of the rows, beyond the draws of a search or of resampling."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jboot
from jboot import bandwidth, schemes, stats

N = 60
AT = np.array([0.2, 0.5, 0.7])


def curve(*arguments, scheme=lambda groups: None, **options):
    def call(x, y, weights, groups):
        fit = jboot.kernel_regression(
            x, y, *arguments, weights=weights, scheme=scheme(groups), **options
        )
        rows = np.sort(fit.residuals), fit.outliers.sum()
        return fit.predict(AT), fit.band(0, AT, simultaneous=True), fit.status, rows

    return call


def further(x, y, weights, groups):
    fit = jboot.kernel_regression(x, y)
    return fit.predict(AT, 1), fit.prediction_interval(0, AT), fit.bandwidth_at(AT)


def surface(x, y, weights, groups):
    fit, at = jboot.kernel_regression(np.stack([x, groups], axis=1), y), np.stack([AT, 9 * AT], 1)
    return fit.predict(at), fit.band(0, at)


def exact_intervals(x, y, weights, groups):
    boot = jboot.bootstrap(0, stats.mean, y, 40, schemes.Cluster(groups))
    smooth = jboot.bootstrap(0, lambda data, w: (data * w).sum(), y, 40, weighted=True)
    return boot.interval(0.8), smooth.interval(method="abc")


QUICK = {
    "curve": curve(),
    "statistics": lambda x, y, w, g: (stats.quantile(y, 0.3), stats.trimmed_mean(y)),
    "loss": lambda x, y, w, g: jboot.lws_loss(y, jboot.RankWeights(1, 1, 0.7)),
}
SLOW = {
    "further": further,
    "robust curve": curve(robust=True),
    "clusters": curve(scheme=schemes.Cluster),
    "blocks": curve(scheme=lambda groups: schemes.MovingBlock()),
    "given": curve(0.3),
    "cross-validation": curve(bandwidth.CrossValidation()),
    "kim": curve(bandwidth.Bootstrap(0, 20, wild=True), 0),
    "surface": surface,
    "intervals": exact_intervals,
    "lts": lambda x, y, w, g: jboot.lts(0, x, y).objective,
}


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW)])
@settings(max_examples=8)
@given(st.integers(0, 10**6), st.sampled_from([6, 25]), st.booleans(), st.booleans())
def test_shuffled_and_sorted_rows_agree(name, seed, levels, copied, by_y):
    random = np.random.default_rng(seed)
    x, groups = random.integers(0, levels, N) / levels, np.arange(N) % 10
    y = np.sin(5 * x) + 0.3 * random.standard_t(3, N)
    rows = random.integers(0, N, N) if copied else np.arange(N)
    data = np.stack([x, y, 1 + random.random(N), groups])[:, rows]
    order = np.lexsort(data[1::-1]) if by_y else random.permutation(N)
    call = (QUICK | SLOW)[name]
    found, expected = (jax.tree.leaves(call(*one)) for one in (data[:, order], data))
    for part, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(part, wanted, rtol=2e-3, atol=1e-3)


@pytest.mark.slow
def test_drawn_rows_differ_only_by_monte_carlo_error(random):
    y = random.exponential(size=N)
    errors = [jboot.bootstrap(0, stats.mean, one, 20_000).standard_error for one in (y, np.sort(y))]
    np.testing.assert_allclose(errors, y.std() / N**0.5, rtol=0.02)
