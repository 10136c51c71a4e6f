"""The truth for `boot.map(f)` is the bootstrap of f of the statistic, with the same key."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jboot
from jboot import schemes, stats
from jboot._resampling.intervals import METHODS

DATA = np.random.default_rng(0).exponential(size=(24, 2)) + [1, 0.5]
DATA[:, 1] += 0.5 * DATA[:, 0]
TEXTBOOK = ("percentile", "basic", "normal", "bc", "bca", "studentized", "abc")


def compute_means(data, weights):
    return weights @ data


def compute_ratio_and_growth(b):
    return {"ratio": b[1] / b[0], "growth": jnp.exp(b)}


def flatten_leaves(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_same(actual, expected, method, rtol=1e-3):
    ends = [flatten_leaves(boot.interval(0.9, method)) for boot in (actual, expected)]
    np.testing.assert_allclose(*ends, rtol, err_msg=method)


@pytest.fixture(scope="module")
def boot():
    return jboot.bootstrap(0, stats.mean, DATA, 199, weighted=True)


@pytest.fixture(scope="module")
def truth():
    return jboot.bootstrap(
        0, lambda d, w: compute_ratio_and_growth(compute_means(d, w)), DATA, 199, weighted=True
    )


@pytest.mark.parametrize("method", TEXTBOOK)
def test_every_method_is_that_of_the_composed_statistic(boot, truth, method):
    assert set(TEXTBOOK) <= set(METHODS)
    assert_same(boot.map(compute_ratio_and_growth), truth, method)


def test_numpy_functions_chain(boot, truth):
    actual = boot.map(np.log).map(lambda b: {"ratio": np.exp(b[1] - b[0]), "growth": np.e**np.e**b})
    assert actual.labels() == ["growth[0]", "growth[1]", "ratio"]
    np.testing.assert_allclose(
        flatten_leaves(actual.acceleration), flatten_leaves(truth.acceleration), atol=1e-4
    )
    for method in ("bca", "abc"):
        assert_same(actual, truth, method)


def test_large_offset_keeps_precision(boot):
    far = jboot.bootstrap(0, stats.mean, DATA + 1e9, 199, weighted=True)
    actual = far.map(lambda b: jnp.exp(b - 1e9) + 1e9)
    assert type(actual.replicates) is np.ndarray and actual.replicates.dtype == np.float64
    np.testing.assert_allclose(actual.acceleration, boot.map(np.exp).acceleration, 1e-4)
    for method in ("percentile", "studentized", "abc"):
        expected = boot.map(np.exp).interval(0.9, method)
        np.testing.assert_allclose(np.subtract(actual.interval(0.9, method), 1e9), expected, 1e-3)


def test_only_outputs_that_read_a_failed_component_fail():
    def statistic(data):
        return jnp.stack([data[:, 0].mean(), jnp.log(data[:, 1].mean() - DATA[:, 1].mean() + 0.1)])

    boot = jboot.bootstrap(0, statistic, DATA, 99, schemes.MOutOfN(12))
    actual = boot.map(lambda b: (np.array([2, 0]) @ b, b[1] > -2, b.sum()))
    failed = np.isnan(boot.replicates[:, 1])
    assert 5 < failed.sum() < 90
    np.testing.assert_array_equal(np.isnan(actual.replicates), [0 * failed, failed, failed])
    # This scheme shrinks its replicates, which must come after the function.
    drawn = boot.estimate[0] + (boot.replicates[:, 0] - boot.estimate[0]) * 2**0.5
    expected = boot.estimate[0] ** 3 + (drawn**3 - boot.estimate[0] ** 3) / 2**0.5
    np.testing.assert_allclose(boot.map(lambda b: b[0] ** 3).replicates, expected)


def test_changed_function_raises_and_lambda_pickles(boot):
    scale = np.ones(2)
    actual = boot.map(lambda b: scale * b)
    assert_same(actual, boot.map(np.positive), "abc")
    scale *= 2
    assert_same(actual, boot.map(np.positive), "bca")
    with pytest.raises(ValueError, match="changed since"):
        actual.interval(method="abc")
    copy = pickle.loads(pickle.dumps(actual))
    assert_same(copy.map(np.exp), boot.map(np.exp), "bca")
    with pytest.raises(ValueError, match="pickling"):
        copy.interval(method="abc")
    with pytest.raises(ValueError, match="must return"):
        boot.map(lambda b: None)


@pytest.mark.slow
def test_standard_error_uses_the_delta_method():
    def compute_error(data):
        return data.std(axis=0) / len(data) ** 0.5

    def run_bootstrap(statistic, compute_error):
        return jboot.bootstrap(0, statistic, DATA, 999, standard_error=compute_error)

    boot = run_bootstrap(stats.mean, compute_error)
    logs = run_bootstrap(
        lambda d: jnp.log(d.mean(axis=0)), lambda d: compute_error(d) / d.mean(axis=0)
    )
    assert_same(boot.map(np.log), logs, "studentized")
    total = run_bootstrap(lambda d: d.sum(axis=1).mean(), lambda d: compute_error(d.sum(axis=1)))
    assert_same(boot.map(np.sum), total, "studentized", 0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statistic", "data", "scheme"),
    [
        (stats.median, DATA, None),
        (stats.mean, DATA, schemes.Stratified(np.arange(24) % 2)),
        (stats.mean, DATA, schemes.Cluster(np.arange(24) % 8)),
        (lambda d: (d[0].mean(), d[1].var()), (DATA[:9, 0], DATA[:, 1]), schemes.Independent()),
    ],
)
def test_default_interval_follows_the_scheme(statistic, data, scheme):
    def ratio(b):
        return b[1] / b[0]

    actual = jboot.bootstrap(0, statistic, data, 199, scheme).map(ratio)
    expected = jboot.bootstrap(0, lambda d: ratio(statistic(d)), data, 199, scheme)
    assert actual.acceleration == pytest.approx(expected.acceleration, abs=1e-4)
    assert_same(actual, expected, None)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["bca", "studentized", "abc"])
def test_under_jit_vmap_and_grad(method, truth):
    def run_mapped(data, scale=1.0):
        boot = jboot.bootstrap(0, compute_means, data, 199, weighted=True)
        return (
            boot.map(lambda b: scale * b)
            .map(np.log)
            .map(lambda b: compute_ratio_and_growth(jnp.exp(b)))
        )

    def compute_upper_end(scale):
        return run_mapped(DATA, scale).interval(0.9, method).high["growth"][0]

    expected = truth.interval(0.9, method)
    actual = jax.jit(jax.vmap(lambda d: run_mapped(d).interval(0.9, method)))(DATA[None])
    np.testing.assert_allclose(flatten_leaves(actual), flatten_leaves(expected), 1e-3)
    assert jax.grad(compute_upper_end)(1.0) == pytest.approx(
        (compute_upper_end(1.001) - compute_upper_end(0.999)) / 0.002, rel=0.02
    )
    on_device = jboot.bootstrap(0, compute_means, jnp.asarray(DATA), 199, weighted=True)
    actual = on_device.map(lambda b: {"ratio": b[1] / b[0], "growth": np.exp(b)})
    assert isinstance(actual.estimate["ratio"], jax.Array)
    assert_same(actual, truth, method)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.jit(lambda boot: boot.map(lambda b: np.exp(b)))(on_device)


@pytest.mark.slow
def test_linear_function_of_a_fit_is_its_prediction(mixture):
    X, y = mixture()
    fit = jboot.lws(0, X, y + 1e6)
    boot, expected = fit.bootstrap(1, 199), fit.bootstrap(1, 199, at=X[:2])
    actual = boot.map(lambda b: b[0] + X[:2] @ b[1:])
    copy = pickle.loads(pickle.dumps(actual))
    for result, method in [(actual, "bc"), (actual, "bca"), (actual, "abc"), (copy, "bca")]:
        ends = [b.interval(0.9, method) for b in (result, expected)]
        np.testing.assert_allclose(*ends, rtol=0, atol=2e-3)
    # These methods respect a monotone function.
    for method in ("bca", "abc"):
        ends = boot.map(lambda b: np.exp(b[1:])).interval(0.9, method)
        np.testing.assert_allclose(np.log(ends), np.array(boot.interval(0.9, method))[:, 1:], 2e-3)
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), boot).map(lambda b: b[1] / b[2])
    ends = np.array(stack.interval(0.9, "bca"))[:, 1]
    np.testing.assert_allclose(ends, boot.map(lambda b: b[1] / b[2]).interval(0.9, "bca"), 1e-3)
    assert actual.second_mode().coef.shape == (2,)
