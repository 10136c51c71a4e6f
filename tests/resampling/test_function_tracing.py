"""Every call uses the user's functions as they are then, and keeps them so."""

import functools
import gc
import pickle
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jboot
from jboot import schemes, stats
from jboot._core import compilation

X = np.random.default_rng(0).exponential(size=30)
SHIFT = 0.0


def compute_shifted_mean(x, weights=None):
    return SHIFT + jnp.average(x, weights=weights)


@pytest.fixture
def set_shift(monkeypatch):
    return functools.partial(monkeypatch.setitem, globals(), "SHIFT")


def test_changed_global_moves_the_estimate_and_replicates_together(set_shift):
    jboot.bootstrap(0, compute_shifted_mean, X, 50)
    set_shift(10.0)
    for count in (50, 60):
        boot = jboot.bootstrap(0, compute_shifted_mean, X, count)
        expected = jboot.bootstrap(0, stats.mean, X + 10, count)
        np.testing.assert_allclose(boot.replicates, expected.replicates, 1e-6)
        assert boot.estimate == pytest.approx(X.mean() + 10)


@pytest.mark.parametrize("method", ["studentized", "abc"])
def test_later_intervals_use_the_functions_and_data_of_the_call(method, set_shift):
    factor, x = np.ones(1, np.float32), X.astype(np.float32)

    def run_bootstrap():
        return jboot.bootstrap(
            0, lambda x, w: factor[0:] @ compute_shifted_mean(x, w)[None], x, 99, weighted=True
        )

    expected, boot = run_bootstrap().interval(0.9, method), run_bootstrap()
    set_shift(10.0)
    factor *= 3
    x *= 5
    assert boot.interval(0.9, method) == expected


def test_pickled_statistic_must_be_unchanged(set_shift):
    boot = jboot.bootstrap(0, compute_shifted_mean, X, 99)
    stored, expected = pickle.dumps(boot), boot.interval(0.9, "studentized")
    assert pickle.loads(stored).interval(0.9, "studentized") == expected
    set_shift(10.0)
    assert pickle.loads(stored).interval(0.9) == boot.interval(0.9)
    with pytest.raises(ValueError, match="changed since"):
        pickle.loads(stored).interval(0.9, "studentized")


class OneRow(schemes.Scheme):
    row = 0

    def indices(self, key, n):
        return jnp.full(n, self.row)


def test_schemes_and_standard_errors_are_traced_at_each_call(set_shift):
    scheme, model = OneRow(), schemes.Parametric(lambda key, x: x + SHIFT)
    errors = {"standard_error": lambda x: x.std() ** SHIFT}
    widths = []
    for value in (0, 1):
        scheme.row = value
        set_shift(value)
        assert jboot.bootstrap(0, stats.mean, X, 2, scheme).replicates[0] == pytest.approx(X[value])
        assert jboot.bootstrap(0, stats.mean, X, 2, model).bias == pytest.approx(value, abs=1e-6)
        boot = jboot.bootstrap(0, stats.mean, X, 99, **errors)
        widths.append(np.ptp(boot.interval(0.9, "studentized")))
    assert widths[0] == pytest.approx(np.ptp(boot.interval(0.9, "basic"))) != widths[1]


def test_retyped_lambda_with_new_arrays_compiles_nothing(compilations):
    def run_calls(table):
        boot = jboot.bootstrap(0, lambda x: jax.scipy.special.logit(x.mean() / 9) + table, X, 70)
        runs = jboot.simulate(
            0, lambda key: jax.jit(lambda k: jax.random.normal(k))(key) * table, 9
        )
        return boot.estimate, runs

    first = run_calls(np.ones(2))
    before, second = compilations(), run_calls(np.full(2, 3.0))
    assert compilations() == before
    np.testing.assert_allclose(second[0], first[0] + 2, atol=1e-6)
    np.testing.assert_allclose(second[1], first[1] * 3, 1e-6)


def test_cache_distinguishes_callbacks_and_custom_derivatives():
    def estimate_with_callback(function):
        def statistic(x):
            return jax.pure_callback(function, x[0], x[0], vmap_method="expand_dims")

        return jboot.bootstrap(0, statistic, [2.0, 2.0], 2).estimate

    assert [estimate_with_callback(f) for f in (np.square, np.negative, lambda v: v + 1)] == [
        4,
        -2,
        3,
    ]

    def compute_slope(factor):
        identity = jax.custom_jvp(lambda v: v)
        identity.defjvp(lambda values, tangents: (values[0], factor * tangents[0]))
        estimate = jax.grad(
            lambda x: jboot.bootstrap(0, lambda d: identity(d.sum()), x, 2).estimate
        )
        return estimate(jnp.arange(3.0))[0]

    assert [compute_slope(2.0), compute_slope(5.0)] == [2, 5]


def test_products_are_traced_at_full_precision():
    def compute_products(key, x):
        boot = jboot.bootstrap(key, lambda x, w: jnp.exp(x @ w), x, 9, weighted=True)
        runs = jboot.simulate(key, lambda k: jax.random.normal(k, x.shape) @ x, 3)
        return boot.replicates, boot.interval(0.9, "abc"), runs

    lines = jax.jit(jax.jacrev(compute_products, 1)).lower(0, X).as_text().splitlines()
    lines = [line for line in lines if "dot_general" in line]
    assert lines and all("HIGHEST" in line for line in lines)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_compilation_cache_evicts_entries(monkeypatch):
    monkeypatch.setattr(compilation, "MAX_CACHED_EQUATIONS", 4000)
    maps = []
    for i in range(8):
        jboot.bootstrap(0, lambda x, i=i: x.mean() + i, np.arange(10.0 + i), 9)
        gc.collect()
        maps.append(len(Path("/proc/self/maps").read_text().splitlines()))
    assert maps[-1] - maps[3] < 100  # each call would add about as many


def test_mutating_inputs_does_not_change_results(mixture):
    X, y = mixture()
    width, fit = np.array(0.8), jboot.lts(0, X, y)
    curves = [jboot.kernel_regression(X[:, 0], y, h) for h in (width, lambda x: 0.8 + 0 * x)]

    def compute_results():
        values = [[curve.predict([0.0]), curve.residuals, curve.x] for curve in curves]
        return np.concatenate([fit.fitted, fit._design.X.ravel(), *values[0], *values[1]])

    expected = compute_results()
    for array in (X, y, width):
        array *= 5
    np.testing.assert_array_equal(compute_results(), expected)


def test_changed_bandwidth_function_raises(mixture):
    X, y = mixture()
    bandwidth = 0.8
    curve = jboot.kernel_regression(X[:, 0], y, lambda x: np.full(len(x), bandwidth))
    assert curve.bandwidth_at(0.0) == pytest.approx(0.8)
    bandwidth = 1.6
    with pytest.raises(ValueError, match="changed since the fit"):
        curve.predict(0.0)


@pytest.mark.parametrize("jit", [True, False])
def test_global_named_like_an_attribute_is_not_copied(jit):
    scope, frame = {"X": np.zeros(10**7)}, pd.DataFrame({"X": X})
    statistic = eval("lambda d: d.X.mean()", scope)
    tracemalloc.start()
    try:
        jboot.bootstrap(0, statistic, frame, 9, jit=jit).map(
            eval("lambda m: m.X if 0 else m", scope)
        )
        assert tracemalloc.get_traced_memory()[1] < scope["X"].nbytes / 2
    finally:
        tracemalloc.stop()


def test_arrays_in_nested_programs_are_read_at_each_call():
    def compute_estimate(table):
        def solve_root(x):
            solve = jax.jit(lambda _: (table * x.mean()).sum())
            return jax.lax.custom_root(
                lambda z: z - solve(z), 0.0, lambda _, z: solve(z), lambda g, y: y
            )

        return jboot.bootstrap(0, solve_root, [1.0, 3.0], 2).estimate

    assert [compute_estimate(np.full(3, value)) for value in (1.0, 2.0)] == [6, 12]
