"""Precision follows the data: host data give NumPy's answer, and JAX arrays keep their dtype."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import matthews_corrcoef

import jboot
from jboot import schemes, stats

N = 560
_random = np.random.default_rng(0)
Y, NOISE = _random.normal(size=(2, N))
GROUPS = np.arange(N) % 4
YEARS = 2000 + np.arange(N) % 25
CENTS = _random.integers(5 * 10**7, 13 * 10**7, N)
START = 1.7e9 + 3.15e7 * _random.random(N)
END = START + 15 + 3 * Y
NANOSECONDS = 1_700_000_000 * 10**9 + CENTS
LONG_X, LONG_Y = _random.normal(size=(2, 3000))


@pytest.fixture(autouse=True)
def _disable_x64():
    with jax.enable_x64(False):
        yield


def compute_slope(years, y):
    return jnp.linalg.lstsq(jnp.column_stack([jnp.ones(len(y)), years]), y)[0][1]


def compute_matthews(truth, prediction):
    tp, tn, fp, fn = (
        (a & b).sum()
        for a, b in [
            (truth, prediction),
            (~truth, ~prediction),
            (~truth, prediction),
            (truth, ~prediction),
        ]
    )
    return (tp * tn - fp * fn) / jnp.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))


def compute_spearman(x, y):
    gaps, n = x.argsort().argsort() - y.argsort().argsort(), len(x)
    return 1 - 6 * (gaps**2).sum() / (n * (n**2 - 1.0))


def compute_daily_mean(d):
    return jnp.mean(d["y"], where=d["day"] == 20240115)


CASES = {
    "calendar years": (compute_slope, (YEARS, Y), np.polyfit(YEARS, Y, 1)[0]),
    "boolean counts": (compute_matthews, (Y > 0, Y > NOISE), matthews_corrcoef(Y > 0, Y > NOISE)),
    "ranks": (compute_spearman, (LONG_X, LONG_Y), spearmanr(LONG_X, LONG_Y).statistic),
    "seconds": (
        lambda d: jnp.quantile(d.end - d.start, 0.9),
        pd.DataFrame({"start": START, "end": END}),
        np.quantile(END - START, 0.9),
    ),
    "closed-over seconds": (
        lambda rows: jnp.quantile(jnp.asarray(END)[rows] - jnp.asarray(START)[rows], 0.9),
        np.arange(N),
        np.quantile(END - START, 0.9),
    ),
    "nanoseconds": (lambda a, b: (b - a).mean(), (NANOSECONDS, NANOSECONDS + GROUPS), 1.5),
    "date codes": (compute_daily_mean, {"y": Y, "day": 20240115 + GROUPS}, Y[::4].mean()),
    "sums by group": (
        lambda cents, groups: jax.ops.segment_sum(cents, groups, 4),
        (CENTS, GROUPS),
        np.bincount(GROUPS, CENTS),
    ),
    "cubed integers": (lambda x: (x**3).mean(), CENTS, (CENTS.astype(float) ** 3).mean()),
    "narrow integers": (lambda i: jnp.arange(4.0)[i].mean() + i.sum(), GROUPS.astype("i1"), 841.5),
    "large offset": (jnp.std, 1e8 + Y, Y.std()),
}


@pytest.mark.parametrize("name", CASES)
def test_host_data_give_the_float64_answer(name):
    statistic, data, expected = CASES[name]
    boot = jboot.bootstrap(0, statistic, data, 40)
    np.testing.assert_allclose(boot.estimate, expected, 1e-7)
    assert boot.replicates.dtype == np.float64 and not jax.enable_x64.value


def test_unequal_clusters_compute_in_float64():
    scheme = schemes.Cluster(np.minimum(GROUPS, 2))
    boot = jboot.bootstrap(0, lambda a, b: jnp.quantile(b - a, 0.9), (START, END), 9, scheme)
    assert boot.estimate == pytest.approx(np.quantile(END - START, 0.9))
    np.testing.assert_allclose(boot.replicates, boot.estimate, 0.1)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (Y, np.float64),
        (GROUPS, np.float64),
        (np.float32(Y), np.float32),
        (jnp.ones(9, "f4"), np.float32),
    ],
)
def test_statistic_receives_the_dtype_of_the_data(data, dtype):
    dtypes = set()
    jboot.bootstrap(0, lambda x: dtypes.add(x.dtype) or x.mean(), data, 2)
    assert dtypes == {np.dtype(dtype)}


def compute_weighted_mean(x, weights):
    return weights @ x


@pytest.mark.parametrize("method", ["bca", "studentized", "abc"])
def test_later_intervals_keep_the_precision_of_the_call(method):
    def run_bootstrap(x):
        return jboot.bootstrap(0, compute_weighted_mean, x, 99, weighted=True)

    expected = run_bootstrap(Y[:30]).interval(0.8, method)
    with jax.enable_x64(True):
        in_block = run_bootstrap(jnp.asarray(1e7 + Y[:30]))
    on_host = run_bootstrap(1e7 + Y[:30])
    for boot in (in_block, on_host, pickle.loads(pickle.dumps(on_host))):
        np.testing.assert_allclose(np.array(boot.interval(0.8, method)) - 1e7, expected, atol=1e-3)


@pytest.mark.slow
def test_float64_result_can_pass_through_jit():
    boot = jboot.bootstrap(0, jnp.std, Y[:30], 99)
    expected = boot.interval(0.8, "studentized")
    np.testing.assert_allclose(
        jax.jit(lambda b: b.interval(0.8, "studentized"))(boot), expected, 1e-4
    )
    np.testing.assert_allclose(
        jax.jit(lambda b: b)(boot).interval(0.8, "studentized"), expected, 1e-4
    )


@pytest.mark.parametrize(
    "values", [1e8 + Y, 1e5 + Y / 100, START, 20240115 + GROUPS, 1e40 * Y, 1e-50 * Y]
)
def test_host_data_that_float32_would_spoil_raise_under_jit(values):
    with pytest.raises(ValueError, match=r"float32 would round data\[0\].*jax_enable_x64"):
        jax.jit(lambda y: jboot.bootstrap(0, lambda x, y: (x * y).mean(), (values, y), 9).estimate)(
            Y
        )


@pytest.mark.parametrize("values", [Y, 1e12 * Y, YEARS, CENTS, np.full(N, 0.1)])
def test_other_host_data_are_accepted_under_jit(values):
    estimate = jax.jit(lambda key: jboot.bootstrap(key, stats.mean, values, 9).estimate)(0)
    assert estimate == pytest.approx(values.mean(), 1e-4)


def test_traced_integers_keep_their_dtype():
    boot = jax.jit(lambda day: jboot.bootstrap(0, compute_daily_mean, {"y": Y, "day": day}, 9))
    assert boot(20240115 + GROUPS).estimate == pytest.approx(Y[::4].mean(), 1e-4)


def test_simulate_keeps_the_callers_precision():
    assert jboot.simulate(0, jax.random.normal, 2, grid=None).dtype == np.float32
