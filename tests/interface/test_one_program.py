"""A call is a boundary, a program and a result: the same eagerly and traced, at every size."""

import ast
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jboot
from jboot import stats
from jboot._core import devices

ROOT = Path(jboot.__file__).parent


def slow(*values):
    return [pytest.param(*np.atleast_1d(v).tolist(), marks=pytest.mark.slow) for v in values]


# One size between each two switches of the robust search; the contract has the smallest.
@pytest.mark.parametrize(
    ("n", "p"),
    slow(
        *((n, 3) for n in (192, 256, 512, 768, 2048, 4096, 16384, 32768, 32769)), (64, 7), (90, 11)
    ),
)
def test_robust_fits_agree_with_eager_ones(n, p, mixture):
    def compute_results(X, y):
        fit = (jboot.lts if n % 3 else jboot.lws)(0, X, y)
        return fit.objective, fit.coef, fit.bootstrap(1, 64).standard_error, fit.status

    X, y = mixture(n, p)
    (objective, coef, error, status), traced = compute_results(X, y), jax.jit(compute_results)(X, y)
    assert status == traced[3] == 0
    assert traced[0] == pytest.approx(objective, 1e-4)
    assert (np.abs(traced[1] - coef) < 0.1 * error).all()
    np.testing.assert_allclose(traced[2], error, 0.1)


@pytest.mark.parametrize("n", [256, *slow(257, 1024, 1025, 12288, 12289, 65537)])
def test_bootstraps_agree_with_eager_ones(n, random):
    def compute_results(x):
        statistics = (stats.mean, stats.median, stats.trimmed_mean, jnp.std)
        boots = [jboot.bootstrap(0, statistic, x, 40) for statistic in statistics]
        return [[boot.estimate, boot.acceleration, *boot.replicates[:5]] for boot in boots]

    x = random.exponential(size=n)
    np.testing.assert_allclose(jax.jit(compute_results)(x), compute_results(x), 1e-4, 2e-4)


@pytest.mark.slow
def test_host_sorts_no_more_than_a_sample(monkeypatch, mixture):
    sizes = []
    for name in ("sort", "argsort", "lexsort", "unique"):
        plain = getattr(np, name)
        monkeypatch.setattr(
            np, name, lambda a, *b, f=plain, **c: sizes.append(len(a)) or f(a, *b, **c)
        )
    X, y = mixture(5001, 4, 0)
    jboot.lts(0, X, y)
    jboot.lws_loss(y)
    jboot.bootstrap(0, stats.median, y, 9)
    assert 0 < max(sizes) <= 2048


def test_only_the_engine_inspects_tracers_and_backends():
    def find_packages(*names):
        return {
            path.relative_to(ROOT).parts[0]
            for path in ROOT.rglob("*.py")
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if getattr(node, "id", getattr(node, "attr", None)) in names
        }

    assert find_packages("is_traced", "Tracer") <= {"_core", "_resampling"}
    assert find_packages("platform_dependent", "platform") == {"_core"}
    assert not find_packages("default_backend", "_src")


def list_scan_lengths(function, backend, *arguments):
    def iterate_lengths(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.params["length"] if equation.primitive.name == "scan" else 0
            inner = list(jaxprs_in_params(equation.params))
            if platforms := equation.params.get("branches_platforms"):
                inner = [inner[platforms.index(("cpu",) if backend == "cpu" else None)]]
            for body in inner:
                yield from iterate_lengths(body)

    return iterate_lengths(jax.make_jaxpr(function)(*arguments))


def test_smooth_loss_has_no_loop_over_rows():
    gradient = jax.grad(lambda residuals: jboot.lws_loss(residuals, temperature=0.1))
    assert max(list_scan_lengths(gradient, "accelerator", np.zeros(65536))) < 64


def test_nested_batches_fit_each_backends_budget():
    def run_experiment(key):
        sample = jax.random.normal(key, (1000,))
        return jboot.bootstrap(key, jnp.std, sample, 1000).replicates[0]

    def run_study(key):
        return jboot.simulate(key, run_experiment, 1000)

    # Each run holds 1,000 resamples of 1,000 floats, and a batch may hold 512 MiB.
    batch_size = 2**29 // (1000 * 1000 * jnp.zeros(()).itemsize)
    batch_count = max(list_scan_lengths(run_study, "accelerator", jax.random.key(0)))
    assert batch_count == np.ceil(1000 / batch_size)
    assert max(list_scan_lengths(run_study, "cpu", jax.random.key(0))) == 1000


@pytest.mark.parametrize(
    "context",
    [lambda: jax.threefry_partitionable(False), lambda: jax.enable_x64(True)],
    ids=["threefry", "x64"],
)
def test_every_thread_runs_under_the_callers_contexts(context):
    def run_experiment(key):
        return jax.random.uniform(key, (3,))

    with jax.default_device(jax.devices("cpu")[2]):
        jboot.simulate(0, run_experiment, 50_000)
        with context():
            keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), jnp.arange(50_000))
            expected = jax.vmap(run_experiment)(keys)
            np.testing.assert_array_equal(jboot.simulate(0, run_experiment, 50_000), expected)


@pytest.mark.slow
def test_request_beyond_accelerator_memory_raises(monkeypatch, mixture):
    fit = jboot.lts(0, *mixture())
    card = SimpleNamespace(device_kind="small card", memory_stats=lambda: {"bytes_limit": 2**30})
    monkeypatch.setattr(devices, "get_device", lambda *_: card)
    with pytest.raises(ValueError, match="would need about 2.2 GiB.*small card can have 1.0 GiB"):
        fit.bootstrap(0, 10**7)


@pytest.mark.slow
def test_jax_integers_beyond_float32_keep_their_value(mixture):
    X, y = mixture(60, 2)
    seconds = (10 * X[:, 0]).astype(np.int32)
    late = jboot.lts(0, jnp.asarray(1_700_000_000 + seconds), y)
    np.testing.assert_allclose(late.residuals, jboot.lts(0, seconds, y).residuals, atol=1e-6)


@pytest.mark.slow
def test_jax_results_print_and_invalid_jax_data_raise(mixture):
    X, y = map(jnp.asarray, mixture())
    fit = jboot.lts(0, X, y)
    table = fit.summary(n_resamples=64).to_frame()
    np.testing.assert_allclose(table["estimate"], jboot.lts(0, *mixture()).coef, 1e-5)
    assert "status='ok'" in repr(fit)
    with pytest.raises(ValueError, match="row 3"):
        jboot.lts(0, X, y.at[3].set(np.nan))
    with pytest.raises(ValueError, match="'x2' is collinear with 'x1'"):
        jboot.lts(0, X.at[:, 1].set(2 * X[:, 0]), y)
