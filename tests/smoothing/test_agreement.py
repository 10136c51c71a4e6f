"""NumPy input, JAX input and `jit` run one algorithm, on both sides of every size switch."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jboot
from jboot import bandwidth

AT = np.linspace(0.05, 0.95, 7)


def data(n, d=1, curves=1):
    random = np.random.default_rng(n)
    x = random.random((n, d)).astype(np.float32).astype(float)
    return x, np.sin(6 * x.sum(axis=1, keepdims=True)) + 0.3 * random.normal(size=(n, curves))


def fit(*arguments, **options):
    def call(x, y):
        found = jboot.kernel_regression(x, y, *arguments, **options)
        at = np.tile(AT[:, None], x.shape[1])
        return found.predict(at), found.bandwidth_at(at)

    return call


def band(x, y):
    return tuple(jboot.kernel_regression(x, y).band(0, AT, n_resamples=20))


def around(name, call, sizes, *shape, quick=()):
    """Cases at each size and one row above."""
    return [
        pytest.param(call, n, shape, id=f"{name}-{n}", marks=() if n in quick else pytest.mark.slow)
        for size in sizes
        for n in (size, size + 1)
    ]


CASES = [
    *around("adaptive", fit(), (64, 256, 8192, 20_118, 32_768), quick=(64,)),
    *around("given", fit(0.1), (4096,)),
    *around("varying", fit(lambda x: 0.01 + x**3), (4096,)),
    *around("cross-validation", fit(bandwidth.CrossValidation()), (128, 1024)),
    *around("kim", fit(bandwidth.Bootstrap(0, 200), 0), (256,), 1, 32),
    *around("surface", fit(degree=1), (128, 1024), 2),
    *around("given surface", fit(0.2), (8192,), 2),
    *around("robust", fit(robust=True), (13, 40)),
    *around("band", band, (2048,)),
]


@pytest.mark.parametrize(("call", "n", "shape"), CASES)
def test_eager_and_traced_calls_agree(call, n, shape):
    x, y = data(n, *shape)
    on_host, on_device = call(x, y), call(jnp.asarray(x), jnp.asarray(y))
    assert all(type(part) is np.ndarray and part.dtype == np.float64 for part in on_host)
    assert all(isinstance(part, jax.Array) for part in on_device)
    for found in (on_device, jax.jit(call)(x, y)):
        for part, expected in zip(found, on_host, strict=True):
            np.testing.assert_allclose(part, expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("n", [257, pytest.param(30_011, marks=pytest.mark.slow)])
def test_the_order_of_rows_does_not_matter(n):
    x, y = data(n)
    order = x[:, 0].argsort()
    np.testing.assert_allclose(fit()(x[order], y[order])[0], fit()(x, y)[0], atol=1e-4)


@pytest.mark.slow
def test_timestamps_stay_exact_beside_responses_on_a_device():
    x, y = data(257)
    device = jax.devices("cpu")[1]
    mixed = jboot.kernel_regression(1.7e9 + x, jax.device_put(y, device))
    for found in (mixed, pickle.loads(pickle.dumps(mixed))):
        np.testing.assert_allclose(found.predict(1.7e9 + AT), fit()(x, y)[0], atol=1e-3)
    results = mixed.predict(1.7e9 + AT), mixed.residuals, mixed.status, *mixed.selection
    assert all(result.devices() == {device} for result in results)
    assert "rows: 257" in repr(mixed.summary()) and "n=257" in repr(mixed)


def test_a_bandwidth_function_sees_numpy_x_when_only_y_is_traced():
    x, y = data(257)
    call = fit(lambda points: 0.1 + np.asarray(points) / 5)
    np.testing.assert_allclose(jax.jit(lambda y: call(x, y))(y), call(x, y), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("n", [30_000, 500_000])
def test_many_tied_rows_keep_their_x_and_mean(n, random):
    level = random.integers(0, 5, n)
    x, y = np.exp(level), 0.1 + 0.7 * (random.random(n) < 0.2 + level / 10)
    at, means = np.exp(np.arange(5)), np.bincount(level, y) / np.bincount(level)
    points = jboot.kernel_regression(x, y, bandwidth.Bootstrap()).selection.points
    np.testing.assert_allclose(points[:5], at, 1e-6)
    np.testing.assert_allclose(jboot.kernel_regression(x, y, 0.5, 0).predict(at), means, atol=1e-4)


def test_bad_device_arrays_raise():
    x, y = map(jnp.asarray, data(257))
    with pytest.raises(ValueError, match="row 3"):
        jboot.kernel_regression(x, y.at[3].set(np.nan))
    with pytest.raises(ValueError, match="x is constant"):
        jboot.kernel_regression(0 * x, y)


@jax.jit
def at_bandwidths(x, y, at, widths):
    return jboot.kernel_regression(x, y, lambda points: jnp.interp(points, at, widths)).predict(at)


@pytest.mark.slow
@pytest.mark.parametrize("h", [0.002, 0.3, 5, 500, np.geomspace(0.001, 20, 12)], ids=range(5))
def test_merging_rows_under_jit_costs_under_a_tenth_of_a_standard_error(h, random):
    x, at = random.lognormal(size=100_003), np.linspace(0.15, 3, 12)
    y, widths = np.sin(3 * x) + 0.3 * random.normal(size=len(x)), h + 0 * at
    for point, width, found in zip(at, widths, at_bandwidths(x, y, at, widths), strict=True):
        basis = np.vander((x - point) / width, 2, increasing=True)
        weighted = basis.T * np.maximum(1 - basis[:, 1] ** 2, 0)
        row = np.linalg.solve(weighted @ basis, weighted)[0]
        assert abs(found - row @ y) < 0.1 * 0.3 * np.linalg.norm(row)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "curves"), [(30, 20), (1000, 1)])
def test_forward_and_reverse_derivatives_agree(n, curves, random):
    point = data(n, 1, curves)
    direction = tuple(random.normal(size=part.shape) for part in point)

    def total(x, y):
        return (fit()(x, y)[0] ** 2).sum()

    forward = jax.jit(lambda *p: jax.jvp(total, p, direction)[1])(*point)
    gradient = jax.jit(jax.grad(total, (0, 1)))(*point)
    reverse = sum((g * d).sum() for g, d in zip(gradient, direction, strict=True))
    np.testing.assert_allclose(reverse, forward, rtol=0.01)
